"""DFlash and DSpark: a few layers that fill a block of mask tokens in one pass.

Each row attends to the whole block (in a causal layer, only up to itself), and to a context whose KV is
projected directly from the target's hidden states.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm
from nebulasd.model.drafters.heads.base import ContextWriter, Head, LmHead, Rows
from nebulasd.model.drafters.heads.config import DFlashConfig
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.mixers import Attention, PagedKv, layer_pools
from nebulasd.model.step.limits import SAMPLE_ROWS


class DFlash(Head):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig, loader: Loader, target: Decoder) -> None:
        super().__init__(config, loader, target)
        shape, rank = config.shape, config.markov_rank
        self.width = config.block
        self.first_row = 0 if config.anchor_predicts else 1
        prefixes = [f"layers.{index}" for index in range(shape.layers)]
        self._layers = [loader.layer(prefix) for prefix in prefixes]
        self._contexts = [ContextWriter(loader, *pair, shape.hidden) for pair in zip(self._layers, prefixes)]
        self._context_norm = loader.norm("hidden_norm")
        if rank:
            self._markov_in = loader.table("markov_head.markov_w1", shape.vocab_size, rank)
            self._markov_out = loader.linear("markov_head.markov_w2", config.draft_vocab, rank)
        if config.confidence_inputs:
            self._confidence = loader.linear("confidence_head.proj", 1, config.confidence_inputs, biased=True)

    def absorb(self, features: Tensor, rows: Rows, columns: Tensor) -> None:
        context = self._rms(self._fc(features), self._context_norm)
        for write, kv in zip(self._contexts, layer_pools(columns, self.config.shape)):
            write(context, rows, kv)

    def draft(
        self,
        rows: Rows,
        metadata: Tensor,
        columns: Tensor,
        attentions: list[Attention],
        lm_head: LmHead,
        ranks: int,
    ) -> tuple[Tensor, Tensor]:
        shape = self.config.shape
        sequences, num_logits, _ = metadata.shape
        block = F.pad(rows.tokens[:, None], (0, self.width - 1), value=self.config.mask_token)
        x = self._embed(block.flatten())
        residual = torch.zeros_like(x)
        for layer, kv, attention in zip(self._layers, layer_pools(columns, shape), attentions):
            x = add_rms_norm(x, residual, layer.attention_norm, shape.eps)
            x = layer(x, residual, PagedKv(kv, rows.slots, rows.cos_sin, attention))
        x = add_rms_norm(x, residual, self._norm, shape.eps).view(sequences, self.width, -1)
        x = x[:, self.first_row : self.first_row + num_logits]

        blocks = []
        for first in range(0, sequences, SAMPLE_ROWS // num_logits):
            chunk = slice(first, first + SAMPLE_ROWS // num_logits)
            logits = lm_head(x[chunk].flatten(0, 1).contiguous(), first * num_logits)
            blocks.append(self._sample_block(x[chunk], logits, rows.tokens[chunk], metadata[chunk], ranks))
        tokens, shares = zip(*blocks)
        return torch.cat(tokens, 1), torch.cat(shares, 1)

    def _sample_block(
        self, states: Tensor, logits: Tensor, anchors: Tensor, metadata: Tensor, ranks: int
    ) -> tuple[Tensor, Tensor]:
        """Return draft tokens and their shares, from `states` [sequences, num_logits, hidden]."""
        grid = states.shape[:2]
        if self.config.markov_rank:
            tokens, shares, markov_embeddings = self._sample_in_order(
                logits.unflatten(0, grid), anchors, metadata, ranks
            )
            if self.config.confidence_inputs > states.shape[2]:
                states = torch.cat([states, markov_embeddings], 2)
        else:
            sampled = self._sample(logits, metadata.flatten(0, 1), ranks)
            tokens, shares = (each.unflatten(1, grid) for each in sampled)
        if self.config.confidence_inputs:
            shares[0] = self._confidence(states.flatten(0, 1).contiguous()).float().sigmoid().view(grid)
        return tokens, shares

    def _sample_in_order(
        self, logits: Tensor, previous_tokens: Tensor, metadata: Tensor, ranks: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sample left to right, adding to each row's logits the Markov bias of the trunk's token before it.

        Returns the tokens, their shares, and the Markov embeddings of the tokens before them.
        """
        steps = []
        for step_logits, step_metadata in zip(logits.unbind(1), metadata.transpose(0, 1).contiguous()):
            # A failed sample is -1, hence the clamp.
            markov_embedding = self._markov_in.index_select(0, previous_tokens.clamp(min=0))
            biased = self._markov_out(markov_embedding).add_(step_logits)
            ranked, ranked_shares = self._sample(biased, step_metadata, ranks)
            steps.append((ranked, ranked_shares, markov_embedding))
            previous_tokens = ranked[0]
        tokens, shares, embeddings = zip(*steps)
        return torch.stack(tokens, 2), torch.stack(shares, 2), torch.stack(embeddings, 1)
