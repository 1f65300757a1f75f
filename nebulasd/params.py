"""A user's sampling parameters, and their translation into the engine's fixed-width ones."""

import hashlib
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nebulasd import checks, vllm_names
from nebulasd.scheduler.messages import MAX_LOGPROBS, Sampling
from nebulasd.structured.params import StructuredOutputsParams, read_structured

MAX_N = 128
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LOGIT_BIAS = 1024
GREEDY_BELOW = 1e-5  # a smaller temperature would drown the noise in float32 rounding anyway

INTEGERS = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "thinking_token_budget": (0, math.inf),
    "top_k": (-1, math.inf),
    "seed": (-math.inf, math.inf),
    "n": (1, MAX_N),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
BOOLEANS = ("ignore_eos", "speculate", "explain", "skip_special_tokens", "include_stop_str_in_output")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. The first six values, if unset, come from the target's `generation_config.json`."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    n: int = 1
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    speculate: bool = True
    structured_outputs: StructuredOutputsParams | dict[str, Any] | None = None
    cache_salt: str | None = None
    explain: bool = False

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        vllm_names.refuse_sampling_keywords(keywords)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, spec in self.__dataclass_fields__.items():
            value = getattr(self, name)
            with checks.blaming(name):
                object.__setattr__(self, name, spec.default if value is None else _checked(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.bad("min_tokens", f"({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.thinking_token_budget is not None and (self.logprobs, self.prompt_logprobs) != (None, None):
            raise checks.bad("thinking_token_budget", "cannot be used with logprobs, since it inserts tokens")


def _checked(name: str, value: Any) -> Any:
    if name in INTEGERS:
        return checks.integer(name, value, *INTEGERS[name])
    if name in NUMBERS:
        return checks.number(name, value, *NUMBERS[name])
    if name in BOOLEANS:
        return checks.boolean(name, value)
    if name == "cache_salt":
        return checks.text(name, value)
    if name == "structured_outputs":
        return read_structured(value)
    if name == "stop_token_ids":
        return tuple(checks.integer(f"each of {name}", id, 0) for id in checks.items(name, value, MAX_STOPS))
    if name == "logit_bias":
        return {
            checks.integer("a key of logit_bias", id, 0): checks.number(f"logit_bias[{id}]", bias, -100, 100)
            for id, bias in checks.mapping(name, value, MAX_LOGIT_BIAS).items()
        }
    stops = [value] if isinstance(value, str) else checks.items(name, value, MAX_STOPS)
    for stop in stops:
        if not 0 < len(checks.text("each of stop", stop)) <= MAX_STOP_CHARS:
            raise ValueError(f"a string in stop has {len(stop)} characters; it needs 1 to {MAX_STOP_CHARS}")
    return tuple(stops)


def model_defaults(generation: Mapping[str, Any]) -> SamplingParams:
    """Return the sampling defaults that a model's `generation_config.json` sets."""
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    values: dict[str, Any] = {name: generation.get(name) for name in names}
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return SamplingParams(max_tokens=generation.get("max_new_tokens"), **values)
    except ValueError as error:
        raise ValueError(f"the target's generation_config.json: {error}") from None


def to_sampling(
    params: SamplingParams, defaults: SamplingParams, choice: int, vocab_size: int, max_len: int
) -> Sampling:
    """Return the engine's sampling settings for output number `choice` of a prompt's `n` outputs."""

    def value(name: str, neutral: float) -> Any:
        return next(v for v in (getattr(params, name), getattr(defaults, name), neutral) if v is not None)

    for name in ("stop_token_ids", "logit_bias"):
        if (id := max(getattr(params, name) or [0])) >= vocab_size:
            raise checks.bad(name, f"holds token id {id}, but the vocabulary has {vocab_size} tokens")
    temperature, top_k = value("temperature", 1.0), value("top_k", 0)
    return Sampling(
        temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=max(value("top_p", 1.0), 1e-9),  # the likeliest token always stays
        min_p=value("min_p", 0.0),
        seed=_seed(params.seed, choice),
        repetition_penalty=value("repetition_penalty", 1.0),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=tuple((params.logit_bias or {}).items()),
        min_tokens=min(params.min_tokens, max_len),
    )


def tenant_of(params: SamplingParams) -> bytes:
    """Hash `cache_salt` into the tenant key that separates prefix caches.

    The hash differs from that of KV blocks, so that no salt can collide with another tenant's prefix.
    """
    salt = params.cache_salt
    return hashlib.blake2b(salt.encode(), digest_size=16, person=b"tenant").digest() if salt else b""


def _seed(seed: int | None, choice: int) -> int:
    if seed is None:
        return secrets.randbits(64)
    if choice == 0 and 0 <= seed < 2**64:
        return seed
    # Wrapping or adding `choice` would make some other seed give the same text.
    return int.from_bytes(hashlib.blake2b(f"{seed:x}/{choice}".encode(), digest_size=8).digest())
