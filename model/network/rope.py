"""The cos/sin cache of rotary position embeddings, with linear, Llama 3, YaRN and LongRoPE scaling."""

import math
from typing import Any

import torch
from torch import Tensor


def cos_sin_cache(rope: dict[str, Any], max_len: int) -> Tensor:
    """Return float32 [max_len, 2 * pairs]: each position's cosines, then its sines.

    Under LongRoPE, these rows use the short factors, and another max_len rows follow with the long factors.
    """
    kind, dim = rope["rope_type"], 2 * rope["pairs"]
    if kind == "none":
        return _cos_sin(torch.zeros(rope["pairs"]), max_len)
    periods = rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    if kind == "longrope":
        stretches = (torch.tensor(rope[key]) for key in ("short_factor", "long_factor"))
        return torch.cat([_cos_sin(1.0 / (stretch * periods), max_len) for stretch in stretches]).mul_(
            _longrope_attention_factor(rope)
        )
    frequencies = 1.0 / periods
    if kind != "default":
        weight = _interpolation_weight(rope, frequencies)
        frequencies = frequencies / rope["factor"] * weight + frequencies * (1 - weight)
    table = _cos_sin(frequencies, max_len)
    return table.mul_(_yarn_attention_factor(rope)) if kind == "yarn" else table


def _cos_sin(frequencies: Tensor, max_len: int) -> Tensor:
    """Cosines are rounded from float64, so that they do not depend on the CPU's math library."""
    angles = (torch.arange(max_len, dtype=torch.float32)[:, None] * frequencies).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], 1)


def _longrope_attention_factor(rope: dict[str, Any]) -> float:
    growth = math.log(max(rope["factor"], 1)) / math.log(max(rope["original_max_position_embeddings"], 2))
    return rope.get("attention_factor") or math.sqrt(1 + growth)


def _interpolation_weight(rope: dict[str, Any], frequencies: Tensor) -> Tensor:
    """Return how far each frequency f is interpolated: 0 keeps f, and 1 gives f / factor."""
    trained = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "linear":
        return torch.ones_like(frequencies)
    if rope["rope_type"] == "llama3":
        rotations = trained * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        return ((high - rotations) / (high - low)).clamp(0, 1)
    # YaRN ramps between the pairs that make beta_fast and beta_slow rotations over the trained length.
    # The pair that makes r rotations has the index pairs * ln(trained / (2 pi r)) / ln(theta).
    pairs = len(frequencies)
    low, high = (
        pairs * math.log(trained / (rotations * 2 * math.pi)) / math.log(rope["rope_theta"])
        for rotations in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_attention_factor(rope: dict[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
