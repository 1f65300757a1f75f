# mypy: allow-untyped-defs
"""The weight layout of the CPU's float32 matmul, and how its kernel widens weights in registers.

A panel is PANEL outputs, laid out input by input, so a matmul reads it front to back. Each SIMD lane owns an
output: nothing is summed across lanes, and every sum runs over the inputs in order. Inputs go round-robin to
STREAMS regions of memory, since a core reads several streams faster than one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.cpu.access import load
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.halves import from_float16
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Ints, cast
from nebulasd.kernels.cpu.tiles import alternate, arange, convert, half, repeat, view, where
from nebulasd.kernels.packed import Matrix, Packed

PANEL = 8 * LANES  # one register of 4-bit weights
STREAMS = 4


# Each widening function takes one input's codes, and returns float32s for `columns` outputs from `first` on.


@device
def _float32(codes, first, columns):
    return load(cast(codes, np.float32) + first, columns)


@device
def _bfloat16(codes, first, columns):
    """The low halves of a register's words are LANES outputs, and the high halves the next LANES."""
    words = load(cast(codes + 2 * first, np.int32), half(columns))
    return view(alternate(words << 16, words & 0xFFFF0000), np.float32)


@device
def _float16(codes, first, columns):
    return from_float16(load(cast(codes, np.int16) + first, columns))


@device
def _int8(codes, first, columns):
    return convert(load(cast(codes, np.int8) + first, columns), np.float32)


@device
def _fp8(codes, first, columns):
    """As a float16, the same bits are a 256th of the value."""
    return from_float16(convert(load(cast(codes, np.int8) + first, columns), np.int16) << 7 & 0xBF80)


@device
def _int4(codes, first, columns):
    """Nibble j of a register's words holds the j-th LANES outputs.

    A nibble is masked but not shifted within its half of a word, and `Form.factors` makes up for that. Upper
    halves are read from two bytes further on, so four masks serve all nibbles and stay in registers.
    """
    words = repeat(load(cast(codes + first // (4 * LANES) * 2, np.int32), LANES), columns)
    halves = where(arange(columns) < 4 * LANES, words, words >> 16)
    return convert(halves & 15 << ((first + arange(columns)) // LANES & 3) * 4, np.float32)


@device
def _transpose_panel(source, out, order, height, width, streams, apart):
    """Transpose a few columns at a time, so that the cache lines being written stay in L1."""
    for first in range(0, width, 32):
        for stream in range(streams):
            for place in range(height):
                row, column = source + order[place] * width + stream, out + stream * apart + place
                for at in range(first // streams, min(first + 32, width) // streams):
                    column[at * height] = row[at * streams]


@Kernel
def _transpose(
    panel: int,
    source: Bytes,  # [panels, height, width] elements of `size` bytes
    out: Bytes,  # [streams, panels, width / streams, height]
    order: Ints,  # [height]: the row that each column is made of
    panels: int,
    height: int,
    width: int,
    streams: int,
    size: int,
) -> None:
    """A program owns one panel. PyTorch's copy would take most of a model's loading time."""
    part = height * width // streams
    source += panel * height * width * size
    out += panel * part * size
    rest = order, height, width, streams, panels * part
    if size == 1:
        _transpose_panel(source, out, *rest)
    elif size == 2:
        _transpose_panel(cast(source, np.int16), cast(out, np.int16), *rest)
    else:
        _transpose_panel(cast(source, np.int32), cast(out, np.int32), *rest)


def _by_input(codes: Tensor, streams: int, fields: int = 1) -> Tensor:
    """Transpose `codes` [panels, rows, inputs] to [streams, panels, inputs / streams, rows].

    Within each `fields` * LANES rows, those that are LANES apart are placed side by side, to share a word.
    """
    panels, height, width = codes.shape
    order = torch.arange(height, dtype=torch.int32).view(-1, fields, LANES).mT.flatten()
    out = codes.new_empty(codes.numel() + 2)[:-2].view(streams, panels, -1, height)  # `_int4` reads past it
    _transpose[panels](codes.contiguous(), out, order, panels, height, width, streams, codes.itemsize)
    return out


def _nibbles(codes: Tensor, streams: int) -> Tensor:
    low, high = codes.unflatten(1, (4, 2, LANES)).unbind(2)
    return _by_input((low | high << 4).flatten(1, 2), streams, 4)


class Form(NamedTuple):
    widen: Any
    bits: int
    lay_out: Callable[[Tensor, int], Tensor] = _by_input  # from [panels, PANEL, inputs]
    factors: Tensor | float = 1.0  # what the results of `widen` must be multiplied by; folded into the scales


FORMS = {
    "float32": Form(_float32, 32),
    "bfloat16": Form(_bfloat16, 16, partial(_by_input, fields=2)),
    "float16": Form(_float16, 16),
    "int8": Form(_int8, 8, lambda codes, streams: _by_input(codes ^ 128, streams)),
    "fp8": Form(_fp8, 8, factors=256.0),
    "int4": Form(_int4, 4, _nibbles, 16.0 ** -(torch.arange(PANEL) // LANES % 4)),
}


@dataclass(frozen=True, kw_only=True)
class Panels:
    """One matrix in panels, or several of one shape. Each is padded to whole panels."""

    kind: str  # a key of FORMS
    outputs: int  # of each matrix
    inputs: int  # with their padding
    group: int  # inputs that share a scale and a zero
    codes: Tensor  # [STREAMS, panels, inputs / STREAMS, the bits of PANEL weights]
    scales: Tensor | None = None  # float32 [panels, groups, PANEL]
    zeros: Tensor | None = None  # [1, panels, groups, the bits of PANEL zero points]
    order: Tensor | None = None  # as in `Packed`

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.scales, self.zeros) if part is not None)


def to_panels(matrix: Matrix, count: int = 1) -> Panels:
    """Lay out `matrix`, which is `count` matrices stacked by outputs. A dense matrix keeps its dtype."""
    outputs, inputs = matrix.shape[0] // count, matrix.shape[1]
    padded = inputs + -inputs % STREAMS

    def by_panel(values: Tensor, columns: int = 0) -> Tensor:
        """Reshape [outputs, columns] to [panels, PANEL, columns], with `columns` more of padding."""
        values = values.unflatten(0, (count, outputs))
        if columns or outputs % PANEL:
            values = F.pad(values, (0, columns, 0, -outputs % PANEL))
        return values.reshape(-1, PANEL, values.shape[2])

    if not isinstance(matrix, Packed):
        kind = str(matrix.dtype).removeprefix("torch.")
        codes = FORMS[kind].lay_out(by_panel(matrix, padded - inputs), STREAMS)
        return Panels(kind=kind, outputs=outputs, inputs=padded, group=padded, codes=codes)
    assert matrix.grids is None, "only the integer matmul reads grids"
    form = FORMS[matrix.kind]
    shifted = matrix.zeros is not None or matrix.kind == "int4"
    return Panels(
        kind=matrix.kind,
        outputs=outputs,
        inputs=padded,
        group=matrix.group or padded,
        codes=form.lay_out(by_panel(matrix.codes(), padded - inputs), STREAMS),
        scales=(by_panel(matrix.scales.T).mT * form.factors).contiguous(),
        zeros=form.lay_out(by_panel(matrix.zero_points().T.byte()), 1) if shifted else None,
        order=matrix.order,
    )
