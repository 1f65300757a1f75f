"""The planning path (appendix F.1): admit, ask the policy for batches, reserve, and issue PREPARE."""

from itertools import count

import numpy as np

from nebulasd.scheduler.cost import BatchShape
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
        """Admit queued requests in order, until the policy makes one wait.

        The policy is offered 1, 2, 4, ... requests at a time, so that a full engine spends little on asking.
        """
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
        """Preempt a younger request whose account runs at least two more requests than `blocked`'s does.

        Return whether there was one.
        """
        requests = self._state.requests
        # A request that has left keeps its blocks until its batches end, and those blocks may be enough.
        if not requests.accounts.are_several or self._state.kv[TARGET].pins[~requests.live].any():
            return False
        running = np.bincount(requests.account[requests.live], minlength=requests.account.max() + 1)
        blocked_running = np.count_nonzero(requests.live & (requests.account == blocked.request.account))
        is_over_its_share = running[requests.account] > blocked_running + 1
        rows = np.flatnonzero(requests.live & is_over_its_share & (requests.order > blocked.order))
        if len(rows):
            self._evict_youngest(TARGET, rows)
        return len(rows) > 0

    def plan(self, stage: int, now: float) -> bool:
        """Try to prepare a batch on each worker with a free bank, earliest available first (appendix F.2).

        Return True if a request was evicted to free KV blocks, in which case the caller should plan again.
        """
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
            self._find_cached_prefixes(worker, rows)
            choice = state.policy.batch(state.view, worker, rows)
            if choice is None:
                continue
            waiting[choice.members] = False  # no other worker gets them, even if this batch is put off
            ahead = path.drafts_ahead(state, worker, choice.members)
            if now < choice.freeze_at and not ahead:
                state.actions.wake = min(state.actions.wake, choice.freeze_at)
            elif self._preempt_for_growth(worker, choice.members):
                return True
            elif not self._prepare(worker, choice, now, ahead) and worker.idle:
                self._free_blocks(worker, int(choice.members[0]))
                return True
        return False

    def _fair_share(self, worker: WorkerState, rows: np.ndarray) -> np.ndarray:
        """Return the rows that the policy may choose from when more are waiting than fit in a batch."""
        requests, homes = self._state.requests, self._state.kv[worker.stage].home[rows]
        return rows[fair_share(requests.account[rows], homes, requests.ready_at[rows], worker.spec.max_rows)]

    def _find_cached_prefixes(self, worker: WorkerState, rows: np.ndarray) -> None:
        """Look up the prefix cache for new rows whose home is `worker`, for the policy's estimates."""
        kv = self._state.kv[worker.stage]
        if kv.retain and len(new := rows[kv.resident_on[rows] == NONE]):
            kv.peek(worker, new[kv.home[new] == worker.id])

    def _prepare(self, worker: WorkerState, choice: Choice, now: float, ahead: bool) -> bool:
        """Reserve KV blocks and a bank for the chosen batch (Algorithm 1, line 9). Return False if none fits.

        The batch ends at the first request without room, so that small requests cannot starve a large one.
        PREPARE is sent only if there is KV to fetch.
        """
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
            prefill=max(scheduled_tokens) > state.view.round_tokens(worker),
        )
        batch = Batch(
            id=next(self._ids),
            worker=worker,
            state=Bank.FILLING if len(copies) else Bank.READY,
            pinned=rows,
            rows=rows,
            scheduled_tokens=choice.grants[:fitted],
            shape=shape,
            ends=(now if ahead else choice.start) + worker.predict(shape),
            ahead=ahead,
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

    def _preempt_for_growth(self, worker: WorkerState, rows: np.ndarray) -> bool:
        """Evict a younger request if the rows already on `worker` lack blocks for their next step.

        Return whether one was evicted.
        """
        if worker.pool.available >= 2 * len(rows):  # a round with a chain adds at most two blocks to each
            return False
        requests = self._state.requests
        kv = self._state.kv[worker.stage]
        rows = rows[kv.resident_on[rows] == worker.id]
        if np.maximum(kv.worst_case(rows) - kv.block_count[rows], 0).sum() <= worker.pool.available:
            return False
        younger = requests.live & (requests.order > requests.order[rows].min())
        victims = np.flatnonzero(younger & (kv.resident_on == worker.id) & (kv.pins == 0))
        if len(victims):
            self._evict_youngest(worker.stage, victims)
        return len(victims) > 0

    def _free_blocks(self, worker: WorkerState, row: int) -> None:
        """Free KV blocks on an idle worker that has no room for `row`.

        A target preempts the youngest of `row` and its resident requests. On a draft worker only `row` is
        evicted, since drafting is optional.
        """
        candidates = np.array([row])
        if worker.stage == TARGET:
            resident = self._state.requests.live & (self._state.kv[TARGET].resident_on == worker.id)
            candidates = np.append(np.flatnonzero(resident), row)
        self._evict_youngest(worker.stage, candidates)

    def _evict_youngest(self, stage: int, rows: np.ndarray) -> None:
        """Evict the youngest of `rows` from a stage, so that the oldest request always advances."""
        requests = self._state.requests
        self._state.evacuate(stage, rows[np.lexsort((requests.id[rows], requests.order[rows]))[-1:]])
        if stage == TARGET:
            self._state.tally.totals.preemptions += 1
