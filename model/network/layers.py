"""A transformer layer. The decoder and the draft heads are both made of these."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm, gate_mul, rope_store
from nebulasd.kernels.moe import route
from nebulasd.kernels.routing import Routing
from nebulasd.model.checkpoint.architectures import Experts
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.linear import Linear

Attention = Callable[[Tensor, Tensor], Tensor]  # takes a layer's qkv and its part of the KV pool


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear
    gelu: bool = False

    def __call__(self, x: Tensor, live: Tensor | None = None) -> Tensor:
        return self.down(gate_mul(self.gate_up(x), self.gelu))


@dataclass(frozen=True)
class Mixture:
    """A sparse layer's MLP: each token runs the few experts that the router scores highest."""

    experts: Experts
    router: Linear
    mix: Callable[[Tensor, Routing], Tensor]

    def __call__(self, x: Tensor, live: Tensor | None) -> Tensor:
        return self.mix(x, route(self.router(x), live, self.experts.chosen, self.experts.normalized))


@dataclass(frozen=True)
class Layer:
    eps: float
    gain: float  # multiplies what attention and the MLP add to the residual stream
    attention_norm: Tensor
    qkv: Linear
    qk_norms: Tensor | None  # one row for each Q and K head
    out: Linear
    mlp_norm: Tensor
    mlp: Mlp | Mixture
    all_reduce: Callable[[Tensor], Tensor]  # adds the other ranks' parts
    attention_output_norm: Tensor | None = None
    mlp_output_norm: Tensor | None = None

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        cos_sin: Tensor,
        slots: Tensor,
        kv: Tensor,
        attention: Attention,
        live: Tensor | None = None,
    ) -> Tensor:
        """Add attention's output to `residual`, and return the MLP's output, which the caller must add.

        `x` is already normed. `live` is false for padding tokens, which are routed to no expert.
        """
        qkv = self.qkv(x).view(len(x), -1, kv.shape[3])
        rope_store(qkv, self.qk_norms, self.eps, cos_sin, slots, kv)
        x = self._reduce_and_norm(self.out(attention(qkv, kv).flatten(1)), self.attention_output_norm)
        x = add_rms_norm(x, residual, self.mlp_norm, self.eps, self.gain)
        return self._reduce_and_norm(self.mlp(x, live), self.mlp_output_norm)

    def _reduce_and_norm(self, part: Tensor, norm: Tensor | None) -> Tensor:
        x = self.all_reduce(part)
        return x if norm is None else add_rms_norm(x, None, norm, self.eps)


def layer_pools(columns: Tensor, config: ModelConfig) -> list[Tensor]:
    """Return each layer's view [slots, 2, KV heads, dim] of a KV pool [blocks, 16, width]'s first columns."""
    slots = columns.flatten(0, 1)[:, : config.kv_width]
    return list(slots.unflatten(1, (config.layers, 2, config.kv_heads, config.head_dim)).unbind(1))
