# mypy: allow-untyped-defs
"""The CPU kernel for `kernels/attention/attend.py`: attention of a ragged batch over the paged KV pool.

A context is cut into segments, which go round-robin to PARTS partitions. Each partition has its own online
softmax, and the partitions are merged in order. All cuts lie at fixed positions, and a position that a query
cannot see changes no bit. So a result is bitwise the same in a prefill, a verification and a decode step, and
also when several threads share one context.
"""

import math

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.attention.plan import ANCESTORS, BRANCH, LAG, TREE_START, AttentionPlan
from nebulasd.kernels.cpu.access import load, load_up_to, store, store_up_to
from nebulasd.kernels.cpu.attention_span import (
    MAX_DIM,
    MIXED,
    QUERIES,
    SPAN,
    STRIP,
    TOP,
    TOTAL,
    attend_span,
    pitch_of,
)
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.float_types import FLOAT_ACCESS
from nebulasd.kernels.cpu.functions import exp
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Constant, Floats, Ints, scratch
from nebulasd.kernels.cpu.tiles import fma, full
from nebulasd.ragged import BLOCK

SEGMENT = 4 * SPAN
PARTS = 8
SPLIT_TOKENS = 32  # a batch of up to this many tokens may have too few tiles for all threads
LOWEST = -1e30  # finite, because a query may see nothing of a span
STATES, MAX_STATE = PARTS * QUERIES, MIXED + MAX_DIM


@device
def _find_tile(sequences, tokens, tile, width):
    """Return the sequence that `tile` belongs to, and the offset of the tile's first token in it.

    The tiles of all sequences are numbered end to end.
    """
    for _ in range(tokens - 1):
        tiles = (sequences[1] + width - 1) // width
        if tile < tiles or not tiles:
            break
        tile -= tiles
        sequences += 4
    return sequences, tile * width


@device
def _find_offsets(table, start, length, slot_bytes, branch, offsets):
    """Write the byte offset of each position of a span. For a token on a `branch`, follow its path."""
    for block in range(start, min(start + SPAN, length), BLOCK):
        for at in range(BLOCK):
            offsets[block - start + at] = (table[block // BLOCK] * BLOCK + at) * slot_bytes
    if branch[LAG]:
        position = branch[TREE_START]
        for bit in range(64):
            if branch[ANCESTORS + bit // 32] >> bit % 32 & 1:
                index = branch[TREE_START] + bit
                if start <= position < start + SPAN:
                    offsets[position - start] = (table[index // BLOCK] * BLOCK + index % BLOCK) * slot_bytes
                position += 1


@device
def _attend_part(kv, READ, layout, table, part, heads, count, queries, visible, states, branches, group):
    """Compute the softmax states of one partition. Most arguments are those of `attend_span`.

    A token on a branch of a tree must meet its ancestors at their positions, as plain decoding would. So from
    the span where the tree starts, each such token goes on alone. `branches` has a row for each token.
    """
    dim, (firsts, ends) = layout[3], visible
    pitch, size = pitch_of(dim), MIXED + pitch_of(dim)
    oldest, latest_first, length, in_place = firsts[0], 0, 0, 0
    for query in range(count):
        oldest, length = min(oldest, firsts[query]), max(length, ends[query])
        latest_first = max(latest_first, firsts[query])
        in_place += branches[query // group * BRANCH + LAG] == 0
    shared_end = length
    if in_place < count:  # a window starts elsewhere for each token, so there they share nothing
        shared_end = 0 if latest_first else branches[in_place // group * BRANCH + TREE_START] // SPAN * SPAN

    for index in range(heads * count):
        state = states + index * size
        state[TOP], state[TOTAL] = LOWEST, 0
        for at in range(0, dim if part * SEGMENT < length else 0, STRIP):
            store(state + MIXED + at, full(1, STRIP, 0.0))
    offsets = scratch(1, SPAN, np.int64)
    for segment in range(part * SEGMENT, length, PARTS * SEGMENT):
        for start in range(max(segment, oldest // SPAN * SPAN), min(segment + SEGMENT, length), SPAN):
            query = 0
            while query < count:
                together = count if start < shared_end else max(in_place - query, group)
                _find_offsets(table, start, length, layout[0], branches + query // group * BRANCH, offsets)
                seen = firsts + query, ends + query
                attend_span(
                    kv, READ, layout, offsets, start, heads, together, count,
                    queries + query * pitch, seen, states + query * size,
                )  # fmt: skip
                query += together


@device
def _merge_parts(state, apart, dim, out):
    """Merge one query's softmax states, one per partition and `apart` floats apart, into `out`."""
    top = np.float32(LOWEST)
    for part in range(PARTS):
        top = max(top, state[part * apart + TOP])
    weights, total = scratch(1, PARTS, np.float32), full(1, 1, 0.0)
    for part in range(PARTS):
        if state[part * apart + TOTAL] != 0:
            store(weights + part, exp(full(1, 1, state[part * apart + TOP] - top)))
            total = fma(load(weights + part, 1), state[part * apart + TOTAL], total)
    for at in range(0, dim, STRIP):
        sums = full(1, STRIP, 0.0)
        for part in range(PARTS):
            if state[part * apart + TOTAL] != 0:
                sums = fma(weights[part], load(state + part * apart + MIXED + at, STRIP), sums)
        store_up_to(out + at, sums * (1.0 / total), dim - at)


@Kernel
def _attend(
    program: int,
    q: Floats,  # [tokens, kv_heads * group, dim], with tokens q_stride apart
    kv: Bytes,  # [slots, 2, kv_heads, dim] elements of `itemsize`, with slots slot_stride apart
    out: Floats,  # [tokens, kv_heads * group, dim]
    partials: Floats,  # [tokens, kv_heads * group, PARTS] states, or null
    tables: Ints,  # flat block ids
    sequences: Ints,  # [tokens, 4], as in `AttentionPlan`
    branches: Ints,  # [tokens, BRANCH], or null
    tokens: int,
    q_stride: int,
    slot_stride: int,
    itemsize: int,
    kv_heads: int,
    run: int,  # KV heads of a program
    group: int,
    dim: int,
    scale: float,
    causal: int,
    shifted: int,
    window: int,
    slides: int,
    READ: Constant,
) -> None:
    """A program owns `run` KV heads for one tile of tokens. The grid allows for one tile per token.

    With `partials`, a program instead owns one partition of those heads for all tiles, and leaves the merging
    to `_merge`.
    """
    head_run, tile_or_part = divmod(program, PARTS if partials else tokens)
    tiles = range(tokens) if partials else range(tile_or_part, tile_or_part + 1)
    parts = range(tile_or_part, tile_or_part + 1) if partials else range(PARTS)
    pitch, size, width = pitch_of(dim), MIXED + pitch_of(dim), QUERIES // group
    layout = slot_stride * itemsize, dim * itemsize, kv_heads * dim * itemsize, dim
    queries, states = scratch(QUERIES, MAX_DIM, np.float32), scratch(STATES, MAX_STATE, np.float32)
    firsts, ends = visible = scratch(1, QUERIES, np.int32), scratch(1, QUERIES, np.int32)
    tile_branches = scratch(QUERIES, BRANCH, np.int32)
    for tile in tiles:
        sequence, offset = _find_tile(sequences, tokens, tile, width)
        count = min(width, sequence[1] - offset) * group  # queries of one KV head
        if count <= 0:
            return
        table, row = tables + sequence[2], sequence[3] + offset
        for at in range(count // group * BRANCH):
            tile_branches[at] = branches[row * BRANCH + at] if branches else 0
        for query in range(count):
            position = sequence[0] + offset + query // group - tile_branches[query // group * BRANCH + LAG]
            oldest = (position if slides else sequence[0]) + 1 - window if window else 0
            firsts[query] = max(oldest, min(shifted, position))
            ends[query] = position + 1 if causal else sequence[0] + sequence[1]
        most = QUERIES // count  # heads at a time
        for head_pass in range((run + most - 1) // most):
            first_head, heads = head_run * run + head_pass * most, min(most, run - head_pass * most)
            for index in range(heads * count):
                token, head = _place(index, count, group, row, first_head)
                source = q + token * q_stride + head * dim
                for at in range(0, dim, STRIP):
                    store(queries + index * pitch + at, load_up_to(source + at, STRIP, dim - at, 0.0) * scale)
            keys, apart = kv + first_head * dim * itemsize, heads * count * size
            for part in parts:
                _attend_part(
                    keys,
                    READ,
                    layout,
                    table,
                    part,
                    heads,
                    count,
                    queries,
                    visible,
                    states + part * apart,
                    tile_branches,
                    group,
                )
            for index in range(heads * count):
                token, head = _place(index, count, group, row, first_head)
                result = token * kv_heads * group + head
                if partials:
                    for at in range(
                        size if states[tile_or_part * apart + index * size + TOTAL] != 0 else MIXED
                    ):
                        partials[(result * PARTS + tile_or_part) * size + at] = states[
                            tile_or_part * apart + index * size + at
                        ]
                else:
                    _merge_parts(states + index * size, apart, dim, out + result * dim)


@device
def _place(index, count, group, first_token, first_head):
    """Return the token and attention head of a program's query `index`. Each KV head has `count` queries."""
    kv_head, query = divmod(index, count)
    return first_token + query // group, (first_head + kv_head) * group + query % group


@Kernel
def _merge(_: int, partials: Floats, out: Floats, sequences: Ints, tokens: int, heads: int, dim: int) -> None:
    """The one program merges the partial states from `_attend`, for the rows that belong to a sequence."""
    size = MIXED + pitch_of(dim)
    for index in range(tokens):
        sequence = sequences + 4 * index
        for result in range(sequence[3] * heads, (sequence[3] + sequence[1]) * heads):
            _merge_parts(partials + result * PARTS * size, size, dim, out + result * dim)


def attend(q: Tensor, kv: Tensor, plan: AttentionPlan, out: Tensor, scale: float | None = None) -> None:
    """Each thread gets a run of KV heads. If they do not divide evenly, threads also split each context."""
    tokens, heads, dim = q.shape
    kv_heads = kv.shape[2]
    group = heads // kv_heads
    mask = plan.attention_mask
    threads = torch.get_num_threads()
    assert dim <= MAX_DIM and dim % 2 == 0 and group <= QUERIES and len(plan.sequences) >= tokens
    runs = math.gcd(kv_heads, threads) if tokens <= SPLIT_TOKENS else math.gcd(kv_heads, 4 * threads)
    splits = tokens <= SPLIT_TOKENS and runs < threads
    partials = q.new_empty(tokens * heads, PARTS, MIXED + pitch_of.py_func(dim)) if splits else None
    _attend[runs * (PARTS if splits else tokens)](
        q[0], kv[0], out, partials, plan.tables, plan.sequences, plan.branches, tokens, q.stride(0),
        kv.stride(0), kv.itemsize, kv_heads, kv_heads // runs, group, dim, scale or dim**-0.5,
        mask.causal, mask.shifted, mask.window, mask.slides, FLOAT_ACCESS[kv.dtype].read,
    )  # fmt: skip
    if splits:
        _merge[1](partials, out, plan.sequences, tokens, heads, dim)
