"""Counters of a whole engine, and the record that each batch leaves."""

from dataclasses import dataclass, field

from nebulasd.scheduler.messages import Ints
from nebulasd.scheduler.request import MAX_DEPTH


@dataclass
class StageStats:
    batches: int = 0
    mixed_batches: int = 0  # whose members came from more than one earlier batch
    rows: int = 0  # members, summed over batches
    tokens: int = 0  # tokens handed to workers
    busy_s: float = 0.0
    kv_wait_s: float = 0.0  # exposed KV wait (Eq. G.1)
    fetched_bytes: int = 0
    written_bytes: int = 0
    shipped_bytes: int = 0  # between nodes
    migrations: int = 0
    host_blocks: int = 0
    host_blocks_used: int = 0  # by live requests; cached blocks count as free


@dataclass
class Stats:
    """Totals since the start, and the present queue."""

    queued: int = 0
    running: int = 0
    rounds: int = 0  # target steps of one request after its first token, at any depth
    drafted: int = 0
    accepted: int = 0
    generated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    lost_workers: int = 0
    drafted_at: list[int] = field(default_factory=lambda: [0] * MAX_DEPTH)  # by position in a proposal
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
    requests: Ints | None = None  # ids of the members that ran
    tokens: int = 0
    context: int = 0  # positions that the members held, summed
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
