"""The planning path (appendix F.1): for each free bank, rebuild a batch and issue PREPARE."""

from itertools import count

import numpy as np

from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, TARGET, Prepare
from nebulasd.scheduler.placement import in_step
from nebulasd.scheduler.reconstruct import SHORT, Bounds, Candidates, Choice, first, reconstruct
from nebulasd.scheduler.state import State
from nebulasd.scheduler.stats import Record
from nebulasd.scheduler.table import NONE
from nebulasd.scheduler.workers import Bank, Batch, Worker

NEVER = 1e9  # seconds: a slack that binds nothing


class Planner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._ids = count()

    def plan(self, stage: int, now: float) -> bool:
        """Serve the stage's opportunities, earliest worker first. True if a retry may do more."""
        state, kv = self._state, self._state.kv[stage]
        workers = [worker for worker in kv.workers.values() if worker.can_prepare]
        if not workers:
            return False
        rows = (state.table.waiting == stage).nonzero()[0]
        members = rows[:0]
        for worker in sorted(workers, key=lambda worker: worker.available(now)):
            if len(rows) == len(members):
                break
            if len(members):  # they are spoken for
                rows, members = np.delete(rows, rows.searchsorted(members)), rows[:0]
            if worker.computing and now < worker.asleep_until:
                state.work.wake = min(state.work.wake, worker.asleep_until)
                continue
            eligible = self._eligible(worker, rows)
            choice, freeze_at = self._choose(worker, eligible, now) if len(eligible) else (None, np.inf)
            if freeze_at > -np.inf and len(guests := self._guests(worker, rows, choice, now)):
                eligible = np.concatenate([eligible, guests])
                choice, freeze_at = self._choose(worker, eligible, now)
            if choice is None:
                continue
            members = eligible[choice.members]
            if freeze_at > -np.inf and worker.sibling and worker.sibling.prepared:
                pass  # two small batches on one device would chase each other for ever, and never merge
            elif now < freeze_at:
                state.work.wake = min(state.work.wake, freeze_at)
                if state.retain and worker.computing:
                    worker.asleep_until = min(freeze_at, worker.computing.ends)
            elif self._relieve(worker, members):
                return True
            elif not self._prepare(worker, members, choice, now) and worker.idle:
                self._make_room(worker, int(members[0]))
                return True
        return False

    def _eligible(self, worker: Worker, rows: np.ndarray) -> np.ndarray:
        """Line 1 of Algorithm 1."""
        state, kv, table = self._state, self._state.kv[worker.stage], self._state.table
        home = kv.home[rows]
        own = rows[home == worker.id if state.retain else (home == worker.id) | (home == NONE)]
        own = own[(kv.node[own] == worker.node) & ((kv.site[own] == worker.id) | (kv.pins[own] == 0))]
        if not state.pooled or state.policy.gathers:
            own = own[self._cohort(worker, own)]
        if worker.stage == TARGET and np.count_nonzero(suspect := table.suspect[own]):
            oldest = int(np.argmin(table.ready[own]))
            return own[[oldest]] if suspect[oldest] else own[~suspect]
        return own

    def _cohort(self, worker: Worker, rows: np.ndarray) -> np.ndarray:
        """One cohort a batch, drafted only when all of it has come back. A pooled worker has one cohort."""
        table, kv = self._state.table, self._state.kv[DRAFT]
        cohort = table.cohort[rows]
        whole = np.ones(len(rows), bool)
        if worker.stage == DRAFT:
            away = table.live & (kv.home == worker.id) & (table.depth > 0) & (table.waiting != DRAFT)
            whole = ~np.isin(cohort, table.cohort[away])
        if not whole.any():
            return whole
        return cohort == cohort[whole][np.argmin(table.ready[rows[whole]])]

    def _guests(self, worker: Worker, rows: np.ndarray, own: Choice | None, now: float) -> np.ndarray:
        """Under `retain`, requests from other homes that may fill a batch's empty rows.

        A guest must start here two slacks sooner than its home could start it, and its fetch must end
        before the batch could start anyway, unless the worker would idle. This becomes its home.
        """
        state, kv, table = self._state, self._state.kv[worker.stage], self._state.table
        if not (state.pooled and state.retain) or len(kv.workers) == 1:
            return rows[:0]
        if state.policy.gathers or (worker.stage == DRAFT and in_step(state)):  # it would split a cohort
            return rows[:0]
        start = own.start if own else worker.available(now)
        due = np.zeros(1 + max(kv.workers))
        due[list(kv.workers)] = [
            other.available(now) - 2 * state.policy.slack_s for other in kv.workers.values()
        ]
        away = rows[np.maximum(table.ready[rows], start) < due[kv.home[rows]]]
        if not len(away) or (own and table.suspect[rows].any()):
            return rows[:0]
        movable = (
            (kv.node[away] == worker.node) & (kv.pins[away] == 0) & kv.clean[away] & ~table.suspect[away]
        )
        away = away[movable & (table.ready[away] <= start) if own else movable]
        room = state.policy.max_rows(worker) - (len(own.members) if own else 0)
        away = away[first(table.ready[away], table.order[away], room)]
        fetched = now + np.cumsum(worker.spec.cost.fetch_s(kv.estimate(worker, away)[0]))
        in_time = fetched <= (start if own or worker.computing else due[kv.home[away]])
        return away[in_time & (np.cumsum(kv.worst_case(away)) <= worker.pool.available // 2)]

    def _choose(self, worker: Worker, rows: np.ndarray, now: float) -> tuple[Choice, float]:
        """The batch, and when to freeze it: -inf if it is full, else as late as preparing it allows."""
        state, table, policy = self._state, self._state.table, self._state.policy
        if state.retain:
            state.kv[worker.stage].peek(worker, rows)
        fetch, tokens = state.kv[worker.stage].estimate(worker, rows)
        running, ready = table.running[rows], table.ready[rows]
        np.maximum(ready, now, out=ready, where=running)
        fetch_s = worker.spec.cost.fetch_s(fetch)
        slack_s = policy.slack_s if state.pooled or worker.stage == TARGET else NEVER
        limits = policy.max_rows(worker), worker.spec.max_tokens
        bounds = Bounds(now, worker.available(now), *limits, policy.interval_s(worker.stage), slack_s)
        choice = reconstruct(Candidates(~running, ready, fetch_s, tokens, table.order[rows]), bounds)
        if len(choice.members) == bounds.rows or choice.grants.sum() > bounds.tokens - SHORT:
            return choice, -np.inf
        lead_s = 1e-3 + 0.05 * policy.point.round_s  # for PREPARE's own trip, and errors of prediction
        return choice, choice.start - 1.1 * float(fetch_s[choice.members].sum()) - lead_s

    def _prepare(self, worker: Worker, rows: np.ndarray, choice: Choice, now: float) -> bool:
        """Line 9. The batch ends at the first member without room, so nothing overtakes a large one."""
        state, table, kv = self._state, self._state.table, self._state.kv[worker.stage]
        fitted, copies, moved = kv.reserve(worker, rows)
        if not fitted:
            return False
        rows, grants = rows[:fitted], choice.grants[:fitted]
        steps = int(table.depth[rows].max()) if worker.stage == DRAFT else 0
        tokens = grants.tolist()
        work = BatchShape(fitted, sum(tokens), sum(kv.held[rows].tolist()), steps, max(tokens) > SHORT)
        ends = choice.start + worker.predict(work)
        record = Record(worker.id, worker.stage, worker.banks.index(None), now)
        batch = Batch(next(self._ids), worker, Bank.READY, rows, grants, record, ends)
        if len(copies):
            batch.state = Bank.FILLING
            record.fetched_bytes = int(copies[2::3].sum()) * worker.spec.cost.token_bytes
            state.work.commands.append(Prepare(worker.id, batch.id, copies))
        worker.banks[record.bank] = worker.prepared = state.batches[batch.id] = batch
        worker.asleep_until = 0.0
        table.waiting[rows], table.planned[rows] = NONE, batch.id
        state.stage_stats(worker.stage).migrations += moved
        state.touched.add(batch.id)
        return True

    def _relieve(self, worker: Worker, rows: np.ndarray) -> bool:
        """If the members that live here have no room to grow, a younger request gives way at once."""
        table, kv = self._state.table, self._state.kv[worker.stage]
        if worker.pool.available >= 2 * len(rows):  # a round adds at most two blocks to each
            return False
        rows = rows[kv.site[rows] == worker.id]
        if np.maximum(kv.worst_case(rows) - kv.block_count[rows], 0).sum() <= worker.pool.available:
            return False
        rivals = (
            table.live & (kv.site == worker.id) & (kv.pins == 0) & (table.order > table.order[rows].min())
        )
        if rivals.any():
            self._evict_youngest(worker, np.flatnonzero(rivals))
        return bool(rivals.any())

    def _make_room(self, worker: Worker, row: int) -> None:
        """An idle worker cannot fit `row`. Drafting is optional, so on a draft it gives way itself."""
        holders = self._state.table.live & (self._state.kv[worker.stage].site == worker.id)
        self._evict_youngest(worker, np.append(np.flatnonzero(holders & (worker.stage == TARGET)), row))

    def _evict_youngest(self, worker: Worker, rows: np.ndarray) -> None:
        """The youngest, so that the oldest request always advances."""
        self._state.evacuate(worker.stage, rows[[np.argmax(self._state.table.order[rows])]])
        self._state.stats.preemptions += worker.stage == TARGET
