"""Which tokens a drafter scores under `draft_vocab_size`: the most frequent, and those of a request's text.

A token outside that set cannot be drafted, which lowers the acceptance rate but never changes the output.
Text in another script keeps bringing such tokens, so a batch with a request like that uses the whole lm_head.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.network.reduced import ReducedLmHead
from nebulasd.model.step.graphs import Staging
from nebulasd.model.step.slots import Slot
from nebulasd.ragged import Ints, starts

MAX_FURTHER_IDS = 1024  # of one request; the least recently seen are dropped
MISS_MEMORY = 32  # the tokens over which the share of misses is averaged
MAX_MISS_RATE = 0.15  # past this, the drafts that are lost outweigh the weights that are saved


class TextTokens:
    """The ids past the reduced vocabulary that one request's text has had, as far as this worker saw it."""

    def __init__(self, size: int, end_ids: Sequence[int]) -> None:
        self._size = size
        self._ids = dict.fromkeys(id for id in end_ids if id >= size)  # the latest is last
        self.ids = np.array(list(self._ids), np.int32)
        self.miss_rate = 0.0  # the recent share of tokens that could not have been drafted

    def add(self, tokens: Ints) -> None:
        earlier, recent = np.split(tokens, [max(len(tokens) - 4 * MISS_MEMORY, 0)])
        changed = len(earlier) > 0
        for token in earlier[earlier >= self._size].tolist():
            self._ids[token] = self._ids.pop(token, None)
        for token in recent.tolist():
            is_miss = token >= self._size and token not in self._ids
            self.miss_rate += (is_miss - self.miss_rate) / MISS_MEMORY
            changed |= is_miss
            if token >= self._size:
                self._ids[token] = self._ids.pop(token, None)
        if changed:
            self.ids = np.array(list(self._ids)[-MAX_FURTHER_IDS:], np.int32)
            self._ids = dict.fromkeys(self.ids.tolist())


class DraftVocabulary:
    """One worker's buffers for a `ReducedLmHead`. Each logits row sees only its own request's tokens."""

    def __init__(
        self, lm_head: ReducedLmHead, end_ids: Sequence[int], staging: Staging, sequences: int, rows: int
    ) -> None:
        self._lm_head = lm_head
        self._end_ids = end_ids
        self._staging = staging
        self._ids = torch.zeros(sequences * MAX_FURTHER_IDS, dtype=torch.int32, device=lm_head.device)
        self._spans = self._ids.new_zeros(rows, 2)
        self._sequence_spans = np.zeros((0, 2), np.int32)

    def observe(self, slots: Sequence[Slot], texts: Sequence[Ints]) -> None:
        """Add newly committed tokens to each request's set."""
        for slot, tokens in zip(slots, texts):
            slot.text_tokens = slot.text_tokens or TextTokens(self._lm_head.size, self._end_ids)
            slot.text_tokens.add(tokens[tokens < self._lm_head.vocab])

    def begin(self, slots: Sequence[Slot]) -> bool:
        """Return whether the reduced vocabulary suits every request of a batch. If so, send their sets."""
        sets: list[TextTokens] = [slot.text_tokens for slot in slots]
        # The output of random weights is noise, which would always look like another script.
        if not self._lm_head.is_dummy and any(each.miss_rate > MAX_MISS_RATE for each in sets):
            return False
        counts = np.array([len(each.ids) for each in sets])
        self._sequence_spans = np.stack([starts(counts), counts.cumsum()], 1).astype(np.int32)
        if counts.any():
            self._staging.send(np.concatenate([each.ids for each in sets]), self._ids)
        return True

    def select(self, sequences: Ints) -> None:
        """Say which of the batch's sequences each row of the next `logits` belongs to."""
        self._staging.send(self._sequence_spans[sequences].ravel(), self._spans.view(-1))

    def logits(self, x: Tensor, first_row: int = 0) -> Tensor:
        return self._lm_head(x, self._ids, self._spans[first_row : first_row + len(x)])
