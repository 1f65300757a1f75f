"""The scheduler's interface. A driver (engine or simulator) reports events, then asks what to do next."""

from collections.abc import Callable, Collection

from nebulasd.scheduler import progress
from nebulasd.scheduler.cost import Network
from nebulasd.scheduler.loans import step_loans
from nebulasd.scheduler.messages import (
    DRAFT,
    TARGET,
    Done,
    Event,
    Exported,
    Fetched,
    Request,
    Shipped,
    Started,
)
from nebulasd.scheduler.planning import Planner
from nebulasd.scheduler.proposing.lookup import Lookup
from nebulasd.scheduler.records.stats import Record, Stats
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.shipping import Shipper
from nebulasd.scheduler.state import Actions, State
from nebulasd.scheduler.tables.blocks import Blocks
from nebulasd.scheduler.tables.workers import WorkerSpec, WorkerState


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        max_len: int,
        network: Network | None = None,
        lookup: Callable[[], Lookup] | None = None,
        switch_len: int | None = None,
        recurrent_stages: Collection[int] = (),
    ) -> None:
        """`lookup` makes an n-gram proposer, and is called for each tenant.

        `switch_len` is the length at which LongRoPE switches. A request that outgrows it is prefilled again.
        """
        self.state = State(settings, max_len, network or Network(), lookup, switch_len, recurrent_stages)
        self.max_len = max_len
        self.workers = self.state.view.workers
        self._planner = Planner(self.state)
        self._shipper = Shipper(self.state)

    def submit(self, request: Request) -> None:
        self.state.requests.submit(request)

    def cancel(self, id: int) -> None:
        if request := self.state.requests.by_id.get(id):
            self.state.finish(request)

    def join(self, spec: WorkerSpec) -> None:
        """Add a worker that has just started, and link it to its sibling if they share a device."""
        assert spec.id not in self.workers and (spec.stage == DRAFT or spec.max_len >= self.max_len)
        kv = self.state.kv[spec.stage]
        worker = self.workers[spec.id] = kv.workers[spec.id] = WorkerState(spec)
        for other in self.state.kv[1 - spec.stage].workers.values():
            if (other.spec.pair, other.node, other.spec.device) == (spec.pair, spec.node, spec.device):
                worker.sibling = other
                other.sibling = worker
        kv.reach = max(kv.reach, spec.reach)
        kv.stores.setdefault(spec.node, Blocks(spec.host_blocks))
        self.state.workers_changed()

    def drain(self, id: int) -> None:
        """Plan nothing more for this worker. It leaves `workers` once its banks are free."""
        self.workers[id].draining = True
        self.state.workers_changed()

    def lose(self, id: int, now: float) -> None:
        """Remove a worker. Its processes must be gone, so that none of its KV copies can still land."""
        state = self.state
        worker = self.workers[id]
        if not worker.draining:
            state.tally.totals.lost_workers += 1
        for batch in [batch for batch in worker.banks if batch]:
            progress.abandon(state, batch, now)
        state.vacate(worker)
        del self.workers[id], state.kv[worker.stage].workers[id]
        if worker.sibling and worker.sibling.sibling is worker:
            worker.sibling.sibling = None
        state.workers_changed()

    def handle(self, event: Event) -> None:
        if isinstance(event, Shipped):
            self._shipper.shipped(event)
            return
        batch = self.state.batches.get(event.batch)
        if batch is None:  # from a worker that has since been lost
            return
        match event:
            case Started():
                progress.started(self.state, batch, event)
            case Done():
                progress.done(self.state, batch, event)
            case Exported():
                progress.exported(self.state, batch, event)
            case Fetched():
                progress.fetched(self.state, batch, event)

    def advance(self, now: float) -> Actions:
        """Issue RUN for the prepared batches that are ready, and return all pending actions.

        Workers may be waiting for these commands, so a driver sends them before it calls `plan`.
        """
        progress.dispatch(self.state, now)
        actions = self.state.actions
        self.state.actions = Actions()
        return actions

    def write_back(self, now: float) -> None:
        """Start writing new KV back to the host. `plan` does this first, unless a driver already has."""
        progress.write_back(self.state, now)

    def plan(self, now: float) -> Actions:
        """Admit requests, form batches, and return the actions that follow.

        Call it after handling all pending events, so that it sees one snapshot (appendix F.1).
        """
        state = self.state
        requests = state.requests
        state.view.now = now
        self.write_back(now)
        for worker in [worker for worker in self.workers.values() if worker.draining and worker.idle]:
            self.lose(worker.id, now)
        self._planner.admit(now)
        state.tuner.update(state.view.serving, requests.count, now)
        requests.tree_room = state.tuner.tree_room
        step_loans(state, now)
        self._shipper.rebalance()
        while self._planner.plan(DRAFT, now) or self._planner.plan(TARGET, now):
            state.actions.wake = now  # what was freed may let the queue move
        banks = len(state.batches)
        progress.dispatch(state, now)
        if len(state.batches) < banks:  # an emptied batch gave its bank back
            state.actions.wake = now
        if not state.batches and not self._shipper.busy:
            self._check_idle()
        return self.advance(now)

    def _check_idle(self) -> None:
        """With no batch in flight, check for leaked blocks and for a user's policy that has stalled."""
        state = self.state
        if not state.requests.by_id:
            stores = [store for kv in state.kv for store in kv.stores.values()]
            for blocks in stores + [worker.pool for worker in self.workers.values()]:
                leaked = blocks.size + blocks.overdue - blocks.available
                assert not leaked, f"{leaked} blocks leaked"
        elif state.view.settings.policy and state.view.serving[TARGET] and state.actions.wake == float("inf"):
            raise ValueError(
                f"policy {state.view.settings.policy} leaves every worker idle while requests wait"
            )

    def open_records(self) -> list[Record]:
        """Return the records of the batches that still occupy a bank."""
        return [batch.record for batch in self.state.batches.values()]

    def stats(self) -> Stats:
        state = self.state
        stats = state.tally.read()
        stats.running = state.requests.count
        stats.queued = len(state.requests.by_id) - stats.running
        for kv, stage in zip(state.kv, state.tally.stages):
            stores = [kv.stores[node] for node in {worker.node for worker in kv.workers.values()}]
            stage.host_blocks = sum(store.size for store in stores)
            stage.host_blocks_used = stage.host_blocks - sum(store.available for store in stores)
        return stats
