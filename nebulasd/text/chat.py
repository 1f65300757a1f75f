"""Chat messages in OpenAI's form, checked and put as chat templates expect them."""

import math
import re
from reprlib import repr as brief
from typing import Any

from nebulasd import checks

ROLES = ("system", "developer", "user", "assistant", "tool")
# Beside `content`, these are meant for the model. Any other field that a template ignores is a client's note.
MEDIA = ("images", "image", "image_url", "audio", "audios", "video", "videos", "files", "attachments")
_FOR_THE_TEMPLATE = ("function_call", "tools", "documents", "prefix", "partial")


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
    message["content"] = read_content(
        f"{name}.content", message.get("content", message.get("refusal", "") if role == "assistant" else None)
    )
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if calls := checks.items(f"{name}.tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = [
            _call(f"{name}.tool_calls[{place}]", call) for place, call in enumerate(calls)
        ]
    return message


def check_fields(messages: list[dict[str, Any]], template: str, model: str) -> None:
    """Refuses what the template would leave out without a word."""
    unused = [key for key in _FOR_THE_TEMPLATE if not re.search(rf"""(\.|\[['"]){key}\b""", template)]
    if "tool" not in template:
        unused.append("tool_calls")
    for place, message in enumerate(messages):
        for key in filter(message.get, unused):
            raise checks.bad(f"messages[{place}].{key}", f"is not used by the chat template of {model}")


def check_roles(messages: list[dict[str, Any]], text: str, template: str, model: str) -> None:
    """Some templates skip a role that they do not know. `text` is what this one made."""
    unnamed = {role for role in ("system", "tool") if not re.search(f"""['"]{role}['"]""", template)}
    for place, message in enumerate(messages):
        if (role := message["role"]) in unnamed:
            if message["content"].strip() not in text:
                problem = f"is {role!r}, which the chat template of {model} leaves out"
                raise checks.bad(f"messages[{place}].role", problem)
            unnamed.remove(role)


def read_content(name: str, content: Any, kinds: tuple[str, ...] = ("text",)) -> str:
    """Text, or a list of parts whose types are among `kinds`."""
    if not isinstance(content, list):
        return checks.text(name, content)
    texts = []
    for place, part in enumerate(content):
        if (kind := checks.mapping(f"{name}[{place}]", part).get("type")) not in kinds:
            raise checks.bad(f"{name}[{place}].type", f"is {brief(kind)}; only text is supported")
        texts.append(checks.text(f"{name}[{place}].text", part.get("text")))
    return "\n".join(texts)


def _call(name: str, call: Any) -> dict[str, Any]:
    function = dict(checks.mapping(f"{name}.function", checks.mapping(name, call).get("function")))
    function["arguments"] = parse_arguments(f"{name}.function.arguments", function.get("arguments"))
    return {**call, "function": function}


def parse_arguments(name: str, given: Any) -> Any:
    """OpenAI sends the arguments as JSON text, but templates serialise them themselves."""
    try:
        arguments = checks.json_text(name, given.strip() or "null") if isinstance(given, str) else given
    except checks.TooDeep:
        raise
    except ValueError:
        return given  # a model's own broken JSON is shown to it as it was
    return {} if arguments is None else arguments
