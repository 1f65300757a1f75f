"""The scheduler's face. A driver reports what happened, then asks for the work that follows."""

import heapq
from itertools import count

from nebulasd.scheduler import progress
from nebulasd.scheduler.balance import Balancer, Network
from nebulasd.scheduler.blocks import Blocks
from nebulasd.scheduler.loans import step_loans
from nebulasd.scheduler.messages import DRAFT, TARGET, Done, Event, Exported, Fetched, Shipped, Started
from nebulasd.scheduler.placement import admit
from nebulasd.scheduler.planner import Planner
from nebulasd.scheduler.request import Request
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.state import Actions, State
from nebulasd.scheduler.stats import Stats
from nebulasd.scheduler.table import Job
from nebulasd.scheduler.workers import Bank, Batch, Worker, WorkerSpec

STRIKES = 3


class Scheduler:
    def __init__(self, settings: Settings, max_len: int, network: Network | None = None) -> None:
        self.state = State(settings)
        self.max_len = max_len
        self.workers: dict[int, Worker] = {}
        self._planner = Planner(self.state)
        self._balancer = Balancer(self.state, network or Network())
        self._arrivals = count()

    def submit(self, request: Request) -> None:
        assert 0 < len(request.prompt) < self.max_len and request.max_tokens > 0
        state = self.state
        job = Job.of(request, next(self._arrivals), self.max_len, state.settings.enable_prefix_caching)
        state.jobs[request.id] = job
        heapq.heappush(state.queue, (job.order, job))

    def cancel(self, id: int) -> None:
        if id in self.state.jobs:
            self.state.finish(self.state.jobs[id])

    def join(self, spec: WorkerSpec) -> None:
        assert spec.id not in self.workers and (spec.stage == DRAFT or spec.max_len >= self.max_len)
        kv = self.state.kv[spec.stage]
        worker = self.workers[spec.id] = kv.workers[spec.id] = Worker(spec)
        for other in self.state.kv[1 - spec.stage].workers.values():
            if (other.spec.pair, other.node, other.spec.device) == (spec.pair, spec.node, spec.device):
                worker.sibling, other.sibling = other, worker
        kv.stores.setdefault(spec.node, Blocks(spec.host_blocks if self.state.pooled else 0))
        self.state.policy.invalidate()

    def drain(self, id: int) -> None:
        """Plan nothing more for this worker. It leaves `workers` once its banks are free."""
        self.workers[id].draining = True
        self.state.policy.invalidate()

    def lose(self, id: int, now: float) -> None:
        """The worker's processes are gone, so none of its copies can still land."""
        state, worker = self.state, self.workers[id]
        kv = state.kv[worker.stage]
        state.stats.lost_workers += not worker.draining
        worker.draining = True
        state.policy.invalidate()
        for batch in [batch for batch in worker.banks if batch]:
            self._abandon(batch, now)
        state.vacate(worker)
        del self.workers[id], kv.workers[id]
        if worker.sibling and worker.sibling.sibling is worker:
            worker.sibling.sibling = None

    def _abandon(self, batch: Batch, now: float) -> None:
        state, table, stage = self.state, self.state.table, batch.worker.stage
        kv = state.kv[stage]
        if batch.written:
            kv.writing[batch.written[0]] = False
        if batch.state is Bank.COMPUTING:
            rows = batch.rows[table.live[batch.rows]]
            table.running[rows], table.ready[rows] = False, now
            state.touched.update(table.planned[rows].tolist())
            if stage == DRAFT:  # those already planned on a target are verified with no proposal
                table.depth[rows] = 0
            for row in rows.tolist():
                self._strike(table.job[row], stage, alone=len(batch.rows) == 1)
        if stage == DRAFT:
            state.decode_plainly(batch.pinned[table.planned[batch.pinned] == batch.id])
        kv.clean[batch.pinned] = False  # keeps them at this site, where `lose` finds them
        progress.free(state, batch, now)

    def _strike(self, job: Job, stage: int, alone: bool) -> None:
        """Two deaths in a row cost a request its speculation, or on a target its company."""
        job.strikes[stage] += 1
        if stage == DRAFT and job.strikes[DRAFT] >= 2:
            self.state.table.speculate[job.row] = False
        elif stage == TARGET and alone and job.strikes[TARGET] >= STRIKES:
            self.state.fail(job, f"{job.strikes[TARGET]} target workers in a row died running this request")

    def handle(self, event: Event) -> None:
        if isinstance(event, Shipped):
            self._balancer.shipped(event)
            return
        batch = self.state.batches.get(event.batch)
        if batch is None:  # from a worker that has since been lost
            return
        match event:
            case Fetched():
                progress.fetched(self.state, batch, event)
            case Started():
                progress.started(self.state, batch, event)
            case Done():
                progress.done(self.state, batch, event)
            case Exported():
                progress.exported(self.state, batch, event)

    def advance(self, now: float) -> Actions:
        """The progress path alone. Workers may be waiting for this, so it is sent before `plan` runs."""
        progress.dispatch(self.state, now)
        work, self.state.work = self.state.work, Actions()
        return work

    def plan(self, now: float) -> Actions:
        """Call it after all pending events, so that it sees one snapshot (appendix F.1)."""
        state = self.state
        progress.write_back(state, now)
        for worker in [worker for worker in self.workers.values() if worker.draining and worker.idle]:
            self.lose(worker.id, now)
        admit(state, now)
        state.policy.update((state.serving(DRAFT), state.serving(TARGET)), state.table, now)
        step_loans(state, now)
        self._balancer.step(now)
        while self._planner.plan(DRAFT, now) or self._planner.plan(TARGET, now):
            state.work.wake = now  # what was freed may let the queue move
        banks = len(state.batches)
        progress.dispatch(state, now)
        if len(state.batches) < banks:  # an emptied batch gave its bank back
            state.work.wake = now
        if not state.jobs and not state.batches and len(state.table.unused) == len(state.table.live):
            self._count_blocks()
        return self.advance(now)

    def _count_blocks(self) -> None:
        stores = [store for kv in self.state.kv for store in kv.stores.values()]
        for blocks in stores + [worker.pool for worker in self.workers.values()]:
            leaked = blocks.size + blocks.overdue - blocks.available
            assert not leaked, f"{leaked} blocks leaked"

    def stats(self) -> Stats:
        state, stats = self.state, self.state.stats
        stats.running, stats.queued = state.table.count, len(state.jobs) - state.table.count
        for kv in state.kv:
            stores = [kv.stores[node] for node in {worker.node for worker in kv.workers.values()}]
            counters = state.stage_stats(kv.stage)
            counters.host_blocks = sum(store.size for store in stores)
            counters.host_blocks_used = counters.host_blocks - sum(store.available for store in stores)
        return stats
