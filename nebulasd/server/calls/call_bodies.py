"""Parses the text after a tool call's opening marker: JSON, Qwen3-Coder's XML or Mistral's `NAME[ARGS]`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nebulasd import checks
from nebulasd.server.calls.body import Json
from nebulasd.structured.schemas import resolve
from nebulasd.text.call_formats import XML

Called = tuple[str, str]  # a function's name, and its arguments in JSON
Schemas = Mapping[str, Json | None]  # each offered function's parameter schema, by name

_NAMED = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_FUNCTION = re.compile(r"(?s)\s*<function=([^>\n]+)>(.*?)</function>(?=\s*(?:<function=|\Z))")
_PARAMETER = re.compile(r"(?s)\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))")
_NEXT = re.compile(r'\s*[;,]?\s*(?=\{\s*"(?:name|type)")')
_PYTHONS = {"True": True, "False": False, "None": None}  # Python literals, as Jinja templates print them


def read_calls(body: str, schemas: Schemas) -> tuple[list[Called], str] | None:
    """Return the tool calls and the text after them, or None if a client could not parse and resend one."""
    try:
        calls, end = _xml(body, schemas) if body.lstrip().startswith(XML) else _json(body)
        return [_called(checks.shallow("the call", call)) for call in calls], body[end:]
    except (ValueError, RecursionError):
        return None


def _json(body: str) -> tuple[list[Any], int]:
    decode = json.JSONDecoder().raw_decode
    if named := _NAMED.match(body):
        arguments, end = decode(body, named.end())
        return [{"name": named[1], "arguments": arguments}], end
    value, end = decode(body, len(body) - len(body.lstrip()))
    calls = value if isinstance(value, list) else [value]
    while gap := _NEXT.match(body, end):
        value, end = decode(body, gap.end())
        calls.append(value)
    return calls, end


def _xml(body: str, schemas: Schemas) -> tuple[list[Any], int]:
    calls = []
    for name, inside in _each(_FUNCTION, body):
        root = schemas.get(name) or {}
        properties = root["properties"] if isinstance(root.get("properties"), dict) else {}
        arguments = {
            key: _typed(text, _types(properties.get(key), root)) for key, text in _each(_PARAMETER, inside)
        }
        calls.append({"name": name, "arguments": arguments})
    return calls, len(body)


def _each(element: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """Return the (name, content) of each XML element. Raise if the text holds anything else."""
    found, at, text = [], 0, text.rstrip()
    while at < len(text):
        if not (match := element.match(text, at)):
            raise ValueError("an element is not closed")
        found.append((match[1].strip(), match[2]))
        at = match.end()
    return found


def _types(schema: Any, root: Json, depth: int = 4) -> set[str]:
    """Return the JSON types that a schema names. XML has only text, so they decide if `12` is a number."""
    if not isinstance(schema, dict) or not depth:
        return set()

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := schema.get(key, []), list) else [value]

    types = set(map(str, listed("type")))
    types |= {"string" for value in listed("enum") + listed("const") if isinstance(value, str)}
    inner = listed("anyOf") + listed("oneOf") + listed("allOf")
    if "$ref" in schema:
        inner.append(resolve(root, schema))
    return types.union(*(_types(each, root, depth - 1) for each in inner[:16]))


def _typed(text: str, types: set[str]) -> Any:
    """Parse an XML parameter as JSON. Keep the text if that fails, or if the schema wants a string."""
    try:
        value = _PYTHONS[text.strip()] if text.strip() in _PYTHONS else checks.json_text("it", text)
    except ValueError:
        return text
    kinds = {bool: "boolean", int: "integer number", float: "number", list: "array", dict: "object"}
    fits = not types.isdisjoint(kinds.get(type(value), "null" if value is None else "").split())
    return value if fits or "string" not in types else text


def _called(call: Any) -> Called:
    arguments = checks.mapping("the call", call).get("arguments", call.get("parameters"))
    if arguments in (None, ""):
        arguments = {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return checks.text("name", call.get("name")), checks.text("arguments", arguments)
