"""Helpers for reading a JSON body. Parsers pop the fields they know, and the rest are refused or ignored."""

import json
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from reprlib import repr as brief
from typing import Any

from nebulasd import checks, vllm_names

Json = dict[str, Any]

MAX_CONTAINERS = 2**18  # lists and objects in a body; parsing millions holds the GIL for seconds
MAX_UNKNOWN_FIELDS = 256

_STRING = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"?')
_IGNORED = re.compile(  # these cannot change the output
    r"""(\w+_)?metadata | (request|session|trace|correlation|conversation|thread|chat|user)_id | id
    | user | safety_identifier | tags | store | service_tier | priority | prediction | usage | timeout
    | prompt_cache_\w+ | cache_control | cache_prompt | keep_alive | id_slot | stream_interval
    | timings_per_token | return_progress | provider | route | verbosity | moderation | web_search_options
    | safeguards | litellm_\w+ | x[-_][\w-]+ | _\w+""",
    re.VERBOSE,
)
_CHANGES_THE_OUTPUT = re.compile(
    r"guided_\w+|grammar|json_schema|response_format|(top_|prompt_)?logprobs|(enable_)?thinking|reasoning_effort"
    r"|chat_template|continue_final_message|messages|prompt|input|mcp_servers"
)
_NEUTRAL = {  # other servers' fields, with the value that does nothing
    "best_of": 1,
    "echo": False,
    "modalities": ["text"],
    "use_beam_search": False,
    "early_stopping": False,
    "length_penalty": 1,
    "repeat_penalty": 1,
    "typical_p": 1,
    "tfs_z": 1,
    "top_a": 0,
    "mirostat": 0,
    "safe_prompt": False,
    "spaces_between_special_tokens": True,
    "return_tokens_as_token_ids": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "reasoning_format": "auto",
}


def load(data: bytearray) -> Json:
    if _brackets(data) > MAX_CONTAINERS and (count := _brackets(_STRING.sub(b"", data))) > MAX_CONTAINERS:
        raise ValueError(f"the body holds {count} lists and objects; the limit is {MAX_CONTAINERS}")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError(f"the body must be a JSON object, not {brief(body)}")
    for key, value in body.items():
        try:
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except UnicodeEncodeError:
            raise checks.bad(key[:100], "is not valid Unicode: it holds a lone surrogate") from None
        except ValueError:
            raise checks.bad(key[:100], "holds NaN or an infinite number") from None
    return body


def _brackets(data: bytes | bytearray) -> int:
    return data.count(b"[") + data.count(b"{")


def fields_of(name: str, value: Any) -> Json:
    """Return a copy of a JSON object without its null fields, and with floats such as 16.0 as integers."""
    return {key: _int_if_whole(item) for key, item in checks.mapping(name, value).items() if item is not None}


def top_fields(given: Json) -> Json:
    return {key: value for key, value in fields_of("the body", given).items() if not _IGNORED.fullmatch(key)}


def _int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def switch(body: Json, name: str, default: bool) -> bool:
    """Pop a boolean field from the body."""
    return checks.boolean(name, body.pop(name, default))


def model_name(body: Json) -> str | None:
    return checks.text("model", body.pop("model", "")) or None


def one_of(name: str, value: Any, *choices: str) -> str:
    checks.option(name, value, str, choices, 0, 0)
    return value


def refuse_the_rest(body: Json, neutral: Mapping[str, Any], within: str = "") -> None:
    """Raise for any field left in `body`, unless it is empty or has a value that changes nothing.

    `neutral` adds to `_NEUTRAL`: unsupported fields that clients send anyway, each with its no-op value.
    """
    neutral = _NEUTRAL | dict(neutral)
    for key, value in body.items():
        if value in ("", [], {}):  # it asks for nothing
            continue
        if key not in neutral:
            raise checks.bad(within + key[:100], "is not a supported parameter")
        if value != neutral[key]:
            raise checks.bad(within + key, f"is supported only as {json.dumps(neutral[key])}")


def ignore_the_rest(body: Json, known: Collection[str], within: str = "") -> tuple[str, ...]:
    """Return the names of the fields left in `body`, which are ignored.

    This is for APIs that gain optional fields faster than a server can follow. A misspelling of a `known`
    field, or a setting that would change the output, is still refused.
    """
    checks.mapping(within or "the body", body, MAX_UNKNOWN_FIELDS)
    refused = {
        key: value
        for key, value in body.items()
        if key in _NEUTRAL
        or key in vllm_names.SAMPLING
        or _CHANGES_THE_OUTPUT.fullmatch(key)
        or get_close_matches(key[:100].lower(), known, 1, 0.85)
    }
    refuse_the_rest(refused, {}, within)
    return tuple(within + key for key in body if key not in refused)
