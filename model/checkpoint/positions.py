"""What a config.json says of positions: RoPE's scaling, a sliding window, and so the longest context."""

from reprlib import repr as brief

from nebulasd import checks
from nebulasd.model.checkpoint.fields import MAX_SIZE, Raw, read_number, read_size, read_switch

ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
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


def _base(raw: Raw) -> float | None:
    """RoPE's base, wherever the config has it. A scaling that is added by hand does not repeat it."""
    places = raw.get("rope_scaling"), raw.get("rope_parameters"), raw
    return next((each["rope_theta"] for each in places if each and each.get("rope_theta") is not None), None)


def rope_overrides(raw: Raw, overrides: Raw) -> Raw:
    """A scaling replaces the file's and keeps its base. A base replaces the file's and keeps its scaling."""
    source = overrides if overrides.keys() & {"rope_scaling", "rope_parameters"} else raw
    scaling = source.get("rope_scaling") or source.get("rope_parameters") or {}
    base = _base(raw) if _base(overrides) is None else _base(overrides)
    return dict(rope_scaling=None, rope_parameters=scaling | dict(rope_theta=base))


def parse_rope(raw: Raw, max_len: int) -> Raw:
    """In transformers' new spelling."""
    rope = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    kind = rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_KEYS:
        raise ValueError(f"RoPE scaling {kind!r} is not supported; {', '.join(ROPE_KEYS)} are")
    if (rope.get("partial_rotary_factor") or raw.get("partial_rotary_factor") or 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    # As in transformers, the top level has the last word on this length, but not on the base.
    key = "original_max_position_embeddings"
    rope[key] = read_size(raw, key, read_size(rope, key, max_len))
    rope["rope_theta"] = 10000.0 if (base := _base(raw)) is None else base
    if kind == "yarn" and rope.get("factor") is None:
        rope["factor"] = max_len / rope[key]
    for key, bounds in ROPE_RANGES.items():
        if key in ("rope_theta", *ROPE_KEYS[kind]) or rope.get(key) is not None:
            rope[key] = read_number(rope, key, *bounds)
    if kind == "llama3" and rope["low_freq_factor"] > rope["high_freq_factor"]:
        raise ValueError("config.json: low_freq_factor is above high_freq_factor")
    return rope


def scaled_length(rope: Raw, max_len: int) -> int:
    """Qwen is extended by adding YaRN alone, leaving max_position_embeddings as it was."""
    if rope["rope_type"] == "yarn":
        max_len = max(max_len, int(rope["factor"] * rope["original_max_position_embeddings"]))
    if max_len > MAX_SIZE:
        raise ValueError(f"config.json: RoPE's factor gives {max_len} positions; the limit is {MAX_SIZE}")
    return max_len


def parse_window(raw: Raw, layers: int) -> int | None:
    """The positions that a query sees, if any layer has a sliding window."""
    kinds = set(raw.get("layer_types") or ())
    if unknown := kinds - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types has {brief(unknown.pop())}, which is not supported")
    if "sliding_attention" in kinds:
        return read_size(raw, "sliding_window")
    if not raw.get("sliding_window") or not read_switch(raw, "use_sliding_window"):
        return None
    first = checks.integer("config.json: max_window_layers", raw.get("max_window_layers") or 0, 0)
    return read_size(raw, "sliding_window") if first < layers else None
