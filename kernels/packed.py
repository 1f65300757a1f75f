# mypy: allow-untyped-defs
"""The packed layout that all 4-bit and 8-bit matrices share, and how a kernel dequantizes a tile of it.

A row is cut into runs of 16 half-words (16 bits each). Bit field j of a run's half-word p holds the run's
input 16 * j + p. So one shift and one mask of a 32-bit word give two neighbouring inputs, in the register
where a tensor core wants them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.dispatch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
RUN = 16
ROW_MULTIPLE = 64  # inputs; a row is padded to whole runs
BITS = {"int4": 4, "int8": 8, "fp8": 8}
GRID = 32  # inputs that share a step and an offset, unless a group has fewer
_GRID = tl.constexpr(GRID)
ALL = slice(None)


@dataclass(frozen=True, kw_only=True)
class Packed:
    """A quantized matrix, whose weight [o, i] is (code - zero) * scale.

    Integer codes are unsigned, and FP8 has no zero point.

    With `grids`, a weight is (code * step + offset - 128) * scale. A grid is such a step and offset: the 16
    codes choose among evenly spaced 8-bit integers (offset + 15 * step < 256), so a CPU needs only one float
    multiplication for each group.
    """

    kind: str  # a key of BITS
    inputs: int
    group: int  # inputs per scale and zero point: a power of two from 16 that divides `inputs`, or 0 for all
    words: Tensor  # int32 [outputs, padded inputs * bits / 32]
    scales: Tensor  # float32 [groups, outputs]
    zeros: Tensor | None = None  # int32 [groups, outputs], since Triton prefetches nothing narrower
    grids: Tensor | None = None  # int32 [inputs / GRID, outputs]: step | offset << 8
    order: Tensor | None = None  # int32 [inputs]: column i multiplies input order[i]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.inputs

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, Tensor))

    @property
    def by_output(self) -> dict[str, Tensor]:
        """The tensors that have a column for each output, by name."""
        parts = dict(scales=self.scales, zeros=self.zeros, grids=self.grids)
        return {name: part for name, part in parts.items() if part is not None}

    def codes(self, rows: slice = ALL) -> Tensor:
        """Unpack the codes of `rows`, as uint8 [rows, inputs]."""
        bits = BITS[self.kind]
        halves = self.words[rows].view(torch.int16).unflatten(1, (-1, RUN))
        fields = [(halves >> shift).to(torch.uint8) for shift in range(0, 16, bits)]
        return torch.stack(fields, 2).bitwise_and_(2**bits - 1).flatten(1)[:, : self.inputs]

    def zero_points(self, rows: slice = ALL) -> Tensor:
        """Return float32 [groups, rows]. Without `zeros`, an integer's zero point is the middle code."""
        if self.zeros is None:
            return torch.full_like(
                self.scales[:, rows], 0 if self.kind == "fp8" else 2 ** (BITS[self.kind] - 1)
            )
        return self.zeros[:, rows].float()

    def __getitem__(self, rows: slice) -> "Packed":
        parts: dict[str, Any] = {name: part[:, rows].contiguous() for name, part in self.by_output.items()}
        return replace(self, words=self.words[rows], **parts)

    def to(self, device: torch.device) -> "Packed":
        parts: dict[str, Any] = {
            name: part.to(device) for name, part in vars(self).items() if torch.is_tensor(part)
        }
        return replace(self, **parts)


Matrix = Tensor | Packed  # [outputs, inputs]


def pack(
    kind: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group: int,
    order: Tensor | None = None,
    grids: Tensor | None = None,
) -> Packed:
    """Pack the uint8 `codes` [outputs, inputs]. `scales`, `zeros` and `grids` also have a row per output."""
    bits, inputs = BITS[kind], codes.shape[1]
    fields = F.pad(codes, (0, -inputs % ROW_MULTIPLE)).unflatten(1, (-1, 16 // bits, RUN)).unbind(2)
    halves = fields[0].to(torch.int16).contiguous()
    for index in range(1, len(fields)):
        halves |= fields[index].to(torch.int16) << bits * index
    return Packed(
        kind=kind,
        inputs=inputs,
        group=group,
        words=halves.flatten(1).view(torch.int32),
        scales=scales.T.float().contiguous(),
        zeros=None if zeros is None else zeros.T.int().contiguous(),
        grids=None if grids is None else grids.T.int().contiguous(),
        order=order,
    )


def dequantize(matrix: Matrix, rows: slice = ALL) -> Tensor:
    """Return float32 [rows, inputs], with columns in stored order. This is the reference for `load_tile`."""
    if isinstance(matrix, Tensor):
        return matrix[rows].float()
    codes = matrix.codes(rows)
    values = (codes.view(torch.float8_e4m3fn) if matrix.kind == "fp8" else codes).float()
    groups = values.unflatten(1, (len(matrix.scales), -1))
    if matrix.grids is None:
        groups.sub_(matrix.zero_points(rows).T[..., None])
    else:
        grids = matrix.grids[:, rows].T[..., None]
        values.unflatten(1, (len(matrix.grids), -1)).mul_(grids & 255).add_((grids >> 8) - 128)
    groups.mul_(matrix.scales[:, rows].T[..., None])
    return values


def stackable(matrices: Sequence[Matrix]) -> bool:
    """Whether the matrices are all dense, or all quantized alike with their inputs in the same order."""

    def form(matrix: Matrix) -> object:
        if isinstance(matrix, Tensor):
            return None
        order = None if matrix.order is None else matrix.order.tolist()
        return matrix.kind, matrix.group, list(matrix.by_output), order

    first = form(matrices[0])
    return all(form(matrix) == first for matrix in matrices[1:])


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate the matrices along their outputs."""
    if len(matrices) == 1:
        return matrices[0]
    if not stackable(matrices):
        raise ValueError("matrices that are quantized differently, or by desc_act, cannot be stacked")
    parts: Any = matrices
    if isinstance(matrices[0], Tensor):
        return torch.cat(parts)
    columns = {name: torch.cat([part.by_output[name] for part in parts], 1) for name in parts[0].by_output}
    return replace(parts[0], words=torch.cat([part.words for part in parts]), **columns)


def tile_arguments(matrix: Matrix) -> dict[str, Any]:
    """Return the keyword arguments that describe `matrix` to a kernel that calls `load_tile`."""
    outputs, inputs = matrix.shape
    arguments = dict(scales=None, zeros=None, grids=None, OUTPUTS=outputs, INPUTS=inputs)
    if isinstance(matrix, Tensor):
        return arguments | dict(words=matrix, KIND="dense", GROUP=0)
    return arguments | matrix.by_output | dict(words=matrix.words, KIND=matrix.kind, GROUP=matrix.group)


@triton.jit
def load_tile(
    words,  # as in `Packed`, or a dense [OUTPUTS, INPUTS]
    scales,
    zeros,
    grids,
    rows,  # a vector of outputs, all below OUTPUTS
    first,  # the first input, a multiple of TILE
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,  # inputs: a power of two from 64
    DTYPE: tl.constexpr,
):
    """Return the weights [rows, TILE] in DTYPE. Columns past INPUTS are finite: multiply them by zeros."""
    rows = rows.to(tl.int64)
    if KIND == "dense":
        column = first + tl.arange(0, TILE)[None, :]
        tile = _load_columns(words + rows[:, None] * INPUTS + column, column, INPUTS, TILE)
    else:
        PER_WORD: tl.constexpr = 8 if KIND == "int4" else 4
        WIDTH: tl.constexpr = (INPUTS + 63) // 64 * 64 // PER_WORD
        word = tl.multiple_of(first // PER_WORD, TILE // PER_WORD) + tl.arange(0, TILE // PER_WORD)[None, :]
        packed = _load_columns(words + rows[:, None] * WIDTH + word, word, WIDTH, TILE // PER_WORD)
        SPAN: tl.constexpr = GROUP if grids is None else min(GROUP, _GRID)  # inputs that decode alike
        if GROUP == 0:
            span = tl.zeros((1,), tl.int32)
        else:
            span = tl.minimum(first // SPAN + tl.arange(0, (TILE + SPAN - 1) // SPAN), INPUTS // SPAN - 1)
        at = span.to(tl.int64)[None, :] * OUTPUTS + rows[:, None]
        if grids is not None:
            scale = tl.load(
                scales + (span // (GROUP // SPAN)).to(tl.int64)[None, :] * OUTPUTS + rows[:, None]
            )
            tile = _dequantize(packed, scale[:, :, None], None, tl.load(grids + at)[:, :, None], KIND, DTYPE)
        elif zeros is not None:
            zero = tl.load(zeros + at)[:, :, None]
            tile = _dequantize(packed, tl.load(scales + at)[:, :, None], zero, None, KIND, DTYPE)
        else:
            tile = _dequantize(packed, tl.load(scales + at)[:, :, None], None, None, KIND, DTYPE)
    return tl.reshape(tile, (rows.shape[0], TILE)).to(DTYPE)


@triton.jit
def _load_columns(pointers, column, WIDTH: tl.constexpr, TILE: tl.constexpr):
    return tl.load(pointers) if WIDTH % TILE == 0 else tl.load(pointers, mask=column < WIDTH, other=0)


@triton.jit
def _dequantize(packed, scale, zero, grid, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """Turn packed words into weights [rows, groups, inputs of a group].

    No code goes through an integer-to-float conversion: its bits are placed in a 16-bit float.

    Every operand here is a load or a scalar. Given even an `arange`, Triton 3.6 would dequantize first, and
    then pass the wide weights through shared memory.
    """
    ROWS: tl.constexpr = packed.shape[0]
    BITS: tl.constexpr = 4 if KIND == "int4" else 8
    SHAPE: tl.constexpr = (ROWS, scale.shape[1], packed.shape[1] * 32 // BITS // scale.shape[1])
    # In DTYPE itself an instruction scales two weights. bfloat16 has no room for the bits of an int8.
    NARROW: tl.constexpr = DTYPE.primitive_bitwidth == 16 and KIND != "int8"
    BFLOAT: tl.constexpr = NARROW and DTYPE.is_bf16()
    HALF: tl.constexpr = tl.bfloat16 if BFLOAT else tl.float16
    runs = tl.reshape(packed.to(tl.uint32, bitcast=True), (ROWS, packed.shape[1] // 8, 8))
    if KIND == "fp8":  # under a wider exponent, the same bits are smaller by the difference of the biases
        SHIFT: tl.constexpr = 4 if BFLOAT else 1
        high = tl.permute(tl.join(runs << 8, runs), (0, 1, 3, 2))
        values = _floats(high >> SHIFT, 0x7F007F00 >> SHIFT, high & 0x80008000, SHAPE, HALF)
        scale *= 2.0 ** (120 if BFLOAT else 8)
    else:
        fields = tl.join(runs, runs >> 8)
        if KIND == "int4":
            fields = tl.permute(tl.join(fields, tl.join(runs >> 4, runs >> 12)), (0, 1, 3, 4, 2))
        else:
            fields = tl.permute(fields, (0, 1, 3, 2))
        BASE: tl.constexpr = 0x4300 if BFLOAT else 0x6400  # 128 or 1024, whose last bit is worth 1
        values = _floats(fields, (2**BITS - 1) * 0x10001, BASE * 0x10001, SHAPE, HALF)
        if grid is not None:  # every term is an integer below 256, which either type holds exactly
            values -= 128 if BFLOAT else 1024
            values = values * (grid & 255).to(tl.float32).to(HALF) + ((grid >> 8) - 128).to(tl.float32).to(
                HALF
            )
        elif zero is None:
            values -= (128 if BFLOAT else 1024) + 2 ** (BITS - 1)
        else:
            values -= (zero | BASE).to(tl.uint16).to(HALF, bitcast=True)
    return values * scale.to(HALF) if NARROW else values.to(tl.float32) * scale


@triton.jit
def _floats(bits, mask, rest, SHAPE: tl.constexpr, DTYPE: tl.constexpr):
    """Reinterpret each word of `bits & mask | rest` as two 16-bit floats."""
    if _INTERPRETED:
        pairs = bits & mask | rest
        low, high = pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)
    else:  # left to itself, LLVM takes four instructions for this one
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, pair; }",
            "=h,=h,r,r,r", [bits, mask, rest], (tl.uint16, tl.uint16), is_pure=True, pack=1,
        )  # fmt: skip
    return tl.reshape(tl.join(low, high), SHAPE).to(DTYPE, bitcast=True)
