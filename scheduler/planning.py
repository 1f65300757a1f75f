"""The planning path (appendix F.1): admit, ask the policy for batches, reserve, and issue PREPARE."""

from itertools import count

import numpy as np

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS, BatchShape
from nebulasd.scheduler.messages import DRAFT, TARGET, Prepare
from nebulasd.scheduler.policies.view import Choice
from nebulasd.scheduler.proposing import path
from nebulasd.scheduler.records.stats import Record
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.accounts import fair_share
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.request_state import RequestState
from nebulasd.scheduler.tables.workers import Bank, Batch, WorkerState


class Planner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._ids = count()

    def admit(self, now: float) -> None:
        """In order of arrival, until the policy has one wait. The offers grow, so a full engine sees few."""
        state = self._state
        most = 1
        while state.requests.queue and len(rows := state.offer(most)):
            homes = state.policy.place(state.view, TARGET, rows).tolist()
            admitted = homes.index(NONE) if NONE in homes else len(rows)
            blocked = state.requests.state[rows[admitted]] if admitted < len(rows) else None
            state.requests.admit(rows, admitted, now)
            for row, home in zip(rows[:admitted].tolist(), homes):
                state.kv[TARGET].assign(row, state.view.workers[home])
            if blocked is None:
                most *= 2
            elif not self._preempt_for(blocked):
                return

    def _preempt_for(self, blocked: RequestState) -> bool:
        """Preempt one request of an account that runs more than its share. Returns whether there was one."""
        requests = self._state.requests
        # A request that has left keeps its blocks until its batches end, and those blocks may be enough.
        if not requests.accounts.are_several or self._state.kv[TARGET].pins[~requests.live].any():
            return False
        running = np.bincount(requests.account[requests.live], minlength=requests.account.max() + 1)
        its_own = np.count_nonzero(requests.live & (requests.account == blocked.request.account))
        is_over_its_share = running[requests.account] > its_own + 1
        rows = np.flatnonzero(requests.live & is_over_its_share & (requests.order > blocked.order))
        if len(rows):
            self._evict_youngest(TARGET, rows)
        return len(rows) > 0

    def plan(self, stage: int, now: float) -> bool:
        """Serve each free bank (appendix F.2), earliest worker first. True if a retry may do more."""
        state = self._state
        workers = [w for w in state.view.serving[stage] if w.prepared is None and None in w.banks]
        if not workers:
            return False
        waiting = state.requests.phase == stage
        for worker in sorted(workers, key=lambda worker: worker.available(now)):
            rows = waiting.nonzero()[0]
            if not len(rows):
                break
            if state.requests.accounts.are_several and len(rows) > worker.spec.max_rows:
                rows = self._fair_share(worker, rows)
            self._peek(worker, rows)
            choice = state.policy.batch(state.view, worker, rows)
            if choice is None:
                continue
            waiting[choice.members] = False  # they are spoken for, even if the batch is not frozen yet
            early = path.drafts_ahead(state, worker, choice.members)
            if now < choice.freeze_at and not early:
                state.actions.wake = min(state.actions.wake, choice.freeze_at)
            elif self._relieve(worker, choice.members):
                return True
            elif not self._prepare(worker, choice, now, early) and worker.idle:
                self._make_room(worker, int(choice.members[0]))
                return True
        return False

    def _fair_share(self, worker: WorkerState, rows: np.ndarray) -> np.ndarray:
        """The rows that a policy may choose among, when more wait than a batch holds."""
        requests, homes = self._state.requests, self._state.kv[worker.stage].home[rows]
        return rows[fair_share(requests.account[rows], homes, requests.ready_at[rows], worker.spec.max_rows)]

    def _peek(self, worker: WorkerState, rows: np.ndarray) -> None:
        """So that the policy's estimates know the cached prefixes of the new rows that have this home."""
        kv = self._state.kv[worker.stage]
        if kv.retain and len(new := rows[kv.resident_on[rows] == NONE]):
            kv.peek(worker, new[kv.home[new] == worker.id])

    def _prepare(self, worker: WorkerState, choice: Choice, now: float, early: bool) -> bool:
        """Line 9. The batch ends at the first member without room, so nothing overtakes a large one."""
        state = self._state
        kv = state.kv[worker.stage]
        fitted, copies, moved = kv.reserve(worker, choice.members)
        if not fitted:
            return False
        rows = choice.members[:fitted]
        scheduled_tokens = choice.grants[:fitted].tolist()
        shape = BatchShape(
            rows=fitted,
            tokens=sum(scheduled_tokens),
            context=sum(kv.held[rows].tolist()),
            steps=max(state.requests.asked[rows].tolist()) if worker.stage == DRAFT else 0,
            prefill=max(scheduled_tokens) > MAX_ROUND_TOKENS,
        )
        batch = Batch(
            id=next(self._ids),
            worker=worker,
            state=Bank.FILLING if len(copies) else Bank.READY,
            pinned=rows,
            rows=rows,
            scheduled_tokens=choice.grants[:fitted],
            shape=shape,
            ends=(now if early else choice.start) + worker.predict(shape),
            ahead=early,
            record=Record(worker=worker.id, stage=worker.stage, bank=worker.banks.index(None), prepared=now),
        )
        if len(copies):
            batch.record.fetched_bytes = int(copies[2::3].sum()) * worker.spec.cost.token_bytes
            state.actions.commands.append(Prepare(worker.id, batch.id, copies))
        worker.prepare(batch)
        state.requests.plan(rows, worker.stage, batch.id)
        state.batches[batch.id] = batch
        state.touched.add(batch.id)
        state.tally.stages[worker.stage].migrations += moved
        return True

    def _relieve(self, worker: WorkerState, rows: np.ndarray) -> bool:
        """If the members that live here have no room to grow, a younger request gives way at once."""
        if worker.pool.available >= 2 * len(rows):  # a round adds at most two blocks to each
            return False
        requests = self._state.requests
        kv = self._state.kv[worker.stage]
        rows = rows[kv.resident_on[rows] == worker.id]
        if np.maximum(kv.worst_case(rows) - kv.block_count[rows], 0).sum() <= worker.pool.available:
            return False
        younger = requests.live & (requests.order > requests.order[rows].min())
        rivals = np.flatnonzero(younger & (kv.resident_on == worker.id) & (kv.pins == 0))
        if len(rivals):
            self._evict_youngest(worker.stage, rivals)
        return len(rivals) > 0

    def _make_room(self, worker: WorkerState, row: int) -> None:
        """An idle worker cannot fit `row`. Drafting is optional, so on a draft it gives way itself."""
        holders = self._state.requests.live & (self._state.kv[worker.stage].resident_on == worker.id)
        self._evict_youngest(worker.stage, np.append(np.flatnonzero(holders & (worker.stage == TARGET)), row))

    def _evict_youngest(self, stage: int, rows: np.ndarray) -> None:
        """The youngest, so that the oldest request always advances."""
        requests = self._state.requests
        self._state.evacuate(stage, rows[np.lexsort((requests.id[rows], requests.order[rows]))[-1:]])
        self._state.tally.totals.preemptions += stage == TARGET
