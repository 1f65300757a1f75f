"""The table of rotary position embeddings, with linear, Llama 3 and YaRN scaling."""

import math
from typing import Any

import torch
from torch import Tensor

from nebulasd.model.checkpoint.config import ModelConfig


def rotation_table(config: ModelConfig) -> Tensor:
    """float32 [max_len, head_dim]: each position's cosines, then its sines."""
    rope, dim = config.rope, config.head_dim
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    if rope["rope_type"] != "default":
        slowed = _slowed_share(rope, frequencies)
        frequencies = frequencies / rope["factor"] * slowed + frequencies * (1 - slowed)
    angles = torch.arange(config.max_len, dtype=torch.float32)[:, None] * frequencies
    table = torch.cat([angles.cos(), angles.sin()], 1)
    return table.mul_(_yarn_gain(rope)) if rope["rope_type"] == "yarn" else table


def _slowed_share(rope: dict[str, Any], frequencies: Tensor) -> Tensor:
    """How far each frequency moves from its own value (0) to that value over the factor (1)."""
    trained = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "linear":
        return torch.ones_like(frequencies)
    if rope["rope_type"] == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        return ((high - turns) / (high - low)).clamp(0, 1)
    pairs = len(frequencies)
    low, high = (
        pairs * math.log(trained / (turns * 2 * math.pi)) / math.log(rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
