"""Quantizing a dense matrix to 8 or 4 bits as it loads. It runs on the CPU, whatever device is to hold it."""

import torch
from torch import Tensor

from nebulasd.kernels.cpu.quantizer import quantize
from nebulasd.kernels.packed import ALL, GRID, Packed, pack
from nebulasd.model.checkpoint.quantization import Quantization

CHUNK_ROWS = 256  # converted at a time, so that the temporaries stay in a cache


def quantize_matrix(
    weight: Tensor, quantization: Quantization, importance: Tensor | None = None, inputs: slice = ALL
) -> Packed:
    """Quantize `weight`, and return its columns `inputs`.

    Whole rows are quantized first, so the ranks' parts together equal the matrix that one device would have.
    `importance` says how much an error in each input's weights costs. By default they all count alike.
    """
    width = weight.shape[1]
    group = quantization.stored_group(width)
    if not group:
        return _by_output(weight)
    importance = torch.ones(width) if importance is None else importance
    codes, scales, grids = quantize(weight, importance, quantization.bits, group)

    first, last, _ = inputs.indices(width)
    if last - first < width:
        part = quantization.stored_group(last - first)
        codes = codes[:, inputs]
        scales = scales[:, torch.arange(first, last, min(part, group)) // group]
        if grids is not None:
            grids = grids[:, torch.arange(first, last, min(part, group, GRID)) // min(group, GRID)]
        group = min(part, group)
    return pack(f"int{quantization.bits}", codes, scales, None, group, grids=grids)


def _by_output(weight: Tensor) -> Packed:
    """Quantize to 8 bits with a scale for each output: for a draft, or inputs that do not form groups."""
    scales = weight.abs().amax(1, keepdim=True).float().div_(127).clamp_(min=1e-20)
    chunks = zip(weight.split(CHUNK_ROWS), scales.split(CHUNK_ROWS))
    codes = torch.cat([(rows / scale).round_().add_(128).byte() for rows, scale in chunks])
    return pack("int8", codes, scales, None, 0)
