"""What every head has. It holds only weights, so the workers of a device share it."""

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
    """The input of a head's layers, on the device."""

    tokens: Tensor  # for each row; in a pass, each member's latest
    cos_sin: Tensor
    slots: Tensor
    previous: Tensor  # the slot of the position before each of `tokens`; position 0 has its own


class ContextWriter:
    """Makes a layer's K and V alone, for positions whose output nobody reads."""

    def __init__(self, loader: Loader, layer: Layer, prefix: str, inputs: int) -> None:
        shape = loader.config
        self._kv = loader.fused_linear(layer_modules(shape, prefix, inputs)["qkv"][1:])
        self._norms = None if layer.qk_norms is None else layer.qk_norms[shape.heads :].clone()
        self._eps = shape.eps

    def __call__(self, x: Tensor, rows: Rows, kv: Tensor) -> None:
        kv_heads = self._kv(x).view(len(x), -1, kv.shape[3])
        rope_store(kv_heads, self._norms, self._eps, rows.cos_sin, rows.slots, kv)


class Head:
    width = 1  # rows for each member in a pass
    first_row = 0  # of those, the one that gives the first proposal

    def __init__(self, config: HeadConfig, loader: Loader, target: Decoder) -> None:
        shape = config.shape
        self.config, self.target = config, target
        self.dtype, self.pool_dtype = loader.activation_dtype, loader.dtype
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
        self._target_ids = None  # the target's id for each of a reduced vocabulary
        if config.draft_vocab < shape.vocab_size:
            self._target_ids = loader.weights.target_ids(config.draft_vocab, shape.vocab_size).to(
                target.device
            )

    def absorb(self, features: Tensor, rows: Rows, columns: Tensor) -> None:
        """Write to its `columns` of the pool what it keeps of positions that the target has run."""
        raise NotImplementedError

    def draft(
        self, rows: Rows, metadata: Tensor, columns: Tensor, attentions: list[Attention]
    ) -> tuple[Tensor, Tensor]:
        """One pass. From `metadata` [members, picks, words] to tokens and confidences [members, picks]."""
        raise NotImplementedError

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._embedding is None:
            return self.target.embed(tokens).to(self.dtype)
        return self._embedding.index_select(0, tokens)

    def _rms(self, x: Tensor, weight: Tensor) -> Tensor:
        return add_rms_norm(x, None, weight, self.config.shape.eps)

    def _sample(self, logits: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        """The shared noise goes by the target's ids, so a reduced vocabulary is spread out first."""
        if self._target_ids is not None:
            spread = logits.new_full((len(logits), self.config.shape.vocab_size), -torch.inf)
            logits = spread.index_copy_(1, self._target_ids, logits)
        tokens, confidence = (
            metadata.new_empty(len(metadata)),
            metadata.new_empty(len(metadata), dtype=torch.float32),
        )
        sample(logits, metadata, tokens, confidence)
        return tokens, confidence
