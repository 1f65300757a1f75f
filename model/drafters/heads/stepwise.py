"""What EAGLE-3 and MTP heads share: one layer that drafts a token in each pass, from a token and the hidden
state of the position before it.

Their authors put that pair at the earlier position. Here it is at the token's own, and position 0 is never
attended. RoPE is relative, so the result is the same, but the KV at a position now depends on no later token.
Each position's hidden state is stored in the KV pool too, so a request needs nothing else after a prefix
cache hit or a migration.
"""

from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm
from nebulasd.model.drafters.heads.base import ContextWriter, Head, LmHead, Rows
from nebulasd.model.network.layers import Layer
from nebulasd.model.network.mixers import Attention, PagedKv, layer_pools


class StepwiseHead(Head):
    _layer: Layer
    _context: ContextWriter
    _passes_on_normed_state: bool  # to the next pass; otherwise it passes on the residual stream

    def absorb(self, features: Tensor, rows: Rows, columns: Tensor) -> None:
        kv, states = self._split(columns)
        states.index_copy_(0, rows.slots.long(), self._state(features).to(states.dtype))
        self._context(self._inputs(rows.tokens, self._previous(rows, states))[0], rows, kv)

    def draft(
        self,
        rows: Rows,
        metadata: Tensor,
        columns: Tensor,
        attentions: list[Attention],
        lm_head: LmHead,
        ranks: int,
    ) -> tuple[Tensor, Tensor]:
        """Draft one token. The layer's output replaces the target's state until the target runs this row."""
        kv, states = self._split(columns)
        x, residual = self._inputs(rows.tokens, self._previous(rows, states))
        x = self._layer(x, residual, PagedKv(kv, rows.slots, rows.cos_sin, attentions[0]))
        x = add_rms_norm(x, residual, self._norm, self.config.shape.eps)
        state = x if self._passes_on_normed_state else residual
        states.index_copy_(0, rows.slots.long(), state.to(states.dtype))
        tokens, shares = self._sample(lm_head(x, 0), metadata.flatten(0, 1), ranks)
        return tokens[..., None], shares[..., None]

    def _split(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the KV and the hidden states, as views of the head's columns of the KV pool."""
        shape = self.config.shape
        return layer_pools(columns, shape)[0], columns.flatten(0, 1)[:, shape.kv_width :]

    def _previous(self, rows: Rows, states: Tensor) -> Tensor:
        return states.index_select(0, rows.previous).to(self.dtype)

    def _state(self, features: Tensor) -> Tensor:
        """Return the head's hidden states for positions that the target has run, from its tapped ones."""
        raise NotImplementedError

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of the QKV projection, and the start of the residual stream."""
        raise NotImplementedError
