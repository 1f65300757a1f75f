"""Which requests a lookup is asked about, and which of its hits (proposals) are taken.

A lookup runs in the engine while a target waits. So under `--depth auto` it has a time budget, which grows by
a share of the target's time and by half of what its hits save.
"""

from collections.abc import Callable

import numpy as np

from nebulasd.scheduler import trees
from nebulasd.scheduler.messages import LOOKED_UP, Proposals
from nebulasd.scheduler.policies.budget import worth
from nebulasd.scheduler.policies.confidence import kinds
from nebulasd.scheduler.policies.tuner import DepthTuner
from nebulasd.scheduler.proposing.lookup import Lookup
from nebulasd.scheduler.proposing.tenants import TenantLookups
from nebulasd.scheduler.tables.offers import Offer, confidence_matrix
from nebulasd.scheduler.tables.requests import RequestTable

CALL_S = 250e-6  # the assumed cost of one call, including the weighing of its hits
REQUEST_S = 30e-6  # the assumed cost of each request in a call
SEARCH_SHARE = 0.01  # the share of a target's time that lookups may take even if they save nothing
SAVINGS_S = 0.05  # the most unspent budget that is kept for later


class LookupCaller:
    def __init__(
        self, make: Callable[[], Lookup], requests: RequestTable, tuner: DepthTuner, auto: bool
    ) -> None:
        self.lookups = TenantLookups(make, requests)
        self._requests = requests
        self._tuner = tuner
        self._auto = auto
        self._credit_s = 0.0

    def depths(self, rows: np.ndarray, drafted: np.ndarray, batch_s: float) -> np.ndarray:
        """Return the most tokens to look up for each row of a starting target batch, and charge the budget.

        `drafted` is each row's draft depth, and `batch_s` is the batch's predicted time.
        """
        if not self._auto:
            return drafted
        depth = np.maximum(drafted, self._tuner.lookup_prices.depth)
        self._credit_s = min(self._credit_s + SEARCH_SHARE * batch_s, SAVINGS_S)
        if self._credit_s < 0:  # over budget: ask only about requests whose last hit paid for itself
            gain_s = self._requests.lookup_gain_s[rows] - REQUEST_S
            depth *= (gain_s > 0) & (gain_s.clip(min=0).sum() > CALL_S)
        if asked := np.count_nonzero(depth):
            self._credit_s -= CALL_S + REQUEST_S * asked
        return depth

    def ask(self, rows: np.ndarray) -> Offer:
        """Call the lookup right after a commit, and offer the hits that are worth taking."""
        requests = self._requests
        depth = np.minimum(requests.lookup_depth[rows], requests.limit[rows] - requests.length[rows] - 1)
        rows, proposals = self.lookups.propose(rows[depth > 0], depth[depth > 0])
        if not requests.tree_room:
            proposals = trees.trunks(proposals)
        hit = proposals.tokens.counts > 0
        if not len(rows):
            return Offer(rows, proposals, hit, LOOKED_UP)
        gain = np.zeros(len(rows))
        if np.count_nonzero(hit):
            gain = self._gain(rows, proposals)
            self._credit_s += self._tuner.lookup_prices.token_s * gain.sum() / 2
        requests.note_lookup(rows, self._tuner.lookup_prices.token_s * gain)
        if len(proposals.confidence):  # a weak hit displaces no drafter
            weak = hit & (gain <= 0) & (requests.depth[rows] > 0)
            if passed := int(weak.sum()):
                self._tuner.calibration.pass_over(passed)
                hit &= ~weak
        return Offer(rows, proposals, hit, LOOKED_UP)

    def _gain(self, rows: np.ndarray, proposals: Proposals) -> np.ndarray:
        """Return the expected tokens by which each hit beats the coming draft, or a draft head's proposal."""
        requests = self._requests
        tuner = self._tuner
        prices = tuner.lookup_prices
        proposals = trees.trunks(proposals)  # a hit is judged by its trunk
        kind = kinds(LOOKED_UP, requests.greedy[rows])
        gain = worth(
            tuner.calibration.chances(kind, confidence_matrix(proposals), proposals.tokens.counts),
            prices.verified_token,
        )
        if np.count_nonzero(requests.proposed[rows]):
            gain -= worth(tuner.chances(rows), prices.verified_token)
        else:
            gain -= prices.draft_worth * (requests.depth[rows] > 0)
        return gain.clip(min=0)
