"""Chat messages in OpenAI's form, checked and put as chat templates expect them."""

import json
from contextlib import suppress
from reprlib import repr as brief
from typing import Any

from nebulasd import checks

ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(messages: Any) -> list[dict[str, Any]]:
    if not checks.items("messages", messages):
        raise ValueError("messages is empty")
    return [_message(f"messages[{place}]", message) for place, message in enumerate(messages)]


def _message(name: str, given: Any) -> dict[str, Any]:
    message = {key: value for key, value in checks.mapping(name, given).items() if value is not None}
    role = message.get("role")
    if role not in ROLES:
        raise ValueError(f"{name}.role must be one of {', '.join(ROLES)}, not {brief(role)}")
    if role == "developer":
        message["role"] = "system"
    message["content"] = _content(
        f"{name}.content", message.get("content", "" if role == "assistant" else None)
    )
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if "tool_calls" in message:
        calls = checks.items(f"{name}.tool_calls", message["tool_calls"])
        message["tool_calls"] = [
            _call(f"{name}.tool_calls[{place}]", call) for place, call in enumerate(calls)
        ]
    return message


def _content(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return checks.text(name, content)
    texts = []
    for place, part in enumerate(content):
        if (kind := checks.mapping(f"{name}[{place}]", part).get("type")) != "text":
            raise ValueError(f"{name}[{place}].type is {brief(kind)}; only text is supported")
        texts.append(checks.text(f"{name}[{place}].text", part.get("text")))
    return "\n".join(texts)


def _call(name: str, call: Any) -> dict[str, Any]:
    function = dict(checks.mapping(f"{name}.function", checks.mapping(name, call).get("function")))
    # OpenAI sends the arguments as JSON text; templates serialise them themselves.
    if isinstance(function.get("arguments"), str):
        with suppress(ValueError):
            function["arguments"] = json.loads(function["arguments"])
    return {**call, "function": function}
