"""Parses the published formats of a draft head's config.json into a `HeadConfig`, without importing torch.

Layer ids follow two conventions, and confusing them raises no error but lowers the acceptance rate.
`target_layer_ids`, and the ids in `eagle_config`, name the layer whose output is read. The speculators
library's `aux_hidden_state_layer_ids` name the layer whose input is read.
"""

import re
from dataclasses import replace
from pathlib import Path
from reprlib import repr as brief

from nebulasd import checks
from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.model.checkpoint.config import DUMMY_MODELS, ModelConfig, parse_config
from nebulasd.model.checkpoint.fields import Raw, named_errors, read_size, read_switch
from nebulasd.model.checkpoint.hub import fetch, read_json
from nebulasd.model.checkpoint.shapes import HEAD_SHAPES
from nebulasd.model.drafters.heads.config import DFlashConfig, Eagle3Config, HeadConfig

# For each architecture: the kind of draft head, and the format of its config.
ARCHITECTURES = {
    "LlamaForCausalLMEagle3": ("eagle3", "original"),
    "Eagle3LlamaForCausalLM": ("eagle3", "original"),
    "Qwen3Eagle3Model": ("eagle3", "deepspec"),
    "DFlashDraftModel": ("dflash", "z-lab"),
    "DSparkDraftModel": ("dspark", "z-lab"),
    "Qwen3DSparkModel": ("dspark", "deepspec"),
}
SPECULATORS = ("eagle3", "dflash", "dspark")
# Unsupported options, each with the one value besides null that changes nothing and so is accepted.
NEUTRAL = {
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "attention_value_scale": 1,
    "pure_draft_prefix_len": 0,
    "parallel_drafting": False,
    "quantization_config": {},
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "conv_kernel_size": 0,
    "selector_rank": 0,
    "markov_head_type": "vanilla",
    "use_aux_hidden_state": True,
}
# The keys that this module understands.
READ = frozenset(
    """attention_mode aux_hidden_state_layer_ids block_size causal confidence_head_with_markov
    eagle_aux_hidden_state_layer_ids enable_confidence_head fc_norm is_causal markov_rank mask_token_id
    norm_before_fc norm_before_residual norm_output num_target_layers projector_type sample_from_anchor
    shift_label swa_window_size target_layer_ids use_confidence_head use_swa""".split()  # noqa: SIM905
)
# Any other key in `dflash_config` or `eagle_config` is refused unless it is about training. Elsewhere many
# keys are only notes, so a key is refused only if its name suggests that it changes the arithmetic.
_TRAINING = re.compile(r"loss|alpha|gamma|train|anchors|dropout|version|^_")
_ARITHMETIC = re.compile(r"scale$|scalar|multiplier|softcap|sink|interleave|norm$|neox")
MAX_BLOCK = 32
MAX_TAPS = 16


def load_head_config(name: str, target: ModelConfig, *, dummy: bool = False) -> HeadConfig | None:
    """Return the config of a draft head, or None if `name` is not a head of a known format."""
    if dummy and name in DUMMY_MODELS:
        return None
    raw = HEAD_SHAPES.get(name) if dummy else None
    raw = raw or read_json(Path(fetch(name, weights=False), "config.json"))
    with named_errors(name):
        found = _recognise(raw)
        return _parse(raw, *found, target) if found else None


def _recognise(raw: Raw) -> tuple[str, str] | None:
    """Return the head's kind and its config's format, or None if this is no known head."""
    if (kind := raw.get("speculators_model_type")) is not None:
        if kind not in SPECULATORS:
            raise ValueError(
                f"speculators_model_type {brief(kind)} is not supported; {', '.join(SPECULATORS)} are"
            )
        return kind, "speculators"
    classes = raw.get("architectures") or ()
    if "LlamaForCausalLM" in classes and "draft_vocab_size" in raw:
        return "eagle3", "original"
    if not (found := next((ARCHITECTURES[name] for name in classes if name in ARCHITECTURES), None)):
        return None
    kind = "dspark" if (raw.get("dflash_config") or {}).get("projector_type") == "dspark" else found[0]
    return kind, "speculators" if "transformer_layer_config" in raw else found[1]


def _refuse_unknown(raw: Raw, section: Raw) -> None:
    """Raise for an unsupported option. `section` has the keys from `dflash_config` and `eagle_config`."""
    choices = {"attention_mode": ("gqa", "mha"), "projector_type": ("dspark", "dflash")}
    for key, value in raw.items():
        if key in NEUTRAL or key in choices:
            harmless = value in choices.get(key, [NEUTRAL.get(key)])
        elif key in READ or value is False or _TRAINING.search(key):
            harmless = True
        else:
            harmless = not (key in section or _ARITHMETIC.search(key))
        if value is not None and not harmless:
            raise ValueError(f"{key} is {brief(value)}, which is not supported")


def _parse(raw: Raw, kind: str, format: str, target: ModelConfig) -> HeadConfig:
    layer = raw
    if format == "speculators":
        layer = checks.mapping("config.json: transformer_layer_config", raw.get("transformer_layer_config"))
        layer = {key: raw[key] for key in ("dtype", "torch_dtype") if key in raw} | layer
    section = {**(raw.get("dflash_config") or {}), **(raw.get("eagle_config") or {})}
    raw = raw | section
    _refuse_unknown(layer | raw, section)
    if format == "original" and layer.get("num_hidden_layers") == target.layers:  # copied from the target's
        layer = layer | dict(num_hidden_layers=1, layer_types=None)
    shape = _layer_shape(layer, kind, format)
    made_for = {
        "a hidden size of {}": (read_size(raw, "target_hidden_size", shape.hidden), target.hidden),
        "a vocabulary of {}": (shape.vocab_size, target.vocab_size),
        "{} layers": (read_size(raw, "num_target_layers", target.layers), target.layers),
    }
    for what, (expected, actual) in made_for.items():
        if expected != actual:
            raise ValueError(
                f"it was made for a target with {what.format(expected)}, and this one has {actual}"
            )
    draft_vocab = read_size(raw, "draft_vocab_size", shape.vocab_size, high=shape.vocab_size)
    own_tables = set()
    if shape.hidden != target.hidden or (kind, format) == ("dspark", "deepspec"):
        own_tables = {"embed_tokens", "lm_head"}
    if kind == "eagle3" or draft_vocab < shape.vocab_size:
        own_tables.add("lm_head")
    common: Raw = dict(
        shape=replace(shape, max_len=target.max_len),
        taps=_taps(raw, kind, format, shape.layers, target.layers),
        attention_masks=_attention_masks(layer | raw, kind, format, shape.layers),
        target_hidden=target.hidden,
        draft_vocab=draft_vocab,
        own_tables=frozenset(own_tables),
    )
    if kind != "eagle3":
        return DFlashConfig(**common, **_block_options(raw, kind, format, shape))
    if shape.layers != 1:
        raise ValueError(
            f"num_hidden_layers is {shape.layers}; only EAGLE-3 heads of one layer are supported"
        )
    flags = ("norm_before_residual", "norm_output", "norm_before_fc", "fc_norm")
    common |= {flag: read_switch(raw, flag) for flag in flags}
    return Eagle3Config(**common)


def _layer_shape(layer: Raw, kind: str, format: str) -> ModelConfig:
    """Return the shape of the head's layers. QK norms depend more on the format than on `model_type`."""
    family = "qwen3"
    if kind == "eagle3" and format != "deepspec":
        family = "llama" if format == "original" else layer.get("model_type", "qwen3")
    if layer.get("model_type") == "llama" and layer.get("head_dim") is None:
        layer = layer | dict(
            head_dim=read_size(layer, "hidden_size") // read_size(layer, "num_attention_heads")
        )
    if family not in ("llama", "qwen3"):
        raise ValueError(f"a head with layers of {brief(family)} is not supported")
    shape = parse_config(layer | dict(model_type=family, architectures=None), {})
    if shape.switch_len:
        raise ValueError("a head with longrope is not supported")
    return shape


def _attention_masks(raw: Raw, kind: str, format: str, layers: int) -> tuple[AttentionMask, ...]:
    """Return each layer's attention mask.

    A block is causal in the layers that `layer_types` gives a sliding window, unless the config says
    otherwise.
    """
    kinds = raw.get("layer_types") or ["full_attention"] * layers
    declared = [each == "sliding_attention" for each in kinds[:layers]]
    if len(declared) < layers:
        raise ValueError(f"layer_types names {len(declared)} of its {layers} layers")
    everywhere = read_switch(raw, "use_swa") and not any(declared)
    everywhere |= (
        not raw.get("layer_types")
        and read_switch(raw, "use_sliding_window")
        and bool(raw.get("sliding_window"))
    )
    window = 0
    if everywhere or any(declared):
        window = read_size(raw, "swa_window_size" if raw.get("swa_window_size") else "sliding_window")
    windows = [window if everywhere or each else 0 for each in declared]
    if kind == "eagle3":
        return tuple(AttentionMask(shifted=True, window=each) for each in windows)
    causal = [each and not read_switch(raw, "sliding_window_non_causal") for each in declared]
    for key in ("is_causal", "causal"):
        if raw.get(key) is not None:
            causal = [read_switch(raw, key)] * layers
    masks = []
    for is_causal, size in zip(causal, windows):
        if format == "speculators" and size:
            # This format's window does not slide: every row sees the `size` positions before the block.
            masks.append(AttentionMask(causal=is_causal, window=size + 1, slides=False))
        else:
            masks.append(AttentionMask(causal=is_causal, window=size, slides=True))
    return tuple(masks)


def _taps(raw: Raw, kind: str, format: str, layers: int, target_layers: int) -> tuple[int, ...]:
    """Return the target layers whose input the head reads."""
    # For each key, what must be added to its ids to name the layer whose input is read.
    keys = {"target_layer_ids": 1, "aux_hidden_state_layer_ids": 0, "eagle_aux_hidden_state_layer_ids": 0}
    if key := next((key for key in keys if raw.get(key)), None):
        ids = checks.items(f"config.json: {key}", raw[key], MAX_TAPS)
        taps = [checks.integer(f"config.json: {key}", id) + keys[key] for id in ids]
        if key in (raw.get("eagle_config") or {}):
            taps = sorted(id + 1 for id in ids)
    elif kind == "eagle3" and format != "deepspec":
        taps = [2, target_layers // 2, target_layers - 3]
    elif format == "z-lab":
        spread = (
            [round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers)] if layers > 1 else []
        )
        taps = [id + 1 for id in spread or [target_layers // 2]]
    else:
        key = "target_layer_ids" if format == "deepspec" else "aux_hidden_state_layer_ids"
        raise ValueError(f"config.json lacks {key}")
    if not all(0 <= tap < target_layers for tap in taps):
        raise ValueError(
            f"it reads the inputs of layers {brief(taps)}, and this target has 0 to {target_layers - 1}"
        )
    return tuple(taps)


def _block_options(raw: Raw, kind: str, format: str, shape: ModelConfig) -> Raw:
    if raw.get("sample_from_anchor") is None:
        raw = raw | dict(sample_from_anchor=raw.get("shift_label", kind == "dspark"))
    block = raw.get("block_size", {"z-lab": 16, "speculators": 8}.get(format))
    options = dict(
        block=checks.integer("config.json: block_size", block, 2, MAX_BLOCK),
        mask_token=checks.integer(
            "config.json: mask_token_id", raw.get("mask_token_id"), 0, shape.vocab_size - 1
        ),
        anchor_predicts=read_switch(raw, "sample_from_anchor"),
    )
    if kind == "dspark" or raw.get("markov_rank"):
        if format == "speculators":
            raw = dict(markov_rank=256, enable_confidence_head=True) | raw
        trained = raw.get("use_confidence_head") or raw.get("confidence_head_alpha")
        raw = dict(confidence_head_with_markov=format != "z-lab", enable_confidence_head=bool(trained)) | raw
        rank = checks.integer("config.json: markov_rank", raw.get("markov_rank") or 0, 0, shape.vocab_size)
        inputs = shape.hidden + rank if read_switch(raw, "confidence_head_with_markov") else shape.hidden
        has_confidence_head = read_switch(raw, "enable_confidence_head")
        options |= dict(markov_rank=rank, confidence_inputs=inputs if has_confidence_head else 0)
    return options
