"""Tiny random heads in every published format, and what each proposes by a dense rendering of its formulas.

Nothing here uses NebulaSD's model code: the features come from transformers, and there is no cache.
The formulas of EAGLE-3 and of a layer are those that examples/train_head.py trains.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from examples.train_head import EPS, Eagle3
from tests.model.driver import Request, noisy
from tests.tiny import MAX_LEN, VOCAB, load_reference

LAYERS = 7  # of the target
H, MLP, HEADS, KV_HEADS, DIM, RANK, MASK = 64, 96, 4, 1, 16, 8, 260
THETA = 500.0
LAYER = dict(hidden_size=H, intermediate_size=MLP, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS)
LAYER |= dict(head_dim=DIM, vocab_size=VOCAB, rope_theta=THETA, rms_norm_eps=EPS, max_position_embeddings=64)
ONE = LAYER | dict(model_type="qwen3", num_hidden_layers=1)
TWO = ONE | dict(num_hidden_layers=2)


@dataclass(frozen=True)
class Format:
    """A config.json, and what it is meant to say."""

    config: dict[str, Any]
    taps: tuple[int, ...]  # indices of transformers' hidden states
    tables: tuple[str, ...] = ()
    draft_vocab: int = VOCAB
    block: int = 0  # 0 for EAGLE-3
    prefixes: tuple[str, ...] = ("layers.0", "layers.1")
    qk_norm: bool = True
    flags: set[str] = field(default_factory=set)
    windows: tuple[int, ...] = (0, 0)  # of each layer
    causal: tuple[bool, ...] = (False, False)  # whether each layer's block is causal


def _speculators(kind: str, layer: dict[str, Any], **rest: Any) -> dict[str, Any]:
    return dict(speculators_model_type=kind, transformer_layer_config=layer, **rest)


BOTH = ("embed_tokens", "lm_head")
REDUCED = dict(draft_vocab_size=200)
NORMS = dict.fromkeys(["norm_before_residual", "norm_output", "norm_before_fc"], True)
DEEPSPEC = dict(num_target_layers=LAYERS, target_layer_ids=[0, 2, 3, 4, 5])
DSPARK = TWO | DEEPSPEC | dict(architectures=["Qwen3DSparkModel"], block_size=7, mask_token_id=MASK)
MARKOV = dict(markov_rank=RANK, markov_head_type="vanilla", enable_confidence_head=True)
BLOCK = dict(aux_hidden_state_layer_ids=[1, 4], block_size=4, mask_token_id=MASK)
MIXED = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=9, use_sliding_window=True)
FORMATS = {
    "eagle3": Format(
        ONE | dict(architectures=["LlamaForCausalLMEagle3"], model_type="llama", draft_vocab_size=200),
        (2, 3, 4), ("lm_head",), 200, prefixes=("midlayer",), qk_norm=False,
    ),
    "eagle3-speculators": Format(
        _speculators("eagle3", ONE, **REDUCED, eagle_aux_hidden_state_layer_ids=[1, 3, 6], **NORMS),
        (1, 3, 6), BOTH, 200, prefixes=("layers.0",), flags=set(NORMS),
    ),
    "eagle3-speculators-llama": Format(
        _speculators("eagle3", ONE | dict(model_type="llama"), draft_vocab_size=VOCAB, fc_norm=True),
        (2, 3, 4), ("lm_head",), prefixes=("layers.0",), qk_norm=False, flags={"fc_norm"},
    ),
    "eagle3-deepspec": Format(
        ONE | DEEPSPEC | dict(architectures=["Qwen3Eagle3Model"]),
        (1, 3, 4, 5, 6), BOTH, prefixes=("layers.0",)
    ),
    "dflash": Format(
        TWO | dict(architectures=["DFlashDraftModel"], num_target_layers=LAYERS, block_size=16)
        | dict(dflash_config=dict(mask_token_id=MASK, target_layer_ids=[1, 3, 5])),
        (2, 4, 6), block=16,
    ),
    "dflash-default-layers": Format(
        TWO | dict(architectures=["DFlashDraftModel"], num_target_layers=LAYERS)
        | dict(dflash_config=dict(mask_token_id=MASK, block_size=5)),
        (2, 5), block=5,
    ),
    "dflash-deepspec": Format(DSPARK | dict(markov_rank=0), (1, 3, 4, 5, 6), BOTH, block=7, flags={"anchor"}),
    "dflash-speculators": Format(
        _speculators("dflash", TWO, **REDUCED, **BLOCK), (1, 4), ("lm_head",), 200, block=4
    ),
    "dspark": Format(
        DSPARK | MARKOV | dict(confidence_head_with_markov=True),
        (1, 3, 4, 5, 6), BOTH, block=7, flags={"anchor", "markov", "confidence_head_with_markov"},
    ),
    "dspark-speculators": Format(
        _speculators("dspark", TWO, **REDUCED, confidence_head_with_markov=False, **BLOCK, **MARKOV),
        (1, 4), ("lm_head",), 200, block=4, flags={"anchor", "markov"},
    ),
    "eagle3-plain-llama": Format(
        ONE | dict(architectures=["LlamaForCausalLM"], model_type="llama", num_hidden_layers=LAYERS)
        | REDUCED | dict(eagle_config=dict(eagle_aux_hidden_state_layer_ids=[0, 5, 2])),
        (1, 3, 6), ("lm_head",), 200, prefixes=("layers.0",), qk_norm=False,
    ),
    "eagle3-window": Format(
        _speculators("eagle3", ONE | dict(layer_types=["sliding_attention"], sliding_window=9)),
        (2, 3, 4), ("lm_head",), prefixes=("midlayer",), windows=(9,),
    ),
    "dflash-window": Format(
        _speculators("dflash", TWO | MIXED, **BLOCK), (1, 4), block=4,
        flags={"anchored"}, windows=(9, 0), causal=(True, False),
    ),
    "dflash-swa": Format(
        TWO | dict(architectures=["DFlashDraftModel"], block_size=6)
        | dict(dflash_config=dict(mask_token_id=MASK, use_swa=True, swa_window_size=11)),
        (2, 5), block=6, windows=(11, 11),
    ),
    "dspark-specforge": Format(
        TWO | MIXED | dict(architectures=["DSparkDraftModel"], block_size=5)
        | dict(dflash_config=dict(mask_token_id=MASK, projector_type="dspark", causal=True, markov_rank=RANK)
               | dict(confidence_head_alpha=1.0, attention_mode="gqa")),
        (2, 5), block=5, flags={"anchor", "markov"}, windows=(9, 0), causal=(True, True),
    ),
}  # fmt: skip


def random_tensors(format: Format) -> dict[str, Tensor]:
    rows = dict(embed_tokens=VOCAB, lm_head=format.draft_vocab)
    inputs, features = H if format.block else 2 * H, len(format.taps) * H
    shapes = {name: (rows[name], H) for name in format.tables} | {"fc": (H, features), "norm": (H,)}
    shapes["hidden_norm" if format.block else f"{format.prefixes[0]}.hidden_norm"] = (H,)
    for prefix in format.prefixes:
        layer_shapes = {"input_layernorm": (H,), "post_attention_layernorm": (H,), "mlp.down_proj": (H, MLP)}
        layer_shapes |= {"self_attn.q_proj": (HEADS * DIM, inputs), "self_attn.o_proj": (H, HEADS * DIM)}
        layer_shapes |= {f"self_attn.{name}_proj": (KV_HEADS * DIM, inputs) for name in "kv"}
        layer_shapes |= {f"self_attn.{name}_norm": (DIM,) for name in "qk" if format.qk_norm}
        layer_shapes |= {f"mlp.{name}_proj": (MLP, H) for name in ("gate", "up")}
        shapes |= {f"{prefix}.{name}": shape for name, shape in layer_shapes.items()}
    if "norm_before_fc" in format.flags:
        shapes["input_norm"] = (features,)
    if "fc_norm" in format.flags:
        shapes |= {f"fc_norm.{part}": (H,) for part in range(len(format.taps))}
    generator, tensors = torch.Generator().manual_seed(1), {}
    if "markov" in format.flags:
        shapes |= {"markov_head.markov_w1": (VOCAB, RANK), "markov_head.markov_w2": (rows["lm_head"], RANK)}
        shapes["confidence_head.proj"] = (1, H + RANK * ("confidence_head_with_markov" in format.flags))
        tensors["confidence_head.proj.bias"] = torch.tensor([0.3])
    for name, shape in shapes.items():
        mean, spread = (0, 1.5 / shape[1] ** 0.5) if len(shape) == 2 else (1, 0.2)
        tensors[f"{name}.weight"] = torch.empty(shape).normal_(mean, spread, generator=generator)
    if format.draft_vocab < VOCAB:
        ids = torch.randperm(VOCAB, generator=generator)[: format.draft_vocab].sort().values
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(VOCAB), ids)
    return tensors


def save_head(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.detach() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


class Oracle(Eagle3):
    def __init__(self, name: str, target: str) -> None:
        self.format, self.target = FORMATS[name], load_reference(target)
        flags = {flag: flag in self.format.flags for flag in ("norm_before_residual", "norm_output")}
        super().__init__(random_tensors(self.format), DIM, THETA, self.format.prefixes[0], **flags)

    def save(self, folder: Path) -> str:
        return save_head(folder, self.format.config, self.tensors)

    @torch.no_grad()
    def features(self, tokens: list[int]) -> Tensor:
        states = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[tap][0] for tap in self.format.taps], 1)

    @torch.no_grad()
    def propose(self, sequence: Request, depth: int, end: int = MAX_LEN) -> tuple[list[int], list[float]]:
        """The proposal after the sequence's tokens, and each token's confidence. A block stops at `end`."""
        tokens: list[int] = []
        confidence = []
        for shares, sureness in islice(self.steps(sequence, tokens, end), depth):
            confidence.append(float(shares.max() if sureness is None else sureness))
            tokens.append(int(shares.argmax()))
        return tokens, confidence

    @torch.no_grad()
    def steps(self, sequence: Request, path: list[int], end: int = MAX_LEN) -> Iterator[tuple[Tensor, Any]]:
        """Yield the distribution after each prefix of `path`, and what a confidence head says of its best."""
        format, n = self.format, len(sequence.tokens) - 1
        features = self.features(sequence.tokens[:n])
        if format.block:
            block = self.block_states(features, sequence.tokens[n], end - n)
            block = block[int("anchor" not in format.flags) :]
        else:
            states = self.first_states(features.unflatten(1, (-1, H)))
        for step in range(len(block) if format.block else MAX_LEN):
            x = sequence.tokens + path[:step]
            if format.block:
                h = block[step]
            else:
                outputs, passed_on = self.eagle_outputs(states, x[1:])
                h = outputs[-1]
                states = torch.cat([states, passed_on[-1:]])
            shares = noisy(self.logits(h, x[-1])[None], sequence, len(x))[0].softmax(0)
            yield shares, self.sureness(h, x[-1]) if "markov" in format.flags else None

    def eagle_outputs(self, states: Tensor, following: list[int]) -> tuple[Tensor, Tensor]:
        return self.forward(states, self.embed(following), self.mask(len(states), self.layer, 0), [])

    def block_states(self, features: Tensor, anchor: int, most: int = MAX_LEN) -> Tensor:
        context = self.rms(self.linear(features, "fc"), "hidden_norm")
        y = self.embed([anchor] + [MASK] * (min(self.format.block, most) - 1))
        for prefix in self.format.prefixes:
            u = torch.cat([context, self.rms(y, f"{prefix}.input_layernorm")])
            mixed = self.attention(u, prefix, self.mask(len(u), prefix, len(context)), [])
            y = self.mlp(y + mixed[len(context) :], prefix)
        return self.rms(y, "norm")

    def logits(self, h: Tensor, previous: int) -> Tensor:
        """Over the target's ids."""
        logits = F.linear(h, self.tensors.get("lm_head.weight", self.target.lm_head.weight))
        if "markov" in self.format.flags:
            link = self.tensors["markov_head.markov_w1.weight"][previous]
            logits = logits + self.linear(link, "markov_head.markov_w2")
        if "t2d" not in self.tensors:
            return logits
        return torch.full((VOCAB,), -torch.inf).masked_scatter(self.tensors["t2d"], logits)

    def sureness(self, h: Tensor, previous: int) -> Tensor:
        if "confidence_head_with_markov" in self.format.flags:
            h = torch.cat([h, self.tensors["markov_head.markov_w1.weight"][previous]])
        return (self.linear(h, "confidence_head.proj") + self.tensors["confidence_head.proj.bias"]).sigmoid()

    def mask(self, length: int, prefix: str, anchor: int) -> Tensor:
        format, layer = self.format, self.format.prefixes.index(prefix)
        key = torch.arange(length)
        query = key[:, None]
        seen = (key <= query) | bool(format.block and not format.causal[layer])
        if window := format.windows[layer]:
            seen &= key >= anchor - window if "anchored" in format.flags else key > query - window
        return seen

    def embed(self, tokens: list[int]) -> Tensor:
        return self.tensors.get("embed_tokens.weight", self.target.model.embed_tokens.weight.detach())[tokens]


def make_pard(draft: str, folder: Path) -> str:
    """A draft model that says it was trained on mask tokens."""
    folder.mkdir(exist_ok=True)
    config = json.loads(Path(draft, "config.json").read_text()) | dict(spd_type="pard", pard_token=MASK)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").symlink_to(Path(draft, "model.safetensors"))
    return str(folder)


@torch.no_grad()
def pard_proposal(draft: str, sequence: Request, depth: int) -> tuple[list[int], list[float]]:
    logits = load_reference(draft)(torch.tensor([sequence.tokens + [MASK] * (depth - 1)])).logits[0, -depth:]
    shares, tokens = noisy(logits, sequence, len(sequence.tokens)).softmax(1).max(1)
    return tokens.tolist(), shares.tolist()
