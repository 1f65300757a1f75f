"""Learns a worker's cost model online, from the times of the batches that it runs.

The `Cost` that a worker timed at start-up is only a first guess. A Kalman filter tracks the logarithm of the
error of each time in it. So an unexpected time at a batch size that has seldom run corrects that size and its
neighbours, while one at a familiar size means that the whole machine has changed speed.
"""

import math
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.cost import BatchShape, Cost

# Standard deviations, as shares of a time.
START_UP = 0.2  # of each number that a worker reports
DRIFT = 0.02  # of the machine's speed, from one batch to the next
JITTER = 0.1  # of a single batch
CORRELATION_RATIO = 2.0  # the errors of two batch sizes in this ratio have a correlation of 1/e
MEMORY = 2000  # batches over which evidence decays to 1/e, so a size that seemed expensive is tried again
MAX_SURPRISE = 0.5  # the bound on log(observed / expected), so that one stall changes little
QUIET_S = 0.08  # to save engine time, unsurprising batches update the filter once per this much batch time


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
        """Update `cost` from one batch's time, by one step of an extended Kalman filter.

        With x the log errors, P their covariance, and h the share of the expected time that each number
        gives:

          P = (1 - 2 / MEMORY) P + growth
          K = P h / (h' P h + JITTER^2)
          P = P - K h' P
          x = x + K log(seconds / expected) + (h' x - x) / MEMORY

        The last term slowly pulls every error towards that of the sizes now running.
        """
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
        curve[-1] = max(curve[-2:])  # the last segment is extrapolated, so it must not fall
        self.cost = replace(cost, seconds=tuple(curve), context_s=context_s, catch_up_s=catch_up_s)
