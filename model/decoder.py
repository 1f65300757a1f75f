"""One decoder for Qwen3 and Llama. It holds only weights, so the workers of a device share it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm, rope_store, silu_mul
from nebulasd.model.config import ModelConfig
from nebulasd.model.rope import rotation_table
from nebulasd.model.weights import Fill, checkpoint, dummy_weights

Attention = Callable[[Tensor, Tensor], Tensor]  # from a layer's qkv and its part of the pool


class Linear:
    """A matrix product: cuBLAS on a GPU, and oneDNN for float32 on a CPU.

    PyTorch's default there repacks the weights in every call, which dominates at a few rows.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, pack: bool = True) -> None:
        self.onednn = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16) if self.onednn and pack else weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self.onednn:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norms: Tensor | None  # one row for each Q and K head
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(self, config: ModelConfig, fill: Fill, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        table = {"model.embed_tokens": config.vocab_size}
        self.embedding = self._stack(fill, table, "weight", config.hidden)
        if config.tied:
            self.head = Linear(self.embedding, pack=False)
        else:
            self.head = Linear(self._stack(fill, {"lm_head": config.vocab_size}, "weight", config.hidden))
        self.layers = [self._load_layer(fill, f"model.layers.{index}.") for index in range(config.layers)]
        self.norm = self._stack(fill, {"model.norm": config.hidden}, "weight")
        self.rotations = rotation_table(config).to(device)
        self.before_layer: Callable[[], None] = lambda: None  # a CPU worker takes or yields cores here

    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, kv: list[Tensor], attention: Attention
    ) -> Tensor:
        """Store the tokens' KV at `slots` of each layer's pool, and return the states that `head` takes."""
        eps = self.config.eps
        rotations = self.rotations.index_select(0, positions)
        x = self.embedding.index_select(0, tokens)
        residual = torch.zeros_like(x)
        for layer, pool in zip(self.layers, kv):
            self.before_layer()
            x = add_rms_norm(x, residual, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(len(x), -1, self.config.head_dim)
            rope_store(qkv, layer.qk_norms, eps, rotations, slots, pool)
            x = layer.out(attention(qkv, pool).flatten(1))
            x = add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = layer.down(silu_mul(layer.gate_up(x)))
        return add_rms_norm(x, residual, self.norm, eps)

    def _stack(self, fill: Fill, rows: dict[str, int], kind: str, *columns: int) -> Tensor:
        """The named modules' weights or biases, one below the other."""
        out = torch.empty(sum(rows.values()), *columns, device=self.device, dtype=self.dtype)
        for name, part in zip(rows, out.split(list(rows.values()))):
            fill(f"{name}.{kind}", part)
        return out

    def _load_layer(self, fill: Fill, prefix: str) -> Layer:
        config = self.config
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def norm(name: str, width: int) -> Tensor:
            return self._stack(fill, {prefix + name: width}, "weight")

        def linear(module: str, columns: int, **parts: int) -> Linear:
            rows = {f"{prefix}{module}.{name}_proj": count for name, count in parts.items()}
            biased = config.mlp_bias if module == "mlp" else config.attention_bias
            bias = self._stack(fill, rows, "bias") if biased else None
            return Linear(self._stack(fill, rows, "weight", columns), bias)

        qk_norms = None
        if config.qk_norm:
            q_norm, k_norm = (
                norm("self_attn.q_norm", config.head_dim),
                norm("self_attn.k_norm", config.head_dim),
            )
            qk_norms = torch.cat([q_norm.expand(config.heads, -1), k_norm.expand(config.kv_heads, -1)])
        return Layer(
            attention_norm=norm("input_layernorm", config.hidden),
            qkv=linear("self_attn", config.hidden, q=q, k=kv, v=kv),
            qk_norms=qk_norms,
            out=linear("self_attn", q, o=config.hidden),
            mlp_norm=norm("post_attention_layernorm", config.hidden),
            gate_up=linear("mlp", config.hidden, gate=config.mlp, up=config.mlp),
            down=linear("mlp", config.mlp, down=config.hidden),
        )


def load_decoder(name: str, device: torch.device, dtype: torch.dtype, *, dummy: bool) -> Decoder:
    config = ModelConfig.load(name, dummy=dummy)
    decoder = Decoder(config, dummy_weights(device, dtype) if dummy else checkpoint(name), device, dtype)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # workers read the weights on streams of their own
    return decoder
