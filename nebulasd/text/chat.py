"""Validates chat messages in OpenAI's form, and converts them to what chat templates expect."""

import math
from reprlib import repr as brief
from typing import Any

from nebulasd import checks

ROLES = ("system", "developer", "user", "assistant", "tool")
MEDIA = ("images", "image", "image_url", "audio", "audios", "video", "videos", "files", "attachments")


def read_messages(messages: Any, most: float = math.inf) -> list[dict[str, Any]]:
    if not checks.items("messages", messages, most):
        raise checks.bad("messages", "is empty")
    return [_message(f"messages[{place}]", message) for place, message in enumerate(messages)]


def _message(name: str, given: Any) -> dict[str, Any]:
    fields = checks.shallow(name, checks.mapping(name, given))
    message = {key: value for key, value in fields.items() if value is not None}
    role = message.get("role")
    if role not in ROLES:
        raise checks.bad(f"{name}.role", f"must be one of {', '.join(ROLES)}, not {brief(role)}")
    for key in MEDIA:
        if message.get(key):
            raise checks.bad(f"{name}.{key}", "is not supported; only text is")
    if role == "developer":
        message["role"] = "system"
    content = message.get("content", message.get("refusal", "") if role == "assistant" else None)
    message["content"] = read_content(f"{name}.content", content, from_tool=role == "tool")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if calls := checks.items(f"{name}.tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = [
            _call(f"{name}.tool_calls[{place}]", call) for place, call in enumerate(calls)
        ]
    return message


def read_content(name: str, content: Any, kinds: tuple[str, ...] = ("text",), from_tool: bool = False) -> str:
    """Return the text of a message's content: a string, or a list of parts with types in `kinds`.

    In a tool's result, a part of any other type becomes a placeholder. The result stays in an agent's
    history, so refusing it would end the conversation.
    """
    if not isinstance(content, list):
        return checks.text(name, content)
    texts = []
    for place, part in enumerate(content):
        kind = checks.mapping(f"{name}[{place}]", part).get("type")
        if kind in kinds:
            texts.append(checks.text(f"{name}[{place}].text", part.get("text")))
        elif from_tool and isinstance(kind, str):
            texts.append(placeholder(kind))
        else:
            raise checks.bad(f"{name}[{place}].type", f"is {brief(kind)}; only text is supported")
    return "\n".join(texts)


def placeholder(kind: str) -> str:
    noun = kind.removeprefix("input_").removesuffix("_url")
    return f"[{noun[:40]} not shown: this model reads only text]"


def _call(name: str, call: Any) -> dict[str, Any]:
    if checks.mapping(name, call).get("type") == "custom":  # the model saw it as a function of one string
        custom = checks.mapping(f"{name}.custom", call.get("custom"))
        arguments = {"input": checks.text(f"{name}.custom.input", custom.get("input"))}
        function = {"name": custom.get("name"), "arguments": arguments}
        return {"id": call.get("id"), "type": "function", "function": function}
    function = dict(checks.mapping(f"{name}.function", call.get("function")))
    function["arguments"] = parse_arguments(f"{name}.function.arguments", function.get("arguments"))
    return {**call, "function": function}


def parse_arguments(name: str, given: Any) -> Any:
    """Parse a call's arguments. OpenAI sends them as JSON text, but templates serialise them again."""
    try:
        arguments = checks.json_text(name, given.strip() or "null") if isinstance(given, str) else given
    except checks.TooDeep:
        raise
    except ValueError:
        return given  # a model's own broken JSON is shown to it as it was
    return {} if arguments is None else arguments
