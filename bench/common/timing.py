"""Timing one call on a device, and measuring the bandwidth and arithmetic that bound it."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from nebulasd.bench.common.streaming import reader
from nebulasd.model.network.linear import activation_dtype, lay_out, make_linear
from nebulasd.runtime.worker.calibrate import fastest

Call = Callable[[], object]
K = TypeVar("K")

SAMPLES = 5
CALLS_PER_GRAPH = 10
LIMIT_WINDOW_S = 0.25


def seconds(call: Call, device: torch.device, *, graph: bool = True) -> float:
    """Return a call's median time, on a GPU with a cold L2. Pass `graph=False` if the call synchronizes."""
    call()
    if device.type != "cuda":
        return statistics.median(timed(call) for _ in range(SAMPLES))
    with torch.cuda.device(device):
        # Reading the ballast empties the cache without leaving dirty lines for the call to write back.
        ballast = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device)
        if not graph:
            return _device_seconds(call, ballast.sum)
        both = _replay_seconds(lambda: (ballast.sum(), call()))
        return max(both - _replay_seconds(ballast.sum), 1e-9)


def in_turns(calls: Mapping[K, Call], laps: int = SAMPLES) -> dict[K, float]:
    """Return each call's median time, after a warm-up. The calls alternate, since a CPU's speed drifts."""
    return medians(timed_laps(calls, laps))


def timed_laps(calls: Mapping[K, Call], laps: int) -> list[dict[K, float]]:
    """Time every call once in each lap, after one lap of warm-up."""
    return [{key: timed(call) for key, call in calls.items()} for _ in range(1 + laps)][1:]


def medians(laps: list[dict[K, float]]) -> dict[K, float]:
    return {key: statistics.median(lap[key] for lap in laps) for key in laps[0]}


def timed(call: Call) -> float:
    """Time a call on the host's clock. That suits steps and movers, which wait for their device."""
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _device_seconds(call: Call, before: Call) -> float:
    samples = []
    for _ in range(SAMPLES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before()
        start.record()
        call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3)
    return statistics.median(samples)


def _replay_seconds(call: Call) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        for _ in range(CALLS_PER_GRAPH):
            call()
    return _device_seconds(graph.replay, graph.replay) / CALLS_PER_GRAPH


def _limit_seconds(call: Call, device: torch.device) -> float:
    """Time a call that measures a peak. A shared CPU can be slow for several samples, so take its best."""
    if device.type == "cuda":
        return seconds(call, device)
    return fastest(call, LIMIT_WINDOW_S, most=1000)


def _bandwidth(device: torch.device) -> float:
    if device.type != "cuda":
        return 2**29 / _limit_seconds(reader(2**29), device)
    floats = min(2**27, 8 * torch.cuda.get_device_properties(device).L2_cache_size)  # far more than L2 holds
    source, destination = torch.ones(2, floats, device=device)
    read = source.nbytes / _limit_seconds(source.sum, device)
    return max(read, 2 * source.nbytes / _limit_seconds(lambda: destination.copy_(source), device))


def _arithmetic(device: torch.device, dtype: torch.dtype) -> float:
    size = 768
    if device.type == "cuda":  # many tiles for each multiprocessor
        size = min(8192, 64 * torch.cuda.get_device_properties(device).multi_processor_count)
    x, weight = torch.randn(2, size, size, device=device, dtype=dtype)
    x = x.to(activation_dtype(device, dtype))
    linear = make_linear([lay_out(weight, device, dtype)])
    return 2 * size**3 / _limit_seconds(lambda: linear(x), device)


def measure_machine(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Return the memory's bytes per second, and a large matmul's FLOP/s.

    On a GPU, the bandwidth is the better of reading and copying.
    """
    rates = _bandwidth(device), _arithmetic(device, dtype)
    torch.cuda.empty_cache()  # callers size their KV pools from the free memory
    return rates
