"""Index arithmetic for ragged batches and paged KV, shared by the scheduler, the models and the kernels.

A ragged array holds a run of values for each sequence of a batch, end to end.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]
Count = TypeVar("Count", int, NDArray[Any])

BLOCK = 16  # tokens in a KV block; a KV slot is block * BLOCK + offset


def starts(counts: Ints) -> Ints:
    """The index at which each run begins."""
    return counts.cumsum() - counts


def ranges(firsts: Ints, counts: Ints) -> Ints:
    """`arange(first, first + count)` for each run, concatenated."""
    return (firsts - starts(counts)).repeat(counts) + np.arange(counts.sum())


def owners(counts: Ints) -> Ints:
    """For each value, the index of the run that it belongs to."""
    return np.arange(len(counts)).repeat(counts)


def blocks_for(tokens: Count) -> Count:
    return (tokens + (BLOCK - 1)) // BLOCK


def slots_of(block_tables: Ints, table_starts: Ints, positions: Ints) -> Ints:
    """The KV slot of each position, given where its sequence starts in the flat `block_tables`."""
    return block_tables[table_starts + positions // BLOCK] * BLOCK + positions % BLOCK


def common_length(ours: Ints | Sequence[object], theirs: Ints | Sequence[object]) -> int:
    """The length of the prefix that both share."""
    shorter = min(len(ours), len(theirs))
    differing = np.flatnonzero(np.asarray(ours[:shorter]) != np.asarray(theirs[:shorter]))
    return int(differing[0]) if len(differing) else shorter
