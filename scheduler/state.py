"""All of the scheduler's state, and the few operations that change more than one of its tables."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from nebulasd.scheduler.cost import Network
from nebulasd.scheduler.messages import DRAFT, TARGET, Command, Updates
from nebulasd.scheduler.policies import make_policy
from nebulasd.scheduler.policies.tuner import DepthTuner
from nebulasd.scheduler.policies.view import View
from nebulasd.scheduler.proposing.looking_up import LookupCaller
from nebulasd.scheduler.proposing.lookup import Lookup
from nebulasd.scheduler.records.stats import Record, Tally
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.kv import KvLedger
from nebulasd.scheduler.tables.recurrent import RecurrentLedger
from nebulasd.scheduler.tables.request_state import RequestState
from nebulasd.scheduler.tables.requests import RequestTable
from nebulasd.scheduler.tables.workers import Batch, WorkerState


@dataclass
class Actions:
    """What the driver has to do."""

    commands: list[Command] = field(default_factory=list)
    updates: list[Updates] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    wake: float = math.inf  # plan again by then, even if nothing happens


class State:
    def __init__(
        self,
        settings: Settings,
        max_len: int,
        network: Network,
        lookup: Callable[[], Lookup] | None,
        switch_len: int | None,
        recurrent_stages: Collection[int],
    ) -> None:
        self.requests = RequestTable(max_len, settings.enable_prefix_caching, switch_len)
        kinds = {
            stage: RecurrentLedger if stage in recurrent_stages else KvLedger for stage in (DRAFT, TARGET)
        }
        self.kv = [kind(stage, self.requests, settings.retains) for stage, kind in kinds.items()]
        self.tuner = DepthTuner(
            settings, self.requests.view, self.kv[DRAFT].view, looks_up=lookup is not None
        )
        self.lookup: LookupCaller | None = None
        if lookup is not None:
            self.lookup = LookupCaller(lookup, self.requests, self.tuner, auto=settings.depth == "auto")
        self.policy = make_policy(settings)
        self.view = View(settings, network, self.tuner, self.kv)
        self.batches: dict[int, Batch] = {}
        self.touched: set[int] = set()  # prepared batches whose readiness may have changed
        self.unwritten: list[tuple[Batch, np.ndarray]] = []  # batches that have ended, and rows to export
        self.tally = Tally()
        self.actions = Actions()

    def workers_changed(self) -> None:
        self.view.refresh()
        self.tuner.invalidate()

    def offer(self, most: int) -> np.ndarray:
        """Call `RequestTable.offer`, and grow the KV ledgers to match the request table."""
        rows = self.requests.offer(most)
        for kv in self.kv:
            if len(kv.pins) < len(self.requests.live):
                kv.grow(len(self.requests.live), kv.view)
        return rows

    def touch(self, rows: np.ndarray) -> None:
        """Have the next dispatch check whether the batches that these rows are planned in are ready."""
        self.touched.update(self.requests.batch[rows].tolist())

    def skip_draft(self, rows: np.ndarray) -> None:
        self.touch(rows)
        self.requests.skip_draft(rows)

    def retire(self, row: int) -> RequestState:
        """Take a request off its row. The row's blocks are freed once no copy or batch can touch them."""
        self.touched.add(int(self.requests.batch[row]))
        request = self.requests.retire(row)
        self._recycle([row])
        return request

    def evacuate(self, stage: int, rows: np.ndarray) -> None:
        """Take live rows out of a stage. Their KV stays cached for now.

        On a draft they skip their pending draft step. On a target they are preempted, and queue again.
        """
        if stage == DRAFT:  # they are placed again when they are next drafted
            self.skip_draft(rows[self.requests.phase[rows] == DRAFT])
        for row in rows.tolist():
            if stage == DRAFT:
                self.kv[DRAFT].forget(row)
            else:
                self.requests.enqueue(self.retire(row))

    def vacate(self, worker: WorkerState) -> None:
        """Take every request off a worker whose banks are free."""
        kv = self.kv[worker.stage]
        lost = (kv.resident_on == worker.id) | (kv.home == worker.id)
        if not any(other.node == worker.node for other in kv.workers.values() if other is not worker):
            lost |= kv.node == worker.node
        rows = np.flatnonzero(lost & self.requests.live)
        # A row that was on its way here is still in a bank of the worker that it was leaving.
        staying = kv.pins[rows] > 0
        kv.stay(rows[staying])
        self.evacuate(worker.stage, rows[~staying])

    def finish(self, request: RequestState) -> None:
        """Remove a request for good, whether it has completed, failed or been cancelled."""
        self.requests.forget(request)
        if request.row != NONE:
            self.retire(request.row)
        if request.request.grammar or self.view.keeps_state:  # otherwise it never had a slot
            for worker in self.view.workers.values():
                if not worker.spec.states:  # such a slot is released with the KV, once no batch uses it
                    worker.slots.release(request.id)
        if self.lookup:
            self.lookup.lookups.finish(request)

    def fail(self, request: RequestState, error: str) -> None:
        """Finish a request, and send `error` to its client."""
        id = request.id
        ending = {id: dict(finish="error", error=error)}
        updates = Updates(ids=[id], counts=[0], drafted=[0], accepted=[0], sources=[b""], rare=ending)
        self.actions.updates.append(updates)
        self.finish(request)

    def unpin(self, stage: int, rows: np.ndarray) -> None:
        """Drop one pin from each row, and recycle the ended rows that nothing pins any more."""
        self.kv[stage].unpin(rows)
        self._recycle(rows[~self.requests.live[rows]].tolist())

    def _recycle(self, ended: list[int]) -> None:
        """Free the KV of ended rows, and make each row reusable unless a stage still pins it."""
        for row in ended:
            if self.kv[DRAFT].forget(row) & self.kv[TARGET].forget(row):
                self.requests.recycle(row)
