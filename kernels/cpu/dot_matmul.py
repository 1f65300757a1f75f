# mypy: allow-untyped-defs
"""Matmuls on a CPU's dot-product instructions: int8 rows by 4-bit or 8-bit weights, and bfloat16 by bfloat16.

Integer sums are exact, and floats are added in the order of the inputs, so a row's bits depend on no other
row. For each group of inputs, with one term for each span of a row that shares a scale:

    total += weight_scale * sum(row_scale * (int8 inputs . int8 weights))
"""

import numpy as np
from torch import Tensor

from nebulasd.kernels.cpu.access import load, load_rows, load_up_to, store, store_rows, store_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.dots import BYTE_DOT, add_byte_pairs, add_short_pairs, dot_bfloat16, dot_bytes
from nebulasd.kernels.cpu.float_matmul import JOB
from nebulasd.kernels.cpu.heights import call_with_height
from nebulasd.kernels.cpu.host import REGISTERS
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Constant, Floats, Ints, cast, prefetch, scratch
from nebulasd.kernels.cpu.row_quantization import (
    FACTS,
    FIRST_FACT,
    ROW_WORDS,
    SCALE,
    START,
    SUM,
    quantize_rows,
    span_of,
)
from nebulasd.kernels.cpu.tiles import convert, fma, full, view
from nebulasd.kernels.cpu.word_panels import MAX_GROUP, PANEL, WordPanels
from nebulasd.kernels.packed import GRID

ROWS = 6 if REGISTERS == 32 else 5  # rows of a tile, whose sums fill most of the registers
CHUNK = 192  # rows whose inputs and totals stay in the caches while a panel is read
LEAD = 3072  # words by which prefetches run ahead of the weights
EXCESS, PAIRS = BYTE_DOT.excess, BYTE_DOT.pairs
NIBBLES = 0x0F0F0F0F


@device
def _grids(group):
    return (group + GRID - 1) // GRID


@device
def _load_grid(record, index):
    """Return each output's step (in both halves of its word) and offset, for one grid of a 4-bit record."""
    both = convert(load(cast(record + PANEL, np.uint16) + index * PANEL, PANEL), np.int32)
    return (both & 255) * 0x10001, both >> 8


@device
def _bytes_of(codes, steps, offsets):
    """Compute `code * step + offset` in each byte. It stays below 256, so no carry reaches the next byte."""
    return view(view(codes & NIBBLES, np.int16) * view(steps, np.int16), np.int32) + offsets * 0x01010101


@device
def _expand(record, out, group):
    """Write a 4-bit record as an 8-bit one."""
    codes = record + PANEL + _grids(group) * PANEL // 2
    store(out, load(record, PANEL))
    for index in range(_grids(group)):
        steps, offsets = _load_grid(record, index)
        for word in range(index * GRID // 8, min((index + 1) * GRID, group) // 8):
            both = load(codes + word * PANEL, PANEL)
            store(out + (1 + 2 * word) * PANEL, _bytes_of(both, steps, offsets))
            store(out + (2 + 2 * word) * PANEL, _bytes_of(both >> 4, steps, offsets))


@device
def _column(pointer, shape):
    """Load one word from each of the tile's quantized rows."""
    return load_rows(pointer, ROW_WORDS, shape.rows, 1)


@device
def _start(facts, shape):
    """Return the initial integer sums of a span, which cancel the dot instruction's excess."""
    zeros = full(shape.rows, PANEL, 0)
    return zeros + _column(facts + START, shape) if EXCESS else zeros


@device
def _add_scaled(totals, tile, record):
    scales = load(cast(record, np.float32), PANEL)
    store_rows(totals, PANEL, fma(tile, scales, load_rows(totals, PANEL, tile.rows, PANEL)))


# Each `_add_` function adds one record times a tile to `totals` [shape.rows, PANEL]. For each word of a row,
# it prefetches `pace` words further on from `ahead`. `group` is no constant: LLVM would unroll the loops, and
# prefetches that come in bursts cost a fifth of the bandwidth.


@device
def _add_bfloat16(shape, x, record, totals, ahead, pace, group):
    sums = load_rows(totals, PANEL, shape.rows, PANEL)
    for word in range(group // 2):
        prefetch(ahead + word * pace, 4 * PANEL)
        sums = dot_bfloat16(sums, load(record + word * PANEL, PANEL), _column(x + word, shape))
    store_rows(totals, PANEL, sums)


@device
def _add_int8(shape, x, record, totals, ahead, pace, group):
    scaled = full(shape.rows, PANEL, 0.0)
    for index in range(_grids(group)):
        facts = x + FIRST_FACT + index * FACTS
        sums = _dot_int8(shape, x, record, facts, ahead, pace, index * GRID, span_of(8, group), 4 * PANEL)
        scaled = fma(sums, _column(cast(facts + SCALE, np.float32), shape), scaled)
    _add_scaled(totals, scaled, record)


@device
def _add_expanded(shape, x, record, totals, ahead, pace, group):
    facts = x + FIRST_FACT
    sums = _dot_int8(shape, x, record, facts, ahead, pace, 0, group, 2 * PANEL)
    _add_scaled(totals, sums * _column(cast(facts + SCALE, np.float32), shape), record)


@device
def _dot_int8(shape, x, record, facts, ahead, pace, first, span, prefetched):
    """Return the integer dot products over one span of inputs, as floats."""
    sums = _start(facts, shape)
    for word in range(first // 4, (first + span) // 4):
        prefetch(ahead + word * pace, prefetched)
        sums = dot_bytes(sums, load(record + (1 + word) * PANEL, PANEL), _column(x + word, shape))
    return convert(sums, np.float32)


@device
def _add_int4(shape, x, record, totals, ahead, pace, group):
    """With PAIRS, sum the plain codes in 16 bits, where 16 * 15 * 127 fits, and then apply each grid."""
    codes, facts = record + PANEL + _grids(group) * PANEL // 2, x + FIRST_FACT
    sums = _start(facts, shape)
    for index in range(_grids(group)):
        steps, offsets = _load_grid(record, index)
        pairs = full(shape.rows, PANEL, 0)
        for word in range(index * GRID // 8, min((index + 1) * GRID, group) // 8):
            prefetch(ahead + 2 * word * pace, 5 * PANEL)
            both = load(codes + word * PANEL, PANEL)
            if PAIRS:
                pairs = add_byte_pairs(pairs, both & NIBBLES, _column(x + 2 * word, shape))
                pairs = add_byte_pairs(pairs, both >> 4 & NIBBLES, _column(x + 2 * word + 1, shape))
            else:
                sums = dot_bytes(sums, _bytes_of(both, steps, offsets), _column(x + 2 * word, shape))
                sums = dot_bytes(sums, _bytes_of(both >> 4, steps, offsets), _column(x + 2 * word + 1, shape))
        if PAIRS:
            sums = add_short_pairs(sums, pairs, steps)
            sums = add_short_pairs(sums, offsets - 128, _column(facts + index * FACTS + SUM, shape))
    _add_scaled(totals, convert(sums, np.float32) * _column(cast(facts + SCALE, np.float32), shape), record)


@device
def _add_tiles(x, record, ADD, tiles, height, taller, totals, ahead, pace, stride, group):
    """Call ADD on each tile of rows, of which the first `taller` have `height + 1` rows.

    Each tile prefetches `stride` words.
    """
    for tile in range(tiles):
        rows = height + 1 if tile < taller else height
        call_with_height(rows, ROWS, ADD, (x, record, totals, ahead, pace, group))
        x += rows * ROW_WORDS
        totals += rows * PANEL
        ahead += stride


@device
def _subtract_zero_points(x, rows, record, zeros, totals, group):
    """Apply the zero points to `totals`: sum(x * (w - zero)) = sum(x * w) - zero * sum(x)."""
    for row in range(rows):
        total = np.float32(0)
        for index in range(_grids(group)):
            facts = x + row * ROW_WORDS + FIRST_FACT + index * FACTS
            total -= cast(facts, np.float32)[SCALE] * np.float32(np.int16(facts[SUM]))
        _add_scaled(totals + row * PANEL, load(zeros, PANEL) * total, record)


@Kernel
def _matmul(
    program: int,
    x: Ints,  # [groups, rows, ROW_WORDS], and one more row, from `quantize_rows`
    bias: Floats,  # [outputs], or null
    out: Floats,  # [rows, outputs]
    jobs: Ints,  # [any, JOB], or null for all rows times the first matrix
    rows: int,
    outputs: int,  # the rest is as in `WordPanels`
    group: int,
    records: Ints,  # [panels, groups, size]
    groups: int,
    size: int,
    zeros: Floats,
    ADD: Constant,
    BITS: Constant,
) -> None:
    """A program owns one panel, for one job or one chunk of the rows."""
    panels = (outputs + PANEL - 1) // PANEL
    part, panel = divmod(program, panels)
    column, chunks = panel * PANEL, (rows + CHUNK - 1) // CHUNK
    begin, end = part * rows // chunks, (part + 1) * rows // chunks
    if jobs:
        job = jobs + part * JOB
        panel, begin, end = panel + job[0] * panels, job[1], job[1] + job[2]
    totals, expanded = scratch(CHUNK, PANEL, np.float32), scratch(MAX_GROUP, PANEL, np.int32)
    words = group // (2 if BITS == 16 else 4)
    for first in range(begin, end, CHUNK):
        count = min(CHUNK, end - first)
        # Once arithmetic is the limit, int8 does best with both its integer and its scaled sums in registers.
        tallest = 3 if BITS == 8 and count > 2 * ROWS else ROWS
        tiles = (count + tallest - 1) // tallest
        height, taller = divmod(count, tiles)
        # Two tiles of unequal height stream weights a tenth slower, so the second gets a row whose result is
        # unused. With 4 bits or few registers, arithmetic is the limit by then, and that row would cost more.
        if tiles == 2 and BITS != 4 and REGISTERS == 32:
            height, taller = height + taller, 0
        pace = (size + tiles * words - 1) // (tiles * words)
        for row in range(count):
            start = load_up_to(bias + column, PANEL, outputs - column, 0.0) if bias else full(1, PANEL, 0.0)
            store(totals + row * PANEL, start)
        for index in range(groups):
            record, inputs = records + (panel * groups + index) * size, x + (index * rows + first) * ROW_WORDS
            rest = tiles, height, taller, totals, record + LEAD, pace, words * pace, group
            if BITS == 4 and not PAIRS and tiles > 1:  # decoding once for all tiles pays
                _expand(record, expanded, group)
                _add_tiles(inputs, expanded, _add_expanded, *rest)
            else:
                _add_tiles(inputs, record, ADD, *rest)
            if BITS == 8 and zeros:
                zero_points = zeros + (panel * groups + index) * PANEL
                _subtract_zero_points(inputs, count, record, zero_points, totals, group)
        for row in range(count):
            result = load(totals + row * PANEL, PANEL)
            store_up_to(out + (first + row) * outputs + column, result, outputs - column)


ADDERS = {16: _add_bfloat16, 8: _add_int8, 4: _add_int4}


def dot_matmul(
    x: Tensor, matrix: WordPanels, bias: Tensor | None = None, jobs: Tensor | None = None
) -> Tensor:
    """Return `x @ matrix.T + bias` for a float32 `x`. With `jobs`, rows in no job are left unwritten."""
    quantized = quantize_rows(x, matrix)
    out = x.new_empty(len(x), matrix.outputs)
    parts = -(-len(x) // CHUNK) if jobs is None else len(jobs)
    _matmul[-(-matrix.outputs // PANEL) * parts](
        quantized, bias, out, jobs, len(x), matrix.outputs, matrix.group,
        matrix.records, *matrix.records.shape[1:], matrix.zeros, ADDERS[matrix.bits], matrix.bits,
    )  # fmt: skip
    return out
