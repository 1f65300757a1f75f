"""Probes: plain decoding shows no acceptance rate, so a little time goes to drafting for one request."""

import math

import numpy as np

from nebulasd.scheduler.cost import BatchShape, Cost
from nebulasd.scheduler.policies.tuning import TUNING


class Probes:
    def __init__(self) -> None:
        self._credit_s = 0.0
        self._saved_at = math.inf

    def save(self, round_s: float, now: float) -> None:
        """Set aside a share of the time since the last batch. An idle spell counts as two rounds."""
        self._credit_s += TUNING.probe_share * min(max(now - self._saved_at, 0), 2 * round_s)
        self._saved_at = now

    def choose(self, backlog: np.ndarray, drafter: Cost, context: int, waits_s: float) -> int | None:
        """Return the index of the request that is cheapest to draft, if enough time has been saved for it.

        `backlog` is the tokens that the draft would have to prefill for each request of a target batch. A
        probe costs its draft batch and `waits_s`.
        """
        cheapest = int(backlog.argmin())
        shape = BatchShape(1, max(int(backlog[cheapest]), 1), context, TUNING.probe_depth)
        cost_s = drafter.batch_s(shape) + waits_s
        if self._credit_s < cost_s:
            return None
        self._credit_s -= cost_s
        return cheapest
