"""What generation returns."""

from dataclasses import dataclass


@dataclass
class RequestStats:
    rounds: int = 0  # target steps after the first token
    drafted: int = 0
    accepted: int = 0
    migrations: int = 0
    cached_tokens: int = 0  # prompt tokens whose KV was reused


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, likeliest first


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # ends in the token that stopped it, if one did
    prompt_token_ids: list[int]
    finish_reason: str  # `stop` or `length`; `error` if this request alone failed
    stats: RequestStats
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None  # nothing predicts the first token
    error: str | None = None


@dataclass(frozen=True)
class Chunk:
    """What one output has gained since its previous chunk."""

    index: int  # where its result stands in the list that `generate` would return
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    result: Result | None  # on an output's last chunk
