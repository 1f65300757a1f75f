"""A user's constraint on the output, and its translation into a grammar in llguidance's Lark."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from reprlib import repr as brief
from typing import Any, Self

from nebulasd import checks, vllm_names
from nebulasd.text.tokenizer import ChatPrompt, Tokenizer

FIELD = "structured_outputs"
MAX_GRAMMAR_CHARS = 2**18
# The layout of `json.dumps`. With fixed white space, a model cannot loop on spaces, and jump-forward can
# force whole keys.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint on a request's output. Set exactly one field."""

    json: dict[str, Any] | str | None = None  # a JSON Schema, or its text
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        vllm_names.refuse_sampling_keywords(keywords)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        with checks.blaming(FIELD):
            if self.json_object is not None:
                checks.boolean(f"{FIELD}.json_object", self.json_object)
            given = [name for name, value in vars(self).items() if value is not None and value is not False]
            if len(given) != 1:
                found = " and ".join(given) or "none"
                raise checks.bad(FIELD, f"needs exactly one of {', '.join(KINDS)}, but has {found}")
            self.source()

    def source(self) -> tuple[str, str]:
        """Return (kind, text), where kind is `regex`, `lark`, or `grammar` for either Lark or GBNF."""
        if self.regex is not None:
            return "regex", _sized(f"{FIELD}.regex", self.regex)
        if self.grammar is not None:
            return "grammar", _sized(f"{FIELD}.grammar", self.grammar)
        if self.choice is not None:
            return "lark", f"start: CHOICE\nCHOICE: {_alternatives(f'{FIELD}.choice', self.choice)}"
        schema = {"type": "object"} if self.json_object else self.json
        return "lark", f"start: {json_rule(f'{FIELD}.json', schema)}"


KINDS = [spec.name for spec in fields(StructuredOutputsParams)]


def read_structured(value: Any) -> StructuredOutputsParams:
    if isinstance(value, StructuredOutputsParams):
        return value
    given = {key: each for key, each in checks.mapping(FIELD, value).items() if each is not None}
    if unknown := [key for key in given if key not in KINDS]:
        raise checks.bad(FIELD, f"has no field {brief(unknown[0])}; it takes one of {', '.join(KINDS)}")
    return StructuredOutputsParams(**given)


def json_rule(name: str, schema: Any) -> str:
    """Return the body of a Lark rule for JSON that fits `schema`. Errors call the schema `name`.

    The schema's keywords are checked when the whole grammar is compiled. A `$ref` must point inside the
    schema.
    """
    if isinstance(schema, str):
        schema = checks.json_text(name, _sized(name, schema))
    schema = checks.mapping(name, {} if schema is True else schema)
    layout = LAYOUT | checks.mapping(f"{name}.x-guidance", schema.get("x-guidance", {}))
    try:
        text = json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise checks.bad(name, f"is not JSON: {error}") from None
    return f"%json {_sized(name, text)}"


def mark_rule(tokenizer: Tokenizer, mark: str) -> str:
    """Return Lark for a mark such as `</think>`: its token if it has one, and otherwise its text."""
    return next((f"<[{id}]>" for id, text in tokenizer.marks.items() if text == mark), json.dumps(mark))


def thinking_rules(tokenizer: Tokenizer, prompt: ChatPrompt | None) -> str | None:
    """Return Lark that lets a model reason before `@answer`, or None if the prompt allows no reasoning."""
    if prompt is None:
        return None
    format = tokenizer.reasoning_format
    opening, closing = (
        f"({' | '.join(mark_rule(tokenizer, mark) for mark in marks)})"
        for marks in (format.openings, format.closings)
    )
    has_token = format.closings[0] in tokenizer.marks.values()
    # TEXT cannot match a mark's token. If the mark is plain text, `[lazy]` stops at its first appearance.
    thought = f"thought{'' if has_token else '[lazy]'}: TEXT {closing}\nTEXT: /(?s:.*)/"
    if prompt.thinking:
        return f"start: thought /\\n{{0,2}}/ @answer\n{thought}"
    reasons = has_token or format.closings[0] in tokenizer.template.source
    ending = b"".join(map(tokenizer.token_bytes, prompt[-32:])).rstrip()
    if not reasons or any(ending.endswith(mark.encode()) for mark in format.closings):
        return None
    return f"start: ({opening} thought /\\n{{0,2}}/)? @answer\n{thought}"


def _alternatives(name: str, choices: Any) -> str:
    if not checks.items(name, choices, MAX_GRAMMAR_CHARS):
        raise checks.bad(name, "is empty")
    spelled = [json.dumps(checks.text(f"each of {name}", each), ensure_ascii=False) for each in choices]
    return _sized(name, " | ".join(spelled).replace("\x7f", r"\u007f"))


def _sized(name: str, text: Any) -> str:
    if isinstance(text, str) and len(text) > MAX_GRAMMAR_CHARS:
        raise checks.bad(name, f"has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARS}")
    return checks.text(name, text)
