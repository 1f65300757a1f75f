"""Rewrites a JSON Schema so that llguidance accepts it and allows only valid output.

A rewrite may allow less than the schema does, but never more.
"""

import copy
import re
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

EXACT = 2**53  # llguidance reads every number as a double
LARGEST = 9 * 10**18  # and its ranges as 64-bit integers
# The side of each bound on which values are allowed: 1 is above, and -1 is below.
BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}

_SUBSCHEMA_KEYS = (
    "items",
    "additionalItems",
    "additionalProperties",
    "prefixItems",
    "anyOf",
    "oneOf",
    "allOf",
)
_NAMED_SUBSCHEMA_KEYS = ("properties", "patternProperties", "$defs", "definitions")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]")

_LEAP = "(0[48]|[2468][048]|[13579][26])"  # two digits that are a multiple of 4, except 00
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-({_DAY})|(\d\d{_LEAP}|{_LEAP}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "json-pointer": "(/([^/~]|~[01])*)*",
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?",
    **{
        f"uuid{version}": f"H{{8}}-H{{4}}-{version}H{{3}}-[89ab]H{{3}}-H{{12}}".replace("H", "[0-9a-f]")
        for version in range(1, 9)
    },
}
_FORMAT_REWRITES: dict[str, Schema] = {
    "hostname": {"format": "hostname", "maxLength": 253},
    "idn-hostname": {"format": "hostname", "maxLength": 253},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{name: {"format": "email"} for name in ("idn-email", "name-email")},
    **{
        name: {"format": "uri"} for name in ("url", "iri", "uri-reference", "iri-reference", "multi-host-uri")
    },
    **{name: {"pattern": f"^{pattern}$"} for name, pattern in _PATTERNS.items()},
}
# Formats that are left to llguidance, which refuses the last three and enforces the others. A format that is
# neither here nor rewritten above is only an annotation to JSON Schema, and is dropped.
_LLGUIDANCE_FORMATS = (
    "duration",
    "email",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
    "regex",
    "uri-template",
    "relative-json-pointer",
)


def walk(schema: Any) -> Iterator[Schema]:
    """Yield a schema and all its subschemas. A caller may change each before its children are visited."""
    if isinstance(schema, list):
        for each in schema:
            yield from walk(each)
    elif isinstance(schema, dict):
        yield schema
        yield from walk([schema.get(key) for key in _SUBSCHEMA_KEYS])
        for key in _NAMED_SUBSCHEMA_KEYS:
            if isinstance(named := schema.get(key), dict):
                yield from walk([*named.values()])


def resolve(root: Schema, schema: Any) -> Any:
    """Return what a schema's `$ref` points to, or the schema itself if it has no `$ref`."""
    if not isinstance(schema, dict) or "$ref" not in schema:
        return schema
    start, *steps = unquote(str(schema["$ref"])).split("/")
    found: Any = root if start == "#" else None
    try:
        for step in steps:
            found = found[
                int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, TypeError, ValueError):
        found = None
    if found is None:
        raise ValueError(f"$ref {schema['$ref']!r} is no path inside the schema, and nothing is fetched")
    return found


def is_huge(value: Any) -> bool:
    """Whether `value` is or contains a number that llguidance would round."""
    if isinstance(value, dict | list):
        return any(map(is_huge, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float) and abs(value) >= EXACT


def may_repeat_keys(schema: Schema) -> bool:
    """Whether llguidance could satisfy the schema's `minProperties` by writing one key twice."""
    least, required = schema.get("minProperties"), schema.get("required")
    return isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0)


def mended(schema: Schema) -> Schema:
    """Return a copy of a schema with this module's rewrites applied."""
    root = copy.deepcopy(schema)
    for each in [*walk(root)]:
        if is_huge(each.get("const")) or is_huge(each.get("enum")):
            raise ValueError("a const or enum beyond 2^53 cannot stand under allOf, oneOf or such keywords")
        if may_repeat_keys(each) and not each.pop("x-keys-are-checked", False):
            raise ValueError("minProperties above 1 cannot stand under allOf, oneOf or such keywords")
        if each.get("uniqueItems") is False:
            del each["uniqueItems"]
        _mend_bounds(each)
        _mend_format(each)
        _mend_choices(each)
        _mend_names(each, root)
    return root


def _mend_bounds(schema: Schema) -> None:
    """Tighten each numeric bound to 15 digits, so that no allowed text parses to a double outside it."""
    for key, side in BOUNDS.items():
        value = schema.get(key)
        if type(value) not in (int, float) or (schema.get("type") == "integer" and not is_huge(value)):
            continue
        digits = Context(prec=15, Emin=-15, rounding=ROUND_CEILING if side > 0 else ROUND_FLOOR)
        exact = Decimal(repr(value))
        if key.startswith("exclusive") or is_huge(value):
            inside = digits.next_plus(exact) if side > 0 else digits.next_minus(exact)
        else:
            inside = digits.plus(exact)
        if inside * side > LARGEST:
            raise ValueError(f"{key} {value} is supported only for a plain integer")
        schema[key] = float(side * max(inside * side, Decimal(-LARGEST)))
        # llguidance leaves out the numbers that a far bound's digits start with, such as 0.9 below 0.995.
        whole, _, fraction = format(inside.normalize(), "f").partition(".")
        if inside * side < 0 and len(fraction) > 1:
            starts = {float(f"{whole}.{fraction[:places]}") for places in range(1, len(fraction))}
            _require(schema, {"anyOf": [{key: schema.pop(key)}, {"enum": sorted(starts)}]})


def _mend_format(schema: Schema) -> None:
    name = schema.get("format")
    if isinstance(name, str) and name not in _LLGUIDANCE_FORMATS:
        del schema["format"]
        if name in _FORMAT_REWRITES:
            _require(schema, _FORMAT_REWRITES[name])


def _mend_choices(schema: Schema) -> None:
    if isinstance(options := schema.get("anyOf"), list):  # pydantic's Decimal is a number, or such a string
        patterns = [str(each.get("pattern", "")) if isinstance(each, dict) else "" for each in options]
        plain = [each for each, pattern in zip(options, patterns) if not _LOOKS_AROUND.search(pattern)]
        schema["anyOf"] = plain or options
    if isinstance(options := schema.get("oneOf"), list):
        # Under allOf, llguidance looks into a `$ref`, and so can see that the options exclude each other.
        tag = schema.get("discriminator")
        required = [tag["propertyName"]] if isinstance(tag, dict) and "propertyName" in tag else []
        schema["oneOf"] = [{"allOf": [each, {"required": required}]} for each in options]


def _mend_names(schema: Schema, root: Schema) -> None:
    """Rewrite `propertyNames` with keywords that llguidance has. llguidance refuses any other form."""
    names = resolve(root, schema.get("propertyNames"))
    if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
        return
    values = schema.get("additionalProperties", True)
    keywords = names.keys() - {"type", "title", "description"}
    if keywords == {"enum"} and isinstance(names["enum"], list):
        schema["properties"] = {name: values for name in names["enum"] if isinstance(name, str)}
    elif keywords == {"pattern"}:
        schema["patternProperties"] = {str(names["pattern"]): values}
    elif keywords <= {"minLength", "maxLength"}:
        schema["patternProperties"] = {
            f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": values
        }
    elif keywords == {"format"} and (name := str(names["format"])) in (*_PATTERNS, "uuid"):
        schema["patternProperties"] = {f"^{_PATTERNS.get(name, _PATTERNS['uuid4'])}$": values}
    else:
        return
    del schema["propertyNames"]
    schema["additionalProperties"] = False


def _require(schema: Schema, also: Schema) -> None:
    if schema.keys() & also.keys():
        schema["allOf"] = [*schema.get("allOf", ()), also]
    else:
        schema.update(also)
