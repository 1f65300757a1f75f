"""How much each input of each matmul matters, measured by running the dense model on a short text.

An error in a weight costs about its square times the mean square of its input, and a few inputs are thousands
of times larger than the rest. The text is calibration.json: prose, code, mathematics and several scripts, as
a chat. It runs on the CPU's kernels, whose bits are the same on every CPU with fused multiply-add, so every
worker finds the same weights.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.attention.attend import attend
from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.kernels.attention.planner import AttentionPlanner
from nebulasd.kernels.recurrent.plan import FOLDED, PLAN_WIDTH, STEPS, LayerState
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.hub import has_tokenizer
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.layers import Layer
from nebulasd.model.network.linear import Linear
from nebulasd.model.network.loader import CPU, Loader
from nebulasd.model.network.mixers import layer_states
from nebulasd.model.network.weights import Checkpoint
from nebulasd.ragged import BLOCK

MAX_TOKENS = 1024
DAMPING = 0.01  # of the median, added to every input, so that one which the text never used still counts


@dataclass(frozen=True)
class _Observing(Loader):
    """A loader whose linear layers record the importance of their inputs in `found`."""

    found: dict[str, Tensor] = field(default_factory=dict)

    def linear_of(self, name: str, *args: Any, **kwargs: Any) -> Linear:
        linear = super().linear_of(name, *args, **kwargs)

        def observed(x: Tensor) -> Tensor:
            # NumPy adds rows in order. PyTorch's order depends on the CPU and its threads.
            squares = np.square(np.nan_to_num(x.numpy()), dtype=np.float64).sum(0)
            damped = squares + DAMPING * np.median(squares) + 1e-30
            self.found[name] = torch.from_numpy(damped / damped.max()).float()
            return linear(x)

        return observed


class _Streaming(Decoder):
    """A decoder for one forward, which loads layers lazily so that the dense model need not fit in memory."""

    def _load_layers(self, load: Callable[[int], Layer]) -> Any:
        return map(load, range(self.config.layers))


def measure_importance(
    config: ModelConfig, weights: Checkpoint, advance: Callable[[], object]
) -> dict[str, Tensor]:
    """Return the importance of each matmul's inputs, by the name of the matmul's first module.

    `config` must not ask for quantization at load. `advance` is called once for each attention layer.
    """
    ids = torch.tensor(_token_ids(weights.folder, config.vocab_size)[: config.max_len], dtype=torch.int32)
    loader = _Observing(config, weights, CPU, torch.float32)
    decoder = _Streaming(loader)
    blocks = len(ids) // BLOCK + 1
    kv_pool = torch.zeros((blocks + 1) * BLOCK, 2, config.kv_heads, config.head_dim)  # shared by all layers

    def attention(window: int, qkv: Tensor, kv: Tensor) -> Tensor:
        shape = config.heads, config.kv_heads, config.head_dim
        planner = AttentionPlanner(*shape, torch.float32, CPU, attention_mask=AttentionMask(window=window))
        zero = np.zeros(1, np.int32)
        block_table = torch.arange(blocks, dtype=torch.int32)
        out = torch.empty(len(ids), config.heads, config.head_dim)
        plan = planner.plan(zero, zero + len(ids), zero, block_table)
        attend(qkv[:, : config.heads], kv, plan, out, config.scales.attention)
        advance()
        return out

    positions = torch.arange(len(ids), dtype=torch.int32)
    attentions = [partial(attention, spec.window) for spec in config.attention_specs]
    states = decoder.forward(
        ids,
        positions,
        positions,
        [kv_pool] * len(attentions),
        attentions,
        states=_fresh_states(config, len(ids)),
    )
    decoder.logits(states[:: max(len(ids) // 128, 1)])  # all the logits could take a gigabyte
    return loader.found


def _fresh_states(config: ModelConfig, tokens: int) -> list[LayerState]:
    """Return the recurrent layers' caches for one text of so many tokens."""
    if not (delta := config.delta):
        return []
    plan = torch.zeros(1, PLAN_WIDTH, dtype=torch.int32)
    plan[0, [STEPS, FOLDED]] = tokens
    return layer_states(
        torch.empty(1, delta.state_bytes() // 4), delta, plan, torch.empty(tokens, delta.input_width)
    )


def _token_ids(folder: str, vocab: int) -> list[int]:
    """Return the calibration text's token ids.

    Without a tokenizer, return ids from all over the vocabulary, which still find most of the large inputs.
    """
    if not has_tokenizer(folder):
        return [index * 7919 % vocab for index in range(MAX_TOKENS)]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    messages = json.loads(Path(__file__).with_name("calibration.json").read_bytes())
    try:  # some templates write today's date, which would give other weights tomorrow
        text = tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=date(2025, 1, 1).strftime)
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    except Exception:  # there is no template, or it is a program that refuses this chat in its own way
        ids = tokenizer.encode("\n\n".join(message["content"] for message in messages), verbose=False)
    return [id % vocab for id in ids[:MAX_TOKENS]]
