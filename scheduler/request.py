"""What a client hands the engine, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_DEPTH = 16
MAX_LOGPROBS = 20

Finish = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Sampling:
    """How the target picks tokens. The front end has already checked and clamped every value."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; below 2**31
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**64)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # no stop id is picked until the output is this long; below 2**31

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Sequence[int]  # not empty, and shorter than the engine's `max_len`
    max_tokens: int  # at least 1
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    speculate: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: bool = False  # also score the prompt from its second token on; needs `logprobs`


class Update(NamedTuple):
    """A request's progress in one target batch. Every count is an increment."""

    id: int
    tokens: list[int]
    drafted: int = 0
    accepted: int = 0  # the first `accepted` of `tokens` came from the draft
    migrations: int = 0
    cached_tokens: int = 0
    finish: Finish | None = None
    error: str | None = None
    # One row per newly scored token, in order: prompt tokens (if asked for), then `tokens`.
    # Column 0 is the token itself; the other `Request.logprobs` columns are the likeliest ones.
    logprob_ids: NDArray[np.int32] | None = None
    logprobs: NDArray[np.float32] | None = None
