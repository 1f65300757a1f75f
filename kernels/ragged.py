"""Index arithmetic for flat arrays that hold a run of entries for each member of a batch."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]


def starts(counts: Ints) -> Ints:
    """Where each run begins."""
    return counts.cumsum() - counts


def ranges(firsts: Ints, counts: Ints) -> Ints:
    """`arange(first, first + count)` for each run, joined."""
    return (firsts - starts(counts)).repeat(counts) + np.arange(counts.sum())
