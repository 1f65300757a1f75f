"""Builds the llguidance Lark grammar for a reply that may call tools. `parsing.py` parses such replies."""

import json
from collections.abc import Sequence

from nebulasd import checks
from nebulasd.server.calls.formats import Format
from nebulasd.server.calls.tools import Function, Tools
from nebulasd.structured.params import json_rule, mark_rule, read_structured
from nebulasd.text.tokenizer import Tokenizer

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def call_grammar(tokenizer: Tokenizer, tools: Tools, format: Format | None) -> str:
    """Return the grammar. It allows one call or a list between the markers, since models differ in that."""
    form = tokenizer.call_format
    several = tools.max_calls > 1
    closing = f"SPACE? {mark_rule(tokenizer, form.closing)}" if form.closing else ""
    listed = 'call ("," SPACE? call)*' if several else "call"
    if not tools.required and not format:
        listed = f"({listed})?"  # an empty list is how some models say that they need no tool
    return "\n".join(
        [
            *_start(tokenizer, tools, format),
            f"calls: SPACE? (call | list) {closing}",
            f'list: "[" SPACE? {listed} SPACE? "]"',
            r"SPACE: /[ \n]/",
            *_calls(tools.callable, form.key),
        ]
    )


def _start(tokenizer: Tokenizer, tools: Tools, format: Format | None) -> list[str]:
    form = tokenizer.call_format
    several = tools.max_calls > 1
    mark = mark_rule(tokenizer, form.opening)
    only_calls = f"{mark} calls (SPACE? {mark} calls)*" if several else f"{mark} calls"
    if form.usually_bare:
        only_calls = f"{mark}? call"
    if tools.required:
        return [f"start: {only_calls}"]
    if format:
        return [f"start: answer | {only_calls}", f"answer: {_answer(format)}"]
    if form.usually_bare:
        letters = ["ANY: /(?s:.*)/", f"MARK: {json.dumps(form.opening)}"]
        return [f"start: {only_calls} | TEXT?", r"TEXT: /\s*[^\s{](?s:.*)/ & ~(ANY MARK ANY)", *letters]
    # TEXT never matches a marker that has its own token. It can match one that is spelled with ordinary
    # tokens, so there the rule is lazy: the text ends at the marker's first appearance.
    rule = "opening[lazy]" if form.opening in tokenizer.spelled_marks else "opening"
    opening = f"{rule}: TEXT {mark}"
    start = "start: (opening calls)* TEXT" if several else "start: opening calls | TEXT"
    return [start, opening, "TEXT: /(?s:.*)/"]


def _answer(format: Format) -> str:
    outputs = read_structured(format.outputs)
    if outputs.json is None and not outputs.json_object:
        raise checks.bad(format.field, 'can only be json or json_object, unless tool_choice is "none"')
    return json_rule(format.field, _ANY_OBJECT if outputs.json_object else outputs.json)


def _calls(functions: Sequence[Function], key: str) -> list[str]:
    rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}"]
    for index, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{key}": '
        arguments = f"arguments_{index}" if function.strict else "any_arguments"
        rules.append(f'call_{index}: {json.dumps(head, ensure_ascii=False)} {arguments} "}}"')
        if function.strict:
            rules.append(f"{arguments}: {_arguments(function)}")
    return [*rules, f"any_arguments: {json_rule('tools', _ANY_OBJECT)}"]


def _arguments(function: Function) -> str:
    name = f"{function.field}.parameters"
    schema = _ANY_OBJECT | (function.parameters or _NO_ARGUMENTS)
    if schema["type"] != "object":
        raise checks.bad(f"{name}.type", 'must be "object"')
    return json_rule(name, schema)
