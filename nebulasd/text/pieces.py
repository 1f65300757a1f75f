"""The steps that streamed text passes through. No step's result depends on how the text is split.

The detokenizer turns tokens into pieces. A *mark* is a delimiter of reasoning or of a tool call, such as
`</think>`. In a chat, `MarkFinder` makes each mark a piece of its own, and `Sections` tells reasoning from
the answer. `StopScanner` comes last.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from nebulasd.text.reasoning_formats import ReasoningFormat

Section = Literal["reasoning", "frame", "answer"]  # the frame is the reasoning's marks and their white space


class Piece(NamedTuple):
    text: str
    hidden: bool = False  # a control token under `skip_special_tokens`: searched for stops, but not shown
    is_mark: bool = False
    section: Section = "answer"

    @property
    def mark(self) -> str | None:
        return self.text if self.is_mark else None


def partial_mark(text: str, marks: Sequence[str]) -> int:
    """Return the start of the longest suffix of `text` that more text could complete to a mark."""
    longest = max(map(len, marks), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        ending = text[start:]
        if any(mark.startswith(ending) for mark in marks):
            return start
    return len(text)


class MarkFinder:
    """Finds the marks that have no token. If a mark has a token, the same text is only a quotation."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks = marks
        self._pattern = re.compile(f"({'|'.join(map(re.escape, marks)) or '(?!)'})")
        self._starts = {mark[0] for mark in marks}
        self._pending = ""

    def feed(self, pieces: list[Piece], last: bool) -> list[Piece]:
        found = []
        for piece in pieces:
            if piece.hidden or piece.is_mark:
                found += [Piece(self._pending), piece]
                self._pending = ""
                continue
            *parts, rest = self._pattern.split(self._pending + piece.text)
            found += [Piece(part, is_mark=part in self._marks) for part in parts]
            safe = len(rest) if self._starts.isdisjoint(rest) else partial_mark(rest, self._marks)
            found.append(Piece(rest[:safe]))
            self._pending = rest[safe:]
        if last:
            found.append(Piece(self._pending))
        return [piece for piece in found if piece.text]


class Sections:
    """Gives each piece its section. Reasoning opens in the prompt, or as the first thing in the reply.

    This is a state machine: `_step` is the method that handles the next piece.
    """

    def __init__(self, form: ReasoningFormat, thinking: bool) -> None:
        self._form = form
        self._step = self._before_reasoning if thinking else self._opening
        self._blank: list[Piece] = []  # white space whose section depends on what follows
        self._tagged = False  # whether a tag has opened the answer

    @property
    def is_reasoning(self) -> bool:
        return self._step in (self._before_reasoning, self._reasoning)

    def feed(self, pieces: list[Piece], last: bool) -> list[Piece]:
        placed = [each for piece in pieces for each in self._step(piece)]
        if not last:
            return placed
        if self._step == self._tagged_answer:
            return placed + self._settle("frame")
        return placed + self._settle("answer" if self._step == self._opening else "reasoning")

    def _settle(self, section: Section, *more: Piece) -> list[Piece]:
        pieces = [piece._replace(section=section) for piece in (*self._blank, *more) if piece.text]
        self._blank = []
        return pieces

    def _opening(self, piece: Piece) -> list[Piece]:
        if _is_blank(piece):
            self._blank.append(piece)
            return []
        if piece.mark in self._form.openings:
            self._step = self._before_reasoning
            return self._settle("frame", piece)
        self._step = self._answer
        return self._settle("answer", piece)

    def _before_reasoning(self, piece: Piece) -> list[Piece]:
        if _is_blank(piece):
            return self._settle("frame", piece)
        self._step = self._reasoning
        space, rest = _cut(piece, len(piece.text) - len(piece.text.lstrip()))
        return self._settle("frame", space) + self._reasoning(rest)

    def _reasoning(self, piece: Piece) -> list[Piece]:
        if piece.mark in self._form.closings:
            self._step = self._before_answer
            return self._settle("frame", piece)
        if _is_blank(piece):
            self._blank.append(piece)
            return []
        content, space = _cut(piece, len(piece.text.rstrip()))
        placed = self._settle("reasoning", content)
        self._blank.append(space)
        return placed

    def _before_answer(self, piece: Piece) -> list[Piece]:
        if _is_blank(piece):
            return self._settle("frame", piece)
        if self._form.answer_tags and piece.mark == self._form.answer_tags[0] and not self._tagged:
            self._tagged = True
            return self._settle("frame", piece)
        self._step = self._tagged_answer if self._tagged else self._answer
        space, rest = _cut(piece, len(piece.text) - len(piece.text.lstrip()))
        return self._settle("frame", space) + self._step(rest)

    def _answer(self, piece: Piece) -> list[Piece]:
        return [piece]

    def _tagged_answer(self, piece: Piece) -> list[Piece]:
        """The closing tag, whole or cut short, is part of the frame unless more of the answer follows it."""
        if self._form.answer_tags[1].startswith(piece.text):
            placed = self._settle("answer")
            self._blank.append(piece)
            return placed
        if self._blank and _is_blank(piece):
            self._blank.append(piece)
            return []
        return self._settle("answer", piece)


class StopScanner:
    """Passes pieces through, holding back whatever may yet turn out to be part of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool, reasoning_marks: Sequence[str]) -> None:
        self._stops = stops
        self.until: str | None = None  # a mark; once the answer has it, stop strings no longer apply
        # Only a stop string that names the reasoning's marks is meant for what comes before the answer.
        self._early_stops = [stop for stop in stops if any(mark in stop for mark in reasoning_marks)]
        self._keep_stop = keep_stop
        self._pending: list[Piece] = []
        self._pending_text = ""
        self.stopped = False
        self.found: str | None = None  # the stop string that matched

    def feed(self, pieces: list[Piece], may_stop: bool, last: bool) -> list[Piece]:
        """Return the pieces that are now safe to show. Do not call it again once `stopped` is set."""
        if not self._stops:
            return pieces
        safe: list[Piece] = []
        for place, piece in enumerate(pieces):
            if piece.is_mark and piece.text == self.until and piece.section == "answer":
                self._stops = ()
                return safe + self._pending + pieces[place:]
            safe += self._scan(piece, may_stop)
            if self.stopped:
                return safe
        return safe + self._pending if last else safe

    def would_complete(self, pieces: list[Piece]) -> bool:
        """Whether the last of these pieces, which have not been fed, ends a stop string."""
        if not self._stops or not pieces[-1].text:
            return False
        longest = 4 * max(map(len, self._stops))  # a character may take four pieces
        text = self._pending_text + "".join(piece.text for piece in pieces[-longest:])
        return any(stop in text for stop in self._stops)

    def _scan(self, piece: Piece, may_stop: bool) -> list[Piece]:
        stops = self._stops if piece.section == "answer" else self._early_stops
        seen = len(self._pending_text)
        text = self._pending_text + piece.text
        self._pending.append(piece)
        self._pending_text = text
        found = [
            (start, start + len(stop))
            for stop in stops
            if may_stop and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if not found:
            return self._release(partial_mark(text, stops))
        self.stopped = True
        start, end = min(found)
        self.found = text[start:end]
        return self._release(end if self._keep_stop else start)

    def _release(self, length: int) -> list[Piece]:
        """Release the first `length` pending characters. A mark is split only by a stop string."""
        released = []
        while length and (
            len(self._pending[0].text) <= length or self.stopped or not self._pending[0].is_mark
        ):
            piece, self._pending[0] = _cut(self._pending[0], length)
            if not self._pending[0].text:
                del self._pending[0]
            released.append(piece)
            length -= len(piece.text)
            self._pending_text = self._pending_text[len(piece.text) :]
        return released


def _is_blank(piece: Piece) -> bool:
    return piece.text.isspace() or (piece.hidden and not piece.is_mark)


def _cut(piece: Piece, at: int) -> tuple[Piece, Piece]:
    return piece._replace(text=piece.text[:at]), piece._replace(text=piece.text[at:])
