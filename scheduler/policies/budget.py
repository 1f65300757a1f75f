"""Spending tokens where they will stand: how far to draft, and how much of each proposal to verify."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.policies.operating_point import OperatingPoint

STOPS = np.array([0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8])  # candidates for `min_confidence`


def likeliest(probabilities: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """How many tokens of each proposal give a round the most expected tokens a second.

    The round takes `seconds[n]` if it verifies n of them in all. Chances never rise along a proposal, so
    the likeliest n are a prefix of each.
    """
    flat = probabilities.ravel()
    order = np.argsort(-flat, kind="stable")[: len(seconds) - 1]
    expected = len(probabilities) + np.append(0.0, flat[order].cumsum())
    best = (expected / seconds).argmax()
    return np.bincount(order[:best] // probabilities.shape[1], minlength=len(probabilities)).astype(np.int32)


def worth(probabilities: np.ndarray, price: float) -> np.ndarray:
    """Of each proposal, in tokens, if verifying one token takes the time in which `price` are made."""
    return np.maximum(probabilities - price, 0).sum(axis=1)


def with_confidence(
    points: Sequence[OperatingPoint],
    sample: tuple[np.ndarray, np.ndarray],
    stops_early: bool,
    fixed_share: float,
) -> OperatingPoint:
    """The best depth and `min_confidence` for proposals like the sample, if only likely tokens are verified.

    `points` are those of depths 0, 1, ... when every token is drafted and verified. `fixed_share` is the part of a
    draft's step that is paid as long as any member goes on.
    """
    raw, probability = (values[:, : len(points) - 1] for values in sample)
    rate = max(point.tokens_per_s for point in points)
    # The pools' time for one request's round, and what each place of its proposal adds to that.
    seconds = np.array([(1 + point.accepted) / point.tokens_per_s for point in points])
    added = np.diff(np.array([point.request_s for point in points]), axis=0).clip(min=1e-12)
    draft_s, verify_s = np.diff(seconds).clip(min=0) * (added / added.sum(axis=1, keepdims=True)).T

    survival = probability.cumprod(axis=1)
    likely = np.logical_and.accumulate(survival >= rate * verify_s, axis=1)
    stops = STOPS if stops_early else STOPS[:1]
    drafted = raw.cumprod(axis=1) / raw >= stops[:, None, None]  # by stop, proposal and place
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
