import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch

from nebulasd.kernels.cpu import tape, team
from nebulasd.kernels.cpu.copies import LOWERINGS
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Floats, call
from nebulasd.kernels.fused import gate_mul, gate_mul_reference


@pytest.mark.parametrize("run", [True, False])
def test_a_replay_sees_new_inputs_through_kernels_operators_and_python(run):
    x, out = torch.randn(3, 32), torch.empty(3, 4)

    def compute(gate, x):
        first = gate(x).T.reshape(3, 16) + torch.tensor([1.0])  # a view, a copy, and a tensor that is dropped
        first[0] *= 2
        largest = tape.in_python(lambda values: values[values.sum(1).argmax().item()].clone(), first)
        return gate(gate(first - largest))

    replay = tape.record(lambda: out.copy_(compute(gate_mul, x)), tape.Buffers(), run=run)
    if not run:
        replay()
    for _ in range(3):
        torch.testing.assert_close(out, compute(gate_mul_reference, x))
        x.normal_()
        replay()


def test_launches_in_a_row_are_one_native_call_over_a_few_buffers():
    x, buffers, places = torch.randn(2, 2**12), tape.Buffers(), set()

    def halve():
        hidden = x
        while hidden.shape[1] > 1:
            hidden = gate_mul(hidden.view(2, -1))
            places.add(gate_mul(x).data_ptr())

    assert len(tape.record(halve, buffers).steps) == 1
    assert len(places) == 2  # the first half is as large


def test_zeroing_copying_and_selecting_rows_become_launches():
    table, ids, out = torch.randn(9, 4), torch.tensor([8, 0, 3], dtype=torch.int32), torch.empty(2, 3, 2)

    def compute():
        rows = table.index_select(0, ids)
        out[0] = gate_mul(rows)
        out[1] = gate_mul(torch.zeros_like(rows).copy_(rows))
        out[1, 0] = torch.zeros(2)

    replay = tape.record(compute, tape.Buffers(), LOWERINGS)
    table.normal_()
    ids[1] = 5
    replay()
    expected = gate_mul(table[ids]).repeat(2, 1, 1)
    expected[1, 0] = 0
    assert torch.equal(out, expected) and len(replay.steps) == 1


def test_a_draft_heads_strided_states_and_reduced_logits_become_launches():
    pool, slots = torch.zeros(6, 9), torch.tensor([4, 1], dtype=torch.int32)
    columns, out = torch.tensor([6, 0, 3, 2, 9, 5]), torch.empty(2, 10)

    def compute(pool, out):
        states = pool[:, 5:]
        read = states.index_select(0, slots)
        joined = torch.cat([read[:, 2:].contiguous(), read], 1)
        states.index_copy_(0, slots.long(), joined[:, :4])
        out.copy_(out.new_full((2, 10), -torch.inf).index_copy_(1, columns, joined))

    replay = tape.record(torch.inference_mode()(lambda: compute(pool, out)), tape.Buffers(), LOWERINGS)
    slots[0] = 5
    expected = pool.normal_().clone(), torch.empty_like(out)
    compute(*expected)
    replay()
    assert torch.equal(pool, expected[0]) and torch.equal(out, expected[1]) and len(replay.steps) == 1


def test_widening_an_embeddings_rows_becomes_a_launch():
    rows, out = torch.zeros(2, 5, dtype=torch.bfloat16), torch.empty(2, 5)
    replay = tape.record(torch.inference_mode()(lambda: out.copy_(rows.float())), tape.Buffers(), LOWERINGS)
    rows.normal_()
    replay()
    assert torch.equal(out, rows.float()) and len(replay.steps) == 1


def test_ruling_out_a_token_in_each_row_becomes_launches():
    logits, tokens = torch.zeros(3, 5), torch.zeros(3, 1, dtype=torch.int32)
    replay = tape.record(
        lambda: logits.scatter_(1, tokens.clamp(min=0), -torch.inf), tape.Buffers(), LOWERINGS
    )
    logits.zero_()
    tokens[:, 0] = torch.tensor([4, -1, 2])
    replay()
    assert logits.isneginf().nonzero().tolist() == [[0, 4], [1, 0], [2, 2]] and len(replay.steps) == 1


def test_a_decision_by_a_value_is_refused():
    x = torch.ones(2)
    with pytest.raises(AssertionError, match="cannot replay"):
        tape.record(lambda: x[0].item(), tape.Buffers())
    assert tape.in_python(x.sum) == 2


@Kernel
def _add_neighbour(program: int, before: Floats, after: Floats, count: int) -> None:
    after[program] += before[(program + count // 2) % count] + 1


@pytest.mark.parametrize("count", [1, 2, 7])
def test_each_program_runs_once_and_after_the_launch_before(count, threads):
    values = torch.zeros(3 * team.STRETCH, count)
    threads(5)
    replay = tape.record(
        lambda: [_add_neighbour[count](*pair, count) for pair in pairwise(values)], tape.Buffers()
    )
    for _ in range(20):
        values.zero_()
        replay()
        assert (values == torch.arange(len(values))[:, None]).all()


@Kernel
def _call(_: int, function: int) -> None:
    call(function, ())


def test_a_replay_takes_its_share_of_the_cores_and_takes_them_back():
    """Another worker starts during the first stretch of launches, and ends during the second."""
    busy, sizes, boards = np.array([0, 1.0, 0]), [], []

    @ctypes.CFUNCTYPE(None)
    def note():
        sizes.append(int(boards[0][0, team.THREADS]) if boards else 0)
        busy[2] = len(sizes) <= 2 * team.STRETCH

    def work():
        team.share(4, busy)
        address = ctypes.cast(note, ctypes.c_void_p).value
        replay = tape.record(lambda: [_call[2](address) for _ in range(3 * team.STRETCH)], tape.Buffers())
        boards.append(team._local.team._board)
        sizes.clear()
        replay()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
    assert sizes == np.repeat([4, 2, 4], 2 * team.STRETCH).tolist()


def test_a_helper_that_never_runs_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(team, "_helper_main", lambda *_: None)
    values = torch.zeros(2, 9)
    with ThreadPoolExecutor(1, initializer=team.share, initargs=(4, np.ones(1))) as thread:
        thread.submit(_add_neighbour[9], *values, 9).result()
    assert (values[1] == 1).all()


def test_a_leader_sleeps_until_a_slow_helper_ends_and_helpers_exit_with_it():
    helpers, claimed, ended = set(), threading.Event(), []

    @ctypes.CFUNCTYPE(None)
    def program():
        if threading.current_thread().name == "kernel helper":
            helpers.add(threading.current_thread())
            claimed.set()
            time.sleep(0.05)
        claimed.wait()
        ended.append(True)

    with ThreadPoolExecutor(1, initializer=team.share, initargs=(2, np.ones(1))) as thread:
        thread.submit(_call[2], ctypes.cast(program, ctypes.c_void_p).value).result()
        assert len(ended) == 2
    [helper] = helpers
    helper.join(30)
    assert not helper.is_alive()
