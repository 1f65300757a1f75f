"""A draft head's shape, and the tensors that its checkpoint must hold. This module does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.model.checkpoint.config import LayerSpec, ModelConfig
from nebulasd.model.checkpoint.headers import (
    FLOATS,
    Header,
    Part,
    check_headers,
    part_faults,
    refuse,
    surplus_faults,
)
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS
from nebulasd.model.checkpoint.tensors import Shapes, expert_modules, layer_modules, tensors_of

UNUSED = {"d2t", "t2d"}  # t2d serves only training, and d2t only a reduced vocabulary


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    shape: ModelConfig  # of the head's layers, with the target's vocabulary and length
    taps: tuple[int, ...]  # the head reads the target's residual stream after each of these numbers of layers
    attention_masks: tuple[AttentionMask, ...]  # of each layer
    target_hidden: int
    draft_vocab: int  # the tokens that it can propose
    own_tables: frozenset[str]  # which of `embed_tokens` and `lm_head` cannot be taken from the target
    block: int = 0  # for a block drafter, the query rows of each sequence in its one pass

    one_pass: ClassVar[bool]
    prefix: ClassVar[str] = ""  # of its tensors' names

    @property
    def kv_width(self) -> int:
        """The columns that the head adds to the target's KV pool."""
        return self.shape.kv_width

    @property
    def features(self) -> int:
        return len(self.taps) * self.target_hidden

    @property
    def fc_inputs(self) -> int:
        return self.features

    @property
    def is_reduced(self) -> bool:
        """Whether it was trained to propose only some of the target's tokens."""
        return self.draft_vocab < self.shape.vocab_size

    def weight_bytes(self, itemsize: int) -> int:
        """Count the K and V projections twice: they are stored fused with Q, and again in `ContextWriter`."""
        sizes = {name: math.prod(shape) for name, shape in self.tensors().items()}
        copied = sum(size for name, size in sizes.items() if "k_proj" in name or "v_proj" in name)
        return itemsize * (sum(sizes.values()) + copied)

    @property
    def max_depth(self) -> int:
        """The longest proposal that the head can make."""
        return self.shape.max_len

    def tensors(self) -> Shapes:
        hidden = self.shape.hidden
        tensors: Shapes = {"fc.weight": (hidden, self.features), "norm.weight": (hidden,)}
        if self.is_reduced:
            tensors["d2t"] = (self.draft_vocab,)
        return tensors | self._tables(self.own_tables)

    def check(self, name: str, headers: Mapping[str, Header]) -> None:
        """Refuse a checkpoint whose tensors are not exactly those that its config implies."""
        needed = self.tensors()
        known = needed | self._tables(frozenset({"embed_tokens", "lm_head"}))
        faults = surplus_faults(sorted(headers.keys() - known.keys() - UNUSED))
        for key, shape in known.items():
            if key in needed or key in headers:
                faults += part_faults(
                    headers, key, Part(shape, ("I32", "I64", *FLOATS) if key == "d2t" else FLOATS)
                )
        refuse(name, faults)

    def _tables(self, names: frozenset[str]) -> Shapes:
        rows = {"embed_tokens": self.shape.vocab_size, "lm_head": self.draft_vocab}
        return {f"{name}.weight": (rows[name], self.shape.hidden) for name in names}


@dataclass(frozen=True, kw_only=True)
class StepwiseConfig(HeadConfig):
    """A head that drafts one token in each pass."""

    one_pass = False

    @property
    def kv_width(self) -> int:
        return self.shape.kv_width + self.shape.hidden  # each position's hidden state lies beside its KV


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(StepwiseConfig):
    norm_before_residual: bool
    norm_output: bool
    norm_before_fc: bool
    fc_norm: bool

    def tensors(self) -> Shapes:
        hidden = self.shape.hidden
        tensors = super().tensors() | tensors_of([layer_modules(self.shape, "layers.0", 2 * hidden)])
        tensors["layers.0.hidden_norm.weight"] = (hidden,)
        if self.norm_before_fc:
            tensors["input_norm.weight"] = (self.features,)
        if self.fc_norm:
            tensors |= {f"fc_norm.{index}.weight": (self.target_hidden,) for index in range(len(self.taps))}
        return tensors


@dataclass(frozen=True, kw_only=True)
class MtpConfig(StepwiseConfig):
    """A target's own multi-token prediction head, whose tensors lie in the target's checkpoint."""

    prefix = "mtp."

    @classmethod
    def of(cls, target: ModelConfig) -> "MtpConfig":
        """The head is one attention layer, with the target's kind of MLP. It keeps at least 8 bits."""
        layer = LayerSpec(rope=0, window=0, sparse=target.experts is not None)
        int8 = target.load_quantization and LOAD_QUANTIZATIONS["int8"]
        return cls(
            shape=replace(target, specs=(layer,), delta=None, load_quantization=int8),
            taps=(target.layers,),
            attention_masks=(AttentionMask(shifted=True),),
            target_hidden=target.hidden,
            draft_vocab=target.vocab_size,
            own_tables=frozenset(),
        )

    @property
    def fc_inputs(self) -> int:
        return 2 * self.shape.hidden

    def tensors(self) -> Shapes:
        shape, layer = self.shape, "mtp.layers.0"
        experts = [expert_modules(shape, layer, index) for index in range(shape.expert_count)]
        tensors = tensors_of([layer_modules(shape, layer, sparse=bool(experts)), *experts])
        for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
            tensors[f"mtp.{norm}.weight"] = (shape.hidden,)
        return tensors | {"mtp.fc.weight": (shape.hidden, self.fc_inputs)}

    def check(self, name: str, headers: Mapping[str, Header]) -> None:
        mtp = {key: header for key, header in headers.items() if key.startswith(self.prefix)}
        check_headers(name, mtp, self.tensors(), self.shape.quantization)


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    """DSpark is DFlash with a Markov bias and a confidence head."""

    mask_token: int
    anchor_predicts: bool  # whether the block's first row, the anchor's, gives a draft token too
    markov_rank: int = 0
    confidence_inputs: int = 0  # the hidden size, perhaps plus the Markov rank; 0 for no confidence head

    one_pass = True

    @property
    def max_depth(self) -> int:
        return self.block if self.anchor_predicts else self.block - 1

    def tensors(self) -> Shapes:
        hidden = self.shape.hidden
        tensors = super().tensors() | {"hidden_norm.weight": (hidden,)}
        for index in range(self.shape.layers):
            tensors |= tensors_of([layer_modules(self.shape, f"layers.{index}")])
        if self.markov_rank:
            tensors["markov_head.markov_w1.weight"] = (self.shape.vocab_size, self.markov_rank)
            tensors["markov_head.markov_w2.weight"] = (self.draft_vocab, self.markov_rank)
        if self.confidence_inputs:
            tensors["confidence_head.proj.weight"] = (1, self.confidence_inputs)
            tensors["confidence_head.proj.bias"] = (1,)
        return tensors
