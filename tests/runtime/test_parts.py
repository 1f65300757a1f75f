"""The runtime's pieces that need no engine."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nebulasd.model.config import ModelConfig
from nebulasd.runtime import execution, layout, machine
from nebulasd.runtime.calibrate import calibrate
from nebulasd.runtime.layout import LARGE_PAIR, SMALL_PAIR, Stage, node_devices, with_models
from nebulasd.runtime.movers import copy_plan, kernel_mover, kv_tensor, memcpy_mover, pin
from nebulasd.runtime.options import Options
from nebulasd.runtime.shared import Arena
from nebulasd.scheduler.messages import BLOCK, DRAFT, TARGET
from tests.model.driver import load

SEGMENTS = np.array([3, 35, 13, 16, 48, 16, 32, 64, 2, 70, 5, 4], np.int32)


def test_a_copy_plan_joins_neighbours_and_bounds_each_group():
    assert copy_plan(SEGMENTS, 1000) == [[(3, 35, 31), (70, 5, 4)]]
    assert copy_plan(SEGMENTS, 20) == [[(3, 35, 13)], [(16, 48, 18)], [(70, 5, 4)]]


KEEP_PINNED = []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("to_host", [False, True])
@pytest.mark.parametrize("mover", [kernel_mover, lambda *args: memcpy_mover(*args, 1)])
def test_movers_copy_the_segments_and_nothing_else(device, to_host, mover):
    host = kv_tensor(Arena(6 * 16 * 64 * 4), Stage("model", "float32", 64, 0, 0, 0)).normal_()
    pool = torch.randn(host.shape).to(device)
    if device == "cuda":
        pin(host)
        KEEP_PINNED.append(host)
    expected = [pool.cpu().flatten(0, 1).clone(), host.flatten(0, 1).clone()]
    for *slots, count in SEGMENTS.reshape(-1, 3):
        expected[to_host][slots[to_host] :][:count] = expected[not to_host][slots[not to_host] :][:count]
    mover(pool, host, to_host)(SEGMENTS)
    assert torch.equal(pool.cpu().flatten(0, 1), expected[0]) and torch.equal(host.flatten(0, 1), expected[1])


@pytest.mark.parametrize(
    "options",
    [
        dict(depth=17),
        dict(depth="deep"),
        dict(depth=True),
        dict(kv="keep"),
        dict(target_workers=0),
        dict(slack_ms=float("nan")),
        dict(draft_devices="gpu0"),
        dict(max_target_batch=1.5),
        dict(dtype=None),
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Options(**options)


def test_default_devices():
    assert node_devices(Options(), 0, 2) == node_devices(Options(), 1, 2) == ["cuda:0", "cuda:1"]
    assert node_devices(Options(), 1, 0) == node_devices(Options(draft="ngram"), 0, 2) == ["cpu"]
    paired = [node_devices(Options(topology="paired"), stage, 5) for stage in (0, 1)]
    assert paired == [["cuda:0", "cuda:2"], ["cuda:1", "cuda:3"]]


@pytest.mark.parametrize(
    ("free_gib", "pair"), [([], SMALL_PAIR), ([80, 8], SMALL_PAIR), ([23.5], LARGE_PAIR)]
)
def test_default_models_are_chosen_by_gpu_memory_and_printed(monkeypatch, capsys, free_gib, pair):
    cards = [machine.Gpu("card", int(gib * 2**30), i) for i, gib in enumerate(free_gib)]
    monkeypatch.setattr("nebulasd.runtime.layout.gpus", lambda: cards)
    options = with_models(Options())
    assert (options.draft, options.target) == pair and pair[1] in capsys.readouterr().err


def setup_of(pair, **options):
    options = Options(draft=pair[DRAFT], target=pair[TARGET], load_format="dummy", **options)
    return layout.Setup(options, layout.read_stages(options), None, False)


@pytest.fixture
def pool_tokens(monkeypatch):
    """What the large pair's workers get on a GPU with so many bytes free, less half a GB for a context."""

    def shape_only(name, *_, dummy, int8):
        return SimpleNamespace(config=ModelConfig.load(name, dummy=dummy))

    def tokens(free, before=None):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free - 5 * 10**8, None))
        roles = tuple(layout.Role(stage, stage, 0, before) for stage in (DRAFT, TARGET))
        group = layout.Group(0, layout.Device(0, "cuda:0"), roles, 4096 if before else 0)
        return execution._load(setup_of(LARGE_PAIR), group, torch.device("cuda"))[1][TARGET]

    monkeypatch.setattr(execution, "load_decoder", shape_only)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return tokens


def test_the_large_pair_has_room_for_kv_wherever_it_is_the_default(pool_tokens):
    assert pool_tokens(layout.LARGE_PAIR_BYTES) > 4000
    assert pool_tokens(79 * 2**30) > 200_000


def test_pools_fit_again_after_a_restart_with_less_free_memory(pool_tokens):
    before = pool_tokens(79 * 2**30)
    assert pool_tokens(75 * 2**30, before) == before
    with pytest.raises(ValueError, match="--device-kv-tokens"):
        pool_tokens(60 * 2**30, before)


@pytest.mark.parametrize("stage", [DRAFT, TARGET])
@pytest.mark.parametrize(
    "options", [{}, dict(depth=0), dict(max_num_batched_tokens=32, max_target_batch=3)], ids=str
)
def test_a_gpus_calibration_fits_the_workers_limits(pairs, stage, options):
    class OnGpu(torch.Tensor):
        is_cuda = True

    setup, decoder = setup_of(pairs["llama"], **options), load(pairs["llama"][0])
    pool = torch.empty(65, BLOCK, decoder.config.kv_width)
    limits = execution.stage_limits(setup, stage, "cuda:0", 64 * BLOCK)
    step = execution.make_step(setup, stage, decoder, pool, limits)
    cost = calibrate(step, stage, limits, pool.as_subclass(OnGpu), 1e9)
    assert cost.tokens[-1] > (limits.rows if stage == DRAFT else limits.tokens) // 2


def test_a_containers_limits_are_respected(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.usable_memory() > 2**20 and machine.usable_cores() >= 1
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{2**20}\n")
    assert (machine.usable_cores(), machine.usable_memory()) == (1, 2**20)
