"""Cutting a stream of text at the first of some marks, however the stream is split into pieces."""

from collections.abc import Sequence


def partial_mark(text: str, marks: Sequence[str]) -> int:
    """Where the longest ending of `text` starts that more text could complete to a mark."""
    longest = max(map(len, marks), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        ending = text[start:]
        if any(mark.startswith(ending) for mark in marks):
            return start
    return len(text)


class StopScanner:
    """Passes text through, holding back whatever may yet turn out to be part of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self.held = ""

    def feed(self, piece: str, may_stop: bool) -> tuple[str, bool]:
        """The text that is now safe to show, and whether `piece` completed a stop string."""
        if not self._stops:
            return piece, False
        seen, text = len(self.held), self.held + piece
        found = [
            (start, start + len(stop))
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if found:
            start, end = min(found)
            self.held = ""
            return text[: end if self._keep_stop else start], True
        safe = partial_mark(text, self._stops)
        self.held = text[safe:]
        return text[:safe], False
