"""The paper's policy: the default when KV leaves the device between rounds (`evict`), and the base class.

A row is a request's index in the tables, and its home is the worker that plans to run it in a stage. A place
is a worker's KV pool or a node's host store. To freeze a batch is to fix its requests and send PREPARE.
"""

import math

import numpy as np

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS
from nebulasd.scheduler.messages import DRAFT, LOOKED_UP, TARGET
from nebulasd.scheduler.policies.algorithm1 import Bounds, Candidates, reconstruct
from nebulasd.scheduler.policies.places import Place, even_out, survey, wanted
from nebulasd.scheduler.policies.view import Choice, View
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.workers import Batch, WorkerState

NO_ROWS = np.empty(0, int)


class Policy:
    """The scheduler calls the first five methods. A subclass overrides those that it wants to change."""

    def __init__(self) -> None:
        self._balance_at = [0.0, 0.0]
        self._asleep: dict[int, tuple[Batch, float]] = {}  # by worker id: (running batch, no planning until)

    def place(self, view: View, stage: int, rows: np.ndarray) -> np.ndarray:
        """Return a home (a worker's id) for each row, or NONE.

        For TARGET, the rows are the front of the queue, and the first NONE makes the rest wait. For DRAFT,
        they are the requests of one target batch that are to be drafted next, and NONE changes nothing.
        """
        homes = np.full(len(rows), NONE)
        new = np.arange(len(rows)) if stage == TARGET else self.unplaced(view, rows).nonzero()[0]
        if len(new):
            places = survey(view, stage)
            for i, blocks in zip(new.tolist(), wanted(view, rows[new]).tolist()):
                roomy = [place for place in places if place.holds(blocks)]
                if best := self.best_place(view, stage, int(rows[i]), roomy):
                    homes[i] = best.take(blocks)
                elif stage == TARGET:
                    break
        return homes

    def rebalance(self, view: View, stage: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows to move, which must already have a place in the stage, and a new home for each."""
        if view.now < self._balance_at[stage]:
            return NO_ROWS, NO_ROWS
        self._balance_at[stage] = view.now + 2 * view.tuner.point.round_s
        if not self.balances(view, stage):
            return NO_ROWS, NO_ROWS
        places = sorted(survey(view, stage), key=Place.pressure)
        idle = places[: len(places) // 2]
        moves = [even_out(view, stage, busy, other) for other, busy in zip(idle, reversed(places))]
        homes = np.array([place.worker.id for place in idle], int).repeat([len(rows) for rows in moves])
        return np.concatenate([NO_ROWS, *moves]), homes

    def batch(self, view: View, worker: WorkerState, rows: np.ndarray) -> Choice | None:
        """Choose the next batch of a worker that has room for one, from the rows that wait for its stage."""
        running, until = self._asleep.get(worker.id, (None, 0.0))
        if view.now < until and running is worker.computing:
            return Choice(NO_ROWS, NO_ROWS, freeze_at=until)
        choice = self.choose(view, worker, rows)
        if choice is None or choice.full:
            return choice
        # Two small batches on one device would chase each other for ever, and never merge.
        if worker.sibling and worker.sibling.prepared:
            return choice._replace(freeze_at=math.inf)
        if worker.stage == TARGET and _outruns_a_draft(view, choice.members):
            return choice._replace(freeze_at=math.inf)
        if view.settings.retains and worker.computing:
            self._asleep[worker.id] = (worker.computing, min(choice.freeze_at, worker.computing.ends))
        return choice

    def depths(self, view: View, rows: np.ndarray) -> np.ndarray:
        """Return the most tokens to propose next, for each request of a target batch that starts now."""
        return view.tuner.depths(rows, view.now)

    def cut(self, view: View, rows: np.ndarray, budget: int) -> np.ndarray:
        """Return how many tokens of each proposal to verify, given the `budget` that other tokens leave."""
        proposed = view.requests.proposed[rows]
        if view.settings.depth != "auto" or not np.count_nonzero(proposed):
            return proposed
        return view.tuner.cut(view.workers[view.kv[TARGET].resident_on.item(rows[0])], rows, budget)

    def balances(self, view: View, stage: int) -> bool:
        return len(view.pools[stage] if view.settings.retains else view.stores[stage]) > 1

    def unplaced(self, view: View, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that need a home in the draft stage."""
        kv = view.kv[DRAFT]
        new = kv.node[rows] == NONE
        return new & (kv.host_node[rows] == NONE) & (kv.pins[rows] == 0) if np.count_nonzero(new) else new

    def best_place(self, view: View, stage: int, row: int, places: list[Place]) -> Place | None:
        """Return the place that is least loaded once the row has joined. All `places` have room for it."""
        return min(places, key=lambda place: place.pressure(1), default=None)

    def choose(self, view: View, worker: WorkerState, rows: np.ndarray) -> Choice | None:
        return self.fill(view, worker, view.isolate(worker, view.own(worker, rows)))

    def fill(self, view: View, worker: WorkerState, rows: np.ndarray) -> Choice | None:
        """Form a batch by Algorithm 1. One that is not full is frozen as late as preparing it allows."""
        if not len(rows):
            return None
        requests = view.requests
        fetch, tokens = view.estimate(worker, rows)
        fetch_s = worker.spec.cost.fetch_s(fetch)
        running = requests.running[rows]
        ready = requests.ready_at[rows]
        np.maximum(ready, view.now, out=ready, where=running)
        bounds = Bounds(
            now=view.now,
            available=worker.available(view.now),
            rows=self.max_rows(view, worker),
            tokens=worker.spec.max_tokens,
            interval_s=view.tuner.interval_s(worker.stage),
            slack_s=self.slack_s(view, worker),
            round_tokens=view.round_tokens(worker),
        )
        chosen, scheduled_tokens, start = reconstruct(
            Candidates(~running, ready, fetch_s, tokens, requests.order[rows]), bounds
        )
        if len(chosen) == bounds.rows or scheduled_tokens.sum() > bounds.tokens - MAX_ROUND_TOKENS:
            return Choice(rows[chosen], scheduled_tokens, start, freeze_at=-math.inf, full=True)
        lead_s = 1e-3 + 0.05 * view.tuner.point.round_s  # for PREPARE's own trip, and errors of prediction
        freeze_at = start - 1.1 * float(fetch_s[chosen].sum()) - lead_s
        return Choice(rows[chosen], scheduled_tokens, start, freeze_at)

    def max_rows(self, view: View, worker: WorkerState) -> int:
        """Return B_max: the user's limit, or else a share that keeps every worker of both stages busy."""
        settings = view.settings
        point = view.tuner.point
        homes_divide = settings.retains and point.split == 1
        if homes_divide or (settings.max_draft_batch, settings.max_target_batch)[worker.stage]:
            return worker.spec.max_rows
        return min(worker.spec.max_rows, point.rows[worker.stage])

    def slack_s(self, view: View, worker: WorkerState) -> float:
        return view.tuner.slack_s


def _outruns_a_draft(view: View, rows: np.ndarray) -> bool:
    """Whether a target batch should wait, because it holds lookup hits whose cohort is about to be drafted.

    A hit is ready at once, and would be verified alone. The rest of its cohort can join the batch once their
    draft has started.
    """
    requests = view.requests
    hits = rows[requests.source[rows, 0] == LOOKED_UP]
    if not len(hits):
        return False
    hits = hits[requests.uses_draft[hits] & ~requests.running[hits]]
    homes = {*view.kv[DRAFT].home[hits].tolist()}
    for draft in view.serving[DRAFT]:
        batch = draft.prepared
        if batch and not draft.computing:
            # A batch that was planned before the hits came still lists them. A later one is about to start.
            left_it = not {*hits.tolist()}.isdisjoint(batch.pinned.tolist())
            if left_it or (draft.id in homes and not np.count_nonzero(requests.running[batch.pinned])):
                return True
    return False
