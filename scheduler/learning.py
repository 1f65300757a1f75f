"""Learning a worker's cost from the batches that it runs.

What it timed at start-up is only a first guess. A Kalman filter tracks, for each number in that `Cost`, the
logarithm of its error. So a surprise at a size that has seldom run corrects that size and its neighbours,
while one at a familiar size means that the whole machine has changed speed.
"""

import math
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.cost import BatchShape, Cost

# Standard deviations, as shares of a time.
START_UP = 0.2  # of each number that a worker reports
DRIFT = 0.02  # of the machine's speed, from one batch to the next
JITTER = 0.1  # of a single batch
CORRELATION_RATIO = 2.0  # the ratio of two sizes whose errors have 1/e in common
MEMORY = 2000  # batches in which what is known of a size fades to 1/e, so that a dear one is tried again
MAX_SURPRISE = 0.5  # as a logarithm, so that one stall moves little
QUIET_S = 0.08  # batches that bring no surprise get the engine's time only once in this much of theirs


class Learner:
    def __init__(self, first: Cost) -> None:
        self.cost = first
        self._unused_s = 0.0
        self._first = np.array([*first.seconds, first.context_s, first.catch_up_s])
        self._errors = np.zeros(len(self._first))
        sizes = np.log(first.tokens) / math.log(CORRELATION_RATIO)
        prior = np.eye(len(self._first))
        prior[:-2, :-2] = np.exp(-np.abs(sizes[:, None] - sizes))
        self._covariance = START_UP**2 * prior
        self._growth = DRIFT**2 + 2 / MEMORY * self._covariance

    def observe(self, work: BatchShape, seconds: float) -> None:
        cost = self.cost
        expected = cost.batch_s(work)
        if seconds <= 0 or expected <= 0:  # simulated prefills can be free
            return
        surprise = min(max(math.log(seconds / expected), -MAX_SURPRISE), MAX_SURPRISE)
        self._unused_s += seconds
        if abs(surprise) < JITTER / 2 and self._unused_s < QUIET_S:
            return
        self._unused_s = 0.0
        forwards, tokens, further = cost.terms(work)
        point, part = cost.locate(tokens)
        shares = np.zeros(len(self._errors))  # of the expected time, for each number
        shares[point] = forwards * (1 - part) * cost.seconds[point] / expected
        shares[point + 1] = forwards * part * cost.seconds[point + 1] / expected
        shares[-2] = forwards * work.context * cost.context_s / expected
        shares[-1] = further * cost.catch_up_s / expected

        covariance = (1 - 2 / MEMORY) * self._covariance + self._growth
        moves = covariance @ shares
        gains = moves / (moves @ shares + JITTER**2)
        self._covariance = covariance - gains[:, None] * moves
        self._errors += gains * surprise + (self._errors @ shares - self._errors) / MEMORY

        *curve, context_s, catch_up_s = (self._first * np.exp(self._errors)).tolist()
        curve[-1] = max(curve[-2:])  # it is extended past its end
        self.cost = replace(cost, seconds=tuple(curve), context_s=context_s, catch_up_s=catch_up_s)
