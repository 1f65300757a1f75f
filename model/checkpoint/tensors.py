"""The tensors that a config implies, by their names in a checkpoint and before any quantization."""

import math
from typing import TYPE_CHECKING

from nebulasd.model.checkpoint.quantization import HEAD

if TYPE_CHECKING:
    from nebulasd.model.checkpoint.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "model.embed_tokens"


def elements(tensors: Shapes) -> int:
    return sum(map(math.prod, tensors.values()))


def table_tensors(config: "ModelConfig", *tables: str) -> Shapes:
    """By default, those that the model has. Of two tied tables, that is the embedding."""
    tables = tables or ((EMBEDDING,) if config.tied else (EMBEDDING, HEAD))
    return {f"{table}.weight": (config.vocab_size, config.hidden) for table in tables}


def body_tensors(config: "ModelConfig") -> Shapes:
    """What every token runs: all but the tables and the experts."""
    tensors: Shapes = {"model.norm.weight": (config.hidden,)}
    for index in range(config.layers):
        tensors |= layer_tensors(config, f"model.layers.{index}", sparse=config.is_sparse(index))
    return tensors


def expert_tensors(config: "ModelConfig", index: int = 0) -> Shapes:
    """One expert of each sparse layer."""
    tensors: Shapes = {}
    if config.experts:
        for layer in sorted(config.experts.layers):
            tensors |= _mlp(config, f"model.layers.{layer}.mlp.experts.{index}", config.experts.width)
    return tensors


def layer_tensors(
    config: "ModelConfig", prefix: str, inputs: int | None = None, sparse: bool = False
) -> Shapes:
    """`inputs` is the width that Q, K and V are made from, if that is not the hidden size."""
    hidden, attention = config.hidden, f"{prefix}.self_attn"
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    tensors: Shapes = {f"{prefix}.{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    tensors |= _projections(attention, inputs or hidden, config.qkv_bias, q=q, k=kv, v=kv)
    tensors |= _projections(attention, q, config.out_bias, o=hidden)
    if config.qk_norm:
        tensors |= {f"{attention}.{name}_norm.weight": (config.head_dim,) for name in "qk"}
    if sparse:
        return tensors | {f"{prefix}.mlp.gate.weight": (config.expert_count, hidden)}
    return tensors | _mlp(config, f"{prefix}.mlp", config.mlp)


def _mlp(config: "ModelConfig", module: str, width: int) -> Shapes:
    gate_up = _projections(module, config.hidden, config.mlp_bias, gate=width, up=width)
    return gate_up | _projections(module, width, config.mlp_bias, down=config.hidden)


def _projections(module: str, inputs: int, biased: bool, **outputs: int) -> Shapes:
    tensors: Shapes = {f"{module}.{name}_proj.weight": (rows, inputs) for name, rows in outputs.items()}
    if biased:
        tensors |= {f"{module}.{name}_proj.bias": (rows,) for name, rows in outputs.items()}
    return tensors
