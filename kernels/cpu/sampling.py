# mypy: allow-untyped-defs
"""CPU kernels for `kernels/sampling.py` and `kernels/accept.py`, with the same noise."""

import math

import numpy as np
from torch import Tensor

from nebulasd.kernels.cpu.access import load_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.functions import exp, log
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Floats, Ints, cast
from nebulasd.kernels.cpu.tiles import (
    arange,
    convert,
    full,
    max_of,
    maximum,
    min_of,
    minimum,
    sum_of,
    view,
    where,
)
from nebulasd.kernels.sampling_metadata import ANY, GREEDY, HOPELESS, MASK_COLUMN, METADATA_WIDTH

STEP = 2 * LANES
LOWEST = -3e38


@device
def _mix(x):
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@device
def _noise(ids, row_metadata):
    """Compute `gumbel(random_bits(...))` as `kernels/noise.py` does."""
    bits = view(_mix(_mix(ids ^ row_metadata[0]) + row_metadata[1]), np.uint32)
    u = minimum((convert(bits, np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return 0.0 - log(where(u < 1 / 32, series, 0.0 - log(1 - u)))


@device
def _sweep(logits, vocab, threshold, top, scale):
    """Return the total weight of the logits that reach `threshold`, their minimum, and the rest's maximum.

    A logit's weight is its softmax numerator. With a scale of 0 every weight is 1, as top-k needs.
    """
    weight, above, below = full(1, STEP, 0.0), full(1, STEP, math.inf), full(1, STEP, -math.inf)
    for at in range(0, vocab, STEP):
        x = load_up_to(logits + at, STEP, vocab - at, -math.inf)
        below = maximum(where(x >= threshold, -math.inf, x), below)
        if max_of(x) >= threshold:
            weight += where(x >= threshold, exp((x - top) * scale), 0.0)
            above = minimum(where(x >= threshold, x, math.inf), above)
    return sum_of(weight), min_of(above), max_of(below)


@device
def _raise_threshold(logits, vocab, low, top, scale, need):
    """Return the highest threshold, from `low` up, that keeps a total weight of at least `need`.

    Each step of the bisection moves a bound onto a logit, so it ends exactly.
    """
    high = top
    while low < high:
        middle = np.float32(0.5 * low + 0.5 * high)
        weight, above, below = _sweep(logits, vocab, middle if middle > low else high, top, scale)
        if weight >= need:
            low = above
        else:
            high = below
    return low


@device
def _threshold(logits, vocab, row_metadata, top):
    """Return the lowest logit that min-p, top-k and top-p allow."""
    top_k, numbers = row_metadata[3], cast(row_metadata, np.float32)
    scale, threshold, top_p = numbers[4], top - numbers[5], numbers[6]
    if 0 < top_k < vocab:
        threshold = _raise_threshold(logits, vocab, threshold, top, np.float32(0), np.float32(top_k))
    if top_p < 1:
        threshold = _raise_threshold(
            logits, vocab, threshold, top, scale, top_p * _sweep(logits, vocab, threshold, top, scale)[0]
        )
    return threshold


@Kernel
def _sample(
    row: int,
    logits: Floats,  # [rows, vocab], with rows `stride` apart
    metadata: Ints,  # [rows, METADATA_WIDTH]
    masks: Ints,  # [any, ceil(vocab / 32)], or null: bit t % 32 of word t // 32 allows token t
    out: Ints,  # [rows]
    confidence: Floats,  # [rows], or null
    stride: int,
    vocab: int,
) -> None:
    """A program owns one row. Noise is drawn only for tiles in which some logit reaches the threshold."""
    logits += row * stride
    row_metadata = metadata + row * METADATA_WIDTH
    if masks and row_metadata[MASK_COLUMN]:
        words = masks + (row_metadata[MASK_COLUMN] - 1) * ((vocab + 31) // 32)
        for token in range(vocab):
            if not words[token >> 5] >> (token & 31) & 1:
                logits[token] = -math.inf
    peaks = full(1, STEP, -math.inf)
    for at in range(0, vocab, STEP):
        x = load_up_to(logits + at, STEP, vocab - at, -math.inf)
        peaks = maximum(where(x == x, x, math.inf), peaks)
    top = max_of(peaks)
    if abs(top) == math.inf:
        out[row] = -1
        return

    sampled = row_metadata[2] != GREEDY
    threshold = (
        _threshold(logits, vocab, row_metadata, top)
        if sampled
        else np.float32(top - HOPELESS * bool(confidence))
    )
    best, best_ids, mass = full(1, STEP, LOWEST), full(1, STEP, 0), full(1, STEP, 0.0)
    for at in range(0, vocab, STEP):
        x = load_up_to(logits + at, STEP, vocab - at, -math.inf)
        if max_of(x) >= threshold:
            ids = at + arange(STEP)
            scores = x * cast(row_metadata, np.float32)[4] + _noise(ids, row_metadata) if sampled else x
            scores = where(x >= threshold, scores, -math.inf)
            best_ids = where(scores > best, ids, best_ids)
            better = maximum(scores, best)
            mass = mass * exp(best - better) + exp(scores - better)
            best = better
    winner = max_of(best)
    out[row] = min_of(where(best == winner, best_ids, vocab))
    if confidence:
        confidence[row] = 1 / sum_of(mass * exp(best - winner))


def sample(
    logits: Tensor,
    metadata: Tensor,
    out: Tensor,
    confidence: Tensor | None = None,
    masks: Tensor | None = None,
) -> None:
    rows, vocab = logits.shape
    _sample[rows](logits[:1], metadata, masks, out, confidence, logits.stride(0), vocab)


@Kernel
def _accept(
    _: int, sampled: Ints, proposed: Ints, to_parent: Ints, emitted: Ints, last: Ints, rows: int
) -> None:
    """There is one program. Going backwards, each row hands its result to its parent if it is accepted."""
    for row in range(rows):
        emitted[row] = 1 if sampled[row] >= 0 else -1
        last[row] = row
    for row in range(rows - 1, -1, -1):
        parent = row - to_parent[row]
        if sampled[parent] >= 0 and (proposed[row] == sampled[parent] or proposed[row] == ANY):
            emitted[parent] = emitted[row] + 1 if emitted[row] > 0 else -1
            last[parent] = last[row]


def accept(sampled: Tensor, proposed: Tensor, to_parent: Tensor, emitted: Tensor, last: Tensor) -> None:
    _accept[1](sampled, proposed, to_parent, emitted, last, len(sampled))
