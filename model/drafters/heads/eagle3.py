"""EAGLE-3: one layer that drafts a token in each pass, from a token and the previous position's hidden state.

The authors put that pair at the earlier position. Here it is at the token's position, and position 0 is never
attended. RoPE is relative, so the result is the same, but the KV at a position now depends on no later token.
Each position's hidden state is stored in the KV pool too, so a request needs nothing else after a prefix
cache hit or a migration.
"""

import torch
from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm
from nebulasd.model.drafters.heads.base import ContextWriter, Head, Rows
from nebulasd.model.drafters.heads.config import Eagle3Config
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.layers import Attention, layer_pools
from nebulasd.model.network.loader import Loader


class Eagle3(Head):
    config: Eagle3Config

    def __init__(self, config: Eagle3Config, loader: Loader, target: Decoder) -> None:
        super().__init__(config, loader, target)
        inputs = 2 * config.shape.hidden
        self._layer = loader.layer("layers.0", inputs)
        self._context = ContextWriter(loader, self._layer, "layers.0", inputs)
        self._state_norm = loader.norm("layers.0.hidden_norm")
        self._input_norm = loader.norm("input_norm", config.features) if config.norm_before_fc else None
        parts = range(len(config.taps) if config.fc_norm else 0)
        self._part_norms = [loader.norm(f"fc_norm.{part}", config.target_hidden) for part in parts]

    def absorb(self, features: Tensor, rows: Rows, columns: Tensor) -> None:
        kv, states = self._split(columns)
        if self._input_norm is not None:
            features = self._rms(features, self._input_norm)
        if self._part_norms:
            parts = zip(features.split(self.config.target_hidden, 1), self._part_norms)
            features = torch.cat([self._rms(part.contiguous(), norm) for part, norm in parts], 1)
        states.index_copy_(0, rows.slots.long(), self._fc(features).to(states.dtype))
        self._context(self._inputs(rows, states)[0], rows, kv)

    def draft(
        self, rows: Rows, metadata: Tensor, columns: Tensor, attentions: list[Attention]
    ) -> tuple[Tensor, Tensor]:
        """Draft one token. The layer's output replaces the target's state until the target runs this row."""
        kv, states = self._split(columns)
        x, residual = self._inputs(rows, states)
        x = self._layer(x, residual, rows.cos_sin, rows.slots, kv, attentions[0])
        x = add_rms_norm(x, residual, self._norm, self.config.shape.eps)
        state = x if self.config.norm_output else residual
        states.index_copy_(0, rows.slots.long(), state.to(states.dtype))
        tokens, confidence = self._sample(self._lm_head(x), metadata.flatten(0, 1))
        return tokens[:, None], confidence[:, None]

    def _split(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the KV and the hidden states, as views of the head's columns of the KV pool."""
        shape = self.config.shape
        return layer_pools(columns, shape)[0], columns.flatten(0, 1)[:, shape.kv_width :]

    def _inputs(self, rows: Rows, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of the QKV projection, and the start of the residual stream."""
        state = states.index_select(0, rows.previous).to(self.dtype)
        normed = self._rms(state, self._state_norm)
        x = torch.cat([self._rms(self._embed(rows.tokens), self._layer.attention_norm), normed], 1)
        return x, normed if self.config.norm_before_residual else state
