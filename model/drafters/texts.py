"""For drafters that read a request's whole text: its tokens, stored in the KV pool."""

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.drafters.spec import DIGITS
from nebulasd.ragged import Ints, slots_of
from nebulasd.scheduler.messages import Run

SHIFTS = 8 * np.arange(DIGITS)


class Texts:
    """The first DIGITS columns of a pool hold each position's token, and the others what goes with it."""

    def __init__(self, pool: Tensor, vocab: int) -> None:
        self._slots = pool.flatten(0, 1)
        self._vocab = vocab

    def take_in(self, run: Run, beside: Tensor | None = None) -> None:
        slots = self._index(run.layout.slots)
        digits = torch.from_numpy(run.tokens.values[:, None] >> SHIFTS & 255).to(self._slots)
        self._slots[slots] = digits if beside is None else torch.cat([digits, beside], 1)

    def read(self, run: Run, sequence: int, length: int) -> tuple[Ints, Tensor]:
        """A member's first `length` tokens, and what lies beside them.

        What a made-up member holds was never written, and would only make it slow to time.
        """
        first = run.held[sequence] if run.ids[sequence] < 0 else 0
        table_start = run.layout.table_starts[sequence]
        rows = self._slots[self._index(slots_of(run.tables.values, table_start, np.arange(first, length)))]
        digits = rows[:, :DIGITS].nan_to_num().int().cpu().numpy()
        return (digits << SHIFTS).sum(1).clip(0, self._vocab - 1), rows[:, DIGITS:]

    def _index(self, slots: Ints) -> Tensor:
        return torch.from_numpy(slots).to(self._slots.device, torch.int64)
