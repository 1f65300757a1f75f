"""Which requests' grammars a worker already has."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from nebulasd.scheduler.messages import NO_GUIDED, Guided, Ragged
from nebulasd.scheduler.tables.request_state import RequestState
from nebulasd.scheduler.tables.requests import RequestTable


class _Slot(NamedTuple):
    number: int
    id: int
    known: int  # committed output tokens that the worker has been sent


class MatcherSlots:
    """Whose matchers one worker has. So a grammar crosses its ring once, and then only new tokens do."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._slots: OrderedDict[int, _Slot] = OrderedDict()  # by request id; the stalest is first

    def tell(
        self, requests: RequestTable, rows: np.ndarray, firsts: np.ndarray, forced: np.ndarray
    ) -> Guided:
        """`firsts` is the position of each member's first pick, or 0 for a chunk."""
        sequences = np.logical_and(requests.guided[rows], firsts).nonzero()[0]
        if not len(sequences):
            return NO_GUIDED
        slots, grammars, tokens = [], [], []
        for row, first in zip(rows[sequences].tolist(), firsts[sequences].tolist()):
            state: RequestState = requests.state[row]
            prompt = len(state.request.prompt)
            slot = self._slots.pop(state.id, None)
            grammars.append("" if slot else state.request.grammar)
            slot = slot or _Slot(self._vacate(requests), state.id, 0)
            slots.append(slot)
            tokens.append(state.tokens[prompt + slot.known : first])
            self._slots[state.id] = slot._replace(known=requests.length.item(row) - prompt)
        return Guided(
            sequences=sequences.astype(np.int32),
            slots=np.array([slot.number for slot in slots], np.int32),
            grammars=Ragged.of_texts(grammars),
            known=np.array([slot.known for slot in slots], np.int32),
            tokens=Ragged.of(tokens),
            forced=forced[sequences].astype(np.int32),
        )

    def _vacate(self, requests: RequestTable) -> int:
        stalest = next(iter(self._slots.values()), None)
        if stalest and (len(self._slots) == self._size or stalest.id not in requests.by_id):
            return self._slots.popitem(last=False)[1].number
        return len(self._slots)
