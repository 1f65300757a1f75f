# mypy: allow-untyped-defs
"""The Gumbel noise that draft and target share: a function of (seed, position, token id).

The host mixes seed and position into a 64-bit key. The device hashes each token id under that key.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from nebulasd.ragged import Ints


def _splitmix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def noise_keys(seeds: NDArray[np.uint64], positions: Ints) -> NDArray[np.uint64]:
    return _splitmix(_splitmix(seeds) + positions.astype(np.uint64))


def _mix_reference(x: Tensor) -> Tensor:
    # PyTorch has no unsigned shifts, so the sign's copies are masked off.
    x ^= (x >> 16) & 0xFFFF
    x *= 0x21F0AAAD
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x735A2D97
    x ^= (x >> 15) & 0x1FFFF
    return x


def random_bits_reference(low: Tensor, high: Tensor, ids: Tensor) -> Tensor:
    """Return 32 random bits for each id, under the 64-bit key (`low`, `high`). All tensors are int32."""
    return _mix_reference(_mix_reference(ids ^ low).add_(high))


def gumbel_reference(bits: Tensor) -> Tensor:
    u = bits.view(torch.uint32).float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return u.neg_().log1p_().neg_().log_().neg_()


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def random_bits(low, high, ids):
    return _mix(_mix((ids ^ low).to(tl.uint32)) + high.to(tl.uint32))


@triton.jit
def gumbel(bits):
    """Turn 32 random bits into Gumbel noise, -log(-log1p(-u)), which lies between -2.9 and 22.9.

    This form takes the large values from small u, where floats are dense.
    """
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The interpreter has no log1p. Below 1/32 the series is exact to float32.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
