"""How the supported architectures differ. All run on the same decoder, with different options."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nebulasd import checks
from nebulasd.model.checkpoint.fields import Raw, read_number, read_size, read_switch

# The routing kernel holds one token's scores in registers, and unrolls its top-k loop.
MAX_EXPERTS = 512
MAX_CHOSEN = 16
GELU = "gelu_pytorch_tanh"
FULL, SLIDING = "full_attention", "sliding_attention"


class Scales(NamedTuple):
    """Constant multipliers that some families apply during the forward."""

    embedding: float = 1.0
    attention: float | None = None  # multiplies the attention scores; by default 1 / sqrt(head_dim)
    residual: float = 1.0  # multiplies what attention and the MLP add to the residual stream
    logits: float = 1.0


@dataclass(frozen=True)
class Architecture:
    class_name: str  # in transformers
    defaults: Raw  # for the keys that a config.json leaves out
    fixed: Raw = field(default_factory=dict)  # overrides the keys that transformers ignores in this family
    derive: Callable[[Raw], Raw] = lambda raw: {}  # translates the family's own keys into the common ones
    qk_norm: bool = False
    qkv_bias: bool = False  # on Q, K and V even without `attention_bias`, which covers O too
    sparse: bool = False  # a mixture of experts
    fused: bool = False  # Q, K and V are stored as one matrix, and so are gate and up
    partial_rope: bool = False
    output_norms: bool = False  # the outputs of attention and of the MLP are normed too
    norm_offset: int = 0  # added to every norm's stored weights
    overflows_float16: bool = False
    hybrid: bool = False  # Qwen3.5's block: recurrent layers, gated attention, and perhaps an MTP head
    grouped_projections: bool = False  # a recurrent layer's inputs are fused, and ordered by key head


def _layers(raw: Raw) -> range:
    return range(1, 1 + read_size(raw, "num_hidden_layers", high=2**12))


def _smollm3(raw: Raw) -> Raw:
    """Despite its name, SmolLM3's `no_rope_layers` has 1 for a layer that does use RoPE."""
    every = read_size(raw, "no_rope_layer_interval", 4)
    rotates = checks.items(
        "config.json: no_rope_layers", raw.get("no_rope_layers") or [n % every for n in _layers(raw)]
    )
    slides = read_switch(raw, "use_sliding_window") and raw.get("sliding_window")
    kinds = [SLIDING if slides and not has_rope else FULL for has_rope in rotates]
    return dict(_rotates=rotates, layer_types=raw.get("layer_types") or kinds)


def _gemma3(raw: Raw) -> Raw:
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if raw.get(key):
            raise ValueError(f"{key} is not supported")
    every = read_size(raw, "sliding_window_pattern", 6)
    attention = read_number(raw, "query_pre_attn_scalar", 1e-3, 1e6, 256) ** -0.5
    return dict(
        hidden_act=raw.get("hidden_activation", GELU),
        layer_types=raw.get("layer_types") or [SLIDING if n % every else FULL for n in _layers(raw)],
        _local_base=read_number(raw, "rope_local_base_freq", 2, 1e15, 1e4),
        _scales=Scales(embedding=read_size(raw, "hidden_size") ** 0.5, attention=attention),
    )


def _phi3(raw: Raw) -> Raw:
    """The first Phi-3 checkpoints call LongRoPE `su` or `yarn`."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    early = (rope.get("rope_type") or rope.get("type")) in ("su", "yarn")
    return dict(rope_scaling=rope | dict(rope_type="longrope")) if early else {}


def _granite(raw: Raw) -> Raw:
    keys = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
    embedding, attention, residual, divisor = (read_number(raw, key, 1e-6, 1e6, 1) for key in keys)
    return dict(_scales=Scales(embedding, attention, residual, 1 / divisor))


_QWEN = dict(max_position_embeddings=32768, sliding_window=4096, max_window_layers=28)
_UNBIASED = dict(attention_bias=False, mlp_bias=False)
_ALL_SLIDE = dict(use_sliding_window=True, max_window_layers=0)  # if a window is set, all layers use it
_HYBRID = Architecture(
    "Qwen3_5ForCausalLM",
    dict(max_position_embeddings=32768, head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25),
    dict(mlp_bias=False),
    qk_norm=True,
    partial_rope=True,
    norm_offset=1,
    hybrid=True,
)
_SPARSE_HYBRID = _HYBRID.defaults | dict(num_key_value_heads=2, intermediate_size=5632, norm_topk_prob=True)
_SPARSE_HYBRID |= dict(moe_intermediate_size=512, shared_expert_intermediate_size=512)

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", dict(max_position_embeddings=2048, use_sliding_window=True)),
    "mistral": Architecture(
        "MistralForCausalLM",
        dict(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096),
        _UNBIASED | _ALL_SLIDE,
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", _QWEN, _UNBIASED, qkv_bias=True),
    "qwen3": Architecture("Qwen3ForCausalLM", _QWEN | dict(head_dim=128), dict(mlp_bias=False), qk_norm=True),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        _QWEN | dict(num_key_value_heads=4),
        dict(mlp_bias=False, max_window_layers=0, layer_types=None),
        qk_norm=True,
        sparse=True,
    ),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": replace(
        _HYBRID,
        class_name="Qwen3_5MoeForCausalLM",
        defaults=_SPARSE_HYBRID | dict(num_experts=256),
        fixed=dict(mlp_bias=False, norm_topk_prob=True, mlp_only_layers=None, decoder_sparse_step=1),
        sparse=True,
    ),
    "qwen3_next": replace(
        _HYBRID,
        class_name="Qwen3NextForCausalLM",
        defaults=_SPARSE_HYBRID | dict(num_experts=512, num_experts_per_tok=10),
        sparse=True,
        grouped_projections=True,
    ),
    "smollm3": Architecture(
        "SmolLM3ForCausalLM",
        dict(max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True),
        derive=_smollm3,
    ),
    "gemma3_text": Architecture(
        "Gemma3ForCausalLM",
        dict(vocab_size=262208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
        | dict(num_attention_heads=8, num_key_value_heads=4, max_position_embeddings=131072, eos_token_id=1)
        | dict(sliding_window=4096, rope_theta=1e6, tie_word_embeddings=True),
        dict(mlp_bias=False),
        _gemma3,
        qk_norm=True,
        output_norms=True,
        norm_offset=1,
        overflows_float16=True,
    ),
    "phi3": Architecture(
        "Phi3ForCausalLM",
        dict(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5),
        _UNBIASED | _ALL_SLIDE | dict(layer_types=None),
        _phi3,
        fused=True,
        partial_rope=True,
    ),
    "granite": Architecture("GraniteForCausalLM", dict(max_position_embeddings=2048), derive=_granite),
}
_REFUSED = {  # the reason to give, by a pattern of `model_type`
    r"mamba|jamba|hybrid|nemotron_h|falcon_h1|lfm2|rwkv|recurrent": (
        "its recurrent layers are of another kind than Qwen3.5's, the only kind that we have kernels for"
    ),
    r"gpt_oss": "gpt-oss needs attention sinks and MXFP4 experts",
}


def text_config(raw: Raw) -> Raw:
    """Return the config without any vision tower, and with Gemma's two RoPEs under their older keys."""
    kind = raw.get("model_type")
    if kind in ("gemma3", "qwen3_5", "qwen3_5_moe"):
        text = checks.mapping(
            "config.json: text_config", raw.get("text_config", None if kind == "gemma3" else raw)
        )
        shared = ("eos_token_id", "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
        raw = (
            text
            | {key: raw[key] for key in shared if raw.get(key) is not None}
            | dict(model_type=f"{kind}_text", architectures=None)
        )
    ropes = raw.get("rope_parameters") or {}
    if FULL in ropes and raw.get("model_type", "gemma3_text") == "gemma3_text":
        local = ropes.get(SLIDING) or {}
        if local.get("rope_type", "default") != "default":
            raise ValueError("a scaled RoPE in the sliding layers is not supported")
        base = local.get("rope_theta", raw.get("rope_local_base_freq"))
        raw = raw | dict(rope_parameters=ropes[FULL], rope_local_base_freq=base)
    return raw


def find_architecture(raw: Raw) -> Architecture:
    kind, classes = raw.get("model_type"), raw.get("architectures")
    if kind not in ARCHITECTURES or (classes and ARCHITECTURES[kind].class_name not in classes):
        supported = ", ".join(each.class_name for each in ARCHITECTURES.values())
        cause = next((f": {why}" for pattern, why in _REFUSED.items() if re.search(pattern, str(kind))), "")
        raise ValueError(f"architecture {classes or kind} is not supported{cause}; these are: {supported}")
    if kind == "mistral" and raw.get("layer_types"):
        raise ValueError("a Mistral with layer_types is a Ministral, which is not supported")
    return ARCHITECTURES[kind]


@dataclass(frozen=True)
class Experts:
    """The sparse layers of a mixture of experts (MoE). Each expert is a small MLP."""

    count: int  # experts in a layer
    chosen: int  # experts for each token (top-k)
    width: int  # an expert's intermediate size
    normalized: bool  # whether a token's routing weights are rescaled to sum to 1
    layers: frozenset[int]  # the others have a dense MLP
    shared_width: int = 0  # the intermediate size of a further expert that every token runs, if there is one

    def touched(self, tokens: float) -> float:
        """Return how many of a layer's experts a forward of `tokens` tokens is expected to read.

        If n tokens each choose k of E experts, uniformly and independently, that is E (1 - (1 - k/E)^n).
        """
        return self.count * (1 - (1 - self.chosen / self.count) ** tokens)


def parse_experts(raw: Raw, layers: int, has_shared: bool) -> Experts | None:
    """Return the MoE settings, or None if every layer is dense."""
    key = "num_local_experts" if "num_local_experts" in raw else "num_experts"
    dense = checks.items("config.json: mlp_only_layers", raw.get("mlp_only_layers") or [])
    dense_layers = {checks.integer("config.json: mlp_only_layers", index) for index in dense}
    step = read_size(raw, "decoder_sparse_step", 1)
    sparse_layers = frozenset(range(step - 1, layers, step)) - dense_layers
    if raw.get(key) == 0 or not sparse_layers:
        return None
    count = read_size(raw, key, 128, MAX_EXPERTS)
    return Experts(
        count=count,
        chosen=read_size(raw, "num_experts_per_tok", 8, min(count, MAX_CHOSEN)),
        width=read_size(raw, "moe_intermediate_size", 768),
        normalized=read_switch(raw, "norm_topk_prob"),
        layers=sparse_layers,
        shared_width=read_size(raw, "shared_expert_intermediate_size") if has_shared else 0,
    )
