"""One decoder for Qwen3 and Llama. It holds only weights, so the workers of a device share it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm, rope_store, silu_mul
from nebulasd.model.config import ModelConfig
from nebulasd.model.linear import CHECK_ROWS, Linear, make_linear
from nebulasd.model.rope import rotation_table
from nebulasd.model.weights import Checkpoint, DummyWeights, Weights

Attention = Callable[[Tensor, Tensor], Tensor]  # from a layer's qkv and its part of the pool

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
MAX_LOADERS = 4  # threads; each holds two copies of a matrix while it packs it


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
    def __init__(
        self, config: ModelConfig, weights: Weights, device: torch.device, dtype: torch.dtype, int8: bool
    ) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self._weights, self._int8 = weights, int8
        # Packing weights for a CPU takes longer than reading them, and runs on one core.
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_LOADERS)) as loaders:
            tables = loaders.submit(self._load_tables)
            self.layers = list(loaders.map(self._load_layer, range(config.layers)))
        self.embedding, self.head = tables.result()
        self.norm = self._stack({"model.norm": config.hidden}, "weight")
        self.rotations = rotation_table(config).to(device)
        self.before_layer: Callable[[], None] = lambda: None  # a CPU worker takes or yields cores here

    @torch.inference_mode()
    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, kv: list[Tensor], attention: Attention
    ) -> Tensor:
        """Store the tokens' KV at `slots` of each layer's pool, and return the states that `head` takes."""
        eps = self.config.eps
        rotations = self.rotations.index_select(0, positions)
        x = self.embedding.index_select(0, tokens).to(self.dtype)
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

    def _stack(self, rows: dict[str, int], kind: str, *columns: int) -> Tensor:
        """The named modules' weights or biases, one below the other."""
        out = torch.empty(sum(rows.values()), *columns, device=self.device, dtype=self.dtype)
        for name, part in zip(rows, out.split(list(rows.values()))):
            self._weights.fill(f"{name}.{kind}", part)
        return out

    def _load_tables(self) -> tuple[Tensor, Linear]:
        """As in transformers, tying supplies whichever table the checkpoint lacks, and replaces neither."""
        config = self.config
        names = [EMBEDDING, HEAD]
        if config.tied:
            names = [name for name in names if self._weights.stores(f"{name}.weight")] or [EMBEDDING]
        tables = [self._stack({name: config.vocab_size}, "weight", config.hidden) for name in names]
        embedding = tables[0]
        head = embedding if torch.equal(embedding, tables[-1]) else tables[-1]
        if self.dtype == torch.float32 and embedding.is_cpu:  # the head packs its table, so this is a copy
            embedding = _narrowest_copy(embedding)
        return embedding, make_linear(head, int8=self._int8)

    def _load_layer(self, index: int) -> Layer:
        config, prefix = self.config, f"model.layers.{index}."
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def norm(name: str, width: int) -> Tensor:
            return self._stack({prefix + name: width}, "weight")

        def linear(module: str, columns: int, **parts: int) -> Linear:
            rows = {f"{prefix}{module}.{name}_proj": count for name, count in parts.items()}
            biased = config.mlp_bias if module == "mlp" else config.attention_bias
            bias = self._stack(rows, "bias") if biased else None
            return make_linear(self._stack(rows, "weight", columns), bias, int8=self._int8)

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


def _narrowest_copy(table: Tensor) -> Tensor:
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in table.split(CHECK_ROWS)):
            return table.to(dtype)
    return table.clone()


def load_decoder(
    name: str, device: torch.device, dtype: torch.dtype, *, dummy: bool, int8: bool = False
) -> Decoder:
    weights = DummyWeights(device) if dummy else Checkpoint(name)
    decoder = Decoder(ModelConfig.load(name, dummy=dummy), weights, device, dtype, int8)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # workers read the weights on streams of their own
    return decoder
