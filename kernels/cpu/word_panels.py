"""The weight layout of the CPU's matmul on dot-product instructions (`dot_matmul.py`).

A panel is PANEL outputs, stored as one record for each group of inputs, so a matmul reads it front to back.
A 32-bit word holds neighbouring inputs of one output, and each SIMD lane owns an output. A record is:

    bfloat16   [group / 2, PANEL] words of two weights
    int8       [PANEL] float32 scales, then [group / 4, PANEL] words of four weights, each with 128 added
    int4       the scales, then [group / grid, PANEL] 16-bit grids as in `Packed`, then [group / 8, PANEL]
               words. Byte j has the code of input j in its low half, and of input j + 4 in its high half.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.cpu.host import LANES, REGISTERS
from nebulasd.kernels.packed import BITS, GRID, Matrix, Packed

PANEL = LANES * (4 if REGISTERS == 32 else 2)
MAX_GROUP = 128
BFLOAT16_GROUP = 64


@dataclass(frozen=True, kw_only=True)
class WordPanels:
    """One matrix in word panels, or several of one shape. Each is padded to whole panels and groups."""

    bits: int  # of a weight; 16 is bfloat16
    outputs: int  # of each matrix
    inputs: int
    group: int  # inputs in a record
    records: Tensor  # int32 [panels, groups, words]
    zeros: Tensor | None = None  # float32 [panels, groups, PANEL]: what int8 weights' zero points add to 128
    order: Tensor | None = None  # as in `Packed`

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + (0 if self.zeros is None else self.zeros.nbytes)


def to_word_panels(matrix: Matrix, count: int = 1) -> WordPanels:
    """Lay out `matrix`, which is `count` matrices stacked by outputs. A dense matrix becomes bfloat16."""
    outputs, inputs = matrix.shape[0] // count, matrix.shape[1]
    bits, group = 16, BFLOAT16_GROUP
    if isinstance(matrix, Packed):
        bits, group = BITS[matrix.kind], max(math.gcd(matrix.group or inputs, MAX_GROUP), 16)
    padded = inputs + -inputs % group

    def by_panel(values: Tensor) -> Tensor:
        """Reshape [outputs, columns] to [panels, groups, a group's columns, PANEL]."""
        values = values.unflatten(0, (count, outputs))
        if outputs % PANEL:
            values = F.pad(values, (0, 0, 0, -outputs % PANEL))
        return values.reshape(-1, PANEL, padded // group, values.shape[2] * group // padded).permute(
            0, 2, 3, 1
        )

    def words(values: Tensor) -> Tensor:
        return F.pad(values, (0, padded - inputs)) if padded > inputs else values.contiguous()

    def each(size: int, values: Tensor) -> Tensor:
        """Resample `values` [spans, outputs] to [outputs, columns], with a column per `size` inputs."""
        return values[torch.arange(0, padded, size).clamp(max=inputs - 1) * len(values) // inputs].T

    zeros = order = None
    if not isinstance(matrix, Packed):
        parts = [by_panel(words(matrix.bfloat16()).view(torch.int32))]
    else:
        order = matrix.order
        parts = [by_panel(each(group, matrix.scales)).view(torch.int32)]
        codes = words(matrix.codes()).view(torch.int32)
        if bits == 4:
            grids = 1 | (128 - matrix.zero_points().int()) << 8 if matrix.grids is None else matrix.grids
            parts.append(by_panel(each(min(GRID, group), grids).short()).contiguous().view(torch.int32))
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        elif matrix.zeros is not None:
            zeros = by_panel(each(group, matrix.zero_points() - 128)).flatten(2).contiguous()
        parts.append(by_panel(codes))
    flat = [part.flatten(2) for part in parts]
    records = (torch.cat(flat, 2) if len(flat) > 1 else flat[0]).contiguous()
    return WordPanels(
        bits=bits, outputs=outputs, inputs=inputs, group=group, records=records, zeros=zeros, order=order
    )
