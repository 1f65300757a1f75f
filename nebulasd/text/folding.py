"""Rewrites of a conversation, for a template that would refuse it or leave a part of it out."""

import json
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any

from nebulasd.text.call_formats import CallFormat, Message

TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply with its name and arguments as JSON, in this form:
{example}
Its result comes back between <tool_response> tags. Once you have what you need, answer in plain words."""


def with_tools_described(messages: list[Message], tools: list[Any], form: CallFormat) -> list[Message]:
    """Describe the tools in the system prompt, for a template that does not show them."""
    from transformers.utils.chat_template_utils import get_json_schema

    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    example = {"name": "the function's name", "arguments": {"an argument": "its value"}}
    text = TOOLS_PROMPT.format(
        tools="\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas),
        example=form.spelled([{"function": example}]),
    )
    description = {"role": "system", "content": text}
    if messages[0]["role"] == "system":
        return results_as_user([_merged([messages[0], description]), *messages[1:]])
    return results_as_user([description, *messages])


def later_systems_as_user(messages: list[Message]) -> list[Message]:
    """Merge the leading system messages, and turn each later one into user text.

    A later message keeps its place, so that the cached prefix before it stays valid.
    """
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = _as_user(messages[len(leading) :], "system")
    return [_merged(leading), *rest] if leading else rest


def system_as_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, "system")


def results_as_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, "tool", "<tool_response>\n{}\n</tool_response>".format)


def calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    rewritten = [dict(message) for message in messages]
    for message in rewritten:
        if calls := message.pop("tool_calls", None):
            message["content"] = "\n".join(filter(None, [message["content"], form.spelled(calls)]))
    return rewritten


def alternating(messages: list[Message]) -> list[Message]:
    """Merge messages so that user and assistant alternate, user first. A tool's result counts as user."""
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        previous = turns[-1]["role"] if turns else "system"
        if role == "assistant" and previous == "system":
            turns.append({"role": "user", "content": ""})
        if role == "user" and previous == "tool":
            turns[-1] = _merged([turns[-1], *run])
        else:
            turns += run if role == "tool" else [_merged(run)]
    return turns


def _as_user(messages: list[Message], role: str, wrap: Callable[[str], str] = str) -> list[Message]:
    """Merge each message of `role` into the user's turns beside it, or else make it a user's turn."""
    turns: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in (role, "user")):
        run = list(group)
        if any(message["role"] == role for message in run):
            parts = [{"content": wrap(each["content"])} if each["role"] == role else each for each in run]
            run = [_merged(parts) | {"role": "user"}]
        turns += run
    return turns


def _merged(messages: list[Message]) -> Message:
    """Merge messages into one, which has the role of the first."""
    merged = {key: value for message in reversed(messages) for key, value in message.items()}
    for key in merged.keys() & {"content", "reasoning_content"}:
        merged[key] = "\n\n".join(str(message[key]) for message in messages if message.get(key))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for message in messages for call in message.get("tool_calls", ())]
    return merged
