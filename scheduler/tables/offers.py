"""Proposals on their way into the request table, which holds them as rows of MAX_DEPTH entries."""

from typing import NamedTuple

import numpy as np

from nebulasd.scheduler.messages import FORCED, MAX_DEPTH, Proposals


class Offer(NamedTuple):
    """A source's proposals, one for each of `rows`."""

    rows: np.ndarray
    proposals: Proposals
    wanted: np.ndarray  # a mask of the proposals that are to be taken
    source: int  # DRAFTED, LOOKED_UP or FORCED


def confidence_matrix(proposals: Proposals) -> np.ndarray:
    """Return the confidences as a [proposals, MAX_DEPTH] array, padded with NaN."""
    counts = proposals.tokens.counts
    confidence = np.full((len(counts), MAX_DEPTH), np.nan, np.float32)
    if len(proposals.confidence):
        confidence[np.arange(MAX_DEPTH) < counts[:, None]] = proposals.confidence
    return confidence


def source_matrix(proposals: Proposals, source: int) -> np.ndarray:
    """Return each token's source as a [proposals, MAX_DEPTH] array: `source`, or FORCED by a grammar."""
    counts = proposals.tokens.counts
    sources = np.full((len(counts), MAX_DEPTH), source, np.int8)
    sequences, places = (np.arange(MAX_DEPTH) < counts[:, None]).nonzero()
    sources[sequences[proposals.forced], places[proposals.forced]] = FORCED
    return sources
