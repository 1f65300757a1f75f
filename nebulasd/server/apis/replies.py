"""Formats outputs as OpenAI completions and chat completions, whole or streamed."""

import time
from collections.abc import Iterator
from itertools import chain

from nebulasd.results import Chunk
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.choices import ChatChoice, Choice, TextChoice
from nebulasd.server.calls.encoding import Nested, at_once, fragments
from nebulasd.server.calls.errors import Refusal, openai_error
from nebulasd.server.calls.preparing import Job
from nebulasd.server.calls.reply import Usage


class Completion:
    _choice_type: type[Choice] = TextChoice
    _whole_object = _chunk_object = "text_completion"

    def __init__(self, job: Job, id: str, model: str) -> None:
        self._job = job
        self._call = call = job.call
        self._choices = [self._choice_type(job, output) for output in job.outputs]
        self._is_short = call.params.logprobs is None and not (call.echo or call.params.explain)
        self._head: Json = {
            "id": id,
            "object": self._chunk_object if call.stream else self._whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if call.include_usage:
            self._head["usage"] = None
        self._once: Json = {}  # fields sent once: in the whole reply, or in a stream's first event

    def add(self, chunk: Chunk) -> None:
        self._choices[chunk.index].add(chunk)

    def whole(self) -> Json:
        choices = Nested(Choice.render, self._choices)
        return {**self._head, "choices": choices, "usage": self._usage(), **self._once}

    def events(self, index: int) -> bytes | Iterator[str]:
        event = {**self._head, "choices": Nested(Choice.render, [self._choices[index]])}
        if self._once:
            event |= self._once
            self._once = {}
        return _event(event) if self._is_short else chain(["data: "], fragments(event), ["\n\n"])

    def opening(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def ending(self, failure: Refusal | None) -> bytes:
        last = b""
        if failure:
            last = _event(openai_error(failure))
        elif self._call.include_usage:
            last = _event({**self._head, "choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        usage = Usage.of(self._job)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


class ChatCompletion(Completion):
    _choice_type = ChatChoice
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def __init__(self, job: Job, id: str, model: str) -> None:
        super().__init__(job, id, model)
        self._once = self._choices[0].about_the_prompt()  # all choices have the same prompt


def _event(data: Json) -> bytes:
    return f"data: {at_once(data)}\n\n".encode()
