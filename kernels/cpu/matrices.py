# mypy: allow-untyped-defs
"""The two layouts of a matrix on a CPU, and what a model does with either."""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.cpu.dot_matmul import dot_matmul
from nebulasd.kernels.cpu.float_matmul import multiply
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.panels import Panels
from nebulasd.kernels.cpu.pointers import Floats, Ints, cast
from nebulasd.kernels.cpu.word_panels import PANEL, WordPanels

CpuMatrix = Panels | WordPanels


def matmul(x: Tensor, matrix: CpuMatrix, bias: Tensor | None = None, jobs: Tensor | None = None) -> Tensor:
    """float32 `x` times the transpose of `matrix`, whose `order` it is already in."""
    if isinstance(matrix, WordPanels):
        return dot_matmul(x, matrix, bias, jobs)
    return multiply(x, matrix, bias, jobs)


@Kernel
def _look_up(
    token: int,
    ids: Ints,  # [tokens]
    out: Floats,  # [tokens, inputs]
    outputs: int,  # the rest is as in `WordPanels`
    inputs: int,
    group: int,
    records: Ints,  # [panels, groups, size]
    groups: int,
    size: int,
) -> None:
    """A program owns one token. An id that has no row gets the nearest, so nothing is read out of bounds."""
    panel, lane = divmod(min(max(ids[token], 0), outputs - 1), PANEL)
    for index in range(groups):
        record = records + (panel * groups + index) * size + lane
        scale, first = cast(record, np.float32)[0], index * group
        for at in range(min(group, inputs - first)):
            code = cast(record + (1 + at // 4) * PANEL, np.uint8)[at % 4]
            out[token * inputs + first + at] = (np.float32(code) - np.float32(128)) * scale


def look_up(matrix: WordPanels, ids: Tensor) -> Tensor:
    """Rows of a symmetric 8-bit matrix, as float32. So a quantized lm_head can serve as a tied embedding."""
    assert matrix.bits == 8 and matrix.zeros is None
    out = ids.new_empty(len(ids), matrix.inputs, dtype=torch.float32)
    _look_up[len(ids)](
        ids, out, matrix.outputs, matrix.inputs, matrix.group, matrix.records, *matrix.records.shape[1:]
    )
    return out
