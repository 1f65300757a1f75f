"""Mixers: the part of a layer that lets a token see earlier ones. Each kind has its own kind of cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nebulasd.kernels.fused import rope_store
from nebulasd.kernels.gates import gated_norm, sigmoid_gate
from nebulasd.kernels.recurrent.convolution import convolve
from nebulasd.kernels.recurrent.delta_rule import delta_rule
from nebulasd.kernels.recurrent.plan import LayerState
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.recurrent import DeltaNet
from nebulasd.model.network.linear import Linear

Attention = Callable[[Tensor, Tensor], Tensor]  # takes a layer's qkv and its part of the KV pool


class PagedKv(NamedTuple):
    """An attention layer's cache, and what one forward needs to write and read it."""

    kv: Tensor  # [slots, 2, KV heads, dim]
    slots: Tensor
    cos_sin: Tensor
    attention: Attention


@dataclass(frozen=True)
class AttentionMixer:
    eps: float
    qkv: Linear
    qk_norms: Tensor | None  # one row for each Q and K head
    gate: Linear | None  # the sigmoid of its result multiplies the attention's output
    out: Linear

    def __call__(self, x: Tensor, cache: PagedKv) -> Tensor:
        qkv = self.qkv(x).view(len(x), -1, cache.kv.shape[3])
        rope_store(qkv, self.qk_norms, self.eps, cache.cos_sin, cache.slots, cache.kv)
        attended = cache.attention(qkv, cache.kv).flatten(1)
        return self.out(sigmoid_gate(attended, self.gate(x)) if self.gate else attended)


@dataclass(frozen=True)
class DeltaMixer:
    """Gated DeltaNet. Its cache is a fixed-size state for each request, and it takes no KV blocks."""

    eps: float
    qkvz: Linear  # q, k and v for the convolution, then the gate of the output's norm
    gates: Linear  # each value head's b, then its a
    convolution: Tensor  # float32 [4, channels]
    decay: Tensor  # float32 [2, value heads]: exp(A_log), then dt_bias
    norm: Tensor
    out: Linear

    def __call__(self, x: Tensor, cache: LayerState) -> Tensor:
        channels = self.convolution.shape[1]
        qkvz = self.qkvz(x)
        convolve(qkvz[:, :channels], self.gates(x), self.convolution, cache)
        mixed = torch.zeros(len(x), self.decay.shape[1], len(self.norm), dtype=x.dtype, device=x.device)
        delta_rule(mixed, self.decay, cache)
        return self.out(gated_norm(mixed, qkvz[:, channels:], self.norm, self.eps))


def layer_pools(columns: Tensor, config: ModelConfig) -> list[Tensor]:
    """Return each attention layer's [slots, 2, KV heads, dim] of a KV pool [blocks, 16, width]."""
    slots = columns.flatten(0, 1)[:, : config.kv_width]
    return list(slots.unflatten(1, (-1, 2, config.kv_heads, config.head_dim)).unbind(1))


def layer_states(memory: Tensor, delta: DeltaNet, plan: Tensor, steps: Tensor) -> list[LayerState]:
    """Return each recurrent layer's views of `memory`, which is float32 [slots, at least `state_bytes` / 4].

    A slot has all layers' matrices, then their last inputs, then their records. So a snapshot is a prefix.
    """
    layers = len(delta.layers)
    shape = layers, delta.value_heads, delta.key_dim, delta.value_dim
    matrices = memory[:, : delta.matrix_floats].unflatten(1, shape)
    rows = (memory.shape[1] - delta.matrix_floats) // (layers * delta.input_width)
    inputs = memory.narrow(1, delta.matrix_floats, rows * layers * delta.input_width).unflatten(
        1, (rows, layers, -1)
    )
    return [LayerState(matrices[:, layer], inputs[:, :, layer], plan, steps) for layer in range(layers)]
