"""The cost model that best reproduces some timed batches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.cost import BatchShape, Cost


def fit_cost(
    works: Sequence[BatchShape],
    seconds: Sequence[float],
    token_bytes: int,
    rates: Sequence[float],
    one_pass: bool = False,
    recurrent: bool = False,
) -> Cost:
    """Fit a `Cost` by least squares on relative errors. `rates` are the KV copy rates, in and out.

    `Cost.batch_s` is linear in the rises between the curve's points and in its slopes, so evaluating it
    at unit vectors gives the design matrix. No term may be negative: more work never takes less time. Only a
    `recurrent` model has a time for each sequence.
    """
    widest = [work.tokens + work.rows * (work.steps - 1) if one_pass else work.rows for work in works]
    points = _points([rows if work.steps else work.tokens for work, rows in zip(works, widest)])
    blank = Cost(points, (), 0, 0, token_bytes, rates[0], rates[1], one_pass)

    def cost(terms: np.ndarray) -> Cost:
        curve = tuple(np.cumsum(terms[:-3]).tolist())
        context_s, catch_up_s, sequence_s = terms[-3:].tolist()
        fitted = replace(blank, seconds=curve, context_s=context_s, catch_up_s=catch_up_s)
        return replace(fitted, sequence_s=sequence_s) if recurrent else fitted

    units = [cost(unit) for unit in np.eye(len(points) + 3)]
    columns = np.array([[unit.batch_s(work) / s for unit in units] for work, s in zip(works, seconds)])
    terms = _non_negative(columns)
    terms[0] = max(terms[0], 1e-7)  # a profile's times are positive
    return cost(terms)


def _points(counts: Sequence[int]) -> tuple[int, ...]:
    """Choose the curve's points: the largest size in each doubling, so that several batches decide each."""
    largest = sorted({(count - 1).bit_length(): count for count in sorted(counts)}.values())
    return tuple(largest) if len(largest) > 1 else (largest[0], largest[0] + 1)


def _non_negative(columns: np.ndarray) -> np.ndarray:
    """Solves `columns @ x = 1` as nearly as it can, dropping the most negative term until none is left."""
    scale = np.linalg.norm(columns, axis=0)
    free = scale > 0
    while True:
        terms = np.zeros(len(scale))
        terms[free] = np.linalg.lstsq(columns[:, free] / scale[free], np.ones(len(columns)))[0]
        if terms.min() >= 0:
            return terms / np.where(free, scale, 1)
        free[terms.argmin()] = False
