# mypy: allow-untyped-defs
"""The inner loop of `attention.py`: one span of positions, for some queries of several neighbouring KV heads.

It takes the keys, and later the values, a block at a time for all those heads. That reads 16 streams of
neighbouring memory, which the processor prefetches. One head at a time is three times as slow.
"""

import math

import numpy as np

from nebulasd.kernels.cpu.access import load, load_rows, store, store_rows
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.functions import exp
from nebulasd.kernels.cpu.heights import call_with_height
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.pointers import prefetch, scratch
from nebulasd.kernels.cpu.tiles import arange, fma, full, max_of, maximum, sum_of, transpose, where
from nebulasd.ragged import BLOCK

SPAN = 4 * BLOCK  # positions for each update of the online softmax
QUERIES = 96  # the most queries in one call, over all its heads
MAX_DIM = 256
ROWS = 6 if LANES == 16 else 3  # queries whose sums stay in registers
STRIP = 4 * LANES  # elements of a value that those queries take at once
AHEAD = 2  # heads by which prefetches run ahead


# A query's state is a row of floats: its top score, the sum of its softmax numerators, and from MIXED on the
# sum of its values, each times its numerator.
TOP, TOTAL, MIXED = 0, 1, 16


@device
def pitch_of(dim):
    """Return the number of floats that one attention head takes in scratch memory."""
    return (dim + 63) // 64 * 64


@device
def _prefetch_head(head, offsets, head_bytes):
    for row in range(BLOCK):
        prefetch(head + offsets[row], head_bytes)


@device
def _read_keys(head, READ, offsets, dim, keys):
    """Copy a block's keys, transposed, to `keys` [dim, BLOCK]. Unwritten slots spoil only their columns."""
    square = scratch(LANES, LANES, np.float32)
    for first in range(0, BLOCK, LANES):
        for at in range(0, dim, LANES):
            if at + LANES <= dim:  # the usual case, which the compiler keeps in registers
                for row in range(LANES):
                    store(square + row * LANES, READ(head + offsets[first + row], at, LANES))
            else:
                for row in range(LANES):
                    store(square + row * LANES, READ(head + offsets[first + row], at, dim - at))
            store_rows(keys + at * BLOCK + first, BLOCK, transpose(load_rows(square, LANES, LANES, LANES)))


@device
def _read_values(head, READ, offsets, dim, count, values):
    """Copy a block's first `count` values to `values` [BLOCK, pitch].

    In the KV pool, their stride would map them all to one set of the L1 cache.
    """
    pitch = pitch_of(dim)
    for row in range(count):
        source, out = head + offsets[row], values + row * pitch
        for first in range(0, dim, STRIP):
            if first + STRIP <= dim:
                for at in range(0, STRIP, LANES):
                    store(out + first + at, READ(source, first + at, LANES))
            else:
                for at in range(first, first + STRIP, LANES):
                    store(out + at, READ(source, at, dim - at))


@device
def _score(shape, queries, keys, dim, scores):
    """Write the dot products of `shape.rows` queries with a block's keys to `scores`.

    Even and odd elements have separate sums, so that a lone query waits less for each addition.
    """
    even = odd = full(shape.rows, BLOCK, 0.0)
    pitch = pitch_of(dim)
    for at in range(0, dim, 2):
        even = fma(load_rows(queries + at, pitch, shape.rows, 1), load(keys + at * BLOCK, BLOCK), even)
        odd = fma(
            load_rows(queries + at + 1, pitch, shape.rows, 1), load(keys + (at + 1) * BLOCK, BLOCK), odd
        )
    store_rows(scores, SPAN, even + odd)


@device
def _update_softmax(shares, first, end, dim, state):
    """Do one step of the online softmax, and rescale `state` if the top score rises.

    The span's scores in `shares` are replaced by softmax numerators, which are 0 outside [first, end).
    """
    scores = where((arange(SPAN) >= first) & (arange(SPAN) < end), load(shares, SPAN), -math.inf)
    old_top = state[TOP]
    state[TOP] = max_of(maximum(scores, old_top))
    numerators = exp(scores - state[TOP])
    store(shares, numerators)
    if state[TOP] != old_top:
        decay = exp(full(1, 1, old_top - state[TOP]))
        store(state + TOTAL, load(state + TOTAL, 1) * decay)
        for at in range(MIXED, MIXED + dim, STRIP):
            store(state + at, load(state + at, STRIP) * decay)
    state[TOTAL] += sum_of(numerators)


@device
def _mix(shape, states, shares, values, first, end, dim):
    """Add a block's weighted values in [first, end) to the states of `shape.rows` queries.

    Values outside that range may be NaN, and are not read.
    """
    pitch = pitch_of(dim)
    for at in range(0, dim, STRIP):
        sums = load_rows(states + MIXED + at, MIXED + pitch, shape.rows, STRIP)
        for key in range(first, end):
            sums = fma(
                load_rows(shares + key, SPAN, shape.rows, 1), load(values + key * pitch + at, STRIP), sums
            )
        store_rows(states + MIXED + at, MIXED + pitch, sums)


@device
def _visible_range(visible, query, start):
    """Return the range of offsets that a query sees in the block that begins at position `start`."""
    firsts, ends = visible
    return min(max(firsts[query] - start, 0), BLOCK), max(min(ends[query] - start, BLOCK), 0)


@device
def attend_span(kv, READ, layout, offsets, start, heads, count, head_stride, queries, visible, states):
    """Update the states of `count` queries for each of `heads`, with the SPAN positions from `start` on.

    `kv` points to the first head's key in slot 0, and `offsets` has the bytes from there to each position's.
    `visible` holds where each query's positions start, and where they end. `queries` and `states` have a row
    for each query, and their heads are `head_stride` rows apart.
    """
    _, head_bytes, to_values, dim = layout
    firsts, ends = visible
    pitch, size = pitch_of(dim), MIXED + pitch_of(dim)
    shares, cached = scratch(QUERIES, SPAN, np.float32), scratch(BLOCK, MAX_DIM, np.float32)
    blocks = range(max(firsts[0] - start, 0) // BLOCK * BLOCK, min(ends[count - 1] - start, SPAN), BLOCK)
    for at in blocks:
        for head in range(heads):
            if head + AHEAD < heads:
                _prefetch_head(kv + (head + AHEAD) * head_bytes, offsets + at, head_bytes)
            _read_keys(kv + head * head_bytes, READ, offsets + at, dim, cached)
            for query in range(0, count, ROWS):
                rows, index = min(ROWS, count - query), head * head_stride + query
                if ends[query + rows - 1] > start + at:
                    arguments = queries + index * pitch, cached, dim, shares + index * SPAN + at
                    call_with_height(rows, ROWS, _score, arguments)
    for head in range(heads):
        for query in range(count):
            index = head * head_stride + query
            _update_softmax(
                shares + index * SPAN, firsts[query] - start, ends[query] - start, dim, states + index * size
            )
    for at in blocks:
        values = kv + to_values
        written = _visible_range(visible, count - 1, start + at)[1]
        for head in range(heads):
            if head + AHEAD < heads:
                _prefetch_head(values + (head + AHEAD) * head_bytes, offsets + at, head_bytes)
            _read_values(values + head * head_bytes, READ, offsets + at, dim, written, cached)
            query = 0
            while query < count:
                rows, index = min(ROWS, count - query), head * head_stride + query
                first, end = _visible_range(visible, query, start + at)
                if _visible_range(visible, query + rows - 1, start + at) != (first, end):
                    rows = 1
                if first < end:
                    operands = states + index * size, shares + index * SPAN + at, cached, first, end, dim
                    call_with_height(rows, ROWS, _mix, operands)
                query += rows
