"""Sorts the pieces of an assistant's reply into reasoning, content and tool calls in Qwen3's form."""

import json
import re
import secrets
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from nebulasd import checks
from nebulasd.text import CALL, END_CALL, Piece


@dataclass
class Parts:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyParser:
    """Gives the same parts however the text is split. White space around calls is dropped."""

    def __init__(self, max_calls: float) -> None:
        """With `max_calls` 0, calls stay text."""
        self.calls = 0
        self._max_calls = max_calls
        self._call: _OpenCall | None = None
        self._gap = ""  # white space that is content only if more content follows
        self._trim = False  # white space is being dropped
        self._after_call = False
        self._has_content = False

    def feed(self, pieces: list[Piece], last: bool, parts: Parts) -> None:
        """Adds to `parts` whatever is now certain."""
        queue = deque(pieces)
        while queue or (last and self._call):
            if self._call is None:
                self._sort(queue.popleft(), parts)
            elif not queue or self._call.ends_with(queue.popleft()):
                queue.extendleft(reversed(self._close(self._call, parts)))
        if last and not self._after_call:
            parts.content.append(self._gap)

    def _sort(self, piece: Piece, parts: Parts) -> None:
        if piece.section == "frame" or (piece.hidden and not piece.is_mark):
            return
        if piece.section == "reasoning":
            parts.reasoning.append(piece.text)
        elif not self._max_calls:
            parts.content.append(piece.text)
        elif piece.mark == CALL:
            self._call = _OpenCall()
        else:
            self._add_content(piece.text, parts)

    def _add_content(self, text: str, parts: Parts) -> None:
        if self._trim:
            text = text.lstrip()
        if words := text.rstrip():
            parts.content.append(self._gap + words)
            self._gap = ""
            self._trim = False
            self._after_call = False
            self._has_content = True
        self._gap += text[len(words) :]

    def _close(self, call: "_OpenCall", parts: Parts) -> list[Piece]:
        """Returns the pieces that have to be read again."""
        self._call = None
        function = _function("".join(piece.text for piece in call.pieces).removesuffix(END_CALL))
        if function is None:
            # A stray quote may have hidden the true end, and good calls after it.
            ends = (place for place, piece in enumerate(call.pieces, 1) if piece.mark == END_CALL)
            end = next(ends, len(call.pieces))
            self._add_content(CALL + "".join(piece.text for piece in call.pieces[:end]), parts)
            return call.pieces[end:]
        if self.calls < self._max_calls:
            id = f"call_{secrets.token_hex(12)}"
            parts.calls.append({"index": self.calls, "id": id, "type": "function", "function": function})
            self.calls += 1
        self._after_call = True
        if not self._has_content:
            self._gap = ""
        # One gap is enough to keep the words on either side of a call apart.
        self._trim = bool(self._gap) or not self._has_content
        return []


class _OpenCall:
    """What has followed a call's first mark. An end mark inside a JSON string is part of that string."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._in_string = False
        self._backslash = ""  # one that ended the previous piece

    def ends_with(self, piece: Piece) -> bool:
        self.pieces.append(piece)
        if piece.mark == END_CALL and not self._in_string:
            return True
        bare = re.sub(r"(?s)\\.", "", self._backslash + piece.text)
        self._backslash = "\\" if bare.endswith("\\") else ""
        self._in_string ^= bare.count('"') % 2 == 1
        return False


def _function(body: str) -> dict[str, str] | None:
    """None unless the call is one that a client can parse and send back."""
    try:
        call = checks.mapping("the call", checks.json_text("the call", body))
        arguments = call.get("arguments", call.get("parameters"))
        if arguments in (None, ""):
            arguments = {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        name = checks.text("name", call.get("name"))
        return {"name": name, "arguments": checks.text("arguments", arguments)}
    except ValueError:
        return None
