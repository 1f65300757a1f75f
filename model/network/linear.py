"""A linear layer: the product that suits a matrix, its device and the model's dtype.

Decoding reads every weight for a few rows of input, so its time is the weights' bytes. On a CPU a float32
model therefore keeps 16 bits for each weight where that loses nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.cpu import product
from nebulasd.kernels.cpu.panels import to_panels
from nebulasd.kernels.dispatch import INTERPRETED
from nebulasd.kernels.packed import Matrix, Packed, stack, stackable
from nebulasd.kernels.quantized import multiply

Linear = Callable[[Tensor], Tensor]  # from [rows, inputs] to [rows, outputs]

M = TypeVar("M", bound=Matrix)
CHECK_ROWS = 128  # converted at a time, so that the temporaries stay in a cache


def runs_cpu_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether all of a model's steps are those of `kernels/cpu`."""
    return device.type == "cpu" and dtype == torch.float32 and not INTERPRETED


def make_linear(weight: Matrix, dtype: torch.dtype, bias: Tensor | None = None) -> Linear:
    """`dtype` is that of its inputs, its outputs and the bias."""
    if isinstance(weight, Packed):
        ordered, order = _packed_linear(weight, dtype, bias), weight.order
        return ordered if order is None else lambda x: ordered(x.index_select(1, order))
    if runs_cpu_kernels(weight.device, dtype):
        return partial(product.multiply, matrix=to_panels(narrowest(weight)), bias=bias)
    return partial(F.linear, weight=weight.to(dtype), bias=bias)


def _packed_linear(weight: Packed, dtype: torch.dtype, bias: Tensor | None) -> Linear:
    if not weight.words.is_cpu or INTERPRETED:
        return partial(multiply, matrix=weight, bias=bias)
    linear = partial(product.multiply, matrix=to_panels(weight), bias=None if bias is None else bias.float())
    return linear if dtype == torch.float32 else lambda x: linear(x.float()).to(dtype)


def stacked_linear(weights: Sequence[Matrix], dtype: torch.dtype, bias: Tensor | None = None) -> Linear:
    """The outputs of all `weights` side by side: in one product, unless they are quantized differently."""
    if stackable(weights):
        return make_linear(stack(weights), dtype, bias)
    biases = [None] * len(weights) if bias is None else bias.split([weight.shape[0] for weight in weights])
    parts = [make_linear(weight, dtype, own) for weight, own in zip(weights, biases)]
    return lambda x: torch.cat([part(x) for part in parts], 1)


def narrowest(weight: M) -> M:
    """A float32 matrix in 16 bits, if that changes no weight."""
    if isinstance(weight, Tensor) and weight.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            if all(torch.equal(rows.to(dtype).float(), rows) for rows in weight.split(CHECK_ROWS)):
                return cast(M, weight.to(dtype))
    return weight
