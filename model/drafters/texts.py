"""Stores a request's token ids in the KV pool, for drafters that read its whole text."""

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.drafters.spec import DIGITS
from nebulasd.ragged import Ints, slots_of
from nebulasd.scheduler.messages import Run

SHIFTS = 8 * np.arange(DIGITS)


class Texts:
    """The first DIGITS columns of the KV pool hold each position's token id. Any others hold extra data."""

    def __init__(self, pool: Tensor, vocab: int) -> None:
        self._slots = pool.flatten(0, 1)
        self._vocab = vocab

    def store(self, run: Run, beside: Tensor | None = None) -> None:
        """Store the batch's tokens, each with its row of `beside`, such as the target's hidden states."""
        slots = self._index(run.layout.slots)
        digits = torch.from_numpy(run.tokens.values[:, None] >> SHIFTS & 255).to(self._slots)
        self._slots[slots] = digits if beside is None else torch.cat([digits, beside], 1)

    def read(self, run: Run, sequence: int, length: int) -> tuple[Ints, Tensor]:
        """Return a sequence's first `length` tokens, and the data stored beside them.

        A dummy sequence's computed positions are left out: they were never written, and would only make
        calibration slow.
        """
        first = run.held[sequence] if run.ids[sequence] < 0 else 0
        table_start = run.layout.table_starts[sequence]
        rows = self._slots[self._index(slots_of(run.tables.values, table_start, np.arange(first, length)))]
        digits = rows[:, :DIGITS].nan_to_num().int().cpu().numpy()
        return (digits << SHIFTS).sum(1).clip(0, self._vocab - 1), rows[:, DIGITS:]

    def _index(self, slots: Ints) -> Tensor:
        return torch.from_numpy(slots).to(self._slots.device, torch.int64)
