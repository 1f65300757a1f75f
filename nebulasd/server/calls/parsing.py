"""The streaming parser that splits an assistant's reply into reasoning, content and tool calls.

A mark is a marker such as `<tool_call>`. A bare call is a tool call that has no opening mark.
"""

import json
import math
import re
from collections import deque
from collections.abc import Container
from itertools import groupby
from operator import itemgetter
from typing import Literal

from nebulasd import checks
from nebulasd.server.calls.call_bodies import Schemas, read_calls
from nebulasd.text.call_formats import XML, CallFormat
from nebulasd.text.pieces import Piece, partial_mark

Kind = Literal["reasoning", "content", "call", "arguments"]
Delta = tuple[Kind, str]  # a `call` delta holds a function's name, and its `arguments` deltas follow it

_HEAD = re.compile(r'[\s\[,}]*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_MAX_HEAD_CHARS = 1024


def joined(deltas: list[Delta]) -> list[Delta]:
    """Merge adjacent deltas of one kind and drop empty ones. Arguments always separate two calls."""
    runs = ((kind, "".join(text for _, text in run)) for kind, run in groupby(deltas, itemgetter(0)))
    return [(kind, text) for kind, text in runs if text or kind == "call"]


class ReplyParser:
    """Parses a reply incrementally, with the same result however the text is split into pieces.

    White space around tool calls is dropped.
    """

    def __init__(self, form: CallFormat, schemas: Schemas, max_calls: float, eager: bool = False) -> None:
        """With `max_calls` 0, tool calls are left in the content.

        An `eager` parser emits arguments as they arrive, so it cannot retract a call that proves malformed.
        """
        self.calls = 0
        self._form = form
        self._schemas = schemas
        self._max_calls = max_calls
        self._eager = eager
        self._deltas: list[Delta] = []
        self._call: _OpenCall | None = None
        self._surplus = False  # the latest call is beyond `max_calls`, and is dropped
        self._gap = ""  # white space that is content only if more content follows
        self._trim = False  # white space is being dropped
        self._after_call = False
        self._has_content = False
        self._may_be_bare = bool(form.bare_start)

    def feed(self, pieces: list[Piece], last: bool) -> list[Delta]:
        """Consume pieces, and return the deltas that later text can no longer change."""
        self._deltas = []
        queue = deque(pieces)
        while queue or (last and self._call):
            if self._call is None:
                self._sort(queue.popleft())
            elif not queue or self._call.ends_at(queue):
                queue.extendleft(reversed(self._close(self._call)))
        if self._call and self._eager:
            self._add_calls(self._call.take())
        if last and not self._after_call:
            self._deltas.append(("content", self._gap))
        return self._deltas

    def _sort(self, piece: Piece) -> None:
        if piece.section == "frame" or (piece.hidden and not piece.is_mark):
            return
        if piece.section == "reasoning":
            self._deltas.append(("reasoning", piece.text))
        elif not self._max_calls:
            self._deltas.append(("content", piece.text))
        elif piece.mark in self._form.openings:
            self._call = _OpenCall(self._form, piece.text)
        elif piece.mark == XML or (
            self._may_be_bare and piece.text.lstrip().startswith(self._form.bare_start)
        ):
            self._call = _OpenCall(self._form, "", self._schemas)
            self._call.ends_at(deque([piece]))
        else:
            self._add_content(piece.text)
        self._may_be_bare &= piece.section == "reasoning" or piece.text.isspace()

    def _add_content(self, text: str) -> None:
        if self._trim:
            text = text.lstrip()
        if stripped := text.rstrip():
            self._deltas.append(("content", self._gap + stripped))
            self._gap = ""
            self._trim = False
            self._after_call = False
            self._has_content = True
        self._gap += text[len(stripped) :]

    def _add_calls(self, deltas: list[Delta]) -> None:
        for kind, text in deltas:
            if kind == "call":
                self._surplus = self.calls >= self._max_calls
                if not self._surplus:
                    self.calls += 1
            if not self._surplus:
                self._deltas.append((kind, text))

    def _close(self, call: "_OpenCall") -> list[Piece]:
        """Emit the open call, as content if it is malformed. Return the pieces that must be parsed again."""
        self._call = None
        closing = self._form.closing
        while call.pieces and call.pieces[-1].hidden and not call.pieces[-1].is_mark:
            call.pieces.pop()
        body = "".join(piece.text for piece in call.pieces)
        # The output may have ended within the closing mark.
        body = body.removesuffix(closing) if body.endswith(closing) else body[: partial_mark(body, [closing])]
        functions, rest = read_calls(body, self._schemas) or (None, "")
        if functions and not all(call.may_name(name) for name, _ in functions):
            functions = None
        if functions is None and not (self._eager and call.begun):
            # A stray quote may have hidden the true end, and good calls after it.
            ends = (index for index, piece in enumerate(call.pieces, 1) if piece.mark == closing)
            end = next(ends, len(call.pieces))
            self._add_content(call.opening + "".join(piece.text for piece in call.pieces[:end]))
            return call.pieces[end:]
        self._add_calls(call.take())
        for name, arguments in (functions or [])[call.begun :]:
            self._add_calls([("call", name), ("arguments", arguments)])
        self._after_call = True
        if not self._has_content:
            self._gap = ""
        # One gap is enough to keep the words on either side of a call apart.
        self._trim = bool(self._gap) or not self._has_content
        return [Piece(rest)] if rest.strip() else []


class CallsInReasoning:
    """Moves tool calls from the end of the reasoning to the answer, if no other answer follows.

    Some models call a tool without closing their reasoning.
    """

    def __init__(self, form: CallFormat, schemas: Schemas) -> None:
        self._form = form
        self._schemas = schemas
        self._buffered: list[Piece] = []  # the pieces since a call's opening mark
        self._latest: str | None = None  # the last buffered piece other than white space, if it is a mark

    def feed(self, pieces: list[Piece], last: bool) -> list[Piece]:
        passed = []
        for piece in pieces:
            if self._buffered and not self._goes_on(piece):
                passed += self._buffered
                self._buffered = []
            if self._buffered or (piece.section == "reasoning" and piece.mark in self._form.openings):
                self._buffered.append(piece)
                self._latest = self._latest if piece.text.isspace() else piece.mark
            else:
                passed.append(piece)
        return passed + self._at_the_end() if last else passed

    def _goes_on(self, piece: Piece) -> bool:
        """Whether the buffered pieces, followed by `piece`, may still be nothing but tool calls."""
        if piece.section != "reasoning":
            return piece.section == "frame"
        if piece.text.isspace() or self._latest not in (*self._form.openings, self._form.closing):
            return True
        if self._latest in self._form.openings:
            return piece.text.lstrip().startswith(("{", "[", "<"))
        return piece.mark in self._form.openings

    def _at_the_end(self) -> list[Piece]:
        moved = [piece._replace(section="answer") for piece in self._buffered if piece.section == "reasoning"]
        kinds = {
            kind for kind, _ in joined(ReplyParser(self._form, self._schemas, math.inf).feed(moved, True))
        }
        return moved if kinds == {"call", "arguments"} else self._buffered


class _OpenCall:
    """Collects the text after a tool call's opening mark. A closing mark inside a JSON string is just text.

    A JSON call that gives its name and then an object of arguments is parsed as it arrives. Any other form is
    parsed once it is complete.
    """

    def __init__(self, form: CallFormat, opening: str, names: Container[str] | None = None) -> None:
        """For a bare call, `opening` is empty, and only a name in `names` tells it from a JSON answer."""
        self.opening = opening
        self.pieces: list[Piece] = []
        self.begun = 0  # calls whose name is known
        self._form = form
        self._names = names
        self._deltas: list[Delta] = []
        self._head = ""  # the text since the mark, or since the latest arguments
        self._depth = 0  # bracket nesting within the arguments
        self._in_string = False
        self._escaped = False

    def take(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return joined(deltas)

    def may_name(self, name: str) -> bool:
        return self._names is None or name in self._names

    def ends_at(self, queue: deque[Piece]) -> bool:
        """Return whether the call ends at the next piece. Consume that piece unless it opens another call."""
        if not self._form.closing and queue[0].mark in self._form.openings and not self._in_string:
            return True
        self.pieces.append(piece := queue.popleft())
        is_xml = self._head.lstrip().startswith(XML)
        if piece.mark == self._form.closing and (self._ends_a_function() if is_xml else not self._in_string):
            return True
        for character in piece.text:
            self._follow(character)
        return False

    def _ends_a_function(self) -> bool:
        return "".join(piece.text for piece in self.pieces[-32:-1]).rstrip().endswith("</function>")

    def _follow(self, character: str) -> None:
        is_syntax = not self._in_string
        if self._escaped:
            self._escaped = False
        elif character == "\\":
            self._escaped = True
        elif character == '"':
            self._in_string = not self._in_string
        if self._depth or (is_syntax and character == "{" and self._begins()):
            self._deltas.append(("arguments", character))
            if is_syntax and character in "{[":
                self._depth += 1
            elif is_syntax and character in "}]":
                self._depth -= 1
        elif len(self._head) < _MAX_HEAD_CHARS:
            self._head += character

    def _begins(self) -> bool:
        """Return whether the `{` just read opens a call's arguments. If it does, emit the function's name."""
        if len(self._head) >= _MAX_HEAD_CHARS or not (head := _HEAD.fullmatch(self._head)):
            return False
        try:
            name = checks.text("name", json.loads(head[1]))
        except ValueError:
            return False
        if not self.may_name(name):
            return False
        self._deltas.append(("call", name))
        self._head = ""
        self.begun += 1
        return True
