"""Request slots: the one place where a worker keeps anything about a request, apart from its paged KV.

The engine assigns and releases them. `model/step/slots.py` is the worker's side. What a slot holds, such as
a grammar's matcher, a drafter's notes or a recurrent state, is a cache that any worker can rebuild from the
request's tokens.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from nebulasd.scheduler.messages import NO_SLOTS, Slots
from nebulasd.scheduler.tables.columns import NONE


@dataclass
class Slot:
    number: int
    grammar_tokens: int = NONE  # the output tokens that its matcher has been sent; NONE before it has one


class SlotTable:
    """One worker's slots. When all are taken, the request that ran longest ago loses its slot.

    That never happens to a recurrent state, whose request arrives only when a slot is free.
    """

    def __init__(self, size: int) -> None:
        self.by_id: OrderedDict[int, Slot] = OrderedDict()  # by request id, least recently used first
        self._free = list(reversed(range(size)))
        self._released: list[int] = []  # since the worker's last batch

    def assign(self, ids: np.ndarray, wanted: np.ndarray) -> Slots:
        """Give a slot to each wanted request of a batch, and return what the batch's RUN must carry."""
        if not self._released and not np.count_nonzero(wanted):
            return NO_SLOTS
        released = np.array(self._released, np.int32)
        self._released.clear()
        wanted_ids = ids[wanted].tolist()
        for id in wanted_ids:
            if id in self.by_id:
                self.by_id.move_to_end(id)
        numbers = np.full(len(ids), NONE, np.int32)
        numbers[wanted] = [self.take(id).number for id in wanted_ids]
        return Slots(numbers, released)

    @property
    def available(self) -> int:
        return len(self._free)

    def borrow(self) -> int:
        """Take a free slot for no request, until `give_back`."""
        return self._free.pop()

    def give_back(self, number: int) -> None:
        self._free.append(number)

    def release(self, id: int) -> None:
        if slot := self.by_id.pop(id, None):
            self._free.append(slot.number)
            self._released.append(slot.number)

    def take(self, id: int) -> Slot:
        if id not in self.by_id:
            number = self._free.pop() if self._free else self.by_id.popitem(last=False)[1].number
            self.by_id[id] = Slot(number)
        return self.by_id[id]
