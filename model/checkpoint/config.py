"""`ModelConfig`: a model's shape, parsed from config.json without importing torch or transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from reprlib import repr as brief

from nebulasd import checks
from nebulasd.model.checkpoint.architectures import (
    ARCHITECTURES,
    GELU,
    Architecture,
    Experts,
    Scales,
    find_architecture,
    parse_experts,
    text_config,
)
from nebulasd.model.checkpoint.download import WEIGHTS
from nebulasd.model.checkpoint.fields import Raw, named_errors, read_number, read_size, read_switch
from nebulasd.model.checkpoint.headers import Header, check_headers
from nebulasd.model.checkpoint.hub import fetch, read_json
from nebulasd.model.checkpoint.lookalikes import refuse_head
from nebulasd.model.checkpoint.positions import parse_rope, parse_windows, rope_overrides, scaled_length
from nebulasd.model.checkpoint.quantization import (
    LM_HEAD,
    Quantization,
    is_projection,
    parse_quantization,
    quantization_of,
)
from nebulasd.model.checkpoint.recurrent import DeltaNet, parse_delta_net
from nebulasd.model.checkpoint.shapes import HYBRID_SHAPES, MOE_SHAPES, PARD_SHAPES, QWEN3_SHAPES
from nebulasd.model.checkpoint.tensors import (
    EMBEDDING,
    Shapes,
    body_tensors,
    elements,
    expert_tensors,
    table_tensors,
)

DUMMY_MODELS = QWEN3_SHAPES | MOE_SHAPES | PARD_SHAPES | HYBRID_SHAPES
# Wider attention heads, or more query heads to a KV head, do not fit the attention kernel's tiles.
MAX_HEAD_DIM = 256
MAX_GROUP = 32
MAX_LAYERS = 1024
NO_ROPE: Raw = dict(rope_type="none", pairs=1)


@dataclass(frozen=True)
class LayerSpec:
    """What may differ between a model's layers."""

    rope: int  # an index into `ModelConfig.ropes`
    window: int  # the sliding window, in positions; 0 for full attention
    sparse: bool  # whether the layer's MLP is a mixture of experts
    recurrent: bool = False  # whether its mixer is Gated DeltaNet, and not attention


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # a key of ARCHITECTURES
    vocab_size: int
    hidden: int
    mlp: int  # the intermediate size of a dense layer's MLP
    specs: tuple[LayerSpec, ...]
    heads: int
    kv_heads: int
    head_dim: int
    max_len: int
    eps: float
    tied: bool  # tie_word_embeddings
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    dtype: str
    eos_ids: tuple[int, ...]
    gelu: bool  # in place of SiLU
    scales: Scales
    ropes: tuple[Raw, ...] = field(hash=False)  # as `parse_rope` gives them; the first is the main one
    raw: Raw = field(compare=False, repr=False)  # the config.json that this was parsed from
    generation: Raw = field(hash=False)  # generation_config.json
    pard_token: int | None = None  # the mask token of a PARD draft, which proposes in one forward
    experts: Experts | None = None
    delta: DeltaNet | None = None  # the shape of its recurrent layers
    quantization: Quantization | None = None  # the format of a checkpoint that is stored quantized
    load_quantization: Quantization | None = None  # applied at load to the matrices that are stored dense
    asks_int8_activations: bool = False  # for the matrices that are stored quantized

    @classmethod
    def load(
        cls, name: str, *, dummy: bool = False, revision: str | None = None, overrides: Raw | None = None
    ) -> "ModelConfig":
        generation: Raw = {}
        if dummy and name in DUMMY_MODELS:
            raw = DUMMY_MODELS[name]
        else:
            folder = Path(fetch(name, weights=False, revision=revision))
            raw = read_json(folder / "config.json")
            refuse_head(name, raw, folder / WEIGHTS)
            if (folder / "generation_config.json").is_file():
                generation = read_json(folder / "generation_config.json")
        with named_errors(name):
            return parse_config(_overridden(raw, overrides or {}), generation)

    @property
    def family(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def int8_activations(self) -> bool:
        """Whether a CPU quantizes the inputs of matmuls with integer weights."""
        return self.asks_int8_activations or self.load_quantization is not None

    @property
    def layers(self) -> int:
        return len(self.specs)

    @property
    def switch_len(self) -> int | None:
        """Under LongRoPE, the length past which a sequence uses the long factors at all its positions."""
        rope = self.ropes[0]
        return rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None

    @property
    def expert_count(self) -> int:
        return self.experts.count if self.experts else 0

    @property
    def attention_specs(self) -> list[LayerSpec]:
        return [spec for spec in self.specs if not spec.recurrent]

    @property
    def kv_width(self) -> int:
        """Elements of KV per token: K and V of all attention layers."""
        return 2 * self.kv_heads * self.head_dim * len(self.attention_specs)

    @property
    def parameters(self) -> int:
        shared = body_tensors(self) | table_tensors(self)
        return elements(shared) + self.expert_count * elements(expert_tensors(self))

    def weight_bytes(self, itemsize: int, ranks: int = 1, on_cpu: bool = False) -> int:
        """Return the bytes of weights on one rank, if each dense weight takes `itemsize` bytes."""
        shard = replace(self.shard(ranks), vocab_size=-(-self.vocab_size // ranks))
        tables = table_tensors(shard)
        if self.tied and self.load_quantization:
            # A CPU looks embeddings up in the quantized lm_head, and a GPU in a dense copy.
            tables = table_tensors(shard, LM_HEAD) if on_cpu else table_tensors(shard, EMBEDDING, LM_HEAD)
        shared = shard.stored_bytes(body_tensors(shard) | tables, itemsize, on_cpu)
        return shared + shard.expert_count * shard.stored_bytes(expert_tensors(shard), itemsize, on_cpu)

    def stored_bytes(self, tensors: Shapes, itemsize: int, on_cpu: bool = False) -> int:
        total = 0
        for key, shape in tensors.items():
            module = key.removesuffix(".weight")
            is_matmul = is_projection(module)
            if is_matmul and self.quantization and self.quantization.covers(module):
                total += self.quantization.matrix_bytes(*shape)
            elif is_matmul and self.load_quantization:
                total += quantization_of(module, self.load_quantization).matrix_bytes(*shape, on_cpu=on_cpu)
            else:
                total += math.prod(shape) * itemsize
        return total

    def check(self, name: str, headers: Mapping[str, Header]) -> None:
        """Refuse a checkpoint that lacks a tensor, or has one of another shape or type."""
        only_lm_head = self.tied and f"{EMBEDDING}.weight" not in headers and f"{LM_HEAD}.weight" in headers
        tensors = (table_tensors(self, LM_HEAD) if only_lm_head else table_tensors(self)) | body_tensors(self)
        for index in range(self.expert_count):
            tensors |= expert_tensors(self, index)
        check_headers(
            name, headers, tensors, self.quantization, spare=table_tensors(self, EMBEDDING, LM_HEAD)
        )

    @property
    def tensor_parallel_sizes(self) -> tuple[int, ...]:
        return tuple(size for size in range(1, self.heads + 1) if not self._shard_problem(size))

    def shard(self, size: int) -> "ModelConfig":
        """Return the config of one of `size` ranks. The vocabulary stays whole: each rank gets all logits."""
        if problem := self._shard_problem(size):
            sizes = ", ".join(map(str, self.tensor_parallel_sizes))
            raise ValueError(f"tensor_parallel_size {size} {problem}; the sizes that work are {sizes}")
        experts = self.experts and replace(self.experts, width=self.experts.width // size)
        heads = self.heads // size
        kv_heads = max(self.kv_heads // size, 1)  # ranks may share a KV head
        return replace(self, heads=heads, kv_heads=kv_heads, mlp=self.mlp // size, experts=experts)

    def _shard_problem(self, size: int) -> str | None:
        """Return why the model cannot be sharded over `size` ranks, or None if it can."""
        if size > 1 and self.family.hybrid:
            return "is not supported for Qwen3.5 and Qwen3-Next, whose recurrent layers are not sharded"
        widths = {"columns of attention": self.heads * self.head_dim}
        if not all(spec.sparse for spec in self.specs):
            widths["columns of an MLP"] = self.mlp
        if self.experts:
            widths["columns of an expert"] = self.experts.width
        if self.kv_heads % size and size % self.kv_heads:
            return f"neither divides the model's {self.kv_heads} KV heads nor is a multiple of them"
        for what, count in ({"heads": self.heads} | widths).items():
            if count % size:
                return f"does not divide the model's {count} {what}"
        quantization = self.quantization or self.load_quantization
        for width in widths.values():
            if size > 1 and quantization and (problem := quantization.shard_problem(width // size)):
                return f"does not suit the weights: {problem}"
        return None


def _overridden(raw: Raw, overrides: Raw) -> Raw:
    """Apply `hf_overrides`. Each replaces its setting under every name that the file may have for it."""
    raw = text_config(raw)
    overrides = text_config((overrides.get("text_config") or {}) | overrides)
    merged = raw | overrides | rope_overrides(raw, overrides)
    for names in ("dtype", "torch_dtype"), ("num_experts", "num_local_experts"):
        if given := [overrides[name] for name in names if name in overrides]:
            merged |= dict.fromkeys(names, given[0])
    return merged


def parse_config(raw: Raw, generation: Raw) -> ModelConfig:
    architecture = find_architecture(raw)
    given = raw
    raw = architecture.defaults | {key: value for key, value in raw.items() if not key.startswith("_")}
    raw |= architecture.fixed
    raw |= architecture.derive(raw)
    activation = raw.get("hidden_act", "silu")
    supported = ("silu",) if architecture.sparse or architecture.hybrid else ("silu", GELU)
    if activation not in supported:
        raise ValueError(f"activation {brief(activation)} is not supported")
    hidden = read_size(raw, "hidden_size")
    layers = read_size(raw, "num_hidden_layers", high=MAX_LAYERS)
    heads, kv_heads, head_dim = _parse_heads(raw, hidden)
    trained_len = read_size(raw, "max_position_embeddings")
    rope = parse_rope(raw, trained_len, head_dim, architecture.partial_rope)
    max_len = scaled_length(rope, trained_len)
    experts = parse_experts(raw, layers, has_shared=architecture.hybrid) if architecture.sparse else None
    delta = None
    if architecture.hybrid:
        delta = parse_delta_net(raw, layers)
        raw |= dict(layer_types=None, use_sliding_window=False)
    specs, ropes = _parse_layers(raw, layers, rope, max_len, experts, delta)
    quantization = parse_quantization(raw)
    if experts and quantization and quantization.reordered:
        raise ValueError("experts that are quantized with desc_act (actorder) are not supported")
    vocab_size = read_size(raw, "vocab_size")
    dtype = raw.get("dtype") or raw.get("torch_dtype")
    return ModelConfig(
        architecture=raw["model_type"],
        vocab_size=vocab_size,
        hidden=hidden,
        mlp=read_size(raw, "intermediate_size"),
        specs=specs,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_len=max_len,
        eps=read_number(raw, "rms_norm_eps", 1e-30, 1, default=1e-6),
        tied=read_switch(raw, "tie_word_embeddings"),
        qkv_bias=architecture.qkv_bias or read_switch(raw, "attention_bias"),
        out_bias=read_switch(raw, "attention_bias"),
        mlp_bias=read_switch(raw, "mlp_bias"),
        dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
        eos_ids=tuple(id for id in _parse_eos(generation, raw) if 0 <= id < vocab_size),
        gelu=activation == GELU,
        scales=raw.get("_scales", Scales()),
        ropes=ropes,
        raw=given,
        generation=generation,
        pard_token=_parse_pard(raw, vocab_size),
        experts=experts,
        delta=delta,
        quantization=quantization,
    )


def _parse_layers(
    raw: Raw, layers: int, rope: Raw, max_len: int, experts: Experts | None, delta: DeltaNet | None
) -> tuple[tuple[LayerSpec, ...], tuple[Raw, ...]]:
    """Return each layer's spec, and the distinct RoPEs that the specs refer to."""
    rotates = raw.get("_rotates", [True] * layers)
    if len(rotates) < layers:
        raise ValueError(f"config.json: no_rope_layers names {len(rotates)} of its {layers} layers")
    base = raw.get("_local_base")
    local = dict(rope_type="default", rope_theta=base, pairs=rope["pairs"]) if base else rope
    specs = []
    ropes = [rope]
    for index, window in enumerate(parse_windows(raw, layers)):
        if not rotates[index]:
            layer_rope = NO_ROPE
        elif window:
            layer_rope = local
        else:
            layer_rope = rope
        if layer_rope not in ropes:
            ropes.append(layer_rope)
        sparse = experts is not None and index in experts.layers
        recurrent = delta is not None and index in delta.layers
        specs.append(LayerSpec(ropes.index(layer_rope), window if window < max_len else 0, sparse, recurrent))
    return tuple(specs), tuple(ropes)


def _parse_heads(raw: Raw, hidden: int) -> tuple[int, int, int]:
    """Return (attention heads, KV heads, head_dim)."""
    heads = read_size(raw, "num_attention_heads")
    kv_heads = read_size(raw, "num_key_value_heads", heads)
    head_dim = read_size(raw, "head_dim", hidden // heads)
    if heads % kv_heads or heads // kv_heads > MAX_GROUP:
        raise ValueError(f"{heads} heads over {kv_heads} KV heads are not supported")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim {head_dim} is not supported; it must be even and at most {MAX_HEAD_DIM}")
    return heads, kv_heads, head_dim


def _parse_eos(*configs: Raw) -> tuple[int, ...]:
    ids: list[int] = []
    for config in configs:
        value = config.get("eos_token_id")
        if isinstance(value, list):
            ids += value
        elif value is not None:
            ids.append(value)
    if any(type(token) is not int for token in ids):
        raise ValueError(f"eos_token_id is damaged: {brief(ids)}")
    return tuple(dict.fromkeys(ids))


def _parse_pard(raw: Raw, vocab_size: int) -> int | None:
    kind = raw.get("spd_type")
    if kind not in (None, "pard"):
        raise ValueError(f"spd_type {brief(kind)} is not supported; 'pard' is")
    if kind is None and raw.get("pard_token") is None:
        return None
    return checks.integer("config.json: pard_token", raw.get("pard_token"), 0, vocab_size - 1)
