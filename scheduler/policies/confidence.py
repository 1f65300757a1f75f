"""Calibration: maps a proposer's raw confidence in a token to its observed acceptance probability."""

import numpy as np

from nebulasd.scheduler.messages import LOOKED_UP, MAX_DEPTH

# Raw confidences are counted in bins. NaN sorts after infinity, so the last bin is "unknown".
EDGES = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, np.inf], np.float32)
CENTRES = np.array([0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.925, 0.97, 0.995, 0.75])
BINS = len(CENTRES)
DRAFTS, HITS = slice(0, 2), slice(2, 4)  # the kinds from a drafter, and from a lookup; see `kinds`
# The offset of the kinds for a tree's branches. They are counted apart, since they are far less confident
# than a trunk and would skew `sample`.
BRANCH = 4
KINDS = 8
MEMORY = 2000  # after this many more tokens of its kind, an observation's weight is 1/e
PRIOR_WEIGHT = 8  # the weight of each bin's prior, in tokens
PLACES = np.arange(MAX_DEPTH)  # the positions in a proposal
# 128 synthetic proposals, as [proposal, position]. Each position has the same quantiles, in another order.
QUANTILES = np.random.default_rng(0).permuted(np.tile((np.arange(128) + 0.5) / 128, (MAX_DEPTH, 1)), axis=1).T


def kinds(source: np.ndarray | int, greedy: np.ndarray) -> np.ndarray:
    """Return each proposal's kind, given the source of its first token.

    0 and 1 are a drafter's for a sampled and a greedy request. 2 and 3 are a lookup's, in the same order.
    """
    return 2 * (source == LOOKED_UP) + greedy.astype(int)


class Calibration:
    """Histogram binning: decayed counts of tried and accepted tokens, for each kind and confidence bin."""

    def __init__(self) -> None:
        self._tried = np.zeros((KINDS, BINS))
        self._accepted = np.zeros((KINDS, BINS))
        self._probabilities = np.tile(CENTRES, (KINDS, 1))
        self._stale = False

    def observe(
        self, kind: np.ndarray, confidence: np.ndarray, tried: np.ndarray, accepted: np.ndarray
    ) -> None:
        """Count the positions that the mask `tried` marks. A proposal's first `accepted` were accepted."""
        sequence, place = tried.nonzero()
        cells = kind[sequence] * BINS + EDGES.searchsorted(confidence[sequence, place])
        counts = np.bincount(cells, minlength=KINDS * BINS).reshape(KINDS, BINS)
        agreed = np.bincount(cells, place < accepted[sequence], KINDS * BINS).reshape(KINDS, BINS)
        fade = np.exp(counts.sum(axis=1, keepdims=True) / -MEMORY)
        self._tried = fade * self._tried + counts
        self._accepted = fade * self._accepted + agreed
        self._stale = True

    def pass_over(self, hits: int) -> None:
        """Decay the lookup's counts for hits that went untried, or a bad start would rule it out for good."""
        for counts in (self._tried, self._accepted):
            counts[HITS] *= np.exp(-hits / MEMORY)
        self._stale = True

    def _bin_probabilities(self) -> np.ndarray:
        """Return [kind, bin]: the acceptance probability of a token, if those before it were accepted.

        A bin with little evidence falls back on its raw confidence, scaled by the error of its whole kind:

          error       = (sum(accepted) + 2) / (sum(tried * centre) + 2)
          prior       = min(error * centre, the largest centre)
          probability = (accepted + PRIOR_WEIGHT * prior) / (tried + PRIOR_WEIGHT)
        """
        if self._stale:
            error = (self._accepted.sum(axis=1) + 2) / (self._tried @ CENTRES + 2)
            prior = np.minimum(error[:, None] * CENTRES, CENTRES.max())
            self._probabilities = (self._accepted + PRIOR_WEIGHT * prior) / (self._tried + PRIOR_WEIGHT)
            self._stale = False
        return self._probabilities

    def each(self, kind: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        """Return each token's acceptance probability, given that its parent is accepted."""
        return self._bin_probabilities()[kind[:, None], EDGES.searchsorted(confidence)]

    def chances(
        self, kind: np.ndarray, confidence: np.ndarray, lengths: np.ndarray, forced: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the probability that each proposal is accepted up to each position; 0 past its length."""
        width = lengths.max(initial=0)
        each = self.each(kind, confidence[:, :width])
        if forced is not None:
            each[forced[:, :width]] = 1
        return (each * (PLACES[:width] < lengths[:, None])).cumprod(axis=1)

    def sample(self, acceptance: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw confidences and acceptance probabilities of synthetic proposals like the drafter's.

        Tokens are drawn from the observed bins, and their probabilities are rescaled to a mean of
        `acceptance`. An unknown confidence is given as 1, so it never stops a draft.
        """
        shares = self._tried[DRAFTS].flatten()
        shares[-1] += PRIOR_WEIGHT
        cells = shares.cumsum().searchsorted(QUANTILES * shares.sum())
        probability = self._bin_probabilities()[DRAFTS].ravel()[cells]
        raw = np.where(cells % BINS == BINS - 1, 1.0, CENTRES[cells % BINS])
        mean = probability.mean()
        if acceptance < mean:
            return raw, probability * (acceptance / mean)
        return raw, 1 - (1 - probability) * ((1 - acceptance) / (1 - mean))
