"""A linear layer: the layout and the matmul that suit a matrix, its device and the model's dtype.

Decoding reads every weight for a few rows of input, so it is bound by memory bandwidth. On a CPU, a float32
model therefore keeps 16 bits for each weight where that loses nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.cpu.dots import HAS_BFLOAT16_DOT
from nebulasd.kernels.cpu.matrices import CpuMatrix, matmul
from nebulasd.kernels.cpu.panels import to_panels
from nebulasd.kernels.cpu.word_panels import to_word_panels
from nebulasd.kernels.dispatch import INTERPRETED
from nebulasd.kernels.packed import Matrix, Packed
from nebulasd.kernels.quantized import multiply

Linear = Callable[[Tensor], Tensor]  # from [rows, inputs] to [rows, outputs]
LaidOut = Matrix | CpuMatrix  # a matrix in the layout that its matmul reads

CHECK_ROWS = 128  # converted at a time, so that the temporaries stay in a cache


def runs_cpu_kernels(device: torch.device) -> bool:
    """Whether a model on this device runs wholly on the kernels of `kernels/cpu`."""
    return device.type == "cpu" and not INTERPRETED


def activation_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The CPU kernels pass float32 to each other, so there `dtype` applies only to the KV and the weights."""
    return torch.float32 if runs_cpu_kernels(device) else dtype


def lay_out(
    matrix: Matrix, device: torch.device, dtype: torch.dtype, int8_activations: bool = False, count: int = 1
) -> LaidOut:
    """Convert `matrix` to the layout that the matmul on `device` reads, without moving it to that device.

    `matrix` is `count` matrices stacked by rows, as a layer's experts are.
    """
    if not runs_cpu_kernels(device):
        return matrix if isinstance(matrix, Packed) else matrix.to(dtype)
    if isinstance(matrix, Packed):
        integers = int8_activations and matrix.kind != "fp8"
        return to_word_panels(matrix, count) if integers else to_panels(matrix, count)
    if dtype == torch.bfloat16 and HAS_BFLOAT16_DOT:
        return to_word_panels(matrix, count)
    return to_panels(narrowest(matrix, dtype), count)


def make_linear(parts: Sequence[LaidOut], bias: Tensor | None = None) -> Linear:
    """Return a linear layer that concatenates the outputs of all `parts`.

    There are several parts only if they are quantized differently.
    """
    if len(parts) == 1:
        return _linear(parts[0], bias)
    widths = [part.outputs if isinstance(part, CpuMatrix) else part.shape[0] for part in parts]
    linears = list(map(_linear, parts, [None] * len(parts) if bias is None else bias.split(widths)))
    return lambda x: torch.cat([linear(x) for linear in linears], 1)


def _linear(matrix: LaidOut, bias: Tensor | None) -> Linear:
    if isinstance(matrix, Tensor):
        return partial(F.linear, weight=matrix, bias=bias)
    function: Callable[..., Tensor] = multiply if isinstance(matrix, Packed) else matmul
    ordered = partial(function, matrix=matrix, bias=bias)
    order = matrix.order
    return ordered if order is None else lambda x: ordered(x.index_select(1, order))


def narrowest(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a float32 matrix in 16 bits if that changes no weight, and otherwise in `dtype`."""
    if weight.dtype != torch.float32:
        return weight
    for narrow in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(narrow).float(), rows) for rows in weight.split(CHECK_ROWS)):
            return weight.to(narrow)
    return weight.to(dtype)
