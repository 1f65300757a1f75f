"""Puts outputs in OpenAI's shapes. An unstreamed choice is built as a stream of one chunk, so they agree."""

import math
import secrets
import time
from dataclasses import asdict, replace
from typing import Any

from nebulasd.output import Output
from nebulasd.results import Chunk, Logprob, Result
from nebulasd.server.parsing import THINK, ReplyParser
from nebulasd.server.protocol import Call
from nebulasd.tokenizer import Tokenizer, Utf8Decoder

Json = dict[str, Any]


class Reply:
    def __init__(self, call: Call, outputs: list[Output], model: str, tokenizer: Tokenizer | None) -> None:
        self.outputs = outputs
        self._call = call
        kind = _ChatChoice if call.chat else _TextChoice
        self._choices = [kind(call, output, tokenizer) for output in outputs]
        chat_object = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{secrets.token_hex(16)}",
            "object": chat_object if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def event(self, chunk: Chunk) -> Json:
        return {**self._head, "choices": [self._choices[chunk.index].render(chunk)]}

    def usage_event(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [
            choice.render(Chunk(index, result.text, result.token_ids, result.logprobs, result))
            for index, (choice, result) in enumerate(zip(self._choices, self._results()))
        ]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _results(self) -> list[Result]:
        return [output.result for output in self.outputs if output.result]

    def _usage(self) -> Json:
        results = self._results()
        firsts = results[:: self._call.params.n]  # a prompt counts once, however many choices it has
        prompt = sum(len(result.prompt_token_ids) for result in firsts)
        completion = 0 if self._call.score_only else sum(len(result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.stats.cached_tokens for result in firsts)},
        }


class _Choice:
    def __init__(self, call: Call, output: Output, tokenizer: Tokenizer | None) -> None:
        self._call = call
        self._output = output
        self._tokenizer = tokenizer
        self._started = False

    def render(self, chunk: Chunk) -> Json:
        choice: Json = {"index": chunk.index, "logprobs": None, "finish_reason": None}
        if chunk.result:
            choice |= {"finish_reason": chunk.result.finish_reason, "stats": asdict(chunk.result.stats)}
        choice |= self._fields(chunk)
        self._started = True
        return choice

    def _fields(self, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _bytes(self, id: int) -> bytes:
        return self._tokenizer.token_bytes(id) if self._tokenizer else b""

    def _name(self, id: int) -> str:
        """A token's text, spelled so that no two tokens of a `top_logprobs` object share a key."""
        data = self._bytes(id)
        try:
            return data.decode() or f"token_id:{id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _ChatChoice(_Choice):
    def __init__(self, call: Call, output: Output, tokenizer: Tokenizer | None) -> None:
        super().__init__(call, output, tokenizer)
        ending = b"".join(map(self._bytes, output.request.prompt[-16:]))
        max_calls = 0 if not call.tools else math.inf if call.parallel_tool_calls else 1
        self._parser = ReplyParser(ending.rstrip().endswith(THINK.encode()), max_calls)

    def _fields(self, chunk: Chunk) -> Json:
        stream = self._call.stream
        parts = self._parser.feed(chunk.text, last=chunk.result is not None)
        message: Json = {} if self._started else {"role": "assistant", "content": ""}
        if parts.content:
            message["content"] = parts.content
        if parts.reasoning:  # clients know it by either name
            message |= {"reasoning": parts.reasoning, "reasoning_content": parts.reasoning}
        if parts.calls:
            message["tool_calls"] = parts.calls
            if not stream:
                message["content"] = parts.content or None
                for call in parts.calls:
                    del call["index"]

        fields: Json = {"delta" if stream else "message": message}
        if chunk.logprobs is not None:
            fields["logprobs"] = {"content": [self._entry(logprob) for logprob in chunk.logprobs]}
        if self._parser.calls and chunk.result and chunk.result.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _entry(self, logprob: Logprob) -> Json:
        def scored(id: int, value: float) -> Json:
            return {"token": self._name(id), "logprob": value, "bytes": list(self._bytes(id))}

        top = [scored(*pair) for pair in logprob.top.items()]
        return {**scored(logprob.token_id, logprob.logprob), "top_logprobs": top}


class _TextChoice(_Choice):
    def __init__(self, call: Call, output: Output, tokenizer: Tokenizer | None) -> None:
        super().__init__(call, output, tokenizer)
        self._offset = 0
        self._decoder = Utf8Decoder("replace")

    def _fields(self, chunk: Chunk) -> Json:
        fields: Json = {}
        if self._call.score_only:
            chunk = replace(chunk, text="", token_ids=[], logprobs=None if chunk.logprobs is None else [])
            fields["finish_reason"] = "length"
        echo = self._call.echo and not self._started
        prompt = self._prompt_text() if echo else ""
        fields["text"] = prompt + chunk.text
        if chunk.logprobs is None:
            return fields

        ids = [*(self._output.request.prompt if echo else ()), *chunk.token_ids]
        scores = [*(self._output.prompt_logprobs if echo else ()), *chunk.logprobs]
        offsets = self._prompt_offsets(prompt) if echo else []
        self._offset += len(prompt)
        fields["logprobs"] = {
            "tokens": [self._name(id) for id in ids],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._top(score) for score in scores],
            "text_offset": offsets + [self._advance(id) for id in chunk.token_ids],
        }
        return fields

    def _prompt_text(self) -> str:
        prompt = self._call.prompts[self._output.index // self._call.params.n]
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._bytes, prompt)).decode(errors="replace")

    def _prompt_offsets(self, prompt: str) -> list[int]:
        offsets, offset, decoder = [], 0, Utf8Decoder("replace")
        for id in self._output.request.prompt:
            offsets.append(offset)
            piece = decoder.decode(self._bytes(id))
            # The tokenizer may have added a beginning token or a leading space that the text lacks.
            offset += next(
                (len(form) for form in (piece, piece.lstrip()) if prompt.startswith(form, offset)), 0
            )
        return offsets

    def _advance(self, id: int) -> int:
        start = self._offset
        if self._tokenizer:
            data = self._tokenizer.token_bytes(id, self._call.params.skip_special_tokens)
            self._offset += len(self._decoder.decode(data))
        return start

    def _top(self, score: Logprob) -> dict[str, float]:
        return {self._name(id): value for id, value in (score.top | {score.token_id: score.logprob}).items()}
