"""Builds one choice of a completion from the engine's chunks, the same way whether it is streamed or not.

Lists that grow with the tokens are iterators over the outputs' arrays, and cost nothing until encoded.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice

from nebulasd.output import Output
from nebulasd.results import Chunk, Logprob
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.parsing import Delta, joined
from nebulasd.server.calls.preparing import Job
from nebulasd.server.calls.reading import ChatReader
from nebulasd.text.tokenizer import Utf8Decoder


def call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def about_the_verifier(output: Output) -> Json:
    """Return the `verifier` field, which warns that the output may differ from the target's alone."""
    return {"verifier": output.verifier} if output.verifier else {}


class Choice:
    def __init__(self, job: Job, output: Output) -> None:
        output.lists_logprobs = False
        self._call = job.call
        self._output = output
        self._tokenizer = job.tokenizer
        self._started = False
        self._ids: list[int] = []  # the tokens that were added and not yet rendered
        self._rendered = 0
        self._ending: Json = {}

    def add(self, chunk: Chunk) -> None:
        if not self._call.score_only:
            self._ids += chunk.token_ids
        if chunk.result:
            self._ending = {
                "finish_reason": self._call.finish_reason(chunk.result),
                "stop_reason": chunk.result.stop_reason,
                "stats": asdict(chunk.result.stats),
                **about_the_verifier(self._output),
            }
            if chunk.result.rounds is not None:
                self._ending["rounds"] = map(asdict, chunk.result.rounds)

    def render(self) -> Json:
        """Return the choice's JSON, with everything that was added since the last call."""
        choice = {"index": self._output.index, "logprobs": None, "finish_reason": None, **self._ending}
        ids, self._ids = self._ids, []
        choice |= self._fields(ids)
        if self._call.return_token_ids:
            choice["token_ids"] = iter(ids)
        self._started = True
        self._rendered += len(ids)
        return choice

    def about_the_prompt(self) -> Json:
        fields: Json = {}
        if self._call.return_token_ids:
            fields["prompt_token_ids"] = iter(self._output.request.prompt)
        if self._call.prompt_logprobs is not None:
            fields["prompt_logprobs"] = (score and self._ranked(score) for score in self._prompt_scores())
        return fields

    def _fields(self, ids: list[int]) -> Json:
        raise NotImplementedError

    def _rows(self, ids: list[int]) -> range:
        return range(self._rendered, self._rendered + len(ids))

    def _prompt_scores(self) -> Iterator[Logprob | None]:
        yield None  # nothing predicts the first token
        yield from self._output.prompt_scores.read(range(len(self._output.request.prompt) - 1))

    def _ranked(self, score: Logprob) -> Json:
        """Return one position's logprobs in vLLM's form. A token outside the top logprobs has a null rank."""
        ranks = {id: rank for rank, id in enumerate(score.top, 1)}
        values = {score.token_id: score.logprob} | dict(islice(score.top.items(), self._call.prompt_logprobs))
        return {
            str(id): {"logprob": value, "rank": ranks.get(id), "decoded_token": self._name(id)}
            for id, value in values.items()
        }

    def _bytes(self, id: int) -> bytes:
        return self._tokenizer.token_bytes(id) if self._tokenizer else b""

    def _name(self, id: int) -> str:
        """A token's text, spelled so that no two tokens of a `top_logprobs` object share a key."""
        data = self._bytes(id)
        try:
            return data.decode() or f"token_id:{id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatChoice(Choice):
    def __init__(self, job: Job, output: Output) -> None:
        super().__init__(job, output)
        self._reader = ChatReader(job, output)
        self._deltas: list[Delta] = []
        self._calls = 0  # tool calls rendered so far
        self._call_keys = "function", "arguments"  # the latest tool call's type, and its arguments' key

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        self._deltas += self._reader.read(chunk.result is not None)

    def _message(self) -> Json:
        message: Json = {} if self._started else {"role": "assistant", "content": "", "refusal": None}
        for kind, text in joined(self._deltas):
            if kind == "content" or kind == "reasoning":
                message[kind] = message.get(kind, "") + text
            else:
                self._add_to_calls(message.setdefault("tool_calls", []), kind, text)
        self._deltas = []
        if "reasoning" in message:  # clients know it by either name
            message["reasoning_content"] = message["reasoning"]
        if "tool_calls" in message and not self._call.stream:
            message["content"] = message["content"] or None
            for call in message["tool_calls"]:
                del call["index"]
        return message

    def _add_to_calls(self, calls: list[Json], kind: str, text: str) -> None:
        if kind == "call":
            is_custom = self._reader.function(text).is_custom
            self._call_keys = ("custom", "input") if is_custom else ("function", "arguments")
            shape, key = self._call_keys
            calls.append(
                {"index": self._calls, "id": call_id(), "type": shape, shape: {"name": text, key: ""}}
            )
            self._calls += 1
            return
        shape, key = self._call_keys
        if calls:
            calls[-1][shape][key] += text
        else:
            calls.append({"index": self._calls - 1, shape: {key: text}})

    def _fields(self, ids: list[int]) -> Json:
        fields: Json = {"delta" if self._call.stream else "message": self._message()}
        if self._call.params.logprobs is not None:
            fields["logprobs"] = {
                "content": map(self._entry, self._output.scores.read(self._rows(ids))),
                "refusal": None,
            }
        if self._reader.parser.calls and self._ending.get("finish_reason") == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _entry(self, logprob: Logprob) -> Json:
        def scored(id: int, value: float) -> Json:
            return {"token": self._name(id), "logprob": value, "bytes": list(self._bytes(id))}

        top = [scored(*pair) for pair in logprob.top.items()]
        return {**scored(logprob.token_id, logprob.logprob), "top_logprobs": top}


class TextChoice(Choice):
    def __init__(self, job: Job, output: Output) -> None:
        super().__init__(job, output)
        self._offset = 0
        self._decoder = Utf8Decoder("replace")
        self._texts: list[str] = []

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        self._texts.append(chunk.text)

    def _fields(self, ids: list[int]) -> Json:
        fields = {} if self._started else self.about_the_prompt()
        text = "".join(self._texts)
        self._texts = []
        if self._call.score_only:
            text = ""
        echo = self._call.echo and not self._started
        prompt = self._prompt_text() if echo else ""
        fields["text"] = prompt + text
        if self._call.params.logprobs is None:
            return fields

        prompt_ids = self._output.request.prompt if echo else []
        rows = self._rows(ids)
        self._offset += len(prompt)
        fields["logprobs"] = {
            "tokens": map(self._name, chain(prompt_ids, ids)),
            "token_logprobs": (score and score.logprob for score in self._scores(echo, rows)),
            "top_logprobs": (score and self._top(score) for score in self._scores(echo, rows)),
            "text_offset": chain(self._prompt_offsets(prompt, prompt_ids), map(self._advance, ids)),
        }
        return fields

    def _scores(self, echo: bool, rows: range) -> Iterator[Logprob | None]:
        if echo:
            yield from self._prompt_scores()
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
            # The tokenizer may have added a BOS token or a leading space that the text lacks.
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
        top = dict(islice(score.top.items(), self._call.params.logprobs))  # `prompt_logprobs` may want more
        return {self._name(id): value for id, value in (top | {score.token_id: score.logprob}).items()}
