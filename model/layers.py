"""A transformer layer, and loading it. The decoder and the draft heads are both made of these."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm, rope_store, silu_mul
from nebulasd.model.config import ModelConfig
from nebulasd.model.linear import Linear, make_linear
from nebulasd.model.weights import Weights

Attention = Callable[[Tensor, Tensor], Tensor]  # from a layer's qkv and its part of the pool


@dataclass(frozen=True)
class Layer:
    eps: float
    attention_norm: Tensor
    qkv: Linear
    qk_norms: Tensor | None  # one row for each Q and K head
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear

    def __call__(
        self, x: Tensor, residual: Tensor, rotations: Tensor, slots: Tensor, kv: Tensor, attention: Attention
    ) -> Tensor:
        """`x` is already normed. Attention is added to `residual`; the MLP's output is left to the caller."""
        qkv = self.qkv(x).view(len(x), -1, kv.shape[3])
        rope_store(qkv, self.qk_norms, self.eps, rotations, slots, kv)
        x = self.out(attention(qkv, kv).flatten(1))
        x = add_rms_norm(x, residual, self.mlp_norm, self.eps)
        return self.down(silu_mul(self.gate_up(x)))


@dataclass(frozen=True)
class Loader:
    """Reads modules by their names in the checkpoint."""

    config: ModelConfig
    weights: Weights
    device: torch.device
    dtype: torch.dtype
    int8: bool = False

    def stack(self, rows: dict[str, int], kind: str, *columns: int) -> Tensor:
        """The named modules' weights or biases, one below the other."""
        out = torch.empty(sum(rows.values()), *columns, device=self.device, dtype=self.dtype)
        for name, part in zip(rows, out.split(list(rows.values()))):
            self.weights.fill(f"{name}.{kind}", part)
        return out

    def norm(self, name: str, width: int | None = None) -> Tensor:
        return self.stack({name: width or self.config.hidden}, "weight")

    def linear(self, rows: dict[str, int], columns: int, biased: bool = False) -> Linear:
        bias = self.stack(rows, "bias") if biased else None
        return make_linear(self.stack(rows, "weight", columns), bias, int8=self.int8)

    def projections(self, module: str, columns: int, **parts: int) -> Linear:
        biased = self.config.mlp_bias if module.endswith("mlp") else self.config.attention_bias
        return self.linear({f"{module}.{name}_proj": rows for name, rows in parts.items()}, columns, biased)

    def layer(self, prefix: str, inputs: int | None = None) -> Layer:
        """`inputs` is the width that Q, K and V are made from, if that is not the hidden size."""
        config, attention, mlp = self.config, f"{prefix}.self_attn", f"{prefix}.mlp"
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qk_norms = None
        if config.qk_norm:
            q_norm, k_norm = (self.norm(f"{attention}.{name}_norm", config.head_dim) for name in "qk")
            qk_norms = torch.cat([q_norm.expand(config.heads, -1), k_norm.expand(config.kv_heads, -1)])
        return Layer(
            eps=config.eps,
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self.projections(attention, inputs or config.hidden, q=q, k=kv, v=kv),
            qk_norms=qk_norms,
            out=self.projections(attention, q, o=config.hidden),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self.projections(mlp, config.hidden, gate=config.mlp, up=config.mlp),
            down=self.projections(mlp, config.mlp, down=config.hidden),
        )


def layer_pools(columns: Tensor, config: ModelConfig) -> list[Tensor]:
    """Each layer's [slots, 2, KV heads, dim], from the first columns of a pool [blocks, 16, width]."""
    slots = columns.flatten(0, 1)[:, : config.kv_width]
    return list(slots.unflatten(1, (config.layers, 2, config.kv_heads, config.head_dim)).unbind(1))
