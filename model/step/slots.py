"""The worker's side of request slots, which the engine assigns (`scheduler/tables/slots.py`)."""

from dataclasses import dataclass
from typing import Any

from nebulasd.model.step.grammar import Matcher
from nebulasd.scheduler.messages import Run


@dataclass
class Slot:
    """All that a worker keeps about one request, apart from its paged KV.

    A recurrent state lies in device memory, under the slot's number.
    """

    request_id: int
    matcher: Matcher | None = None
    drafter_state: Any = None
    text_tokens: Any = None  # a `TextTokens`, under a reduced draft vocabulary


class RequestSlots:
    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}

    def open(self, run: Run) -> list[Slot]:
        """Return each sequence's slot. Call it once for each batch, in the order that the batches run.

        A sequence that the engine gave no slot, such as a dummy one, gets a slot that is not kept.
        """
        for number in run.slots.released.tolist():
            self._slots.pop(number, None)
        slots = [Slot(id) for id in run.ids.tolist()]
        for sequence, number in enumerate(run.slots.numbers.tolist()):
            if number < 0:
                continue
            kept = self._slots.get(number)
            if kept and kept.request_id == slots[sequence].request_id:
                slots[sequence] = kept
            else:
                self._slots[number] = slots[sequence]
        return slots
