"""The modules that a config implies, by their checkpoint names. The header check and the loader use them."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from nebulasd.model.checkpoint.quantization import LM_HEAD
from nebulasd.model.checkpoint.recurrent import CONV_WIDTH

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
    rows: tuple[slice, ...] = ()  # if any, the outputs to take, in this order
    alias: str = ""  # names the matmul, if another one takes other rows of the same module
    stays_dense: bool = False  # it is too small and too sensitive to be quantized at load

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.outputs), self.inputs) if self.inputs else self.outputs


Roles = dict[str, list[Module]]  # the modules of one role run as one matmul


def elements(tensors: Shapes) -> int:
    return sum(map(math.prod, tensors.values()))


def layer_modules(
    config: "ModelConfig",
    prefix: str,
    inputs: int | None = None,
    sparse: bool = False,
    recurrent: bool = False,
) -> Roles:
    """Return a layer's modules by role. `inputs` is the input width of QKV, if not the hidden size."""
    hidden = config.hidden
    family = config.family
    norms = dict(attention_norm="input", mlp_norm="post_attention")
    if family.output_norms:
        norms |= dict(
            attention_output_norm="post_attention",
            mlp_norm="pre_feedforward",
            mlp_output_norm="post_feedforward",
        )
    roles = {role: [Module(f"{prefix}.{name}_layernorm", (hidden,))] for role, name in norms.items()}
    if recurrent:
        roles |= _delta_net(config, f"{prefix}.linear_attn")
    else:
        roles |= _attention(config, f"{prefix}.self_attn", inputs or hidden)
    if not sparse:
        return roles | _mlp(config, f"{prefix}.mlp", config.mlp)
    assert config.experts
    roles["router"] = [Module(f"{prefix}.mlp.gate", (config.expert_count,), hidden)]
    if config.experts.shared_width:
        roles |= _mlp(config, f"{prefix}.mlp.shared_expert", config.experts.shared_width)
        roles["shared_gate"] = [Module(f"{prefix}.mlp.shared_expert_gate", (1,), hidden, stays_dense=True)]
    return roles


def _attention(config: "ModelConfig", module: str, inputs: int) -> Roles:
    family, dim = config.family, config.head_dim
    q = config.heads * dim
    kv = config.kv_heads * dim
    outputs = dict(qkv=(q, kv, kv)) if family.fused else dict(q=(q,), k=(kv,), v=(kv,))
    qkv = [each._replace(head_dim=dim) for each in _projections(module, inputs, config.qkv_bias, outputs)]
    roles = dict(qkv=qkv, out=_projections(module, q, config.out_bias, dict(o=(config.hidden,))))
    if family.hybrid:  # q_proj has each head's queries, and then its gates
        queries, gates = _interleaved(config.heads, dim, dim)
        qkv[0] = qkv[0]._replace(outputs=(2 * q,), rows=queries)
        roles["gate"] = [qkv[0]._replace(rows=gates, alias=f"{module}.gate")]
    if family.qk_norm:
        roles["qk_norms"] = [Module(f"{module}.{name}_norm", (dim,)) for name in "qk"]
    return roles


def _delta_net(config: "ModelConfig", module: str) -> Roles:
    delta, hidden = config.delta, config.hidden
    assert delta

    def projection(name: str, outputs: int, *parts: tuple[slice, ...]) -> Module:
        return Module(f"{module}.in_proj_{name}", (outputs,), hidden, rows=sum(parts, ()))

    if config.family.grouped_projections:
        group = delta.value_heads // delta.key_heads
        widths = delta.key_dim, delta.key_dim, group * delta.value_dim, group * delta.value_dim
        qkvz = [projection("qkvz", delta.channels + delta.values, *_interleaved(delta.key_heads, *widths))]
        gates = [projection("ba", 2 * delta.value_heads, *_interleaved(delta.key_heads, group, group))]
    else:
        qkvz = [projection("qkv", delta.channels), projection("z", delta.values)]
        gates = [projection("b", delta.value_heads), projection("a", delta.value_heads)]
    return dict(
        qkvz=qkvz,
        gates=[each._replace(stays_dense=True) for each in gates],
        out=[Module(f"{module}.out_proj", (hidden,), delta.values)],
    )


def delta_tensors(config: "ModelConfig", prefix: str) -> Shapes:
    """Return the shapes of a recurrent layer's tensors other than its matmuls."""
    delta = config.delta
    assert delta
    shapes: Shapes = {"conv1d.weight": (delta.channels, 1, CONV_WIDTH), "norm.weight": (delta.value_dim,)}
    shapes |= dict.fromkeys(("A_log", "dt_bias"), (delta.value_heads,))
    return {f"{prefix}.linear_attn.{name}": shape for name, shape in shapes.items()}


def _interleaved(groups: int, *widths: int) -> list[tuple[slice, ...]]:
    """For groups of rows, each with parts of these widths, return each part's rows in all groups."""
    stride = sum(widths)
    return [
        tuple(slice(first, first + width) for first in range(offset, groups * stride, stride))
        for offset, width in zip(accumulate(widths, initial=0), widths)
    ]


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
    tensors: Shapes = {}
    for index, spec in enumerate(config.specs):
        prefix = f"model.layers.{index}"
        tensors |= tensors_of([layer_modules(config, prefix, None, spec.sparse, spec.recurrent)])
        if spec.recurrent:
            tensors |= delta_tensors(config, prefix)
    return tensors | {"model.norm.weight": (config.hidden,)}


def expert_tensors(config: "ModelConfig", index: int = 0) -> Shapes:
    """Return the shapes of expert `index` in each sparse layer."""
    sparse = (layer for layer, spec in enumerate(config.specs) if spec.sparse)
    return tensors_of(expert_modules(config, f"model.layers.{layer}", index) for layer in sparse)
