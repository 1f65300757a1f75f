"""Parsing a config.json's RoPE scaling, sliding windows and maximum context length."""

from reprlib import repr as brief

from nebulasd import checks
from nebulasd.model.checkpoint.architectures import FULL, SLIDING
from nebulasd.model.checkpoint.fields import MAX_SIZE, Raw, read_number, read_size, read_switch

ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("factor",),
}
ROPE_RANGES = {
    "rope_theta": (2, 1e15),
    "factor": (1e-3, 1e6),
    "low_freq_factor": (1e-3, 1e6),
    "high_freq_factor": (1e-3, 1e6),
    "attention_factor": (1e-3, 100),
    "beta_fast": (0, 1e6),
    "beta_slow": (0, 1e6),
    "mscale": (0, 100),
    "mscale_all_dim": (0, 100),
}


def _rope_theta(raw: Raw) -> float | None:
    """Return RoPE's base, wherever the config has it. A `rope_scaling` added by hand does not repeat it."""
    places = raw.get("rope_scaling"), raw.get("rope_parameters"), raw
    return next((each["rope_theta"] for each in places if each and each.get("rope_theta") is not None), None)


def _rotary_factor(raw: Raw) -> float | None:
    """Return `partial_rotary_factor`, the share of an attention head's elements that RoPE rotates."""
    places = raw.get("rope_scaling"), raw.get("rope_parameters"), raw
    return next(filter(None, (each.get("partial_rotary_factor") for each in places if each)), None)


def rope_overrides(raw: Raw, overrides: Raw) -> Raw:
    """Return the config's RoPE keys after `overrides`.

    Overriding the scaling keeps the file's base, and overriding the base keeps the file's scaling.
    """
    source = overrides if overrides.keys() & {"rope_scaling", "rope_parameters"} else raw
    scaling = source.get("rope_scaling") or source.get("rope_parameters") or {}
    base = _rope_theta(raw) if _rope_theta(overrides) is None else _rope_theta(overrides)
    share = _rotary_factor(overrides) or _rotary_factor(raw)
    kept = dict(rope_theta=base) | (dict(partial_rotary_factor=share) if share else {})
    return dict(rope_scaling=None, rope_parameters=scaling | kept)


def parse_rope(raw: Raw, max_len: int, head_dim: int, may_be_partial: bool) -> Raw:
    """Return transformers' `rope_parameters`, plus `pairs`: the pairs of elements rotated in each head."""
    rope = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    kind = rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_KEYS:
        raise ValueError(f"RoPE scaling {kind!r} is not supported; {', '.join(ROPE_KEYS)} are")
    share = checks.number("config.json: partial_rotary_factor", _rotary_factor(raw) or 1, 2 / head_dim, 1)
    if share < 1 and not may_be_partial:
        raise ValueError("partial_rotary_factor is not supported in this architecture")
    rope["pairs"], odd = divmod(int(head_dim * share), 2)
    if odd:
        raise ValueError(f"config.json: partial_rotary_factor {share} turns an odd number of elements")
    for key in ("short_factor", "long_factor") if kind == "longrope" else ():
        name = f"config.json: longrope's {key}"
        rope[key] = [checks.number(name, each, 1e-3, 1e6) for each in checks.items(name, rope.get(key))]
        if len(rope[key]) != rope["pairs"]:
            raise ValueError(f"{name} has {len(rope[key])} numbers, not {rope['pairs']}")
    # As in transformers, a top-level key overrides the scaling's own for this length, but not for the base.
    key = "original_max_position_embeddings"
    rope[key] = read_size(raw, key, read_size(rope, key, max_len))
    rope["rope_theta"] = 10000.0 if (base := _rope_theta(raw)) is None else base
    if kind in ("yarn", "longrope") and rope.get("factor") is None:
        rope["factor"] = max_len / rope[key]
    for key, bounds in ROPE_RANGES.items():
        if key in ("rope_theta", *ROPE_KEYS[kind]) or rope.get(key) is not None:
            rope[key] = read_number(rope, key, *bounds)
    if kind == "llama3" and rope["low_freq_factor"] > rope["high_freq_factor"]:
        raise ValueError("config.json: low_freq_factor is above high_freq_factor")
    return rope


def scaled_length(rope: Raw, max_len: int) -> int:
    """Return the longest context after RoPE scaling.

    Qwen is extended by adding YaRN alone, leaving max_position_embeddings as it was.
    """
    if rope["rope_type"] == "yarn":
        max_len = max(max_len, int(rope["factor"] * rope["original_max_position_embeddings"]))
    if max_len > MAX_SIZE:
        raise ValueError(f"config.json: RoPE's factor gives {max_len} positions; the limit is {MAX_SIZE}")
    return max_len


def parse_windows(raw: Raw, layers: int) -> list[int]:
    """Return each layer's sliding window, or 0 for a layer with full attention."""
    kinds = checks.items("config.json: layer_types", raw.get("layer_types") or [])
    if unknown := set(kinds) - {FULL, SLIDING}:
        raise ValueError(f"layer_types has {brief(unknown.pop())}, which is not supported")
    if SLIDING in kinds:
        if len(kinds) < layers:
            raise ValueError(f"layer_types names {len(kinds)} of its {layers} layers")
        window = read_size(raw, "sliding_window")
        return [window if kind == SLIDING else 0 for kind in kinds[:layers]]
    if kinds or not raw.get("sliding_window") or not read_switch(raw, "use_sliding_window"):
        return [0] * layers
    first = checks.integer("config.json: max_window_layers", raw.get("max_window_layers") or 0, 0)
    window = read_size(raw, "sliding_window")
    return [window if layer >= first else 0 for layer in range(layers)]
