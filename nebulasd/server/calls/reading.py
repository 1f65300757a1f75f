"""Reads the new text of a chat's output as deltas of reasoning, content and tool calls."""

import json
from contextlib import suppress

from nebulasd.output import Output
from nebulasd.server.calls.parsing import CallsInReasoning, Delta, ReplyParser
from nebulasd.server.calls.preparing import Job
from nebulasd.server.calls.tools import INPUT, Function


class ChatReader:
    def __init__(self, job: Job, output: Output) -> None:
        assert job.tokenizer
        form, tools = job.tokenizer.call_format, job.tools
        self._functions = {function.name: function for function in tools.callable}
        schemas = {name: function.parameters for name, function in self._functions.items()}
        self.parser = ReplyParser(form, schemas, tools.max_calls, eager=job.call.stream or job.constrained)
        self._mover = CallsInReasoning(form, schemas) if tools.max_calls and not job.constrained else None
        self._output = output
        self._is_silent = job.call.score_only
        self._hidden = set() if job.call.include_reasoning else {"reasoning"}
        if tools.required:  # the grammar allows no content, so any content is a call that was cut short
            self._hidden.add("content")
        self._custom_arguments: list[str] | None = None  # buffered while a custom tool's call is unfinished

    def function(self, name: str) -> Function:
        """Return the function of this name, or a placeholder if the model names one that was not offered."""
        unknown = Function(name=name, offered_name=name, parameters=None, strict=False, field="")
        return self._functions.get(name, unknown)

    def read(self, last: bool) -> list[Delta]:
        """Return the new deltas. A custom tool's input comes whole, as one `arguments` delta."""
        if self._is_silent:
            return []
        pieces = self._mover.feed(self._output.taken, last) if self._mover else self._output.taken
        deltas: list[Delta] = []
        for kind, text in self.parser.feed(pieces, last):
            if kind == "arguments" and self._custom_arguments is not None:
                self._custom_arguments.append(text)
            elif kind not in self._hidden and (text or kind == "call"):
                deltas += [*self._end_custom_call(), (kind, text)]
                if kind == "call" and self.function(text).is_custom:
                    self._custom_arguments = []
        return deltas + self._end_custom_call() if last else deltas

    def _end_custom_call(self) -> list[Delta]:
        if self._custom_arguments is None:
            return []
        text, self._custom_arguments = "".join(self._custom_arguments), None
        with suppress(ValueError, LookupError, TypeError):  # else the client gets what the model wrote
            if isinstance(value := json.loads(text)[INPUT], str):
                text = value
        return [("arguments", text)]
