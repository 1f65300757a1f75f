"""Formats an output as an Anthropic Message: its content blocks, and the stream events that build them."""

import secrets
from contextlib import suppress
from typing import Any

from nebulasd import checks
from nebulasd.results import Chunk, Result
from nebulasd.server.apis.messages_protocol import FIELDS, read_conversation, read_output_format
from nebulasd.server.apis.protocol import read_sampling
from nebulasd.server.apis.tokenizing import MAX_TOKENS
from nebulasd.server.calls.body import Json, ignore_the_rest
from nebulasd.server.calls.choices import about_the_verifier
from nebulasd.server.calls.encoding import at_once
from nebulasd.server.calls.errors import Refusal
from nebulasd.server.calls.parsing import joined
from nebulasd.server.calls.preparing import Job, Preparer
from nebulasd.server.calls.reading import ChatReader
from nebulasd.server.calls.reply import Usage

ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# The parser's kind of delta: (content block type, type of that block's deltas, key of a delta's text).
BLOCKS = {
    "content": ("text", "text_delta", "text"),
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}


def anthropic_error(refusal: Refusal) -> Json:
    kind = "api_error" if refusal.status >= 500 else ERRORS.get(refusal.status, "invalid_request_error")
    message = str(refusal)
    if refusal.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # agents shorten their history when they see this phrase
    return {"type": "error", "error": {"type": kind, "message": message}}


def count_tokens(preparer: Preparer, body: Json) -> Json:
    read_output_format(body)
    chat = read_conversation(body)
    read_sampling(body)  # some clients count the very request that they will send
    body.pop("stream", None)
    body.pop("stop_sequences", None)
    ignore_the_rest(body, FIELDS)
    most = max(MAX_TOKENS, preparer.llm.max_model_len)
    if (count := len(preparer.encode_chat(chat, most + 1))) > most:
        raise checks.TooLong("messages", f"messages has at least {count} tokens; at most {most} are counted")
    return {"input_tokens": count}


class Message:
    def __init__(self, job: Job, id: str, model: str) -> None:
        (output,) = job.outputs
        output.lists_logprobs = False
        self._job = job
        self._reader = ChatReader(job, output)
        self._blocks: list[tuple[Json, list[str]]] = []  # (the block as first sent, its deltas' texts)
        self._events: list[Json] = []
        self._message: Json = {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(prompt=len(output.request.prompt), cached=0, output=0)),
            **about_the_verifier(output),
        }
        self._emit("message_start", message=self.whole())

    def add(self, chunk: Chunk) -> None:
        for kind, text in joined(self._reader.read(chunk.result is not None)):
            if kind == "call":
                self._begin(
                    {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": text, "input": {}}
                )
                continue
            block, delta, key = BLOCKS[kind]
            if not self._blocks or self._blocks[-1][0]["type"] != block:
                self._begin({"type": block, key: ""} | ({"signature": ""} if kind == "reasoning" else {}))
            self._blocks[-1][1].append(text)
            self._emit("content_block_delta", index=len(self._blocks) - 1, delta={"type": delta, key: text})
        if chunk.result:
            self._finish(chunk.result)

    def whole(self) -> Json:
        return {**self._message, "content": [_filled(block, "".join(parts)) for block, parts in self._blocks]}

    def events(self, index: int) -> bytes:
        events, self._events = self._events, []
        return "".join(f"event: {event['type']}\ndata: {at_once(event)}\n\n" for event in events).encode()

    def opening(self) -> bytes:
        return self.events(0)

    def keep_alive(self) -> bytes:
        self._emit("ping")
        return self.events(0)

    def ending(self, failure: Refusal | None) -> bytes:
        self._events.append(anthropic_error(failure) if failure else {"type": "message_stop"})
        return self.events(0)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._job.call.stream:
            self._events.append({"type": kind, **fields})

    def _begin(self, block: Json) -> None:
        self._end_block()
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append((block, []))

    def _end_block(self) -> None:
        if self._blocks:
            self._emit("content_block_stop", index=len(self._blocks) - 1)

    def _finish(self, result: Result) -> None:
        self._end_block()
        sequence = result.stop_reason if isinstance(result.stop_reason, str) else None
        if self._job.call.finish_reason(result) == "length":
            reason = "max_tokens"
        elif sequence:
            reason = "stop_sequence"
        elif self._reader.parser.calls:
            reason = "tool_use"
        else:
            reason = "end_turn"
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        usage = _usage(Usage.of(self._job))
        self._message |= delta | {"usage": usage}
        self._emit("message_delta", delta=delta, usage=usage)


def _filled(block: Json, text: str) -> Json:
    if block["type"] != "tool_use":
        return block | {block["type"]: text}
    with suppress(ValueError):  # a call that was cut short has no input
        return block | {"input": checks.mapping("input", checks.json_text("input", text))}
    return block


def _usage(usage: Usage) -> Json:
    """Return usage in Anthropic's form, in which the three input counts add up to the prompt's length."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.output,
    }
