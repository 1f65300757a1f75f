"""The paper's metrics from one log of batches, whether a real engine or the simulator wrote it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nebulasd.scheduler.messages import STAGES
from nebulasd.scheduler.records.stats import Record

Metrics = dict[str, float | None]


@dataclass
class Timing:
    """One request, as its client saw it."""

    arrived: float
    first: float = 0.0
    last: float = 0.0
    tokens: int = 0

    def note(self, now: float, tokens: int) -> None:
        if tokens:
            if not self.tokens:
                self.first = now
            self.last = now
            self.tokens += tokens


def latencies(timings: Sequence[Timing]) -> Metrics:
    """Return the median and p99 of time to first token, and of each request's time per output token."""
    series = dict(
        ttft=[t.first - t.arrived for t in timings if t.tokens],
        tpot=[(t.last - t.first) / (t.tokens - 1) for t in timings if t.tokens > 1],
    )
    return {
        f"{name}_{label}_ms": 1e3 * float(np.percentile(values, rank)) if values else None
        for name, values in series.items()
        for label, rank in (("median", 50), ("p99", 99))
    }


def decode_rate(timings: Sequence[Timing]) -> float | None:
    """Return one request's decoding speed: all tokens after the first, over the time spent on them."""
    seconds = sum(timing.last - timing.first for timing in timings)
    return sum(max(timing.tokens - 1, 0) for timing in timings) / seconds if seconds else None


def _span(record: Record) -> tuple[float, float]:
    assert record.compute is not None
    return record.compute


def steady_window(records: Sequence[Record]) -> tuple[float, float]:
    """Return the steady part of a run: from when 20% of all rounds have ended until 80% have.

    A run too short to have such a middle is taken whole.
    """
    ran = sorted((r for r in records if r.compute), key=lambda r: _span(r)[1])
    rounds = np.cumsum([record.rounds for record in ran])
    start, end = (_span(ran[i])[1] for i in np.searchsorted(rounds, [0.2 * rounds[-1], 0.8 * rounds[-1]]))
    return (start, end) if end > start else (min(_span(r)[0] for r in ran), _span(ran[-1])[1])


def summarize(
    records: Sequence[Record],
    window: tuple[float, float],
    devices: Mapping[int, object],
    requests: int,
    sm_active: Callable[[Record], float] | None = None,
) -> Metrics:
    """Return throughput, utilization and each stage's means over `window`.

    `devices` maps each worker to its device. `sm_active` gives a batch's SM activity (A of Eq. C.1), if
    known.
    """
    start, end = window
    seconds = max(end - start, 1e-9)
    count = len(set(devices.values()))
    ran = sorted((r for r in records if r.compute), key=_span)
    inside = [r for r in ran if start < _span(r)[1] <= end]
    overlaps = [(r, tau) for r in ran if (tau := min(end, _span(r)[1]) - max(start, _span(r)[0])) > 0]
    busy_s = 0.0
    busy_until = defaultdict[object, float](lambda: start)
    for record, _ in overlaps:  # workers that overlap on a device keep it busy only once
        device = devices[record.worker]
        stop = min(end, _span(record)[1])
        busy_s += max(0.0, stop - max(_span(record)[0], busy_until[device]))
        busy_until[device] = max(stop, busy_until[device])
    metrics: Metrics = dict(
        rounds_per_s=sum(r.rounds for r in inside) / seconds,
        tokens_per_s=sum(r.generated for r in inside) / seconds,
        busy_share=busy_s / (count * seconds),
        service_fraction=sum(tau * r.rows for r, tau in overlaps) / (requests * seconds),  # Eq. H.2
        sm_activity=sum(tau * sm_active(r) for r, tau in overlaps) / (count * seconds) if sm_active else None,
    )
    for stage, name in enumerate(STAGES):
        stage_metrics = _stage([r for r in inside if r.stage == stage])
        metrics |= {f"{name}_{key}": value for key, value in stage_metrics.items()}
    return metrics


def _stage(records: list[Record]) -> Metrics:
    def mean(values: Sequence[float], scale: float = 1.0) -> float | None:
        return scale * sum(values) / len(values) if values else None

    def rate(copies: list[tuple[int, tuple[float, float]]]) -> float | None:
        seconds = sum(end - start for _, (start, end) in copies)
        return sum(size for size, _ in copies) / seconds / 1e9 if seconds else None

    by_worker = sorted(records, key=lambda record: record.worker)
    gaps = [_span(b)[0] - _span(a)[1] for a, b in pairwise(by_worker) if a.worker == b.worker]
    return dict(
        batch=mean([r.rows for r in records]),
        depth=mean([r.depth for r in records]),
        ms=mean([_span(r)[1] - _span(r)[0] for r in records], 1e3),
        gap_ms=mean(gaps, 1e3),
        kv_wait_ms=mean([r.kv_wait_s for r in records], 1e3),  # Eq. G.1
        fetched_mib=mean([r.fetched_bytes for r in records], 2**-20),
        written_mib=mean([r.written_bytes for r in records], 2**-20),
        fetch_gb_per_s=rate([(r.fetched_bytes, r.fetch) for r in records if r.fetch]),
        write_gb_per_s=rate([(r.written_bytes, r.export) for r in records if r.export]),
    )
