"""What the planning path and the progress path share, and the moves that both make on it."""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from nebulasd.scheduler.kv import Ledger
from nebulasd.scheduler.messages import DRAFT, TARGET, Command
from nebulasd.scheduler.policy import Policy
from nebulasd.scheduler.request import Update
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.stats import Record, StageStats, Stats
from nebulasd.scheduler.table import NONE, Job, Table
from nebulasd.scheduler.workers import Batch, Worker


@dataclass
class Actions:
    """What the driver has to do."""

    commands: list[Command] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    wake: float = math.inf  # plan again by then, even if nothing happens


class State:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pooled = settings.topology == "pooled"
        self.retain = settings.kv == "retain" or not self.pooled
        self.table = Table()
        self.kv = (Ledger(DRAFT, self.table, self.retain), Ledger(TARGET, self.table, self.retain))
        self.policy = Policy(settings)
        self.jobs: dict[int, Job] = {}  # by request id, queued or admitted
        self.queue: list[tuple[int, Job]] = []  # a heap; cancelled jobs are skipped
        self.batches: dict[int, Batch] = {}
        self.touched: set[int] = set()  # prepared batches whose readiness may have changed
        self.unwritten: list[tuple[Batch, np.ndarray]] = []  # batches that have ended, and rows to export
        self.stats = Stats()
        self.work = Actions()

    def stage_stats(self, stage: int) -> StageStats:
        return self.stats.target if stage == TARGET else self.stats.draft

    def serving(self, stage: int) -> list[Worker]:
        return [worker for worker in self.kv[stage].workers.values() if worker.serving]

    def admit(self, job: Job, now: float) -> int:
        row = self.table.add(job, now)
        for ledger in self.kv:
            if len(ledger.pins) < len(self.table.live):
                ledger.grow(len(self.table.live))
        return row

    def decode_plainly(self, rows: np.ndarray) -> None:
        """Send rows that are bound for a draft straight to a target."""
        self.touched.update(self.table.planned[rows].tolist())
        self.table.planned[rows], self.table.waiting[rows], self.table.depth[rows] = NONE, TARGET, 0

    def retire(self, row: int) -> Job:
        """Take a job off its row. The row's blocks are freed once no copy or batch can touch them."""
        self.touched.add(int(self.table.planned[row]))
        job = self.table.kill(row)
        self.collect(np.array([row]))
        return job

    def requeue(self, row: int) -> None:
        """Its KV stays cached, on devices and on the host, for as long as there is room."""
        job = self.retire(row)
        heapq.heappush(self.queue, (job.order, job))

    def evacuate(self, stage: int, rows: np.ndarray) -> None:
        """These live, unpinned rows have lost their place in a stage."""
        if stage == DRAFT:  # they get a new one when they are next drafted
            self.decode_plainly(rows[self.table.waiting[rows] == DRAFT])
        for row in rows.tolist():
            if stage == DRAFT:
                self.kv[DRAFT].forget(row)
            else:
                self.requeue(row)

    def vacate(self, worker: Worker) -> None:
        """Take every request off a worker whose banks are free."""
        kv = self.kv[worker.stage]
        lost = (kv.site == worker.id) | (kv.home == worker.id)
        if not any(other.node == worker.node for other in kv.workers.values() if other is not worker):
            lost |= kv.node == worker.node
        rows = np.flatnonzero(lost & self.table.live)
        # A row that was on its way here is still in a bank of the worker that it was leaving.
        staying = kv.pins[rows] > 0
        kv.home[rows[staying]] = kv.site[rows[staying]]
        self.evacuate(worker.stage, rows[~staying])

    def finish(self, job: Job) -> None:
        del self.jobs[job.request.id]
        if job.row != NONE:
            self.retire(job.row)

    def fail(self, job: Job, error: str) -> None:
        self.work.updates.append(Update(job.request.id, [], finish="error", error=error))
        self.finish(job)

    def unpin(self, stage: int, rows: np.ndarray) -> None:
        self.kv[stage].unpin(rows)
        self.collect(rows[~self.table.live[rows]])

    def collect(self, dead: np.ndarray) -> None:
        for row in dead.tolist():
            unpinned = [ledger for ledger in self.kv if not ledger.pins[row]]
            for ledger in unpinned:
                ledger.forget(row)
            if len(unpinned) == len(self.kv):
                self.table.clear(row)
                self.table.unused.append(row)
