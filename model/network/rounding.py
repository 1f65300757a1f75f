"""Rounding a dense matrix to 8 or 4 bits as it loads."""

import torch
from torch import Tensor

from nebulasd.kernels.packed import ALL, Packed, pack
from nebulasd.model.checkpoint.quantization import Quantization
from nebulasd.model.network.repack import kind_of

CHUNK = {"cpu": 2**17, "cuda": 2**24}  # weights at a time: their temporaries fit a cache, or little memory
LEAST_SCALE = 1e-20


def round_matrix(weight: Tensor, rounding: Quantization, inputs: slice = ALL) -> Packed:
    """Those `inputs` of it. Whole rows are rounded first, so the ranks' parts make up one device's matrix."""
    width = weight.shape[1]
    group = rounding.held_group(width) or width
    fit = _symmetric if rounding.symmetric else _shifted
    chunks = weight.split(max(1, CHUNK[weight.device.type] // width))
    parts = [fit(rows.float().unflatten(1, (-1, group)), 2**rounding.bits) for rows in chunks]
    codes, scales, zeros = (torch.cat(own).flatten(1) for own in zip(*parts))

    first, last, _ = inputs.indices(width)
    held = rounding.held_group(last - first)
    groups = torch.arange(first, last, held or width, device=weight.device) // group
    own_zeros = None if rounding.symmetric else zeros[:, groups]
    return pack(kind_of(rounding), codes[:, inputs], scales[:, groups], own_zeros, held)


def _symmetric(groups: Tensor, levels: int) -> tuple[Tensor, Tensor, Tensor]:
    middle = levels // 2
    scales = groups.abs().amax(2, keepdim=True).div_(middle - 1).clamp_(min=LEAST_SCALE)
    return (groups / scales).round_().add_(middle).byte(), scales, torch.full_like(scales, middle)


def _shifted(groups: Tensor, levels: int) -> tuple[Tensor, Tensor, Tensor]:
    """The largest weight falls on a level. That keeps more of a model than the least squares do."""
    top = levels - 1
    below = groups.amin(2, keepdim=True).neg_().clamp_(min=0)
    above = groups.amax(2, keepdim=True).clamp_(min=LEAST_SCALE)
    zeros = (top * below / (below + above)).round_()
    scales = torch.where(above > below, above / (top - zeros), below / zeros)
    return (groups / scales).round_().add_(zeros).clamp_(0, top).byte(), scales, zeros
