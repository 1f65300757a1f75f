"""Reads the tools that a request offers, and which of them the model may or must call.

The model sees only functions. A tool in a namespace gets a longer name, and a custom tool becomes a function
of one string. A tool that the API's provider would run, such as a web search, is left out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.server.calls.body import Json, fields_of, one_of, switch

INPUT = "input"  # the one argument of a custom tool
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {INPUT: {"type": "string"}},
    "required": [INPUT],
    "additionalProperties": False,
}
_KINDS = ("function", "custom", "namespace")


@dataclass(frozen=True, kw_only=True)
class Function:
    name: str  # as the model sees it
    parameters: Json | None
    strict: bool
    field: str  # the function's path in the request, for error messages
    offered_name: str  # as the client gave it, without the namespace
    namespace: str | None = None
    is_custom: bool = False


@dataclass(frozen=True)
class Tools:
    shown: list[Json] | None = None  # what the chat template gets, in the chat completions format
    callable: tuple[Function, ...] = ()
    required: bool = False
    restricted: bool = False  # `tool_choice` has named the functions
    max_calls: float = 0  # in one reply

    @property
    def needs_grammar(self) -> bool:
        """Whether `tool_choice` or a `strict` tool requires constrained decoding."""
        return self.required or self.restricted or any(function.strict for function in self.callable)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name.removeprefix('__')}" if namespace else name


def read_tools(body: Json, flat: bool = False) -> Tools:
    """Pop and parse `tools`, `tool_choice` and `parallel_tool_calls`.

    With `flat`, as in Responses, a tool's fields are beside its `type`, not nested under `function`.
    """
    offered = list(_functions("tools", body.pop("tools", []), flat))
    functions = [function for function, _ in offered]
    mode, chosen = _choice(body.pop("tool_choice", "auto"), {function.name for function in functions}, flat)
    parallel = switch(body, "parallel_tool_calls", True)
    if mode == "required" and not functions:
        raise checks.bad("tool_choice", 'is "required", but there are no tools')
    if mode == "none" or not functions:
        return Tools()
    _check_names(functions)
    return Tools(
        shown=[shown for _, shown in offered],
        callable=tuple(function for function in functions if not chosen or function.name in chosen),
        required=mode != "auto",
        restricted=bool(chosen),
        max_calls=math.inf if parallel and mode != "named" else 1,
    )


def _functions(
    path: str, tools: Any, flat: bool, namespace: Json | None = None
) -> Iterator[tuple[Function, Json]]:
    """Yield each offered function, with the definition that the chat template gets for it."""
    for index, tool in enumerate(checks.items(path, tools)):
        kind, field, fields = _described(f"{path}[{index}]", tool, flat)
        if kind == "namespace" and namespace is None:
            yield from _functions(f"{field}.tools", fields.get("tools"), flat, fields)
        elif kind in _KINDS:
            one_of(f"{field}.type", kind, "function", "custom")
            function = _function(field, fields, kind == "custom", namespace and namespace["name"])
            as_given = not flat and kind == "function" and not namespace
            yield function, tool if as_given else {"type": "function", "function": _shown(function, fields)}


def _described(path: str, tool: Any, flat: bool) -> tuple[str, str, Json]:
    """Return the (type, path in the request, fields) of a tool, or of a `tool_choice` that names one."""
    fields = fields_of(path, tool)
    kind = fields.get("type")
    if kind not in _KINDS:
        is_misspelled = (
            not isinstance(kind, str)
            or "function" in fields
            or get_close_matches(kind.lower(), _KINDS, 1, 0.8)
        )
        if is_misspelled:
            raise checks.bad(f"{path}.type", f'must be "function", not {brief(kind)}')
        return str(kind), path, fields
    if not flat and kind != "namespace":
        path = f"{path}.{kind}"
        fields = fields_of(path, fields.get(kind))
    checks.text(f"{path}.name", fields.get("name"))
    return kind, path, fields


def _function(path: str, fields: Json, is_custom: bool, namespace: Any) -> Function:
    parameters = _CUSTOM_PARAMETERS if is_custom else fields.get("parameters")
    return Function(
        name=full_name(namespace, fields["name"]),
        parameters=None if parameters is None else checks.mapping(f"{path}.parameters", parameters),
        strict=checks.boolean(f"{path}.strict", fields.get("strict", False)),
        field=path,
        offered_name=fields["name"],
        namespace=namespace,
        is_custom=is_custom,
    )


def _shown(function: Function, fields: Json) -> Json:
    if not function.is_custom:
        return {key: value for key, value in fields.items() if key != "type"} | {"name": function.name}
    lines = [fields.get("description"), f"Put all of the text in the `{INPUT}` argument."]
    form = fields_of(f"{function.field}.format", fields.get("format", {}))
    grammar = fields_of(f"{function.field}.format.grammar", form.get("grammar", form))
    if "definition" in grammar:
        lines.append(f"It must follow this {grammar.get('syntax')} grammar:\n{grammar['definition']}")
    description = "\n".join(str(line) for line in lines if line)
    return {"name": function.name, "description": description, "parameters": function.parameters}


def _check_names(functions: list[Function]) -> None:
    """Refuse different tools that the model would see under one name, since a call would be ambiguous."""
    first: dict[str, Function] = {}
    for function in functions:
        other = first.setdefault(function.name, function)
        if (other.namespace, other.is_custom) != (function.namespace, function.is_custom):
            raise checks.bad(f"{function.field}.name", f"cannot be told apart from {other.field}.name")


def _choice(choice: Any, offered: set[str], flat: bool) -> tuple[str, set[str]]:
    """Parse `tool_choice` into a mode (`auto`, `none`, `required` or `named`) and a set of function names.

    Only those functions may be called. The set is empty if any may be.
    """
    if not isinstance(choice, dict):
        return one_of("tool_choice", choice, "auto", "none", "required"), set()
    if choice.get("type") != "allowed_tools":
        return "named", {_chosen("tool_choice", choice, offered, flat)}
    name = "tool_choice" if flat else "tool_choice.allowed_tools"
    allowed = fields_of(name, choice if flat else choice.get("allowed_tools"))
    if not (tools := checks.items(f"{name}.tools", allowed.get("tools"))):
        raise checks.bad(f"{name}.tools", "is empty")
    chosen = {_chosen(f"{name}.tools[{index}]", tool, offered, flat) for index, tool in enumerate(tools)}
    return one_of(f"{name}.mode", allowed.get("mode"), "auto", "required"), chosen


def _chosen(path: str, tool: Any, offered: set[str], flat: bool) -> str:
    kind, field, fields = _described(path, tool, flat)
    one_of(f"{path}.type", kind, "function", "custom")
    name = full_name(checks.text(f"{field}.namespace", fields.get("namespace", "")), fields["name"])
    if name not in offered:
        raise checks.bad(f"{field}.name", f"is {brief(name)}, which is not among the tools")
    return name
