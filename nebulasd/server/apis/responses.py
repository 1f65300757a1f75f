"""Formats an output as an OpenAI Response: its list of items, and the stream events that build it."""

import re
import secrets
import time
from itertools import accumulate, count
from typing import ClassVar

from nebulasd.results import Chunk
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.choices import about_the_verifier, call_id
from nebulasd.server.calls.encoding import at_once
from nebulasd.server.calls.errors import Refusal
from nebulasd.server.calls.parsing import Kind, joined
from nebulasd.server.calls.preparing import Job
from nebulasd.server.calls.reading import ChatReader
from nebulasd.server.calls.reply import Usage
from nebulasd.server.calls.tools import Function

Event = tuple[str, Json]  # (event type without the "response." prefix, fields)


class Response:
    def __init__(self, job: Job, id: str, model: str) -> None:
        (self._output,) = job.outputs
        self._output.lists_logprobs = False
        self._job = job
        self._reader = ChatReader(job, self._output)
        self._items: list[_Item] = []
        self._numbers = count()
        self._response: Json = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            **job.call.repeated,
            **about_the_verifier(self._output),
        }
        self._events: list[Event] = []
        self._emit([(kind, {"response": self.whole()}) for kind in ("created", "in_progress")])

    def add(self, chunk: Chunk) -> None:
        for kind, text in joined(self._reader.read(chunk.result is not None)):
            if kind == "call":
                function = self._reader.function(text)
                call_type = _CustomCall if function.is_custom else _FunctionCall
                self._begin(call_type(len(self._items), function))
                continue
            if not self._items or self._items[-1].kind != kind:
                self._begin((_Message if kind == "content" else _Reasoning)(len(self._items)))
            self._emit(self._items[-1].grow(text))
        if chunk.result:
            is_cut = self._job.call.finish_reason(chunk.result) == "length"
            self._finish("incomplete" if is_cut else "completed")

    def whole(self) -> Json:
        return {**self._response, "output": [item.render() for item in self._items]}

    def events(self, index: int) -> bytes:
        events, self._events = self._events, []
        return "".join(self._encode(f"response.{kind}", fields) for kind, fields in events).encode()

    def opening(self) -> bytes:
        return self.events(0)

    def keep_alive(self) -> bytes:
        """Return an `in_progress` event, since an SSE comment does not reset Codex's timeout."""
        self._emit([("in_progress", {"response": self.whole()})])
        return self.events(0)

    def ending(self, failure: Refusal | None) -> bytes:
        if failure:
            if self._items:
                self._items[-1].status = "incomplete"
            error = {"code": "server_error", "message": str(failure)}
            self._response |= {"status": "failed", "error": error}
        self._emit([(self._response["status"], {"response": self.whole()})])
        return self.events(0)

    def _emit(self, events: list[Event]) -> None:
        if self._job.call.stream:
            self._events += events

    def _encode(self, kind: str, fields: Json) -> str:
        data = at_once({"type": kind, "sequence_number": next(self._numbers), **fields})
        return f"event: {kind}\ndata: {data}\n\n"

    def _begin(self, item: "_Item") -> None:
        if self._items:
            self._emit(self._items[-1].end("completed"))
        self._items.append(item)
        self._emit(item.begin())

    def _finish(self, status: str) -> None:
        if not self._items or (status == "completed" and self._items[-1].kind == "reasoning"):
            self._begin(_Message(len(self._items)))  # clients expect an answer, even an empty one
        self._emit(self._items[-1].end(status))
        usage = Usage.of(self._job)
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": usage.prompt + usage.output,
        }
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}

    def _reasoning_tokens(self) -> int:
        """Count the output tokens up to and including the marker that ends the reasoning."""
        tokenizer, result = self._job.tokenizer, self._output.result
        if not tokenizer or not result or self._items[0].kind != "reasoning":
            return 0
        ids = result.token_ids
        closings = tokenizer.reasoning_format.closings
        if closings[0] in tokenizer.marks.values():
            return next((n for n, id in enumerate(ids, 1) if tokenizer.marks.get(id) in closings), len(ids))
        spelled = [tokenizer.token_bytes(id) for id in ids]
        mark = re.search("|".join(map(re.escape, closings)).encode(), b"".join(spelled))
        ends = accumulate(map(len, spelled))
        return next((n for n, end in enumerate(ends, 1) if mark and end >= mark.end()), len(ids))


class _Item:
    """One item of the output. `begin`, `grow` and `end` return the stream events that report the change."""

    kind: Kind
    _prefix: str

    def __init__(self, index: int) -> None:
        self.status = "in_progress"
        self._index = index
        self._id = f"{self._prefix}_{secrets.token_hex(16)}"
        self._texts: list[str] = []

    def render(self) -> Json:
        return {"id": self._id, "status": self.status}

    def begin(self) -> list[Event]:
        return [("output_item.added", {"output_index": self._index, "item": self.render()})]

    def grow(self, text: str) -> list[Event]:
        raise NotImplementedError

    def end(self, status: str) -> list[Event]:
        self.status = status
        return [("output_item.done", {"output_index": self._index, "item": self.render()})]

    def _event(self, kind: str, **fields: object) -> Event:
        return kind, {"item_id": self._id, "output_index": self._index, **fields}


class _FunctionCall(_Item):
    kind = "arguments"
    _prefix = "fc"
    _type, _key = "function_call", "arguments"

    def __init__(self, index: int, function: Function) -> None:
        super().__init__(index)
        self._name = function.offered_name
        self._namespace = {"namespace": function.namespace} if function.namespace else {}
        self._call_id = call_id()

    def render(self) -> Json:
        call = {"call_id": self._call_id, "name": self._name, self._key: "".join(self._texts)}
        return {"type": self._type, **super().render(), **call, **self._namespace}

    def grow(self, text: str) -> list[Event]:
        self._texts.append(text)
        return [self._event(f"{self._type}_{self._key}.delta", delta=text)]

    def end(self, status: str) -> list[Event]:
        whole = {"name": self._name, self._key: "".join(self._texts)}
        return [self._event(f"{self._type}_{self._key}.done", **whole), *super().end(status)]


class _CustomCall(_FunctionCall):
    _prefix = "ctc"
    _type, _key = "custom_tool_call", "input"


class _Text(_Item):
    """An item whose content is one part."""

    _part_type: str
    _in_item: ClassVar[Json]  # the item's constant fields
    _in_part: ClassVar[Json] = {}  # the constant fields of its content part
    _in_events: ClassVar[Json] = {}  # the constant fields of its stream events

    def render(self) -> Json:
        content = [] if self.status == "in_progress" else [self._part()]
        return {**self._in_item, **super().render(), "content": content}

    def begin(self) -> list[Event]:
        return [*super().begin(), self._event("content_part.added", content_index=0, part=self._part())]

    def grow(self, text: str) -> list[Event]:
        self._texts.append(text)
        return [self._event(f"{self._part_type}.delta", content_index=0, delta=text, **self._in_events)]

    def end(self, status: str) -> list[Event]:
        part = self._part()
        return [
            self._event(f"{self._part_type}.done", content_index=0, text=part["text"], **self._in_events),
            self._event("content_part.done", content_index=0, part=part),
            *super().end(status),
        ]

    def _part(self) -> Json:
        return {"type": self._part_type, "text": "".join(self._texts), **self._in_part}


class _Message(_Text):
    kind = "content"
    _prefix = "msg"
    _part_type = "output_text"
    _in_item: ClassVar[Json] = {"type": "message", "role": "assistant"}
    _in_part: ClassVar[Json] = {"annotations": [], "logprobs": []}
    _in_events: ClassVar[Json] = {"logprobs": []}


class _Reasoning(_Text):
    kind = "reasoning"
    _prefix = "rs"
    _part_type = "reasoning_text"
    _in_item: ClassVar[Json] = {"type": "reasoning", "summary": []}
