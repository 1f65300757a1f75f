# mypy: allow-untyped-defs
"""Quantizes dense weights to 8 or 4 bits, by searching for the grid that loses least.

The loss is `sum(importance * (weight - quantized weight)**2)`. Each SIMD lane tries one candidate. Tiles have
the same widths on every CPU, so every machine finds the same grids.
"""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.cpu.access import load, store
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.float_types import FLOAT_ACCESS
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Constant, Floats, Ints, scratch
from nebulasd.kernels.cpu.tiles import (
    arange,
    convert,
    fma,
    full,
    max_of,
    maximum,
    min_of,
    minimum,
    view,
    where,
)
from nebulasd.kernels.packed import GRID

STEP = 16  # inputs; every group is a multiple
MAX_GROUP = 128
SCALES = 32  # candidates for an 8-bit group
GRIDS = 64  # candidates for a 4-bit grid: 4 steps, each with 16 offsets
ROUNDER = 1.5 * 2**23
LEAST_PEAK = 1e-20


@device
def _round(x):
    return x + ROUNDER - ROUNDER


@device
def _peak(x, count):
    """Return the largest magnitude, at least LEAST_PEAK, as a 1 x 1 tile. It is NaN if any value is."""
    peaks = full(1, STEP, 0)
    for at in range(0, count, STEP):
        peaks = maximum(view(load(x + at, STEP), np.int32) & 0x7FFFFFFF, peaks)
    return maximum(LEAST_PEAK, view(full(1, 1, max_of(peaks)), np.float32))


@device
def _best(losses, values):
    """Return the value in the first lane that has the least loss."""
    lane = min_of(where(losses == min_of(losses), arange(losses.columns), losses.columns - 1))
    spilled = scratch(1, GRIDS, np.float32)
    store(spilled, values)
    return spilled[lane]


@device
def _to_int8(x, importance, count, codes):
    """Quantize one group to 8-bit `codes`, and return its scale.

    The candidate scales put the largest weight on a level from 119 to 127, or between two such levels.
    """
    inverses = fma(convert(arange(SCALES), np.float32), -8 / SCALES, 127.4) / _peak(x, count)
    losses = full(1, SCALES, 0.0)
    for at in range(count):
        error = inverses * x[at] - _round(inverses * x[at])
        losses = fma(error * importance[at], error, losses)
    relative = inverses / max_of(inverses)
    inverse = _best(losses / (relative * relative), inverses)
    for at in range(0, count, STEP):
        store(codes + at, convert(view(load(x + at, STEP) * inverse + (ROUNDER + 128), np.int32), np.uint8))
    return np.float32(1) / inverse


@device
def _level(x, inverse_steps, offsets):
    """Return the nearest of a grid's 16 levels, and how many steps `x` lies from it."""
    position = (x - offsets) * inverse_steps
    level = _round(minimum(15.0, maximum(0.0, position)))
    return level, position - level


@device
def _to_grid(x, importance, count, codes):
    """Quantize `x`, which lies between 1 and 255, to 4-bit `codes`. Return their grid, as in `Packed`.

    The candidate steps are the one that covers all of `x` and the three below it, which clip its ends. For
    each step, the candidate offsets span the placements that cover as much of `x` as that step can, and half
    a step more on either side.
    """
    low, high = min_of(load(x, STEP)), max_of(load(x, STEP))
    for at in range(STEP, count, STEP):
        low, high = min(low, min_of(load(x + at, STEP))), max(high, max_of(load(x + at, STEP)))
    covering = _round((full(1, GRIDS, high) - low) / 15.0 + 0.5)
    steps = minimum(17.0, maximum(1.0, covering - convert(arange(GRIDS) >> 4, np.float32)))
    slack = high - low - steps * 15.0
    spread = (convert(arange(GRIDS) & 15, np.float32) - 7.5) / 16.0 * (maximum(slack, 0.0 - slack) + steps)
    offsets = minimum(255.0 - steps * 15.0, maximum(0.0, _round(slack * 0.5 + low + spread)))
    inverse_steps, losses = 1.0 / steps, full(1, GRIDS, 0.0)
    for at in range(count):
        error = _level(x[at], inverse_steps, offsets)[1]
        losses = fma(error * importance[at], error, losses)
    losses *= steps * steps
    step, offset = _best(losses, steps), _best(losses, offsets)
    for at in range(0, count, STEP):
        level = _level(load(x + at, STEP), np.float32(1) / step, offset)[0]
        store(codes + at, convert(view(level + ROUNDER, np.int32), np.uint8))
    return np.int32(step) | np.int32(offset) << 8


@Kernel
def _quantize(
    output: int,
    weight: Bytes,  # [outputs, inputs] of the type that READ takes
    importance: Floats,  # [inputs]
    codes: Bytes,  # [outputs, inputs]
    scales: Floats,  # [outputs, inputs / group]
    grids: Ints,  # [outputs, inputs / GRID], or null for 8 bits
    inputs: int,
    group: int,
    READ: Constant,
) -> None:
    """A program owns one output."""
    x, grid = scratch(1, MAX_GROUP, np.float32), min(group, GRID)
    for index in range(inputs // group):
        column = index * group
        first = output * inputs + column
        for at in range(0, group, LANES):
            store(x + at, READ(weight, first + at, LANES))
        if not grids:
            scales[first // group] = _to_int8(x, importance + column, group, codes + first)
            continue
        peak = _peak(x, group)
        store(scales + first // group, peak / 127.0)
        for at in range(0, group, STEP):
            store(x + at, fma(load(x + at, STEP), 127.0 / peak, 128.0))
        for at in range(0, group, GRID):
            grids[(first + at) // grid] = _to_grid(x + at, importance + column + at, grid, codes + first + at)


def quantize(
    weight: Tensor, importance: Tensor, bits: int, group: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the codes, scales and grids that `pack` takes."""
    outputs, inputs = weight.shape
    assert group % STEP == 0 and group <= MAX_GROUP and inputs % group == 0
    codes = torch.empty(outputs, inputs, dtype=torch.uint8)
    scales = torch.empty(outputs, inputs // group)
    grids = torch.empty(outputs, inputs // min(group, GRID), dtype=torch.int32) if bits == 4 else None
    read = FLOAT_ACCESS[weight.dtype].read
    _quantize[outputs](weight.contiguous(), importance, codes, scales, grids, inputs, group, read)
    return codes, scales, grids
