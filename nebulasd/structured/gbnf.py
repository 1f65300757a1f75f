"""Translates llama.cpp's GBNF into llguidance's Lark.

GBNF has no lexer, and Lark's lexer never backtracks: `[^\\n]+` would swallow the "." that should end it. So a
grammar without recursion becomes one lexeme, and in a recursive grammar each character is a lexeme.
"""

import graphlib
import re

_TOKEN = re.compile(
    r"""\s+ | \#.*
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*)"
    | \[(?P<negated>\^?)(?P<set>(?:[^\]\\]|\\.)*)\]
    | (?P<sign>[()|*+?.] | \{\s*\d+\s*(?:,\s*\d*\s*)?\})""",
    re.VERBOSE,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|(?s:.)"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(text: str) -> bool:
    return not re.search(r"(?m)^\s*(%llguidance\b|[?!]?start\s*(\[.*\])?(\.\d+)?\s*:(?!:=))", text)


def to_lark(text: str) -> str:
    rules = _rules(text)
    if "root" not in rules:
        raise ValueError("it is neither GBNF with a rule `root` nor Lark with a rule `start`")
    uses = {name: [token["name"] for token in tokens if token["name"]] for name, tokens in rules.items()}
    if unknown := {used for names in uses.values() for used in names} - rules.keys():
        raise ValueError(f"GBNF rule {min(unknown)!r} is not defined")
    try:
        graphlib.TopologicalSorter(uses).prepare()
        prefix = "R"  # in Lark, an upper-case name is a lexeme and a lower-case name is a rule
    except graphlib.CycleError:
        prefix = "r"
    names = {name: f"{prefix}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_body(tokens, names)}" for name, tokens in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(text: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    tokens = None
    at = 0
    while at < len(text):
        token = _TOKEN.match(text, at)
        if token and token["rule"]:
            tokens = rules[token["rule"]] = []
        elif not token or (token.lastgroup and tokens is None):
            line = text.count("\n", 0, at) + 1
            raise ValueError(f"it is not GBNF, at line {line}: {text[at : at + 20]!r}")
        elif token.lastgroup and tokens is not None:
            tokens.append(token)
        at = token.end()
    return rules


def _body(tokens: list[re.Match[str]], names: dict[str, str]) -> str:
    parts = ["("]
    for part in [*(_part(token, names) for token in tokens), ")"]:
        if part in "|)" and parts[-1] in "|(":
            parts.append('""')
        parts.append(part)
    return " ".join(parts)


def _part(token: re.Match[str], names: dict[str, str]) -> str:
    if token["name"]:
        return names[token["name"]]
    if token["literal"] is not None:
        characters = [f"/{_character_regex(each)}/" for each in re.findall(_CHARACTER, token["literal"])]
        return f"({' '.join(characters)})" if characters else '""'
    if token["set"] is not None:
        spans = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", token["set"])
        members = "".join(
            f"{_character_regex(first)}-{_character_regex(last or first)}" for first, last in spans
        )
        return f"/[{token['negated']}{members}]/"
    return "/(?s:.)/" if token["sign"] == "." else "".join(token["sign"].split())


def _character_regex(spelled: str) -> str:
    """Return the regex for one GBNF character, which may be an escape."""
    if len(spelled) > 2:
        return rf"\x{{{spelled[2:]}}}"
    if len(spelled) == 2 and spelled[1].isalnum() and spelled[1] not in _ESCAPES:
        raise ValueError(f"GBNF has no escape {spelled}")
    character = _ESCAPES.get(spelled[1], spelled[1]) if len(spelled) == 2 else spelled
    return rf"\x{{{ord(character):x}}}"
