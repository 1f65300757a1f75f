"""Parses a request to OpenAI's Responses API into the equivalent chat `Call`. The server keeps no state."""

from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.server.apis.protocol import EFFORTS, SAMPLING, read_chat, read_one_sampling, to_params
from nebulasd.server.calls.body import (
    Json,
    fields_of,
    ignore_the_rest,
    model_name,
    one_of,
    switch,
    top_fields,
)
from nebulasd.server.calls.call import Call
from nebulasd.server.calls.encoding import at_once
from nebulasd.server.calls.formats import read_format
from nebulasd.server.calls.tools import INPUT, full_name, read_tools
from nebulasd.text.chat import parse_arguments, read_content

MAX_REPEATED_BYTES = 2**20  # for the request fields that the reply echoes, which are kept until it ends

_STATELESS = "this server keeps nothing between requests"
_STATEFUL = {
    "previous_response_id": "send the whole conversation as `input`",
    "conversation": "send the whole conversation as `input`",
    "prompt": "send the text as `instructions` or `input`",
    "background": "wait for the reply, or stream it",
}
_REPEATED: Json = {  # the request fields that a Response echoes, with their defaults
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def read_response(given: Json) -> Call:
    body = top_fields(given)
    _refuse_state(given, body)
    sampling = _sampling(body)
    text = fields_of("text", body.pop("text", {}))
    format = read_format(body, "text.format", text.pop("format", None), flat=True)
    ignore_the_rest(text, ["format"], "text.")
    _check_include(body.pop("include", []))
    if body.get("top_logprobs") == 0:
        del body["top_logprobs"]
    chat = {
        "messages": _messages(body.pop("instructions", ""), body.pop("input", None)),
        "reasoning_effort": _effort(body.pop("reasoning", {})),
        "chat_template_kwargs": body.pop("chat_template_kwargs", {}),
    }
    return Call(
        model=model_name(body),
        **to_params(sampling),
        stream=switch(body, "stream", False),
        chat=read_chat(chat, read_tools(body, flat=True)),
        format=format,
        include_reasoning=switch(body, "include_reasoning", True),
        repeated=_repeated(given),
        names={"messages": "input", "reasoning_effort": "reasoning.effort"},
        ignored=ignore_the_rest(body, [*SAMPLING, *_REPEATED, *_STATEFUL, "model", "stream"]),
    )


def _refuse_state(given: Json, body: Json) -> None:
    for name, instead in _STATEFUL.items():
        if given.get(name):
            raise checks.bad(name, f"is not supported, since {_STATELESS}: {instead}")
        body.pop(name, None)


def _sampling(body: Json) -> Json:
    sampling = read_one_sampling(body)
    if "max_output_tokens" in body:
        sampling["max_tokens"] = checks.integer("max_output_tokens", body.pop("max_output_tokens"), 0)
    return sampling


def _effort(given: Any) -> str | None:
    reasoning = fields_of("reasoning", given)
    effort = reasoning.pop("effort", None)
    ignore_the_rest(reasoning, ["effort"], "reasoning.")
    return None if effort is None else one_of("reasoning.effort", effort, *EFFORTS)


def _check_include(include: Any) -> None:
    """Refuse logprobs. Other values of `include` concern items that this server never produces."""
    if "message.output_text.logprobs" in checks.items("include", include):
        raise checks.bad("include", "cannot ask for logprobs; /v1/chat/completions has them")


def _repeated(given: Json) -> Json:
    repeated = {name: usual if given.get(name) is None else given[name] for name, usual in _REPEATED.items()}
    for value in checks.mapping("metadata", repeated["metadata"]).values():
        with checks.blaming("metadata"):
            checks.text("each value of metadata", value)
    sizes = {name: len(at_once(checks.shallow(name, value))) for name, value in repeated.items()}
    if (size := sum(sizes.values())) > MAX_REPEATED_BYTES:
        problem = (
            f"brings the fields that a Response repeats to {size} bytes; the limit is {MAX_REPEATED_BYTES}"
        )
        raise checks.bad(max(sizes, key=sizes.__getitem__), problem)
    return repeated


def _messages(instructions: Any, items: Any) -> list[Json]:
    messages = (
        [{"role": "system", "content": instructions}] if checks.text("instructions", instructions) else []
    )
    if isinstance(items, str):
        return [*messages, {"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise checks.bad("input", f"must be a string or a list of items, not {brief(items)}")
    for index, item in enumerate(items):
        message = _message(f"input[{index}]", fields_of(f"input[{index}]", item))
        if message is None:
            continue
        if messages and _continues(messages[-1], message):
            _merge(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _continues(turn: Json, message: Json) -> bool:
    """Whether `message` belongs to the assistant turn before it.

    One assistant turn arrives as several items: its reasoning first, then its text and its tool calls.
    """
    if not turn["role"] == message["role"] == "assistant" or "reasoning" in message:
        return False
    return "content" not in turn or "content" not in message


def _merge(turn: Json, message: Json) -> None:
    if "tool_calls" in message:
        turn.setdefault("tool_calls", []).extend(message["tool_calls"])
    else:
        turn["content"] = message["content"]


def _message(name: str, item: Json) -> Json | None:
    """Convert an input item to a chat message. Return None for an item of a tool that only OpenAI runs."""

    def text(key: str) -> str:
        return checks.text(f"{name}.{key}", item.get(key))

    match item.get("type", "message" if "role" in item or "id" not in item else "item_reference"):
        case "message":
            role = one_of(f"{name}.role", item.get("role"), "system", "developer", "user", "assistant")
            return {"role": role, "content": _text(f"{name}.content", item.get("content"))}
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            return {"role": "assistant", "reasoning": _text(f"{name}.{key}", item.get(key, ""))}
        case "function_call" | "custom_tool_call" as kind:
            if kind == "function_call":
                arguments = parse_arguments(f"{name}.arguments", text("arguments"))
            else:
                arguments = {INPUT: text("input")}
            namespace = text("namespace") if "namespace" in item else None
            function = {"name": full_name(namespace, text("name")), "arguments": arguments}
            call = {"id": text("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            output = _text(f"{name}.output", item.get("output"), from_tool=True)
            return {"role": "tool", "tool_call_id": text("call_id"), "content": output}
        case "item_reference":
            raise checks.bad(name, f"refers to a stored item, but {_STATELESS}: send the item itself")
        case str(kind) if kind.endswith(("_call", "_output", "_tools")):
            return None
        case kind:
            known = "message, reasoning, function_call, custom_tool_call and their outputs"
            raise checks.bad(f"{name}.type", f"is {brief(kind)}; the supported items are {known}")


def _text(name: str, content: Any, from_tool: bool = False) -> str:
    return read_content(
        name, content, ("input_text", "output_text", "reasoning_text", "summary_text", "text"), from_tool
    )
