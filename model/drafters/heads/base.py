"""The base class of draft heads. A head holds only weights, so the workers of a device share one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm, rope_store
from nebulasd.kernels.sampling import sample
from nebulasd.model.checkpoint.tensors import layer_modules
from nebulasd.model.drafters.heads.config import HeadConfig
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.layers import Attention, Layer
from nebulasd.model.network.linear import Linear
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.rope import cos_sin_cache


@dataclass(frozen=True)
class Rows:
    """The inputs of a draft head's layers, on the device."""

    tokens: Tensor  # in `absorb`, each row's token; in `draft`, each sequence's latest token
    cos_sin: Tensor
    slots: Tensor
    previous: Tensor  # the KV slot of the position before each of `tokens`; position 0 gets its own slot


class ContextWriter:
    """Computes and stores only a layer's K and V, for context positions whose output is not needed."""

    def __init__(self, loader: Loader, layer: Layer, prefix: str, inputs: int) -> None:
        shape = loader.config
        self._kv = loader.fused_linear(layer_modules(shape, prefix, inputs)["qkv"][1:])
        self._norms = None if layer.qk_norms is None else layer.qk_norms[shape.heads :].clone()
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
        self._fc = loader.linear("fc", shape.hidden, config.features)
        self._norm = loader.norm("norm")

        def has_weights(table: str) -> bool:
            return table in config.own_tables or loader.weights.stores(f"{table}.weight")

        self._embedding = None
        self._lm_head: Linear = target.logits
        if has_weights("embed_tokens"):
            self._embedding = loader.table("embed_tokens", shape.vocab_size, shape.hidden)
        if has_weights("lm_head"):
            self._lm_head = loader.linear("lm_head", config.draft_vocab, shape.hidden)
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
        self, rows: Rows, metadata: Tensor, columns: Tensor, attentions: list[Attention]
    ) -> tuple[Tensor, Tensor]:
        """Run one draft pass, and return tokens and confidences, each [sequences, num_logits].

        `metadata` is the sampling metadata, [sequences, num_logits, METADATA_WIDTH].
        """
        raise NotImplementedError

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._embedding is None:
            return self.target.embed(tokens).to(self.dtype)
        return self._embedding.index_select(0, tokens)

    def _rms(self, x: Tensor, weight: Tensor) -> Tensor:
        return add_rms_norm(x, None, weight, self.config.shape.eps)

    def _sample(self, logits: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        """Sample each row. The shared noise depends on the target's ids, so a reduced vocabulary's logits are
        first scattered to those ids.
        """
        if self._target_ids is not None:
            spread = logits.new_full((len(logits), self.config.shape.vocab_size), -torch.inf)
            logits = spread.index_copy_(1, self._target_ids, logits)
        tokens = metadata.new_empty(len(metadata))
        confidence = metadata.new_empty(len(metadata), dtype=torch.float32)
        sample(logits, metadata, tokens, confidence)
        return tokens, confidence
