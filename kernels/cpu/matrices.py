# mypy: allow-untyped-defs
"""Matmul and embedding lookup on a CPU, over its two matrix layouts, `Panels` and `WordPanels`."""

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
    """Return `x @ matrix.T + bias`. The float32 `x` must already be permuted by `matrix.order`.

    `jobs` makes this a grouped matmul: each job names one of several matrices, and a range of rows for it.
    """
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
    """A program owns one token. Ids are clamped to the matrix's rows, so nothing is read out of bounds."""
    panel, lane = divmod(min(max(ids[token], 0), outputs - 1), PANEL)
    for index in range(groups):
        record = records + (panel * groups + index) * size + lane
        scale, first = cast(record, np.float32)[0], index * group
        for at in range(min(group, inputs - first)):
            code = cast(record + (1 + at // 4) * PANEL, np.uint8)[at % 4]
            out[token * inputs + first + at] = (np.float32(code) - np.float32(128)) * scale


def look_up(matrix: WordPanels, ids: Tensor) -> Tensor:
    """Dequantize rows of a symmetric 8-bit matrix, so that a quantized lm_head can be a tied embedding."""
    assert matrix.bits == 8 and matrix.zeros is None
    out = ids.new_empty(len(ids), matrix.inputs, dtype=torch.float32)
    _look_up[len(ids)](
        ids, out, matrix.outputs, matrix.inputs, matrix.group, matrix.records, *matrix.records.shape[1:]
    )
    return out
