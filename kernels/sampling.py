# mypy: allow-untyped-defs
"""Gumbel-max sampling from each row of logits: `argmax(logit / T + noise)` over what the filters allow.

Min-p, top-k and top-p each reduce to a threshold on the logit, and tokens that tie with it all stay. A
grammar's mask applies before the filters. It has a bit for each token, and is the row of `masks` that the
sampling metadata names.

A token's confidence is its softmax probability over `logit / T + noise`, among the allowed tokens. Greedy
rows use the logits alone.

`_scan` finds the maximum of each span of logits, and `_sample` then reads only the spans that can matter.
The metadata's int32 columns are: 0 and 1 the noise key, 2 the mode, 3 top-k, 4 `scale` (1 / T), 5 `reach`
(how far below the top logit min-p allows), 6 top-p, and 7 the mask's row, counted from 1.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import sampling as cpu
from nebulasd.kernels.dispatch import with_twin
from nebulasd.kernels.noise import gumbel, gumbel_reference, random_bits, random_bits_reference
from nebulasd.kernels.sampling_metadata import FILTERED, MASK_COLUMN, METADATA_WIDTH, SAMPLED

SPAN = 128  # logits in a span; a span's maximum is called its peak
SCAN_SPANS = 32  # spans per program of `_scan`
SWEEP_SPANS = 32  # spans per loop iteration of `_sample`


def _thresholds_reference(logits: Tensor, top: Tensor, metadata: Tensor) -> Tensor:
    vocab = logits.shape[1]
    scale, reach, top_p = metadata.view(torch.float32)[:, 4:7, None].unbind(1)
    top_k = torch.where(metadata[:, 3:4] < vocab, metadata[:, 3:4], 0).long()
    best = logits.topk(min(vocab, max(64, int(top_k.max())))).values
    kth = torch.where(top_k > 0, best.gather(1, (top_k - 1).clamp(min=0)), -math.inf)
    threshold = torch.maximum(top - reach, kth)
    if bool((top_p >= 1).all()):
        return threshold
    need = top_p * ((logits - top) * scale).exp_().masked_fill_(logits < threshold, 0).sum(1, keepdim=True)
    while True:
        enough = (((best - top) * scale).exp_().cumsum(1) >= need) | (best <= threshold) | (top_p >= 1)
        if best.shape[1] == vocab or bool(enough[:, -1].all()):
            last = best.gather(1, (~enough).sum(1, keepdim=True).clamp(max=best.shape[1] - 1))
            return torch.where(top_p < 1, torch.maximum(threshold, last), threshold)
        best = logits.topk(min(vocab, 16 * best.shape[1])).values


def _mask_reference(logits: Tensor, metadata: Tensor, masks: Tensor) -> None:
    rows = metadata[:, MASK_COLUMN].nonzero()[:, 0]
    if len(rows):
        places = torch.arange(32, dtype=torch.int32, device=logits.device)
        bits = (masks[metadata[rows, MASK_COLUMN] - 1, :, None] >> places & 1).flatten(1)
        logits[rows] = logits[rows].masked_fill_(bits[:, : logits.shape[1]] == 0, -math.inf)


def sample_reference(
    logits: Tensor,
    metadata: Tensor,
    out: Tensor,
    confidence: Tensor | None = None,
    masks: Tensor | None = None,
) -> None:
    if masks is not None:
        _mask_reference(logits, metadata, masks)
    logits = logits.float()
    top, sampled = logits.max(1)
    valid = top.isfinite()
    if confidence is not None:
        confidence.copy_(logits.softmax(1).amax(1))
    for mode in (SAMPLED, FILTERED):
        rows = ((metadata[:, 2] == mode) & valid).nonzero()[:, 0]
        if not len(rows):
            continue
        scores, mode_metadata = logits[rows], metadata[rows]
        ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)[None]
        if mode == FILTERED:
            allowed = scores >= _thresholds_reference(scores, top[rows, None], mode_metadata)
            scores, ids = scores.masked_fill_(~allowed, -math.inf).topk(
                int(allowed.sum(1).max()), sorted=False
            )
        noise = gumbel_reference(
            random_bits_reference(mode_metadata[:, 0:1], mode_metadata[:, 1:2], ids.int())
        )
        scores = scores.mul_(mode_metadata.view(torch.float32)[:, 4:5]).add_(noise)
        sampled[rows] = (
            torch.where(scores == scores.amax(1, keepdim=True), ids, logits.shape[1]).amin(1).long()
        )
        if confidence is not None:
            confidence[rows] = scores.softmax(1).amax(1)
    out.copy_(torch.where(valid, sampled, -1))


@triton.jit
def _scores(x, ids, row_metadata):
    """Return `logit / T + noise` for the logits `x` of the tokens `ids`."""
    noise = gumbel(random_bits(tl.load(row_metadata), tl.load(row_metadata + 1), ids))
    return x * tl.load(row_metadata + 4).to(tl.float32, bitcast=True) + noise


@triton.jit
def _relative(x, top):
    """Return exp(x - top), or 0 where both are minus infinity."""
    return tl.exp(x - tl.maximum(top, -3e38))


@triton.jit
def _scan(
    logits,  # [rows, VOCAB], with rows STRIDE apart
    metadata,  # int32 [rows, METADATA_WIDTH]
    peaks,  # float32 [rows, SPANS]
    masses,  # float32 [rows, SPANS], or None: the sum of exp(score - peak)
    masks,  # int32 [any, ceil(VOCAB / 32)], or None: bit t % 32 of word t // 32 allows token t
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    METADATA_WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program owns TILE spans of one row, and stores each span's peak, or infinity if it holds a NaN.

    The peak is the highest noisy score in a sampled row with no filter, and otherwise the highest logit.
    A logit that the row's mask forbids is overwritten with minus infinity, so `_sample` needs no mask.
    """
    row = tl.program_id(1).to(tl.int64)
    row_metadata = metadata + row * METADATA_WIDTH
    span = tl.program_id(0) * TILE + tl.arange(0, TILE)
    ids = span[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    row_logits = logits + row * STRIDE
    x = tl.load(row_logits + ids, mask=ids < VOCAB, other=float("-inf")).to(tl.float32)
    if masks is not None:
        place = tl.load(row_metadata + 7).to(tl.int64)
        if place > 0:
            words = tl.load(masks + (place - 1) * ((VOCAB + 31) // 32) + ids // 32, mask=ids < VOCAB, other=0)
            x = tl.where((words >> (ids % 32)) & 1 != 0, x, float("-inf"))
            tl.store(row_logits + ids, x, mask=ids < VOCAB)
    if tl.load(row_metadata + 2) == 1:  # SAMPLED
        x = _scores(x, ids, row_metadata)
    peak = tl.max(tl.where(x == x, x, float("inf")), 1)
    tl.store(peaks + row * SPANS + span, peak, mask=span < SPANS)
    if masses is not None:
        tl.store(masses + row * SPANS + span, tl.sum(_relative(x, peak[:, None]), 1), mask=span < SPANS)


@triton.jit
def _list_spans(peak, threshold, listed):
    """Write the spans that reach `threshold` to `listed`, and return how many there are."""
    reaches = (peak >= threshold).to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, peak.shape[0]), mask=reaches != 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _load_spans(logits, listed, start, count, VOCAB: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr):
    index = start + tl.arange(0, TILE)
    ids = tl.load(listed + index, mask=index < count, other=0)[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    x = tl.load(logits + ids, mask=(index < count)[:, None] & (ids < VOCAB), other=float("-inf"))
    return x.to(tl.float32), ids


@triton.jit
def _weigh(x, threshold, top, scale):
    """Return the weight of each logit: its softmax numerator if it reaches `threshold`, and otherwise 0.

    With a scale of 0 every numerator is 1, so the sum counts tokens, as top-k needs.
    """
    return tl.where(x >= threshold, tl.exp((tl.maximum(x, threshold) - top) * scale), 0.0)


@triton.jit
def _sweep(
    logits, listed, peak, threshold, top, scale, VOCAB: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr
):
    """Return the total weight of the logits that reach `threshold`, their minimum, and the rest's maximum."""
    count = _list_spans(peak, threshold, listed)
    weight = tl.zeros([TILE, SPAN], tl.float32)
    above = tl.full([TILE, SPAN], float("inf"), tl.float32)
    below = tl.full([TILE, SPAN], float("-inf"), tl.float32)
    for start in range(0, count, TILE):
        x, _ = _load_spans(logits, listed, start, count, VOCAB, SPAN, TILE)
        weight += _weigh(x, threshold, top, scale)
        above = tl.where(x >= threshold, tl.minimum(above, x), above)
        below = tl.where(x >= threshold, below, tl.maximum(below, x))
    unlisted = tl.max(tl.where(peak >= threshold, float("-inf"), peak))
    return tl.sum(weight), tl.min(above), tl.maximum(tl.max(below), unlisted)


@triton.jit
def _raise_threshold(
    logits, listed, peak, low, top, scale, need, VOCAB: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr
):
    """Return the highest threshold, from `low` up, that keeps a total weight of at least `need`.

    Each step of the bisection moves a bound onto a logit, so it ends exactly, after about log2 of the number
    of distinct values. The peaks alone often show that a threshold is too low, with no logit read.
    """
    high = top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        if tl.sum(_weigh(peak, middle, top, scale)) >= need:
            low = tl.min(tl.where(peak >= middle, peak, top))
        else:
            weight, above, below = _sweep(logits, listed, peak, middle, top, scale, VOCAB, SPAN, TILE)
            low = tl.where(weight >= need, above, low)
            high = tl.where(weight >= need, high, below)
    return low


@triton.jit
def _sample_filtered(
    logits, row_metadata, listed, peak, top, VOCAB: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr
):
    """Sample one row under min-p, top-k and top-p. Return the token and its confidence."""
    top_k = tl.load(row_metadata + 3)
    scale = tl.load(row_metadata + 4).to(tl.float32, bitcast=True)
    threshold = top - tl.load(row_metadata + 5).to(tl.float32, bitcast=True)
    top_p = tl.load(row_metadata + 6).to(tl.float32, bitcast=True)
    if (top_k > 0) & (top_k < VOCAB):
        threshold = _raise_threshold(
            logits, listed, peak, threshold, top, 0.0, top_k.to(tl.float32), VOCAB, SPAN, TILE
        )
    if top_p < 1:
        mass, _, _ = _sweep(logits, listed, peak, threshold, top, scale, VOCAB, SPAN, TILE)
        threshold = _raise_threshold(
            logits, listed, peak, threshold, top, scale, top_p * mass, VOCAB, SPAN, TILE
        )
    count = _list_spans(peak, threshold, listed)
    best = tl.full([TILE, SPAN], float("-inf"), tl.float32)
    best_ids = tl.zeros([TILE, SPAN], tl.int32)
    mass = tl.zeros([TILE, SPAN], tl.float32)
    for start in range(0, count, TILE):
        x, ids = _load_spans(logits, listed, start, count, VOCAB, SPAN, TILE)
        scores = tl.where(x >= threshold, _scores(x, ids, row_metadata), float("-inf"))
        best_ids = tl.where(scores > best, ids, best_ids)
        better = tl.maximum(best, scores)
        mass = mass * _relative(best, better) + _relative(scores, better)
        best = better
    winner = tl.max(best)
    return tl.min(tl.where(best == winner, best_ids, VOCAB)), 1 / tl.sum(mass * _relative(best, winner))


@triton.jit
def _sample(
    logits,  # [rows, VOCAB], with rows STRIDE apart
    metadata,  # int32 [rows, METADATA_WIDTH]
    peaks,  # float32 [rows, SPANS], from `_scan`
    masses,  # likewise, or None
    lists,  # int32 [rows, SPANS] of scratch
    out,  # int32 [rows]
    confidence,  # float32 [rows], or None
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    METADATA_WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    TILE_SPANS: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program owns one row, and reads only the spans whose peaks can matter."""
    row = tl.program_id(0).to(tl.int64)
    row_metadata = metadata + row * METADATA_WIDTH
    row_logits = logits + row * STRIDE
    mode = tl.load(row_metadata + 2)
    span = tl.arange(0, TILE_SPANS)
    peak = tl.load(peaks + row * SPANS + span, mask=span < SPANS, other=float("-inf"))
    top = tl.max(peak)
    if tl.abs(top) == float("inf"):
        tl.store(out + row, -1)
    elif mode == 2:  # FILTERED
        token, share = _sample_filtered(
            row_logits, row_metadata, lists + row * SPANS, peak, top, VOCAB, SPAN, TILE
        )
        tl.store(out + row, token)
        if confidence is not None:
            tl.store(confidence + row, share)
    else:
        ids = tl.min(tl.where(peak == top, span, SPANS)) * SPAN + tl.arange(0, SPAN)
        x = tl.load(row_logits + ids, mask=ids < VOCAB, other=float("-inf")).to(tl.float32)
        if mode == 1:  # SAMPLED
            x = _scores(x, ids, row_metadata)
        tl.store(out + row, tl.min(tl.where(x == tl.max(x), ids, VOCAB)))
        if confidence is not None:
            mass = tl.load(masses + row * SPANS + span, mask=span < SPANS, other=0.0)
            tl.store(confidence + row, 1 / tl.sum(mass * _relative(peak, top)))


@with_twin(sample_reference, cpu.sample)
def sample(
    logits: Tensor,
    metadata: Tensor,
    out: Tensor,
    confidence: Tensor | None = None,
    masks: Tensor | None = None,
) -> None:
    """Write each row's token to the int32 `out`, or -1 if the row has a NaN or no finite maximum.

    The float32 `confidence` means nothing in such a row. Logits that have a grammar mask are changed in
    place.
    """
    rows, vocab = logits.shape
    spans = triton.cdiv(vocab, SPAN)
    peaks = logits.new_empty(rows, spans, dtype=torch.float32)
    masses = None if confidence is None else torch.empty_like(peaks)
    lists = logits.new_empty(rows, spans, dtype=torch.int32)
    shape = logits.stride(0), vocab, METADATA_WIDTH, SPAN, spans
    _scan[(triton.cdiv(spans, SCAN_SPANS), rows)](logits, metadata, peaks, masses, masks, *shape, SCAN_SPANS)
    _sample[(rows,)](
        logits, metadata, peaks, masses, lists, out, confidence,
        *shape, triton.next_power_of_2(spans), SWEEP_SPANS, num_warps=8,
    )  # fmt: skip
