# mypy: allow-untyped-defs
"""Matmul by a quantized matrix, whose weights are dequantized only in registers. It uses split-K."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.dispatch import with_twin
from nebulasd.kernels.packed import Packed, dequantize, load_tile, tile_arguments

SUM_TILE = 256
LEAST_STEPS = 2  # per program; with fewer, its partial sums would move more bytes than its weights


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # per step
    warps: int
    stages: int
    per_sm: int  # inputs are split among programs until each SM has this many programs


# A launch takes the first tiling that holds all the rows, or else the last. No tiling spills a register.
FEW_ROWS = (
    Tiling(rows=16, outputs=64, inputs=256, warps=4, stages=3, per_sm=3),
    Tiling(rows=32, outputs=128, inputs=128, warps=4, stages=3, per_sm=2),
)
TILINGS = (
    *FEW_ROWS,
    Tiling(rows=64, outputs=128, inputs=64, warps=4, stages=3, per_sm=2),
    Tiling(rows=128, outputs=128, inputs=64, warps=8, stages=4, per_sm=1),
)
HOPPER_TILINGS = (
    *FEW_ROWS,
    Tiling(rows=64, outputs=128, inputs=128, warps=4, stages=3, per_sm=2),
    Tiling(rows=128, outputs=128, inputs=64, warps=4, stages=3, per_sm=2),
    Tiling(rows=256, outputs=128, inputs=64, warps=8, stages=4, per_sm=1),
)
FLOAT32_TILING = Tiling(rows=16, outputs=32, inputs=64, warps=4, stages=2, per_sm=3)


@functools.cache
def _gpu(device: torch.device) -> Any:
    """Return the GPU's properties, or those of a small dummy GPU in Triton's interpreter."""
    if device.type != "cuda":
        return SimpleNamespace(major=9, multi_processor_count=4)
    return torch.cuda.get_device_properties(device)


def tilings_for(x: Tensor) -> tuple[Tiling, ...]:
    if x.dtype == torch.float32:
        return (FLOAT32_TILING,)
    return HOPPER_TILINGS if _gpu(x.device).major == 9 else TILINGS


def choose_tiling(x: Tensor) -> Tiling:
    tilings = tilings_for(x)
    return next((tiling for tiling in tilings if len(x) <= tiling.rows), tilings[-1])


def multiply_reference(
    x: Tensor, matrix: Packed, bias: Tensor | None, tiling: Tiling | None = None
) -> Tensor:
    weight = dequantize(matrix).to(x.dtype).float()
    return F.linear(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)


@triton.jit(do_not_specialize=["rows", "steps"])
def _multiply(
    x,  # [rows, INPUTS]
    bias,  # [OUTPUTS], or None
    out,  # [splits, rows, OUTPUTS]
    rows,
    steps,  # of one split
    words,  # these eight are the matrix, as `load_tile` takes it
    scales,
    zeros,
    grids,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program owns a tile of rows and outputs, over one split of the inputs (split-K).

    It computes the transpose, with the weights on the left. A tensor core of sm_90 takes its left operand
    from registers, and its right operand may be as narrow as a small batch.
    """
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    split = tl.program_id(2)
    read = output if OUTPUTS % TILE_OUTPUTS == 0 else tl.minimum(output, OUTPUTS - 1)
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    last = tl.minimum((split + 1) * steps, tl.cdiv(INPUTS, TILE_INPUTS))
    for step in tl.range(split * steps, last, num_stages=STAGES):
        first = step * TILE_INPUTS
        column = first + tl.arange(0, TILE_INPUTS)[:, None]
        live = row[None, :] < rows
        if INPUTS % TILE_INPUTS != 0:
            live &= column < INPUTS
        inputs = tl.load(x + row[None, :] * INPUTS + column, mask=live, other=0.0)
        weights = load_tile(
            words, scales, zeros, grids, read, first, OUTPUTS, INPUTS, KIND, GROUP, TILE_INPUTS, inputs.dtype
        )
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + read).to(tl.float32)[:, None]
    at = (split * rows + row[None, :]) * OUTPUTS + output[:, None]
    tl.store(
        out + at, total.to(out.dtype.element_ty), mask=(row[None, :] < rows) & (output[:, None] < OUTPUTS)
    )


@triton.jit
def _sum_splits(
    sums,  # float32 [SPLITS, rows, OUTPUTS]
    bias,  # [OUTPUTS], or None
    out,  # [rows, OUTPUTS]
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Add up the split-K partial sums. A program owns a tile of one row.

    Atomic adds would save this launch, but their order, and so their rounding, would differ between runs.
    """
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = output < OUTPUTS
    total = tl.zeros((TILE,), tl.float32)
    if bias is not None:
        total += tl.load(bias + output, mask=live).to(tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * tl.num_programs(0) + tl.program_id(0)) * OUTPUTS + output, mask=live)
    tl.store(out + tl.program_id(0) * OUTPUTS + output, total.to(out.dtype.element_ty), mask=live)


@with_twin(multiply_reference)
def multiply(x: Tensor, matrix: Packed, bias: Tensor | None, tiling: Tiling | None = None) -> Tensor:
    """Return `x @ matrix.T + bias`. The columns of `x` must already be permuted by `matrix.order`.

    Only benchmarks pass a `tiling`. No workspace outlives a call, so any number of streams and graphs may
    share a matrix.
    """
    rows = len(x)
    outputs, inputs = matrix.shape
    tiling = tiling or choose_tiling(x)
    tiles = triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs)
    all_steps = triton.cdiv(inputs, tiling.inputs)
    # Split K until the grid has `per_sm` programs for each SM.
    wanted = max(tiling.per_sm * _gpu(x.device).multi_processor_count // max(tiles[0] * tiles[1], 1), 1)
    steps = max(triton.cdiv(all_steps, wanted), LEAST_STEPS)
    splits = triton.cdiv(all_steps, steps)
    out = x.new_empty(rows, outputs)
    sums = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    _multiply[(*tiles, splits)](
        x.contiguous(), bias if splits == 1 else None, sums, rows, steps, **tile_arguments(matrix),
        TILE_ROWS=tiling.rows, TILE_OUTPUTS=tiling.outputs, TILE_INPUTS=tiling.inputs, STAGES=tiling.stages,
        num_warps=tiling.warps,
    )  # fmt: skip
    if splits > 1:
        _sum_splits[(rows, triton.cdiv(outputs, SUM_TILE))](
            sums, bias, out, outputs, splits, SUM_TILE, num_warps=2
        )
    return out
