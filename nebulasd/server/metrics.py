"""Prometheus metrics: latencies as the server sees them, and the engine's counters read at each scrape."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from nebulasd.llm import AsyncLLM
from nebulasd.results import Chunk
from nebulasd.runtime.client import EngineError
from nebulasd.scheduler.records.stats import Stats, WorkerInfo

PREFIX = "nebulasd:"
_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 3, 5, 7.5)]

_TOTALS = {  # field of Stats: name, help
    "prompt_tokens": ("prompt_tokens", "Prompt tokens"),
    "cached_tokens": ("prompt_tokens_cached", "Prompt tokens whose KV was reused"),
    "generated": ("generation_tokens", "Output tokens"),
    "rounds": ("rounds", "Target steps of a request after its first token"),
    "drafted": ("spec_decode_num_draft_tokens", "Proposed tokens"),
    "accepted": ("spec_decode_num_accepted_tokens", "Accepted tokens"),
    "preemptions": ("num_preemptions", "Requests that gave up their KV for lack of space"),
    "lost_workers": ("lost_workers", "Workers that died or hung"),
}
_STAGE_TOTALS = {  # field of StageStats: name, help
    "batches": ("batches", "Batches run"),
    "rows": ("batch_requests", "Requests, summed over batches"),
    "migrations": ("migrations", "Moves of a request to another worker"),
    "fetched_bytes": ("kv_fetched_bytes", "KV copied from the host store to workers"),
    "written_bytes": ("kv_written_bytes", "KV copied from workers to the host store"),
    "shipped_bytes": ("kv_shipped_bytes", "KV copied between machines"),
    "kv_wait_s": ("kv_wait_seconds", "Time that workers waited for KV"),
}


class Metrics:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(PREFIX + name, help, buckets=_SECONDS, registry=registry)

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.between_chunks = histogram("inter_token_latency_seconds", "Between an output's chunks")
        self.per_token = histogram("request_time_per_output_token_seconds", "Mean per token after the first")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token")
        self.finished = Counter(
            PREFIX + "outputs", "Outputs that ended", ["finish_reason"], registry=registry
        )
        self.responses = Counter(PREFIX + "http_responses", "HTTP responses", ["status"], registry=registry)

    def collect(self) -> Iterator[Metric]:
        try:
            stats, workers = self._llm.stats(), self._llm.workers()
        except EngineError:
            yield GaugeMetricFamily(PREFIX + "engine_up", "Whether the engine runs", 0)
            return
        yield GaugeMetricFamily(PREFIX + "engine_up", "Whether the engine runs", 1)
        yield from _engine_metrics(stats)
        yield from _worker_metrics(workers)


class Stopwatch:
    """Times the outputs of one HTTP request."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.arrival = time.monotonic()
        self.tokens = 0
        self._first: dict[int, float] = {}
        self._last: dict[int, float] = {}

    @property
    def first_token(self) -> float | None:
        return min(self._first.values(), default=None)

    def observe(self, chunk: Chunk) -> None:
        metrics, now = self._metrics, time.monotonic()
        self.tokens += len(chunk.token_ids)
        if chunk.index in self._first:
            metrics.between_chunks.observe(now - self._last[chunk.index])
        elif chunk.token_ids:
            self._first[chunk.index] = now
            metrics.first_token.observe(now - self.arrival)
        self._last[chunk.index] = now
        if chunk.result:
            metrics.finished.labels(chunk.result.finish_reason).inc()
            metrics.latency.observe(now - self.arrival)
            if (tokens := len(chunk.result.token_ids)) > 1:
                metrics.per_token.observe((now - self._first[chunk.index]) / (tokens - 1))


def _engine_metrics(stats: Stats) -> Iterator[Metric]:
    yield GaugeMetricFamily(PREFIX + "num_requests_running", "Admitted requests", stats.running)
    yield GaugeMetricFamily(PREFIX + "num_requests_waiting", "Requests waiting for admission", stats.queued)
    for field, (name, help) in _TOTALS.items():
        yield CounterMetricFamily(PREFIX + name, help, getattr(stats, field))
    for name, counts in (("draft", stats.drafted_at), ("accepted", stats.accepted_at)):
        by_position = CounterMetricFamily(
            f"{PREFIX}spec_decode_num_{name}_tokens_per_pos", "By position in a proposal", labels=["position"]
        )
        for position, count in enumerate(counts):
            by_position.add_metric([str(position)], count)
        yield by_position

    stages = {"draft": stats.draft, "target": stats.target}
    for field, (name, help) in _STAGE_TOTALS.items():
        total = CounterMetricFamily(PREFIX + name, help, labels=["stage"])
        for label, stage in stages.items():
            total.add_metric([label], getattr(stage, field))
        yield total
    host = GaugeMetricFamily(PREFIX + "host_kv_usage_perc", "Share of a host store in use", labels=["stage"])
    for label, stage in stages.items():
        host.add_metric([label], stage.host_blocks_used / max(stage.host_blocks, 1))
    yield host


def _worker_metrics(workers: list[WorkerInfo]) -> Iterator[Metric]:
    labels = ["worker", "stage", "device"]
    up = GaugeMetricFamily(PREFIX + "worker_ready", "Whether a worker takes work", labels=labels)
    busy = CounterMetricFamily(PREFIX + "worker_busy_seconds", "Its rate is the busy share", labels=labels)
    used = GaugeMetricFamily(
        PREFIX + "kv_cache_usage_perc", "Share of a worker's KV pool in use", labels=labels
    )
    for worker in workers:
        values = [str(worker.id), worker.stage, worker.device]
        up.add_metric(values, worker.state == "ready")
        busy.add_metric(values, worker.busy_s)
        used.add_metric(values, worker.kv_blocks_used / max(worker.kv_blocks, 1))
    yield from (up, busy, used)
