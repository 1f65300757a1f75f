"""For drafters that read a request's whole text: its tokens in the pool, and notes on it in the worker."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.drafters.spec import DIGITS
from nebulasd.ragged import Ints, slots_of
from nebulasd.scheduler.messages import Run

SHIFTS = 8 * np.arange(DIGITS)
SPARE_MEMOS = 4  # beyond those of the requests that a worker seems to serve

T = TypeVar("T")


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


class Memos(Generic[T]):
    """One for each request that a worker has lately seen. Nobody tells a worker when a request has ended."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._memos: OrderedDict[int, T] = OrderedDict()
        self._largest_batch = 0

    def of(self, id: int) -> T:
        """A made-up member gets a new one, which is not kept."""
        if id < 0:
            return self._make()
        if id not in self._memos:
            self._memos[id] = self._make()
        self._memos.move_to_end(id)
        return self._memos[id]

    def stalest_first(self) -> list[T]:
        return list(self._memos.values())

    def forget(self, run: Run) -> list[T]:
        """After a batch. A worker's requests may take turns in two, so it keeps twice as many."""
        self._largest_batch = max(self._largest_batch, int((run.ids >= 0).sum()))
        surplus = len(self._memos) - 2 * self._largest_batch - SPARE_MEMOS
        return [self._memos.popitem(last=False)[1] for _ in range(surplus)]
