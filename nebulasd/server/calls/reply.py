"""What the server needs of an API: how it reads a call, and how it shapes a reply or a failure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from nebulasd.output import Output
from nebulasd.results import Chunk
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.call import Call
from nebulasd.server.calls.errors import Refusal, openai_error
from nebulasd.server.calls.preparing import Job


class Reply(Protocol):
    """A route's shape for a job. Streamed or not, it takes in the same chunks."""

    def add(self, chunk: Chunk) -> None: ...

    def whole(self) -> Json: ...

    def events(self, index: int) -> bytes | Iterator[str]:
        """What an output has gained. If that may be long, it comes in parts that are yet to be encoded."""

    def ending(self, failure: Refusal | None) -> bytes: ...


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    output: int

    @classmethod
    def of(cls, outputs: list[Output]) -> "Usage":
        results = [output.result for output in outputs if output.result]
        firsts = results[:: outputs[0].params.n]  # a prompt counts once, however many choices it has
        return cls(
            prompt=sum(len(result.prompt_token_ids) for result in firsts),
            cached=sum(result.stats.cached_tokens for result in firsts),
            output=sum(len(result.token_ids) for result in results),
        )


@dataclass(frozen=True, kw_only=True)
class Api:
    """Of one route. The defaults are OpenAI's, and serve the routes that generate nothing."""

    read: Callable[[Json], Call] | None = None
    reply: Callable[[Job, str, str], Reply] | None = None  # from a job, its id and the model's name
    error: Callable[[Refusal], Json] = openai_error
    key_header: str | None = None  # that may hold the API key, beside `Authorization`
    id_prefix: str = "req-"
    id_header: str = "X-Request-Id"
