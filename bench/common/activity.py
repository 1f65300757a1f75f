"""SM activity from NVML's GPM counters, which GPUs offer from Hopper on."""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import pynvml

PERIOD_S = 0.2  # NVML wants its two samples more than 100 ms apart


class Activity:
    """A context manager that samples the GPUs with the given NVML indices, on a thread."""

    def __init__(self, indices: Sequence[int]) -> None:
        self._indices = indices
        self._readings: list[tuple[float, float, float]] = []  # start, end, mean share of SMs busy
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Activity":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def mean(self, window: tuple[float, float]) -> float | None:
        """Return the time-weighted share of busy SMs in the window (U_eff of Eq. C.1), or None if unknown."""
        overlaps = [
            (min(end, window[1]) - max(start, window[0]), busy) for start, end, busy in self._readings
        ]
        seconds = sum(tau for tau, _ in overlaps if tau > 0)
        return sum(tau * busy for tau, busy in overlaps if tau > 0) / seconds if seconds else None

    def _sample(self) -> None:
        if not self._indices:
            return
        with suppress(pynvml.NVMLError), ExitStack() as stack:  # an older GPU or driver refuses
            pynvml.nvmlInit()
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in self._indices]
            old = [pynvml.nvmlGpmSampleAlloc() for _ in handles]
            new = [pynvml.nvmlGpmSampleAlloc() for _ in handles]
            for sample in old + new:
                stack.callback(pynvml.nvmlGpmSampleFree, sample)
            began = _take(handles, old)
            while not self._stop.wait(PERIOD_S):
                now = _take(handles, new)
                self._readings.append((began, now, sum(map(_busy, old, new)) / len(handles)))
                old, new = new, old
                began = now


def _take(handles: list[Any], samples: list[Any]) -> float:
    for handle, sample in zip(handles, samples):
        pynvml.nvmlGpmSampleGet(handle, sample)
    return time.monotonic()


def _busy(before: Any, after: Any) -> float:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    query.numMetrics = 1
    query.sample1, query.sample2 = before, after
    query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
    pynvml.nvmlGpmMetricsGet(query)
    if query.metrics[0].nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(query.metrics[0].nvmlReturn)
    return query.metrics[0].value / 100
