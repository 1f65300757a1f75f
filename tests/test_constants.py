"""Some limits are stated twice, where one layer may not import the other or must not need torch."""

from nebulasd.kernels import accept, packed
from nebulasd.kernels.attention.planner import MAX_LAG
from nebulasd.kernels.cpu.recurrent import MAX_KEY_DIM
from nebulasd.kernels.recurrent.plan import HISTORY
from nebulasd.model.checkpoint import quantization, recurrent
from nebulasd.model.step.runners_up import RUNNERS_UP
from nebulasd.scheduler.messages import MAX_DEPTH, MAX_TREE
from nebulasd.scheduler.sim.recording import RANKS


def test_the_kernels_take_the_largest_proposal():
    assert min(accept.WINDOW, MAX_LAG) >= MAX_TREE and accept.LEVELS >= MAX_DEPTH


def test_checkpoints_are_checked_against_the_kernels_limits():
    assert (quantization.GRID, quantization.ROW_MULTIPLE) == (packed.GRID, packed.ROW_MULTIPLE)
    assert (recurrent.CONV_WIDTH, recurrent.MAX_KEY_DIM) == (HISTORY + 1, MAX_KEY_DIM)


def test_a_recording_holds_as_many_runners_up_as_a_drafter_offers():
    assert RANKS == RUNNERS_UP
