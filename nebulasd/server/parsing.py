"""Splits an assistant's text into reasoning, content and tool calls, marked as Qwen3 marks them."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from nebulasd.text import partial_mark

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyParser:
    """Gives the same parts however the text is split. White space around the marks is dropped."""

    def __init__(self, thinking: bool, max_calls: float) -> None:
        """`thinking` says that the prompt opened the reasoning. With `max_calls` 0, calls stay text."""
        self.calls = 0
        self._max_calls = max_calls
        self._step = self._reasoning if thinking else self._opening
        self._trim = thinking  # just after a mark
        self._held = ""
        self._gap = ""  # the white space before a call, restored if it proves to be none

    def feed(self, text: str, last: bool) -> Parts:
        parts = Parts()
        self._held += text
        while self._step(parts, last):  # each step says whether it passed a mark
            pass
        return parts

    def _opening(self, parts: Parts, last: bool) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._step, self._trim = start.removeprefix(THINK), self._reasoning, True
        elif last or not THINK.startswith(start):
            self._step = self._content
        else:
            return False
        return True

    def _reasoning(self, parts: Parts, last: bool) -> bool:
        text, found = self._until(END_THINK, last)
        parts.reasoning += text
        if found:
            self._step, self._trim = self._content, True
        return found

    def _content(self, parts: Parts, last: bool) -> bool:
        text, found = self._until(CALL if self._max_calls else None, last)
        parts.content += text
        if found:
            self._step = self._call
        return found

    def _call(self, parts: Parts, last: bool) -> bool:
        body, mark, rest = self._held.partition(END_CALL)
        if not mark and not last:
            return False
        function = _function(body) if mark else None
        if function is None:
            parts.content += self._gap + CALL + body + mark
        elif self.calls < self._max_calls:
            id = f"call_{secrets.token_hex(12)}"
            parts.calls.append({"index": self.calls, "id": id, "type": "function", "function": function})
            self.calls += 1
        self._held, self._step, self._trim = rest, self._content, function is not None
        return True

    def _until(self, mark: str | None, last: bool) -> tuple[str, bool]:
        """Takes the held text that is surely before `mark`, and the mark too if it has come."""
        held = self._held.lstrip() if self._trim else self._held
        if mark and mark in held:
            before, _, self._held = held.partition(mark)
            text = before.rstrip()
            self._gap = before[len(text) :]
            return text, True
        text = held if last or not mark else held[: partial_mark(held, [mark])].rstrip()
        self._held = held[len(text) :]
        self._trim &= not text
        return text, False


def _function(body: str) -> dict[str, str] | None:
    try:
        call = json.loads(body)
        name, arguments = call["name"], call.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return {"name": name, "arguments": arguments} if isinstance(name, str) else None
