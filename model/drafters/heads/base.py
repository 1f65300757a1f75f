"""The base class of draft heads. A head holds only weights, so the workers of a device share one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm, rope_store
from nebulasd.kernels.sampling import sample
from nebulasd.model.checkpoint.tensors import Module, layer_modules
from nebulasd.model.drafters.heads.config import HeadConfig
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.layers import Layer
from nebulasd.model.network.linear import Linear
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.mixers import Attention, AttentionMixer
from nebulasd.model.network.reduced import ReducedLmHead
from nebulasd.model.network.rope import cos_sin_cache
from nebulasd.model.step.runner import aligned
from nebulasd.model.step.runners_up import sample_runners_up

LmHead = Callable[[Tensor, int], Tensor]  # takes some of a pass's logits rows, and the index of the first


@dataclass(frozen=True)
class Rows:
    """The inputs of a draft head's layers, on the device."""

    tokens: Tensor  # each row's token; in a block drafter's `draft`, only each block's first
    cos_sin: Tensor
    slots: Tensor
    previous: Tensor  # the KV slot of the position before each of `tokens`; position 0 gets its own slot


class ContextWriter:
    """Computes and stores only a layer's K and V, for context positions whose output is not needed."""

    def __init__(self, loader: Loader, layer: Layer, prefix: str, inputs: int) -> None:
        shape = loader.config
        self._kv = loader.fused_linear(layer_modules(shape, prefix, inputs)["qkv"][1:])
        assert isinstance(layer.mixer, AttentionMixer)
        norms = layer.mixer.qk_norms
        self._norms = None if norms is None else norms[shape.heads :].clone()
        self._eps = shape.eps

    def __call__(self, x: Tensor, rows: Rows, kv: Tensor) -> None:
        kv_heads = self._kv(x).view(len(x), -1, kv.shape[3])
        rope_store(kv_heads, self._norms, self._eps, rows.cos_sin, rows.slots, kv)


class Head:
    width = 1  # query rows for each sequence in one draft pass
    first_row = 0  # the query row that gives the first draft token

    def __init__(self, config: HeadConfig, loader: Loader, target: Decoder) -> None:
        shape = config.shape
        self.config = config
        self.target = target
        self.dtype = loader.activation_dtype
        self.pool_dtype = loader.dtype
        self.cos_sin = cos_sin_cache(shape.ropes[0], shape.max_len).to(target.device)
        self._fc = loader.fused_linear(
            [Module(f"{config.prefix}fc", (shape.hidden,), config.fc_inputs, stays_dense=True)]
        )
        self._norm = loader.norm(f"{config.prefix}norm")

        def has_weights(table: str) -> bool:
            return table in config.own_tables or loader.weights.stores(f"{config.prefix}{table}.weight")

        self._embedding = None
        self._lm_head: Linear = target.logits
        self.reduced_lm_head = target.reduced_lm_head
        if has_weights("embed_tokens"):
            self._embedding = loader.table(f"{config.prefix}embed_tokens", shape.vocab_size, shape.hidden)
        if has_weights("lm_head"):
            module = Module(f"{config.prefix}lm_head", (config.draft_vocab,), shape.hidden)
            self._lm_head = loader.fused_linear([module])
            self.reduced_lm_head = partial(ReducedLmHead, loader, module)
        self._target_ids = None  # the target's id for each token of a reduced vocabulary
        if config.draft_vocab < shape.vocab_size:
            self._target_ids = loader.weights.target_ids(config.draft_vocab, shape.vocab_size).to(
                target.device
            )

    def absorb(self, features: Tensor, rows: Rows, columns: Tensor) -> None:
        """Store the head's context for the positions that the target has just run.

        `features` has the target's tapped hidden states, and `columns` is the head's part of the KV pool.
        """
        raise NotImplementedError

    def draft(
        self,
        rows: Rows,
        metadata: Tensor,
        columns: Tensor,
        attentions: list[Attention],
        lm_head: LmHead,
        ranks: int,
    ) -> tuple[Tensor, Tensor]:
        """Run one draft pass, and return tokens and their shares, each [ranks, sequences, num_logits].

        `metadata` is the sampling metadata, [sequences, num_logits, METADATA_WIDTH]. Ranks after the first
        are the runners-up. `sample_runners_up` gives them, and defines a share. When a tree is grown, each
        node of its frontier counts as a sequence.
        """
        raise NotImplementedError

    def full_logits(self, x: Tensor, first_row: int) -> Tensor:
        return self._lm_head(x)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._embedding is None:
            return self.target.embed(tokens).to(self.dtype)
        return self._embedding.index_select(0, tokens)

    def _rms(self, x: Tensor, weight: Tensor) -> Tensor:
        return add_rms_norm(x, None, weight, self.config.shape.eps)

    def _sample(self, logits: Tensor, metadata: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
        """Sample each row. The shared noise depends on the target's ids, so a reduced vocabulary's logits are
        first scattered to those ids.
        """
        if self._target_ids is not None:
            spread = logits.new_full((len(logits), self.config.shape.vocab_size), -torch.inf)
            logits = spread.index_copy_(1, self._target_ids, logits)
        shape = ranks, aligned(len(metadata))
        tokens = metadata.new_empty(shape)[:, : len(metadata)]
        shares = metadata.new_empty(shape, dtype=torch.float32)[:, : len(metadata)]
        sample(logits, metadata, tokens[0], shares[0])
        if ranks > 1:
            sample_runners_up(logits, metadata, tokens, shares)
        return tokens, shares
