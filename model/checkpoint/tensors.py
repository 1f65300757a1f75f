"""The modules that a config implies, by their checkpoint names. The header check and the loader use them."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from nebulasd.model.checkpoint.quantization import LM_HEAD

if TYPE_CHECKING:
    from nebulasd.model.checkpoint.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "model.embed_tokens"


class Module(NamedTuple):
    """A norm or a linear layer, before any quantization."""

    name: str
    outputs: tuple[int, ...]  # the size of each matrix that is fused in it; each is sharded separately
    inputs: int = 0  # 0 for a norm
    biased: bool = False
    head_dim: int = 1  # a rank's outputs are whole attention heads of this size

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.outputs), self.inputs) if self.inputs else self.outputs


Roles = dict[str, list[Module]]  # the modules of one role run as one matmul


def elements(tensors: Shapes) -> int:
    return sum(map(math.prod, tensors.values()))


def layer_modules(
    config: "ModelConfig", prefix: str, inputs: int | None = None, sparse: bool = False
) -> Roles:
    """Return a layer's modules by role. `inputs` is the input width of QKV, if not the hidden size."""
    hidden = config.hidden
    family = config.family
    attention = f"{prefix}.self_attn"
    q = config.heads * config.head_dim
    kv = config.kv_heads * config.head_dim
    norms = dict(attention_norm="input", mlp_norm="post_attention")
    if family.output_norms:
        norms |= dict(
            attention_output_norm="post_attention",
            mlp_norm="pre_feedforward",
            mlp_output_norm="post_feedforward",
        )
    roles = {role: [Module(f"{prefix}.{name}_layernorm", (hidden,))] for role, name in norms.items()}
    outputs = dict(qkv=(q, kv, kv)) if family.fused else dict(q=(q,), k=(kv,), v=(kv,))
    projections = _projections(attention, inputs or hidden, config.qkv_bias, outputs)
    roles["qkv"] = [module._replace(head_dim=config.head_dim) for module in projections]
    roles["out"] = _projections(attention, q, config.out_bias, dict(o=(hidden,)))
    if family.qk_norm:
        roles["qk_norms"] = [Module(f"{attention}.{name}_norm", (config.head_dim,)) for name in "qk"]
    if sparse:
        return roles | dict(router=[Module(f"{prefix}.mlp.gate", (config.expert_count,), hidden)])
    return roles | _mlp(config, f"{prefix}.mlp", config.mlp)


def expert_modules(config: "ModelConfig", prefix: str, index: int) -> Roles:
    assert config.experts
    return _mlp(config, f"{prefix}.mlp.experts.{index}", config.experts.width)


def _mlp(config: "ModelConfig", module: str, width: int) -> Roles:
    outputs = dict(gate_up=(width, width)) if config.family.fused else dict(gate=(width,), up=(width,))
    return dict(
        gate_up=_projections(module, config.hidden, config.mlp_bias, outputs),
        down=_projections(module, width, config.mlp_bias, dict(down=(config.hidden,))),
    )


def _projections(module: str, inputs: int, biased: bool, outputs: dict) -> list[Module]:
    return [Module(f"{module}.{name}_proj", rows, inputs, biased) for name, rows in outputs.items()]


def tensors_of(layers: Iterable[Roles]) -> Shapes:
    tensors: Shapes = {}
    for module in (module for roles in layers for modules in roles.values() for module in modules):
        tensors[f"{module.name}.weight"] = module.shape
        if module.biased:
            tensors[f"{module.name}.bias"] = module.shape[:1]
    return tensors


def table_tensors(config: "ModelConfig", *tables: str) -> Shapes:
    """Return the shapes of `tables`: by default the embedding, and also lm_head unless the two are tied."""
    tables = tables or ((EMBEDDING,) if config.tied else (EMBEDDING, LM_HEAD))
    return {f"{table}.weight": (config.vocab_size, config.hidden) for table in tables}


def body_tensors(config: "ModelConfig") -> Shapes:
    """Return the shapes of all tensors but the embedding, lm_head and the experts."""
    layers = (
        layer_modules(config, f"model.layers.{i}", None, spec.sparse) for i, spec in enumerate(config.specs)
    )
    return tensors_of(layers) | {"model.norm.weight": (config.hidden,)}


def expert_tensors(config: "ModelConfig", index: int = 0) -> Shapes:
    """Return the shapes of expert `index` in each sparse layer."""
    sparse = (layer for layer, spec in enumerate(config.specs) if spec.sparse)
    return tensors_of(expert_modules(config, f"model.layers.{layer}", index) for layer in sparse)
