"""Counters of a whole engine, and the record that each batch leaves."""

from collections import Counter
from dataclasses import dataclass, field

from nebulasd.scheduler.messages import MAX_DEPTH, Ints, Updates
from nebulasd.scheduler.records.speculation import Speculation, Verdict

MAX_VERDICTS = 4096  # distinct verdicts that are buffered before they are added to the totals


@dataclass
class StageStats:
    batches: int = 0
    mixed_batches: int = 0  # whose requests came from more than one earlier batch
    rows: int = 0  # requests, summed over batches
    tokens: int = 0  # tokens handed to workers
    busy_s: float = 0.0
    kv_wait_s: float = 0.0  # exposed KV wait (Eq. G.1)
    fetched_bytes: int = 0
    written_bytes: int = 0
    shipped_bytes: int = 0  # between nodes
    migrations: int = 0
    host_blocks: int = 0
    host_blocks_used: int = 0  # by live requests; cached blocks count as free


@dataclass(kw_only=True)
class Stats(Speculation):
    """Totals since the start, and the present queue."""

    queued: int = 0
    running: int = 0
    drafts_saved: int = 0  # proposals that were drafted ahead, and taken
    generated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    lost_workers: int = 0
    drafted_at: list[int] = field(default_factory=lambda: [0] * MAX_DEPTH)
    accepted_at: list[int] = field(default_factory=lambda: [0] * MAX_DEPTH)
    draft: StageStats = field(default_factory=StageStats)
    target: StageStats = field(default_factory=StageStats)


@dataclass(frozen=True)
class WorkerInfo:
    stage: str  # draft or target
    device: str
    state: str  # starting, ready, draining, or dead while it waits for a restart
    pids: tuple[int, ...]
    id: int
    node: int
    generation: int
    busy_s: float
    kv_blocks: int
    kv_blocks_used: int


@dataclass
class Record:
    """One batch, from PREPARE until its bank is free. Times are seconds on the driver's clock."""

    worker: int
    stage: int
    bank: int
    prepared: float
    requests: Ints | None = None  # ids of the requests that ran
    tokens: int = 0
    context: int = 0  # computed tokens, summed over the requests
    depth: int = 0  # the longest proposal
    rounds: int = 0
    generated: int = 0
    fetched_bytes: int = 0
    written_bytes: int = 0
    input_ready: float = 0.0
    fetch: tuple[float, float] | None = None
    compute: tuple[float, float] | None = None
    export: tuple[float, float] | None = None
    kv_wait_s: float = 0.0
    freed: float = 0.0

    @property
    def rows(self) -> int:
        return 0 if self.requests is None else len(self.requests)


class Tally:
    """Accumulates batches into a `Stats`."""

    def __init__(self) -> None:
        self.totals = Stats()
        self.stages = (self.totals.draft, self.totals.target)
        self._verdicts = Counter[Verdict]()
        self._first_tokens = 0

    def computed(self, record: Record, seconds: float) -> None:
        stage = self.stages[record.stage]
        stage.batches += 1
        stage.rows += record.rows
        stage.tokens += record.tokens
        stage.busy_s += seconds
        stage.kv_wait_s += record.kv_wait_s

    def committed(self, record: Record, updates: Updates, prompts: list[int]) -> None:
        """Count a target batch's tokens. `prompts` are the lengths of the prompts whose prefill it ended."""
        record.rounds = len(updates.ids) - updates.counts.count(0) - len(prompts)
        record.generated = len(updates.tokens)
        self.totals.rounds += record.rounds
        self.totals.generated += record.generated
        self.totals.prompt_tokens += sum(prompts)
        parents: list[tuple[int, ...]] = [()] * len(updates.ids)
        for id, fields in updates.rare.items():
            if "parents" in fields:
                parents[updates.ids.index(id)] = fields["parents"]
            self.totals.cached_tokens += fields.get("cached_tokens", 0)
        self._first_tokens += len(prompts)
        self._verdicts.update(zip(updates.drafted, updates.accepted, updates.sources, parents))
        if len(self._verdicts) > MAX_VERDICTS:
            self.totals.count(self._verdicts)

    def freed(self, record: Record) -> None:
        self.stages[record.stage].fetched_bytes += record.fetched_bytes
        self.stages[record.stage].written_bytes += record.written_bytes

    def read(self) -> Stats:
        totals = self.totals
        totals.count(self._verdicts)
        totals.tokens_per_round = (totals.generated - self._first_tokens) / max(totals.rounds, 1)
        return totals
