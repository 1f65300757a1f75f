"""The interface that each API implements: how it parses a request, and formats a reply or an error."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from nebulasd.results import Chunk
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.call import Call
from nebulasd.server.calls.errors import Refusal, openai_error
from nebulasd.server.calls.preparing import Job


class Reply(Protocol):
    """Builds a job's reply in one API's format, from the same chunks whether it is streamed or not."""

    def add(self, chunk: Chunk) -> None: ...

    def whole(self) -> Json: ...

    def events(self, index: int) -> bytes | Iterator[str]:
        """Return the stream events for what is new in an output: bytes, or lazy parts if they may be long."""

    def opening(self) -> bytes:
        """Return the bytes that start a stream, before the engine has answered."""

    def keep_alive(self) -> bytes:
        """Return bytes that add nothing to the reply, but keep this API's clients from timing out."""

    def ending(self, failure: Refusal | None) -> bytes: ...


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    output: int

    @classmethod
    def of(cls, job: Job) -> "Usage":
        results = [output.result for output in job.outputs if output.result]
        firsts = results[:: job.call.params.n]  # a prompt counts once, however many choices it has
        return cls(
            prompt=sum(len(result.prompt_token_ids) for result in firsts),
            cached=sum(result.stats.cached_tokens for result in firsts),
            output=0 if job.call.score_only else sum(len(result.token_ids) for result in results),
        )


@dataclass(frozen=True, kw_only=True)
class Api:
    """The formats of one route. The defaults are OpenAI's, and serve the routes that generate nothing."""

    read: Callable[[Json], Call] | None = None
    reply: Callable[[Job, str, str], Reply] | None = None  # from a job, its id and the model's name
    error: Callable[[Refusal], Json] = openai_error
    id_prefix: str = "req-"
    id_header: str = "X-Request-Id"
