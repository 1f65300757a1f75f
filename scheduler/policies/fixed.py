"""The baselines `paired` and `colocated`: a request stays on one pair of workers, and in one cohort."""

import numpy as np

from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.policies.homes import away_from, partner, target_of
from nebulasd.scheduler.policies.places import Place
from nebulasd.scheduler.policies.pooled import Policy
from nebulasd.scheduler.policies.view import Choice, View
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.workers import WorkerState

NEVER = 1e9  # seconds: a slack so long that no deadline applies


class FixedPolicy(Policy):
    def __init__(self) -> None:
        super().__init__()
        self._cohort = np.zeros(0, int)  # of each row

    def place(self, view: View, stage: int, rows: np.ndarray) -> np.ndarray:
        homes = super().place(view, stage, rows)
        if stage == TARGET:  # each request joins its pair's smallest cohort
            self._cohort = np.pad(self._cohort, (0, len(view.requests.live) - len(self._cohort)))
            known = np.where(view.requests.live, view.kv[TARGET].home, NONE)
            for row, home in zip(rows[homes != NONE], homes):
                self._cohort[row] = np.bincount(
                    self._cohort[known == home], minlength=_cohorts(view)
                ).argmin()
                known[row] = home
        return homes

    def best_place(self, view: View, stage: int, row: int, places: list[Place]) -> Place | None:
        if stage == DRAFT:
            places = [place for place in places if place.worker is partner(view, target_of(view, row))]
        else:
            places = [
                place for place in places if place.count < _cohorts(view) * _cohort_size(view, place.worker)
            ]
        return super().best_place(view, stage, row, places)

    def balances(self, view: View, stage: int) -> bool:
        return False

    def choose(self, view: View, worker: WorkerState, rows: np.ndarray) -> Choice | None:
        """Batch one cohort at a time. A cohort is drafted only once all its requests have been verified."""
        rows = view.own(worker, rows)
        if worker.stage == DRAFT:
            rows = rows[~np.isin(self._cohort[rows], self._cohort[away_from(view, worker)])]
        if not len(rows):
            return None
        oldest = rows[np.argmin(view.requests.ready_at[rows])]
        return self.fill(view, worker, view.isolate(worker, rows[self._cohort[rows] == self._cohort[oldest]]))

    def max_rows(self, view: View, worker: WorkerState) -> int:
        return worker.spec.max_rows

    def slack_s(self, view: View, worker: WorkerState) -> float:
        return NEVER if worker.stage == DRAFT else view.tuner.slack_s


def _cohorts(view: View) -> int:
    return view.settings.cohorts if view.settings.topology == "paired" else 1


def _cohort_size(view: View, target: WorkerState) -> int:
    """A pair drafts its cohort at once. Co-located workers also verify it at once."""
    draft = partner(view, target) or target
    if view.settings.topology == "paired":
        return draft.spec.max_rows
    return min(draft.spec.max_rows, target.spec.max_rows)
