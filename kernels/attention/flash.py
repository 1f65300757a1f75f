"""flash-attn, where it is installed, for long chunks that have no cached prefix.

It runs on the batch's fresh K and V, because its paged path needs blocks of 256 tokens.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from nebulasd.ragged import Ints

# It runs outside the graphs, which pays only where attention is a large share of the forward.
MIN_CHUNK = 2048


@functools.cache
def load_flash(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor] | None:
    if device.type != "cuda" or dtype == torch.float32:
        return None
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func


def suits_flash(num_computed: Ints, counts: Ints) -> bool:
    return bool(counts.max() >= MIN_CHUNK and not num_computed.any())


def flash_attention(
    varlen: Callable[..., Tensor],
    counts: Ints,
    kv_heads: int,
    device: torch.device,
    scale: float | None = None,
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a layer's attention as a function of its `qkv` and its KV pool. The pool is not read."""
    bounds = torch.tensor([0, *counts.cumsum().tolist()], dtype=torch.int32, device=device)
    longest = int(counts.max())

    def attention(qkv: Tensor, kv: Tensor) -> Tensor:
        q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        return varlen(q, k, v, bounds, bounds, longest, longest, softmax_scale=scale, causal=True)

    return attention
