"""The default policy under `retain`: a request keeps a home worker in each stage, unless moving pays."""

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import DRAFT, LOOKED_UP, TARGET
from nebulasd.scheduler.policies.algorithm1 import first
from nebulasd.scheduler.policies.places import Place
from nebulasd.scheduler.policies.pooled import NO_ROWS, Policy
from nebulasd.scheduler.policies.view import Choice, View
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.workers import WorkerState


def target_of(view: View, row: int) -> WorkerState:
    return view.workers[int(view.kv[TARGET].resident_on[row])]


def partner(view: View, target: WorkerState) -> WorkerState | None:
    return next((draft for draft in view.serving[DRAFT] if draft.spec.pair == target.spec.pair), None)


def away_from(view: View, draft: WorkerState) -> np.ndarray:
    """Return a mask of the rows whose home is this draft worker, and which have not yet come back to it.

    Rows that have just skipped the draft for a lookup's hit do not count. They wait for the draft, so that
    they are verified together with its batch.
    """
    requests = view.requests
    skipped = (requests.proposed > 0) & (requests.source[:, 0] == LOOKED_UP) & ~requests.running
    returning = requests.live & requests.uses_draft & (requests.depth > 0) & ~skipped
    return returning & (view.kv[DRAFT].home == draft.id) & (requests.phase != DRAFT)


def spare_drafts(view: View, row: int) -> list[int]:
    """Return the ids of the drafts on the row's node whose devices are otherwise idle, for drafting ahead."""
    others = view.requests.live.copy()
    used = {*view.kv[TARGET].home[others].tolist()}
    others[row] = False
    used.update(view.kv[DRAFT].home[others].tolist())
    node = target_of(view, row).node
    drafts = [draft for draft in view.serving[DRAFT] if draft.node == node and draft.id not in used]
    return [draft.id for draft in drafts if draft.sibling and draft.sibling.id not in used]


class HomesPolicy(Policy):
    def unplaced(self, view: View, rows: np.ndarray) -> np.ndarray:
        """Also mark co-located rows whose draft home is not beside their target, or on a spare device.

        A request's draft thus follows it to another target's device, and moves to a spare one to draft ahead.
        """
        new = super().unplaced(view, rows)
        if view.all_colocated and (draft := target_of(view, rows[0]).sibling):
            kv = view.kv[DRAFT]
            spare = spare_drafts(view, rows[0]) if view.tuner.point.ahead else []
            homes = spare or [draft.id]
            new |= (kv.node[rows] == draft.node) & (kv.home[rows, None] != homes).all(axis=1)
        return new

    def best_place(self, view: View, stage: int, row: int, places: list[Place]) -> Place | None:
        """With as many drafts as targets, prefer the target's partner, so a batch waits for one draft."""
        if (
            stage == DRAFT
            and view.all_colocated
            and view.tuner.point.ahead
            and (spare := spare_drafts(view, row))
        ):
            places = [place for place in places if place.worker.id in spare]
        elif stage == DRAFT:
            mate = partner(view, target_of(view, row))
            at_partner = [place for place in places if place.worker is mate]
            if view.kv[DRAFT].node[row] != NONE or (
                at_partner and len(view.serving[DRAFT]) == len(view.pools[TARGET])
            ):
                places = at_partner
        return super().best_place(view, stage, row, places)

    def balances(self, view: View, stage: int) -> bool:
        return super().balances(view, stage) and not (stage == DRAFT and view.all_colocated)

    def choose(self, view: View, worker: WorkerState, rows: np.ndarray) -> Choice | None:
        if worker.stage == DRAFT and view.tuner.drafts_all_at_once and away_from(view, worker).any():
            return None
        home_rows = view.isolate(worker, view.own(worker, rows))
        choice = self.fill(view, worker, home_rows)
        if not (choice and choice.full) and len(stolen := self._steal(view, worker, rows, choice)):
            return self.fill(view, worker, np.concatenate([home_rows, stolen]))
        return choice

    def _steal(self, view: View, worker: WorkerState, rows: np.ndarray, choice: Choice | None) -> np.ndarray:
        """Work stealing: return requests from other workers that may fill the empty rows of `choice`.

        A request must start here at least two slacks earlier than its home could start it. Its KV fetch must
        end before the batch could start anyway, unless the worker would idle. This worker becomes its home.
        """
        requests = view.requests
        kv = view.kv[worker.stage]
        pool = view.pools[worker.stage]
        splits_a_cohort = view.tuner.drafts_all_at_once or (worker.stage == DRAFT and view.all_colocated)
        if len(pool) == 1 or splits_a_cohort:
            return NO_ROWS
        start = choice.start if choice else worker.available(view.now)
        slack_s = view.tuner.slack_s
        due = np.zeros(1 + max(pool))  # by home: a request stolen from there must start before this
        due[list(pool)] = [other.available(view.now) - 2 * slack_s for other in pool.values()]
        away = rows[np.maximum(requests.ready_at[rows], start) < due[kv.home[rows]]]
        if not len(away) or (choice and requests.suspect[rows].any()):
            return NO_ROWS
        movable = (
            (kv.node[away] == worker.node) & (kv.pins[away] == 0) & kv.clean[away] & ~requests.suspect[away]
        )
        if worker.spec.states:  # a request must not have to recompute much after its latest snapshot
            movable &= kv.held[away] - view.resumable(worker.stage, away) < BLOCK
        away = away[movable & (requests.ready_at[away] <= start) if choice else movable]
        room = self.max_rows(view, worker) - (len(choice.members) if choice else 0)
        away = away[first(requests.ready_at[away], requests.order[away], room)]
        fetched = view.now + np.cumsum(worker.spec.cost.fetch_s(view.estimate(worker, away)[0]))
        in_time = fetched <= (start if choice or worker.computing else due[kv.home[away]])
        return away[in_time & (np.cumsum(view.worst_case(worker.stage, away)) <= worker.pool.available // 2)]
