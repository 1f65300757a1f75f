"""Bootstrap confidence intervals, so that a benchmark does not judge a target on noise."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from nebulasd.bench.common.report import Row

T = TypeVar("T")

LEAST_SAMPLES = 5  # fewer say too little about their own spread
RESAMPLINGS = 200
WITHIN_NOISE = "within noise"


def resampled(samples: Sequence[T], random: np.random.Generator) -> list[T]:
    return [samples[index] for index in random.integers(len(samples), size=len(samples))]


def with_intervals(
    targets: list[Row], judge_resampled: Callable[[np.random.Generator], list[Row]]
) -> list[Row]:
    """Add each target's 95% bootstrap interval. If that contains the bound, the verdict is `within noise`.

    `judge_resampled` judges the targets again, on samples that are drawn with replacement from the run's.
    """
    random = np.random.default_rng(0)
    again = [row for _ in range(RESAMPLINGS) for row in judge_resampled(random)]
    judged = []
    for target in targets:
        same = [row for row in again if _name(row) == _name(target) and row["measured"] is not None]
        if same:
            low, high = np.percentile([row["measured"] for row in same], [2.5, 97.5]).tolist()
            is_unsure = low < float(target["target"].split()[1]) < high
            target = target | dict(
                verdict=WITHIN_NOISE if is_unsure else target["verdict"], interval=[low, high]
            )
        judged.append(target)
    return judged


def _name(target: Row) -> tuple[object, str]:
    return target.get("concurrency"), target["what"]
