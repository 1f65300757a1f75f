"""Translates a JSON Schema into Lark. Most schemas are passed to llguidance whole.

llguidance cannot represent integers beyond 2^53, or keep items and keys distinct. If a schema needs either,
its objects, arrays and choices are written out as Lark rules here, down to the parts that llguidance can
take.
"""

import copy
import json
import math
import re
from typing import Any

from nebulasd.model.step.grammar import DISTINCT
from nebulasd.structured.schemas import BOUNDS, Schema, is_huge, may_repeat_keys, mended, resolve, walk

_LARK = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|#).*|/(?:[^/\\]|\\.)+/|(%json\s*)')
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_ANNOTATIONS |= {"$comment", "$schema", "$defs", "definitions", "x-guidance"}
_MAX_SET = 64  # a Lark rule's parameter has this many bits, one for each `enum` value


def with_exact_schemas(lark: str) -> str:
    """Rewrite each `%json` schema in a Lark grammar so that it allows only valid JSON."""
    parts, done = [], 0
    while found := _LARK.search(lark, done):
        end = found.end()
        parts.append(lark[done : found.start() if found[1] else end])
        if found[1]:
            schema, end = json.JSONDecoder().raw_decode(lark, end)
            parts.append(_rule(schema) if isinstance(schema, dict) else lark[found.start() : end])
        done = end
    return "".join([*parts, lark[done:]])


def _rule(schema: Schema) -> str:
    if not any(_needs_lark_rules(each) for each in walk(schema)):
        return f"%json {json.dumps(mended(schema), ensure_ascii=False)}"
    rules = _Rules(schema)
    return "\n".join(["%lark {", f"start: {rules.name(schema)}", *rules.lines, "}"])


def _needs_lark_rules(schema: Schema) -> bool:
    numbers = [schema.get(key) for key in ("const", "enum", *BOUNDS)]
    return is_huge(numbers) or schema.get("uniqueItems") is True or may_repeat_keys(schema)


class _Rules:
    def __init__(self, root: Schema) -> None:
        self.lines: list[str] = []
        self._root = root
        self._layout = root.get("x-guidance", {})
        self._comma = self._separator("item_separator", ",")
        self._colon = self._separator("key_separator", ":")
        self._names: dict[str, str] = {}  # by the schema's text
        self._count = 0

    def name(self, schema: Any) -> str:
        """Return the name of the rule for a schema, and add that rule if it is new."""
        text = json.dumps(schema)
        if text not in self._names:
            self._names[text] = name = self._new_name()
            self.lines.append(f"{name}: {self._body(schema)}")
        return self._names[text]

    def _separator(self, key: str, default: str) -> str:
        return "/" + str(self._layout.get(key, default)).replace("/", r"\/") + "/"

    def _new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def _add(self, body: str, attribute: str = "") -> str:
        name = self._new_name()
        self.lines.append(f"{name}{attribute}: {body}")
        return name

    def _body(self, given: Any) -> str:
        if not isinstance(given, dict):
            return self._leaf({"allOf": [given]})
        schema = {key: value for key, value in given.items() if key not in _ANNOTATIONS}
        keys, kind = schema.keys(), schema.get("type")
        if keys == {"$ref"}:
            return self.name(resolve(self._root, schema))
        if keys == {"anyOf"}:
            return " | ".join(map(self.name, schema["anyOf"]))
        if keys - {"type", "format"} in ({"const"}, {"enum"}) and is_huge(values := _values(schema)):
            return " | ".join(map(_literal, values))
        if isinstance(kind, list) and not keys & {"const", "enum"}:
            return " | ".join(self.name(schema | {"type": each}) for each in kind)
        if kind == "integer" and keys <= {"type", "format", *BOUNDS} and _needs_lark_rules(schema):
            return f"/{_integers(schema)}/"
        if schema.get("uniqueItems") is True:
            return self._unique_array(schema)
        if may_repeat_keys(schema):
            return self._add(self._leaf(schema | {"x-keys-are-checked": True}), f'[capture="{DISTINCT}"]')
        if kind == "array" and keys <= {"type", "items", "prefixItems", "minItems", "maxItems"}:
            return self._array(schema)
        if kind == "object" and keys <= {"type", "properties", "required", "additionalProperties"}:
            return self._object(schema)
        return self._leaf(schema)

    def _leaf(self, schema: Schema) -> str:
        """Leave a schema to llguidance, as a `%json` rule with a copy of all that its `$ref`s point to."""
        parts = [copy.deepcopy(schema)]
        numbers: dict[str, int] = {}
        for part in parts:
            for each in walk(part):
                for holder in each, each.get("propertyNames"):
                    if isinstance(holder, dict) and "$ref" in holder:
                        if numbers.setdefault(str(holder["$ref"]), len(parts)) == len(parts):
                            parts.append(_without_definitions(resolve(self._root, holder)))
                        holder["$ref"] = f"#/$defs/{numbers[str(holder['$ref'])]}"
        definitions = {str(number): parts[number] for number in numbers.values()}
        whole = parts[0] | {"$defs": definitions, "x-guidance": self._layout}
        return f"%json {json.dumps(mended(whole), ensure_ascii=False)}"

    def _object(self, schema: Schema) -> str:
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        if not properties and others is not False:
            member = f"{self.name({'type': 'string'})} {self._colon} {self.name(others)}"
            return f'"{{" ({member} ({self._comma} {member})*)? "}}"'
        # Built from the last property back. Both rules match the remaining properties: `first` if no
        # property has been written yet, and `rest`, with its leading comma, if one has.
        first = rest = '""'
        for key, value in reversed(properties.items()):
            if value is False and key not in required:
                continue
            members = f"{_literal(key)} {self._colon} {self.name(value)} {rest}"
            first = self._add(members if key in required else f"{members} | {first}")
            rest = self._add(f"{self._comma} {members}" + ("" if key in required else f" | {rest}"))
        return f'"{{" {first} "}}"'

    def _array(self, schema: Schema) -> str:
        items = schema.get("items", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        prefix_items = (schema.get("prefixItems") or [items])[:most]
        if items is False or least > (least if most is None else most) or isinstance(items, list):
            return self._leaf(schema)
        counts = f"{max(least - len(prefix_items), 0)},{'' if most is None else most - len(prefix_items)}"
        rest = "" if most == len(prefix_items) else f"({self._comma} {self.name(items)}){{{counts}}}"
        for place, item in reversed([*enumerate(prefix_items)]):
            comma = self._comma if place else ""
            optional = "?" if place >= least else ""
            rest = f"({comma} {self.name(item)} {rest}){optional}"
        return f'"[" {rest} "]"'

    def _unique_array(self, schema: Schema) -> str:
        """Return the rule body for an array with `uniqueItems`.

        If the items come from a short `enum`, the grammar allows each value once. Otherwise the array is
        captured, and its items are compared when the output ends.
        """
        schema = {key: value for key, value in schema.items() if key != "uniqueItems"}
        items = resolve(self._root, schema.get("items"))
        listed = isinstance(items, dict) and items.keys() - _ANNOTATIONS - {"type"} == {"enum"}
        values = [*dict.fromkeys(map(_literal, _values(items)))] if listed else []
        least, most = schema.get("minItems", 0), min(schema.get("maxItems", _MAX_SET), len(values))
        plain = schema.keys() <= {"type", "items", "minItems", "maxItems"}
        if not (plain and max(least, 1) <= most and len(values) <= _MAX_SET):
            return self._add(self.name(schema), f'[capture="{DISTINCT}"]')
        item, rest = self._new_name(), self._new_name()
        options = [f"{value} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, value in enumerate(values)]
        self.lines += [
            f"{item}::_: " + "\n| ".join(options),
            f'{rest}::_: "" %if bit_count_ge(_, {least})',
            f"| {self._comma} {item}::_ %if bit_count_lt(_, {most})",
        ]
        optional = "" if least else "?"
        return f'"[" {item}::0x0{optional} "]"'


def _without_definitions(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return copy.deepcopy({key: value for key, value in schema.items() if key not in _ANNOTATIONS})


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False).replace("\x7f", r"\u007f")


def _values(schema: Schema) -> list[Any]:
    """Return the values of a schema's `const` or `enum` that match its `type`."""
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    kinds = schema.get("type", [*names.values(), "null"])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    values = [schema["const"]] if "const" in schema else schema["enum"]
    return [
        value
        for value in values
        if names.get(type(value), "null") in kinds or (type(value) is int and "number" in kinds)
    ]


def _integers(schema: Schema) -> str:
    """Return a regex for the integers within a schema's bounds.

    A missing bound is taken to have 20 more digits than the given one.
    """
    far = 10**20 * max(int(abs(schema.get(key, 0))) for key in BOUNDS)
    low = max(math.ceil(schema.get("minimum", -far)), math.floor(schema.get("exclusiveMinimum", -far)) + 1)
    high = min(math.floor(schema.get("maximum", far)), math.ceil(schema.get("exclusiveMaximum", far)) - 1)
    if low > high:
        raise ValueError(f"no integer is at least {low} and at most {high}")
    negative = [f"-{each}" for each in _naturals(max(-high, 1), -low)]
    return "|".join([*negative, *_naturals(max(low, 0), high)])


def _naturals(low: int, high: int) -> list[str]:
    """Return regexes for the non-negative integers from `low` to `high`, one for each digit count."""
    widths = range(len(str(low)), len(str(high)) + 1) if low <= high else ()
    regexes = []
    for width in widths:
        smallest = 10 ** (width - 1) if width > 1 else 0
        largest = 10**width - 1
        regexes.append(_between(str(max(low, smallest)), str(min(high, largest))))
    return regexes


def _between(low: str, high: str) -> str:
    """Return a regex for the numbers from `low` to `high`, which have the same number of digits."""
    if low == high:
        return low
    first, last = int(low[0]), int(high[0])
    left = len(low) - 1  # digits after the first
    if first == last:
        return low[0] + _between(low[1:], high[1:])
    if (low[1:], high[1:]) == ("0" * left, "9" * left):
        return f"[{first}-{last}][0-9]{{{left}}}"
    options = [low[0] + _between(low[1:], "9" * left), high[0] + _between("0" * left, high[1:])]
    if last - first > 1:
        options.append(f"[{first + 1}-{last - 1}][0-9]{{{left}}}")
    return f"({'|'.join(options)})"
