"""How the supported architectures differ. Each is the one decoder, with a choice of layers."""

from dataclasses import dataclass, field

from nebulasd import checks
from nebulasd.model.checkpoint.fields import Raw, read_size, read_switch

# The routing kernel holds one token's scores in registers, and unrolls its choices.
MAX_EXPERTS = 512
MAX_CHOSEN = 16


@dataclass(frozen=True)
class Architecture:
    class_name: str  # in transformers
    defaults: Raw  # of the keys that a config.json leaves out
    fixed: Raw = field(default_factory=dict)  # whatever a config.json says, as transformers ignores it
    qk_norm: bool = False
    qkv_bias: bool = False  # on Q, K and V even without `attention_bias`, which covers O too
    sparse: bool = False


_QWEN = dict(max_position_embeddings=32768, sliding_window=4096, max_window_layers=28)
_UNBIASED = dict(attention_bias=False, mlp_bias=False)
ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", dict(max_position_embeddings=2048, use_sliding_window=True)),
    "mistral": Architecture(
        "MistralForCausalLM",
        dict(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096),
        _UNBIASED | dict(use_sliding_window=True, max_window_layers=0),
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", _QWEN, _UNBIASED, qkv_bias=True),
    "qwen3": Architecture("Qwen3ForCausalLM", _QWEN | dict(head_dim=128), dict(mlp_bias=False), qk_norm=True),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        _QWEN | dict(num_key_value_heads=4),
        dict(mlp_bias=False, max_window_layers=0),
        qk_norm=True,
        sparse=True,
    ),
}


def find_architecture(raw: Raw) -> Architecture:
    kind, classes = raw.get("model_type"), raw.get("architectures")
    if kind not in ARCHITECTURES or (classes and ARCHITECTURES[kind].class_name not in classes):
        supported = ", ".join(each.class_name for each in ARCHITECTURES.values())
        raise ValueError(f"architecture {classes or kind} is not supported; these are: {supported}")
    if kind == "mistral" and raw.get("layer_types"):
        raise ValueError("a Mistral with layer_types is a Ministral, which is not supported")
    if raw.get("hidden_act", "silu") != "silu":
        raise ValueError(f"activation {raw['hidden_act']!r} is not supported")
    return ARCHITECTURES[kind]


@dataclass(frozen=True)
class Experts:
    """The sparse layers of a mixture of experts (MoE). Each expert is a small MLP."""

    count: int  # in a layer
    chosen: int  # by each token
    width: int
    normalized: bool  # whether a token's shares are rescaled to sum to 1
    layers: frozenset[int]  # the others have a dense MLP

    def touched(self, tokens: float) -> float:
        """The experts of a layer that a forward reads, on average, if tokens choose evenly and apart."""
        return self.count * (1 - (1 - self.chosen / self.count) ** tokens)


def parse_experts(raw: Raw, layers: int) -> Experts | None:
    """None if every layer is dense."""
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
    )
