# mypy: allow-untyped-defs
"""Quantize a matmul's float32 activations to int8 or bfloat16, row by row, for `dot_matmul.py`.

The result is [groups, rows, ROW_WORDS], with the groups of the matrix. A row's words start with its quantized
inputs. For int8, FACTS words of metadata follow for each GRID inputs.
"""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.cpu.access import load_up_to, store, store_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.dots import BYTE_DOT
from nebulasd.kernels.cpu.halves import to_bfloat16
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Floats, Ints, cast
from nebulasd.kernels.cpu.tiles import convert, full, max_of, maximum, sum_of, view, where
from nebulasd.kernels.cpu.word_panels import MAX_GROUP, WordPanels
from nebulasd.kernels.packed import GRID

# A grid's metadata: SCALE is the float32 scale of the span that starts at this grid. START is the initial
# value of that span's integer sums, which cancels the dot instruction's excess. SUM is the sum of this
# grid's inputs, in the low 16 bits.
SCALE, START, SUM, FACTS = range(4)
FIRST_FACT = MAX_GROUP // 4
ROW_WORDS = FIRST_FACT + FACTS * MAX_GROUP // GRID
EXCESS = BYTE_DOT.excess
ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
ROUNDER_BITS = 0x4B400000
STEP = 16  # inputs; every span and grid is a multiple
PROGRAM_ROWS = 4


@device
def span_of(bits, group):
    """Return how many inputs of a row share a scale, for weights of this many bits.

    An outlier coarsens its whole span. That error is small beside the error of 4-bit weights, but would
    triple the error with 8-bit weights.
    """
    return group if bits == 4 else min(group, GRID)


@device
def _to_int8(x, count, codes, facts, span):
    """Quantize one span, of which only the first `count` inputs exist. NaN or infinity gives a NaN scale."""
    peaks = full(1, STEP, 0)
    for at in range(0, span, STEP):
        peaks = maximum(view(load_up_to(x + at, STEP, count - at, 0.0), np.int32) & 0x7FFFFFFF, peaks)
    peak = view(full(1, 1, max_of(peaks)), np.float32)
    inverse = 127.0 / maximum(1e-30, peak)
    total = 0
    for first in range(0, span, GRID):
        sums = full(1, STEP, 0)
        for at in range(first, min(first + GRID, span), STEP):
            rounded = load_up_to(x + at, STEP, count - at, 0.0) * inverse + ROUNDER
            integers = view(rounded, np.int32) - ROUNDER_BITS
            store(codes + at, convert(integers, np.int8))
            sums += integers
        facts[first // GRID * FACTS + SUM] = sum_of(sums) & 0xFFFF
        total += sum_of(sums)
    facts[START] = -EXCESS * total
    store_up_to(cast(facts + SCALE, np.float32), where(peak < np.inf, peak / 127.0, np.nan), 1)


@Kernel
def _quantize_rows(
    program: int,
    x: Floats,  # [rows, inputs]
    out: Ints,  # [groups, rows, ROW_WORDS]
    rows: int,
    inputs: int,
    groups: int,
    group: int,
    bits: int,  # of the weights
) -> None:
    """A program owns PROGRAM_ROWS rows."""
    step = STEP if bits == 16 else span_of(bits, group)
    for row in range(program * PROGRAM_ROWS, min((program + 1) * PROGRAM_ROWS, rows)):
        for index in range(groups):
            source, words = x + row * inputs + index * group, out + (index * rows + row) * ROW_WORDS
            at = 0
            while at < group:
                left = inputs - index * group - at
                if bits == 16:
                    store(cast(words, np.int16) + at, to_bfloat16(load_up_to(source + at, STEP, left, 0.0)))
                else:
                    facts = words + FIRST_FACT + at // GRID * FACTS
                    _to_int8(source + at, left, cast(words, np.int8) + at, facts, step)
                at += step


def quantize_rows(x: Tensor, matrix: WordPanels) -> Tensor:
    rows, inputs = x.shape
    groups = matrix.records.shape[1]
    assert inputs == matrix.inputs
    padded = x.new_empty(groups * rows + 1, ROW_WORDS, dtype=torch.int32)  # a tile may read one row too many
    out = padded[:-1].view(groups, rows, ROW_WORDS)
    _quantize_rows[-(-rows // PROGRAM_ROWS)](
        x.contiguous(), out, rows, inputs, groups, matrix.group, matrix.bits
    )
    return out
