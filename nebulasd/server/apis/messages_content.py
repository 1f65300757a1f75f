"""Converts the `system` and `messages` of an Anthropic request to chat messages."""

from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.server.calls.body import Json, fields_of, one_of
from nebulasd.text.chat import placeholder, read_content

_TEXT_BLOCKS = ("text", "document", "search_result", "tool_reference")


def read_turns(system: Any, messages: Any) -> list[Json]:
    text = read_content("system", system)
    turns = [{"role": "system", "content": text}] if text else []
    for index, message in enumerate(checks.items("messages", messages)):
        turns += _turns(f"messages[{index}]", message)
    return turns


def _turns(name: str, given: Any) -> list[Json]:
    """Convert one message to chat turns. Each tool result in it becomes a `tool` turn before its text."""
    message = fields_of(name, given)
    role = one_of(f"{name}.role", message.get("role"), "user", "assistant", "system")
    content = message.get("content")
    if not isinstance(content, list):
        return [{"role": role, "content": checks.text(f"{name}.content", content)}]
    texts, thoughts, calls, results = [], [], [], []
    for index, block in enumerate(content):
        path = f"{name}.content[{index}]"
        kind = checks.text(f"{path}.type", checks.mapping(path, block).get("type"))
        if kind == "tool_result" and role != "assistant":
            results.append(_result(path, block))
        elif kind == "tool_use" and role == "assistant":
            calls.append(_call(path, block))
        elif kind == "thinking" and role == "assistant":
            thoughts.append(checks.text(f"{path}.thinking", block.get("thinking")))
        elif not _is_provider_only(kind):
            texts.append(_text(path, block, from_tool=bool(results)))  # a tool's file may follow its result
    turn: Json = {"role": role, "content": "\n".join(texts)}
    if thoughts:
        turn["reasoning"] = "\n".join(thoughts)
    if calls:
        turn["tool_calls"] = calls
    return results if results and not texts else [*results, turn]


def _is_provider_only(kind: str) -> bool:
    """Whether a block is redacted reasoning, or the call or result of a tool that only Anthropic runs."""
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))


def _call(path: str, block: Json) -> Json:
    name = checks.text(f"{path}.name", block.get("name"))
    function = {"name": name, "arguments": checks.mapping(f"{path}.input", block.get("input"))}
    return {"id": checks.text(f"{path}.id", block.get("id")), "type": "function", "function": function}


def _result(path: str, block: Json) -> Json:
    text = _joined(f"{path}.content", block.get("content") or "", from_tool=True)
    id = checks.text(f"{path}.tool_use_id", block.get("tool_use_id"))
    return {
        "role": "tool",
        "tool_call_id": id,
        "content": f"Error: {text}" if block.get("is_error") else text,
    }


def _joined(path: str, content: Any, from_tool: bool) -> str:
    if not isinstance(content, list):
        return checks.text(path, content)
    return "\n".join(_text(f"{path}[{index}]", block, from_tool) for index, block in enumerate(content))


def _text(path: str, block: Any, from_tool: bool) -> str:
    """Return a content block as text.

    An unsupported block gets a 400, unless a tool returned it. Then it becomes a placeholder: it stays in the
    conversation's history, so refusing it would fail every later request too.
    """
    kind = checks.text(f"{path}.type", checks.mapping(path, block).get("type"))
    if kind == "text":
        return checks.text(f"{path}.text", block.get("text"))
    if kind == "tool_reference":
        return f"The tool {checks.text(f'{path}.tool_name', block.get('tool_name'))} can now be called."
    if kind == "search_result":
        return _titled(path, block, "source", _joined(f"{path}.content", block.get("content"), from_tool))
    if kind == "document":
        source = checks.mapping(f"{path}.source", block.get("source"))
        if source.get("type") in ("text", "content"):
            key = "data" if source["type"] == "text" else "content"
            return _titled(
                path, block, "context", _joined(f"{path}.source.{key}", source.get(key), from_tool)
            )
    if from_tool:
        return placeholder(kind)
    if kind == "document":
        raise checks.bad(f"{path}.source.type", "must be text or content; this model reads only text")
    raise checks.bad(f"{path}.type", f"is {brief(kind)}; here only {', '.join(_TEXT_BLOCKS)} are supported")


def _titled(path: str, block: Json, note: str, text: str) -> str:
    heading = [checks.text(f"{path}.{key}", block[key]) for key in ("title", note) if block.get(key)]
    return "\n".join([*heading, text])
