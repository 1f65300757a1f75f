"""Each test runs sound code on the stand-in, then the same with a fault that only a GPU would show."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from nebulasd.kernels.fused import gate_mul
from nebulasd.kernels.transfer import copy_int32
from nebulasd.model.step import graphs
from nebulasd.runtime.worker.movers import kernel_mover, memcpy_mover
from tests.model.driver import generate, load, make_verifier, prompts
from tests.tiny import reference

pytestmark = pytest.mark.standin

GPU = torch.device("cuda:0")


@pytest.mark.parametrize(
    "produce",
    [lambda x: x + x, lambda x: x.mul_(2), lambda x: gate_mul(torch.cat([20 * x, x / 10], 1))],
    ids=["operator", "in place", "kernel"],
)
@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_between_streams_reads_stale_bytes(produce, waits):
    x, producer = torch.ones(1, 4).to(GPU), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        doubled = produce(x)
    if waits:
        torch.cuda.current_stream().wait_stream(producer)
    assert (doubled.tolist() == [[2] * 4]) == waits


def test_an_event_covers_only_the_work_before_it():
    x, producer = torch.zeros(1).to(GPU), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        x += 1
        event = producer.record_event()
        x += 1
    event.synchronize()
    assert x.item() == 1


@pytest.mark.parametrize("mover", [kernel_mover, lambda *args: memcpy_mover(*args, None)])
@pytest.mark.parametrize("waits", [True, False])
def test_a_mover_that_does_not_wait_has_not_copied(mover, waits, monkeypatch):
    if not waits:
        monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: None)
    pool, host = torch.ones(1, 16, 4).to(GPU), torch.zeros(1, 16, 4, pin_memory=True)
    mover(pool, host, True)(np.array([0, 0, 16], np.int32))
    assert bool(host.all()) == waits


def test_a_verifier_that_does_not_wait_gives_other_tokens(pairs, monkeypatch):
    target = pairs["qwen3"][0]
    verifier, expected = make_verifier(load(target, GPU)), reference(target, prompts(5)[0].tokens, 1)
    assert generate(verifier, prompts(5), 1) == [expected]
    monkeypatch.setattr(graphs.Staging, "wait", lambda link: None)
    with pytest.raises(IndexError):  # the count of new tokens is poison
        generate(verifier, prompts(5), 1)


@pytest.mark.parametrize(
    "sync",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.copy_(torch.ones(4)),
        lambda x: torch.tensor([1], device=GPU),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_sync_during_capture_fails(sync):
    x = torch.ones(4, device=GPU)
    sync(x)
    with pytest.raises(RuntimeError, match="stream is capturing"):
        graphs.recorder(GPU)(lambda: sync(x))


def test_a_replay_reads_new_values_of_the_captured_tensors_and_runs_no_python():
    x, total, factors = torch.ones(1, device=GPU), torch.zeros(1, device=GPU), [2]
    replay = graphs.recorder(GPU)(lambda: total.add_(x * factors[0]))
    assert total.item() == 2  # from the warm-up; the capture added nothing
    x.fill_(10)
    factors[0] = 1000
    replay()
    assert total.item() == 22


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_an_operator_refuses_a_tensor_of_another_device(other):
    x, y = torch.ones(4, device=GPU), torch.ones(4, device=other)
    assert (x + y.to(GPU)).tolist() == [2] * 4
    for mixed in lambda: x + y, lambda: y + x, lambda: torch.cat([x, y]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()


def test_a_scalar_may_stay_on_the_host_only_where_cuda_takes_one():
    x, two = torch.ones(1, device=GPU), torch.tensor(2.0)
    assert (two * x).item() == 2 and torch.addcmul(x, x, two).item() == 3
    with pytest.raises(RuntimeError, match="addcmul"):
        torch.addcmul(two, x, x)


def test_a_kernel_reaches_only_its_own_gpu_and_pinned_memory():
    near, far = torch.zeros(4, dtype=torch.int32, device="cuda:1"), torch.ones(4, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="launch is on cuda:0"):
        copy_int32(near, far.pin_memory(), to_host=False)
    with torch.cuda.device(1):
        with pytest.raises(ValueError, match="cannot be accessed"):
            copy_int32(near, far, to_host=False)
        copy_int32(near, far.pin_memory(), to_host=False)
    assert near.tolist() == [1] * 4
    with pytest.raises(TypeError, match="numpy"):
        near.numpy()


def test_a_graphs_cublas_workspace_goes_with_the_thread_that_captured_it():
    x = torch.ones(2, 2, device=GPU)
    with ThreadPoolExecutor(1) as thread:
        replay = thread.submit(graphs.recorder(GPU), lambda: x @ x).result()
        replay()
    with pytest.raises(RuntimeError, match="cuBLAS workspace"):
        replay()


def test_a_threads_first_product_cannot_be_captured():
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            return x @ x

    x = torch.ones(2, 2, device=GPU)
    with ThreadPoolExecutor(1) as thread, pytest.raises(RuntimeError, match="cuBLAS handle"):
        thread.submit(capture).result()
