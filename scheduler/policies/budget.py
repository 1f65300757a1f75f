"""Spend tokens where they are likely to be accepted: how far to draft, and how much to verify.

Throughout, P[r, j] is the probability that proposal r is accepted up to and including position j.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.policies.operating_point import OperatingPoint

STOPS = np.array([0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8])  # candidates for `min_confidence`


def likeliest(probabilities: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return how many tokens of each proposal to verify, for the most expected tokens a second.

    `probabilities` is P, and the round takes `seconds[n]` if it verifies n proposed tokens in all. Each of
    the R requests gets a bonus token in any case, so the best n maximises

      (R + sum of the n largest entries of P) / seconds[n]

    P never rises along a proposal, so those n entries are a prefix of each proposal.
    """
    flat = probabilities.ravel()
    order = np.argsort(-flat, kind="stable")[: len(seconds) - 1]
    expected = len(probabilities) + np.append(0.0, flat[order].cumsum())
    best = (expected / seconds).argmax()
    return np.bincount(order[:best] // probabilities.shape[1], minlength=len(probabilities)).astype(np.int32)


def worth(probabilities: np.ndarray, price: float) -> np.ndarray:
    """Return each proposal's net gain in tokens: the sum over j of max(P[r, j] - price, 0).

    `price` is the number of tokens that a target generates in the time that verifying one more token takes.
    """
    return np.maximum(probabilities - price, 0).sum(axis=1)


def with_confidence(
    points: Sequence[OperatingPoint],
    sample: tuple[np.ndarray, np.ndarray],
    stops_early: bool,
    fixed_share: float,
) -> OperatingPoint:
    """Return the point with the best depth and `min_confidence`, if only likely tokens are verified.

    `points` are the operating points at depths 0, 1, ... when every token is drafted and verified. `sample`
    is the raw confidences c and the acceptance probabilities of synthetic proposals, each [proposal,
    position]. `fixed_share`, f, is the share of a draft step that is paid as long as any of the batch's B
    requests goes on. For a threshold s and a position j, with means taken over the sample:

      drafted[j]  = c[0] * ... * c[j - 1] >= s
      likely[j]   = P[i] >= best tokens/s * verify_s[i], for every i <= j
      g[j]        = mean(drafted[j])
      steps[j]    = f * (1 - (1 - g[j])^B) + (1 - f) * g[j]
      verified[j] = mean(drafted[j] and likely[j])

    So a token is likely if it yields more than its verification's time would, and steps[j] is the share of
    draft step j that is paid. At depth k, summing over j < k:

      accepted = sum(mean(P[j] * (drafted[j] and likely[j])))
      spent    = seconds[0] + sum(steps[j] * draft_s[j] + verified[j] * verify_s[j])

    The result has the s and k that maximise (1 + accepted) / spent.
    """
    raw, probability = (values[:, : len(points) - 1] for values in sample)
    rate = max(point.tokens_per_s for point in points)
    # seconds[k] is the worker pools' time for one round of one request at depth k. What a position adds to it
    # is split into draft_s and verify_s, in proportion to what the position adds to each stage's own time.
    seconds = np.array([(1 + point.accepted) / point.tokens_per_s for point in points])
    added = np.diff(np.array([point.request_s for point in points]), axis=0).clip(min=1e-12)
    draft_s, verify_s = np.diff(seconds).clip(min=0) * (added / added.sum(axis=1, keepdims=True)).T

    survival = probability.cumprod(axis=1)  # P
    likely = np.logical_and.accumulate(survival >= rate * verify_s, axis=1)
    stops = STOPS if stops_early else STOPS[:1]
    drafted = raw.cumprod(axis=1) / raw >= stops[:, None, None]  # [threshold, proposal, position]
    drafted_share = drafted.mean(axis=1)
    steps = fixed_share * (1 - (1 - drafted_share) ** points[-1].rows[0]) + (1 - fixed_share) * drafted_share
    verified = (drafted & likely).mean(axis=1)
    accepted = (drafted * (likely * survival)).mean(axis=1).cumsum(axis=1)
    spent = seconds[0] + (steps * draft_s + verified * verify_s).cumsum(axis=1)

    stop, place = np.unravel_index(((1 + accepted) / spent).argmax(), spent.shape)
    point = points[place + 1]
    return replace(
        point,
        round_s=point.round_s * spent[stop, place] / seconds[place + 1],
        tokens_per_s=(1 + accepted[stop, place]) / spent[stop, place],
        accepted=accepted[stop, place],
        verified=verified[stop, : place + 1].sum(),
        beside_s=point.beside_s * steps[stop, : place + 1].mean(),
        min_confidence=float(stops[stop]),
    )
