"""Reads the bodies of OpenAI's completion requests. Every fault is a ValueError that names its field."""

import json
import math
import re
from dataclasses import dataclass, fields, replace
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.params import SamplingParams
from nebulasd.scheduler.messages import MAX_LOGPROBS

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
MAX_CONTAINERS = 2**18  # lists and objects in a body; parsing millions holds the interpreter for seconds

_STRING = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"?')

_SAMPLING = [spec.name for spec in fields(SamplingParams) if "logprobs" not in spec.name]
_IGNORED = (  # these cannot change the output
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "request_id",
)
_NEUTRAL = {  # not supported, but clients send them with the value that does nothing
    "best_of": 1,
    "suffix": "",
    "echo": False,
    "add_special_tokens": False,  # in a chat, the template adds them
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "use_beam_search": False,
    "length_penalty": 1,
    "priority": 0,
}


@dataclass(frozen=True, kw_only=True)
class Call:
    chat: bool
    model: str | None
    params: SamplingParams
    stream: bool
    include_usage: bool
    prompts: list[Any]  # texts or token ids; for a chat, its one list of messages
    add_special_tokens: bool = True
    echo: bool = False
    score_only: bool = False  # max_tokens was 0: one token is made, and dropped
    tools: list[Any] | None = None
    max_calls: float = 0  # of tools, in one reply
    template_kwargs: dict[str, Any] | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n

    def without_inputs(self) -> "Call":
        """What the reply still needs once the prompts are token ids."""
        return replace(self, prompts=self.prompts if self.echo else [], tools=None, template_kwargs=None)


def read_call(data: bytearray, chat: bool) -> Call:
    given = _load(data)
    body = {key: _whole(value) for key, value in given.items() if value is not None and key not in _IGNORED}
    sampling = _sampling(body)
    if not chat and "max_tokens" not in given:
        sampling.setdefault("max_tokens", COMPLETION_MAX_TOKENS)
    specific = _chat(body, sampling) if chat else _completion(body, sampling)
    options = checks.mapping("stream_options", body.pop("stream_options", {}))
    call = Call(
        chat=chat,
        model=checks.text("model", body.pop("model", "")) or None,
        params=SamplingParams(**sampling),
        stream=_switch(body, "stream", False),
        include_usage=checks.boolean("stream_options.include_usage", options.get("include_usage") or False),
        **specific,
    )
    for key, value in body.items():
        if key not in _NEUTRAL:
            raise checks.bad(key[:100], "is not a supported parameter")
        if value != _NEUTRAL[key]:
            raise checks.bad(key, f"is supported only as {json.dumps(_NEUTRAL[key])}")
    return call


def _load(data: bytearray) -> dict[str, Any]:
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


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so 16.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _switch(body: dict[str, Any], name: str, default: bool) -> bool:
    return checks.boolean(name, body.pop(name, default))


def _sampling(body: dict[str, Any]) -> dict[str, Any]:
    sampling = {name: body.pop(name) for name in _SAMPLING if name in body}
    if "max_completion_tokens" in body:
        sampling["max_tokens"] = checks.integer("max_completion_tokens", body.pop("max_completion_tokens"), 1)
    if sampling.get("stop") == "":
        del sampling["stop"]
    if isinstance(bias := sampling.get("logit_bias"), dict):  # JSON's keys are strings
        sampling["logit_bias"] = {int(id) if id.isdecimal() and len(id) < 20 else id: bias[id] for id in bias}
    return sampling


def _completion(body: dict[str, Any], sampling: dict[str, Any]) -> dict[str, Any]:
    prompt = body.pop("prompt", None)
    if not isinstance(prompt, str | list):
        raise checks.bad("prompt", f"must be a string, token ids or a list of either, not {brief(prompt)}")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    echo = _switch(body, "echo", False)
    logprobs = body.pop("logprobs", None)
    sampling["logprobs"] = None if logprobs is False else logprobs  # false is how a chat spells "none"
    if echo:
        sampling["prompt_logprobs"] = sampling["logprobs"]
    score_only = type(sampling.get("max_tokens")) is int and sampling["max_tokens"] == 0
    if score_only:
        sampling["max_tokens"] = 1
    return {
        "prompts": prompt if is_batch else [prompt],
        "add_special_tokens": _switch(body, "add_special_tokens", True),
        "echo": echo,
        "score_only": score_only,
    }


def _chat(body: dict[str, Any], sampling: dict[str, Any]) -> dict[str, Any]:
    top = checks.integer("top_logprobs", body.pop("top_logprobs", 0), 0, MAX_LOGPROBS)
    if _switch(body, "logprobs", False):
        sampling["logprobs"] = top
    elif top:
        raise checks.bad("top_logprobs", "needs logprobs to be true")
    template_kwargs = checks.mapping("chat_template_kwargs", body.pop("chat_template_kwargs", {}))
    for name in ("add_generation_prompt", "continue_final_message"):
        if name in body:
            template_kwargs[name] = _switch(body, name, False)
    tools, parallel = _tools(body), _switch(body, "parallel_tool_calls", True)
    return {
        "prompts": [body.pop("messages", None)],
        "tools": tools,
        "max_calls": 0 if not tools else math.inf if parallel else 1,
        "template_kwargs": template_kwargs,
    }


def _tools(body: dict[str, Any]) -> list[Any] | None:
    tools = checks.items("tools", body.pop("tools", []))
    for place, tool in enumerate(tools):
        name = f"tools[{place}]"
        if checks.mapping(name, tool).get("type") != "function":
            raise checks.bad(f"{name}.type", 'must be "function"')
        function = checks.mapping(f"{name}.function", tool.get("function"))
        checks.text(f"{name}.function.name", function.get("name"))
        if function.get("strict"):
            raise checks.bad(f"{name}.function.strict", "is not supported: output is not held to a schema")
    choice = body.pop("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise checks.bad("tool_choice", 'is supported only as "auto" or "none": a call cannot be forced')
    return tools if tools and choice == "auto" else None
