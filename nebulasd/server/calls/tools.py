"""Reads the tools that a request offers, and which of them the model may or must call."""

import math
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.server.calls.body import Json, fields_of, one_of, switch


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Json | None
    strict: bool
    field: str  # where the client put it


@dataclass(frozen=True)
class Tools:
    shown: list[Json] | None = None  # to the template, in the form of a chat completion
    callable: tuple[Function, ...] = ()
    required: bool = False
    restricted: bool = False  # `tool_choice` has named the functions
    max_calls: float = 0  # in one reply

    @property
    def held(self) -> bool:
        """Whether calls are held to a grammar."""
        return self.required or self.restricted or any(function.strict for function in self.callable)


def read_tools(body: Json, flat: bool = False) -> Tools:
    """In a request for a Response the objects are `flat`: what a chat nests under their type is in them."""
    given = checks.items("tools", body.pop("tools", []))
    described = [_function_of(f"tools[{place}]", tool, flat) for place, tool in enumerate(given)]
    functions = [_function(*each) for each in described]
    choice = body.pop("tool_choice", "auto")
    mode, chosen = _choice(choice, {function.name for function in functions}, flat)
    parallel = switch(body, "parallel_tool_calls", True)
    if mode == "required" and not functions:
        raise checks.bad("tool_choice", 'is "required", but there are no tools')
    if mode == "none" or not functions:
        return Tools()
    if flat:
        given = [{"type": "function", "function": _without_type(function)} for _, function in described]
    return Tools(
        shown=given,
        callable=tuple(function for function in functions if not chosen or function.name in chosen),
        required=mode != "auto",
        restricted=bool(chosen),
        max_calls=math.inf if parallel and mode != "named" else 1,
    )


def _function_of(name: str, tool: Any, flat: bool) -> tuple[str, Json]:
    """The path and the fields of the function that a tool, or a choice of one, describes."""
    fields = fields_of(name, tool)
    if fields.get("type") != "function":
        raise checks.bad(f"{name}.type", f'must be "function", not {brief(fields.get("type"))}')
    if not flat:
        name = f"{name}.function"
        fields = fields_of(name, fields.get("function"))
    checks.text(f"{name}.name", fields.get("name"))
    return name, fields


def _function(path: str, fields: Json) -> Function:
    parameters = fields.get("parameters")
    return Function(
        name=fields["name"],
        parameters=None if parameters is None else checks.mapping(f"{path}.parameters", parameters),
        strict=checks.boolean(f"{path}.strict", fields.get("strict", False)),
        field=path,
    )


def _without_type(function: Json) -> Json:
    return {key: value for key, value in function.items() if key != "type"}


def _choice(choice: Any, offered: set[str], flat: bool) -> tuple[str, set[str]]:
    """`auto`, `none`, `required` or `named`, and the only functions that may be called, if it lists any."""
    if not isinstance(choice, dict):
        return one_of("tool_choice", choice, "auto", "none", "required"), set()
    if choice.get("type") != "allowed_tools":
        return "named", {_chosen("tool_choice", choice, offered, flat)}
    name = "tool_choice" if flat else "tool_choice.allowed_tools"
    allowed = fields_of(name, choice if flat else choice.get("allowed_tools"))
    if not (tools := checks.items(f"{name}.tools", allowed.get("tools"))):
        raise checks.bad(f"{name}.tools", "is empty")
    chosen = {_chosen(f"{name}.tools[{place}]", tool, offered, flat) for place, tool in enumerate(tools)}
    return one_of(f"{name}.mode", allowed.get("mode"), "auto", "required"), chosen


def _chosen(name: str, tool: Any, offered: set[str], flat: bool) -> str:
    path, function = _function_of(name, tool, flat)
    if function["name"] not in offered:
        raise checks.bad(f"{path}.name", f"is {brief(function['name'])}, which is not among the tools")
    return function["name"]
