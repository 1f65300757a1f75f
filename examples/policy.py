"""A scheduling rule: nebulasd simulate --policy examples.policy:ShortestFirst --length-spread 1"""

from typing import Any

import numpy as np

from nebulasd import Choice, Policy, View


class ShortestFirst(Policy):
    """Serves the requests nearest their token limit first, and verifies no token that is likely to be
    rejected.
    """

    def batch(self, view: View, worker: Any, rows: np.ndarray) -> Choice | None:
        rows = view.own(worker, rows)
        left = view.requests.limit[rows] - view.requests.length[rows]
        nearest = rows[np.argsort(left, kind="stable")[: worker.spec.max_rows]]
        return super().batch(view, worker, nearest)  # Algorithm 1, among those

    def cut(self, view: View, rows: np.ndarray, budget: int) -> np.ndarray:
        confidence = np.nan_to_num(view.requests.confidence[rows], nan=1)
        likely = (confidence.cumprod(axis=1) > 0.1).sum(axis=1)
        return np.minimum(likely, view.requests.proposed[rows])
