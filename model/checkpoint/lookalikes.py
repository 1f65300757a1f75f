"""Helpful errors for what users give in place of a model: a GGUF file, a LoRA adapter or a draft head."""

import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

ADAPTER_CONFIG = "adapter_config.json"

_GGUF = "is in the GGUF format, which cannot be loaded; name the safetensors model that it was made from"
_ADAPTER = (
    "is an adapter such as LoRA, not a whole model; merge it into its base model "
    "(PEFT's merge_and_unload), save that, and name its folder"
)
_HEAD = (
    "is a draft head (EAGLE or the like) that reads a target's hidden states, and cannot run as a model. "
    "EAGLE-3, DFlash and DSpark heads can be the draft, but not Medusa or EAGLE-1 and 2; "
    "else name a small model of the target's family, or `ngram`"
)


def refuse_lookalike(name: str, path: Path) -> None:
    """Raise if `name`, which lacks a config or weights, is a known lookalike. `path` need not exist."""
    if (path / ADAPTER_CONFIG).is_file():
        raise ValueError(f"{name} {_ADAPTER}")
    if "gguf" in Path(name).name.lower() or any(path.glob("*.gguf")):
        raise ValueError(f"{name} {_GGUF}")
    if "eagle" in Path(name).name.lower() and (path / "config.json").is_file():
        raise ValueError(f"{name} {_HEAD}")
    if path.is_file():
        raise ValueError(f"{name} is a file; name the model's folder, which holds config.json")


def refuse_head(name: str, config: dict[str, Any], weights: Path) -> None:
    """Raise if the checkpoint is a draft head, which cannot run as a model."""
    declared = re.search("(?i)eagle|medusa|dflash|dspark", str(config.get("architectures")))
    keys = config.keys() & {"draft_vocab_size", "speculators_model_type", "medusa_num_heads"}
    # The first EAGLE heads call themselves LlamaForCausalLM, and only their tensors give them away.
    if declared or keys or "fc.weight" in _tensor_names(weights):
        raise ValueError(f"{name} {_HEAD}")


def _tensor_names(file: Path) -> list[str]:
    try:
        with safe_open(file, "numpy") as tensors:
            return tensors.keys()
    except (SafetensorError, OSError):  # not downloaded yet, or damaged, which loading reports
        return []
