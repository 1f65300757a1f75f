# mypy: allow-untyped-defs
"""Attention of a ragged batch over the paged pool, as in `kernels/attention/attend.py`.

A query takes its context in spans that start at multiples of SPAN, with a running softmax. A span that it
cannot see changes no bit, so its result is the same in a prefill, a verification and a plain step.
"""

import math

import numpy as np
from torch import Tensor

from nebulasd.kernels.attention.plan import AttentionPlan
from nebulasd.kernels.cpu.access import load, load_rows, load_up_to, store, store_rows, store_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.functions import exp
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Floats, Ints, scratch
from nebulasd.kernels.cpu.tiles import arange, fma, fold, full, max_of, maximum, row_sums, sum_of, where
from nebulasd.kernels.dispatch import BLOCK

QUERIES = 64  # of a tile: its tokens times the heads that share a KV head
SPAN = 32  # positions
STRIP = min(64, 8 * LANES)  # elements of a head that are mixed at once
MAX_DIM = 256
LOWEST = -1e30  # finite, because a query may see nothing of a span


@device
def _take(key, value, dim, keys, values):
    """Copy one position into `keys` [dim / LANES, SPAN, LANES] and `values` [dim / STRIP, SPAN, STRIP]."""
    for at in range(0, dim, STRIP):
        store_rows(keys + at * SPAN, SPAN * LANES, fold(load_up_to(key + at, STRIP, dim - at, 0.0), LANES))
        store(values + at * SPAN, load_up_to(value + at, STRIP, dim - at, 0.0))


@device
def _score(query, keys, dim, scores):
    for key in range(0, SPAN, LANES):
        sums, at = full(LANES, LANES, 0.0), 0
        while at < dim:
            sums = fma(
                load_rows(keys + at * SPAN + key * LANES, LANES, LANES, LANES), load(query + at, LANES), sums
            )
            at += LANES
        store(scores + key, row_sums(sums))


@device
def _soften(shares, first, end, top, totals):
    """From a span's scores to softmax numerators, within [first, end). Returns the older ones' decay."""
    scores = where((arange(SPAN) >= first) & (arange(SPAN) < end), load(shares, SPAN), -math.inf)
    old_top = top[0]
    top[0] = max_of(maximum(scores, old_top))
    decay = exp(full(1, 1, old_top - top[0]))
    numerators = exp(scores - top[0])
    store(shares, numerators)
    store(totals, fma(load(totals, SPAN), decay, numerators))
    return decay


@device
def _mix(mixed, decay, shares, values, first, end, dim):
    """Hidden values are not read, as they may be NaN."""
    for at in range(0, dim, STRIP):
        sums, key = load(mixed + at, STRIP) * decay, first
        while key < end:
            sums = fma(shares[key], load(values + at * SPAN + key * STRIP, STRIP), sums)
            key += 1
        store(mixed + at, sums)


@device
def _find_tile(members, tokens, tile, width):
    """Of the members' tiles, laid end to end: this one's member, and its first token there."""
    for _ in range(tokens - 1):
        tiles = (members[1] + width - 1) // width
        if tile < tiles or not tiles:
            break
        tile -= tiles
        members += 4
    return members, tile * width


@Kernel
def _attend(
    program: int,
    q: Floats,  # [tokens, kv_heads * group, dim], with tokens q_stride apart
    kv: Floats,  # [slots, 2, kv_heads, dim], with slots slot_stride apart
    out: Floats,  # [tokens, kv_heads * group, dim]
    tables: Ints,  # flat block ids
    members: Ints,  # [tokens, 4], as in `AttentionPlan`
    tokens: int,
    q_stride: int,
    slot_stride: int,
    kv_heads: int,
    group: int,
    dim: int,
    scale: float,
    causal: int,
    shifted: int,
    window: int,
    slides: int,
) -> None:
    """A program owns one KV head of one tile of tokens. There are as many as tokens, so most may find none.

    It copies each span to its stack first: slots lie a multiple of 4 KiB apart, and would evict each other.
    """
    kv_head, tile = divmod(program, tokens)
    member, offset = _find_tile(members, tokens, tile, QUERIES // group)
    count = min(QUERIES // group, member[1] - offset) * group
    if count <= 0:
        return
    table, row = tables + member[2], member[3] + offset

    queries, mixed = scratch(QUERIES, MAX_DIM, np.float32), scratch(QUERIES, MAX_DIM, np.float32)
    pitch = (dim + STRIP - 1) // STRIP * STRIP  # of their rows
    tops, totals = scratch(1, QUERIES, np.float32), scratch(QUERIES, SPAN, np.float32)
    firsts, ends = scratch(1, QUERIES, np.int32), scratch(1, QUERIES, np.int32)  # of what each query sees
    for query in range(count):
        token, head = divmod(query, group)
        own = q + (row + token) * q_stride + (kv_head * group + head) * dim
        for at in range(0, dim, STRIP):
            store(queries + query * pitch + at, load_up_to(own + at, STRIP, dim - at, 0.0) * scale)
            store(mixed + query * pitch + at, full(1, STRIP, 0.0))
        store(totals + query * SPAN, full(1, SPAN, 0.0))
        tops[query] = LOWEST
        position = member[0] + offset + token
        oldest = (position if slides else member[0]) + 1 - window if window else 0
        firsts[query] = max(oldest, min(shifted, position))
        ends[query] = position + 1 if causal else member[0] + member[1]

    keys, values = scratch(MAX_DIM, SPAN, np.float32), scratch(MAX_DIM, SPAN, np.float32)
    shares, decays = scratch(QUERIES, SPAN, np.float32), scratch(1, QUERIES, np.float32)
    length = ends[count - 1]
    for start in range(firsts[0] // SPAN * SPAN, length, SPAN):
        for key in range(SPAN):
            position = min(start + key, length - 1)
            cached = kv + (table[position // BLOCK] * BLOCK + position % BLOCK) * slot_stride + kv_head * dim
            _take(cached, cached + kv_heads * dim, dim, keys + key * LANES, values + key * STRIP)
        # A loop for each step lets the processor overlap the queries.
        for query in range(count):
            _score(queries + query * pitch, keys, dim, shares + query * SPAN)
        for query in range(count):
            first, end = firsts[query] - start, ends[query] - start
            store(
                decays + query,
                _soften(shares + query * SPAN, first, end, tops + query, totals + query * SPAN),
            )
        for query in range(count):
            first, end = max(firsts[query] - start, 0), min(ends[query] - start, SPAN)
            _mix(mixed + query * pitch, decays[query], shares + query * SPAN, values, first, end, dim)

    for query in range(count):
        token, head = divmod(query, group)
        share = 1 / sum_of(load(totals + query * SPAN, SPAN))
        result = out + (((row + token) * kv_heads + kv_head) * group + head) * dim
        for at in range(0, dim, STRIP):
            store_up_to(result + at, load(mixed + query * pitch + at, STRIP) * share, dim - at)


def attend(q: Tensor, kv: Tensor, plan: AttentionPlan, out: Tensor, scale: float | None = None) -> None:
    (tokens, heads, dim), kv_heads = q.shape, kv.shape[2]
    assert dim <= MAX_DIM and heads // kv_heads <= QUERIES and len(plan.members) >= tokens
    sight = plan.sight
    _attend[kv_heads * tokens](
        q[0], kv[0], out, plan.tables, plan.members, tokens, q.stride(0), kv.stride(0),
        kv_heads, heads // kv_heads, dim, scale or dim**-0.5,
        sight.causal, sight.shifted, sight.window, sight.slides,
    )  # fmt: skip
