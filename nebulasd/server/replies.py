"""Puts outputs in OpenAI's shapes. Streamed or not, a choice takes in the same chunks, so the two agree.

Lists that grow with the tokens are iterators over the outputs' arrays, and cost nothing until encoded.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

from nebulasd.output import Output
from nebulasd.results import Chunk, Logprob
from nebulasd.server.encoding import Nested
from nebulasd.server.parsing import Parts, ReplyParser
from nebulasd.server.protocol import Call
from nebulasd.tokenizer import Tokenizer, Utf8Decoder

Json = dict[str, Any]


class Reply:
    def __init__(self, call: Call, outputs: list[Output], model: str, tokenizer: Tokenizer | None) -> None:
        self.outputs = outputs
        self.call = call
        kind = _ChatChoice if call.chat else _TextChoice
        self._choices = [kind(call, output, tokenizer) for output in outputs]
        chat_object = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{secrets.token_hex(16)}",
            "object": chat_object if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        if call.include_usage:
            self._head["usage"] = None

    def add(self, chunk: Chunk) -> None:
        self._choices[chunk.index].add(chunk)

    def event(self, index: int) -> Json:
        return {**self._head, "choices": Nested(_Choice.render, [self._choices[index]])}

    def usage_event(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        return {**self._head, "choices": Nested(_Choice.render, self._choices), "usage": self._usage()}

    def _usage(self) -> Json:
        results = [output.result for output in self.outputs if output.result]
        firsts = results[:: self.call.params.n]  # a prompt counts once, however many choices it has
        prompt = sum(len(result.prompt_token_ids) for result in firsts)
        completion = 0 if self.call.score_only else sum(len(result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.stats.cached_tokens for result in firsts)},
        }


class _Choice:
    def __init__(self, call: Call, output: Output, tokenizer: Tokenizer | None) -> None:
        output.lists_logprobs = False
        self._call = call
        self._output = output
        self._tokenizer = tokenizer
        self._started = False
        self._rows = range(0)  # the tokens that were added and not yet rendered
        self._ending: Json = {}

    def add(self, chunk: Chunk) -> None:
        self._rows = range(self._rows.start, self._rows.stop + len(chunk.token_ids))
        if chunk.result:
            self._ending = {"finish_reason": chunk.result.finish_reason, "stats": asdict(chunk.result.stats)}

    def render(self) -> Json:
        """Everything that was added since the last call."""
        choice = {"index": self._output.index, "logprobs": None, "finish_reason": None, **self._ending}
        choice |= self._fields(self._rows)
        self._started = True
        self._rows = range(self._rows.stop, self._rows.stop)
        return choice

    def _fields(self, rows: range) -> Json:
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
        self._parser = ReplyParser(call.max_calls)
        self._parts = Parts()

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        self._parser.feed(self._output.taken, chunk.result is not None, self._parts)

    def _fields(self, rows: range) -> Json:
        stream = self._call.stream
        parts, self._parts = self._parts, Parts()
        content = "".join(parts.content)
        message: Json = {} if self._started else {"role": "assistant", "content": "", "refusal": None}
        if content:
            message["content"] = content
        if reasoning := "".join(parts.reasoning):  # clients know it by either name
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if parts.calls:
            message["tool_calls"] = parts.calls
            if not stream:
                message["content"] = content or None
                for call in parts.calls:
                    del call["index"]

        fields: Json = {"delta" if stream else "message": message}
        if self._call.params.logprobs is not None:
            fields["logprobs"] = {
                "content": map(self._entry, self._output.scores.read(rows)),
                "refusal": None,
            }
        if self._parser.calls and self._ending.get("finish_reason") == "stop":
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
        self._texts: list[str] = []
        self._ids: list[int] = []

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        self._texts.append(chunk.text)
        self._ids += chunk.token_ids

    def _fields(self, rows: range) -> Json:
        fields: Json = {}
        text, ids = "".join(self._texts), self._ids
        self._texts, self._ids = [], []
        if self._call.score_only:
            text, ids, rows = "", [], range(0)
            fields["finish_reason"] = "length"
        echo = self._call.echo and not self._started
        prompt = self._prompt_text() if echo else ""
        fields["text"] = prompt + text
        if self._call.params.logprobs is None:
            return fields

        prompt_ids = self._output.request.prompt if echo else []
        self._offset += len(prompt)
        fields["logprobs"] = {
            "tokens": map(self._name, chain(prompt_ids, ids)),
            "token_logprobs": (score and score.logprob for score in self._scores(len(prompt_ids), rows)),
            "top_logprobs": (score and self._top(score) for score in self._scores(len(prompt_ids), rows)),
            "text_offset": chain(self._prompt_offsets(prompt, prompt_ids), map(self._advance, ids)),
        }
        return fields

    def _scores(self, echoed: int, rows: range) -> Iterator[Logprob | None]:
        if echoed:
            yield None  # nothing predicts the first token
            yield from self._output.prompt_scores.read(range(echoed - 1))
        yield from self._output.scores.read(rows)

    def _prompt_text(self) -> str:
        prompt = self._call.prompts[self._output.index // self._call.params.n]
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._bytes, prompt)).decode(errors="replace")

    def _prompt_offsets(self, prompt: str, ids: Sequence[int]) -> Iterator[int]:
        offset, decoder = 0, Utf8Decoder("replace")
        for id in ids:
            yield offset
            piece = decoder.decode(self._bytes(id))
            # The tokenizer may have added a beginning token or a leading space that the text lacks.
            offset += next(
                (len(form) for form in (piece, piece.lstrip()) if prompt.startswith(form, offset)), 0
            )

    def _advance(self, id: int) -> int:
        start = self._offset
        if self._tokenizer:
            data = self._tokenizer.token_bytes(id, self._call.params.skip_special_tokens)
            self._offset += len(self._decoder.decode(data))
        return start

    def _top(self, score: Logprob) -> dict[str, float]:
        return {self._name(id): value for id, value in (score.top | {score.token_id: score.logprob}).items()}
