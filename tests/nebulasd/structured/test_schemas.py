"""What a schema or a GBNF grammar allows, text by text."""

import calendar
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
from typing import Annotated, Literal

import pytest

from nebulasd.model.step.grammar import Matcher
from nebulasd.structured.params import read_structured
from tests.grammars import grammar_of

pydantic = pytest.importorskip("pydantic")


@pytest.fixture
def allowed(pairs):
    from nebulasd.structured.grammar_check import build

    heading = grammar_of(pairs["qwen3"][0], dict(regex="a")).partition("\n")[0]

    def allowed(texts, **constraint):
        grammar, kept = build(heading, *read_structured(constraint).source(), None, b""), []
        for text in texts:
            matcher = Matcher(grammar)
            matcher.follow(0, list(text.encode()))
            kept += [text] * (matcher.ready and matcher.parser.is_accepting())
        return kept

    return allowed


def test_integer_bounds_are_exact_at_any_size(allowed):
    rng = random.Random(0)
    ranges = [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (2**53, 2**53 + 1), (-(10**30), -(10**17) - 3)]
    ranges += [sorted(rng.randrange(-(2**70), 2**70) >> rng.randrange(20) for _ in "ab") for _ in range(10)]
    for low, high in ranges:
        near = [
            edge + step
            for edge in (low, high, 0, 10**19, (low + high) // 2)
            for step in (-100, -1, 0, 1, 100)
        ]
        for schema, fits in [
            (dict(minimum=low, maximum=high), lambda n: low <= n <= high),  # noqa: B023
            (dict(exclusiveMinimum=low - 1, exclusiveMaximum=high + 1), lambda n: low <= n <= high),  # noqa: B023
            (dict(minimum=max(low, high, key=abs)), lambda n: n >= max(low, high, key=abs)),  # noqa: B023
        ]:
            assert allowed(map(str, near), json=schema | dict(type="integer")) == [
                str(n) for n in near if fits(n)
            ]


ID = 1234567890123456789
NODE = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/word"},
        "id": {"const": ID},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["id"],
    "$defs": {"word": {"oneOf": [{"$ref": "#/$defs/yes"}, {"type": "number"}]}, "yes": {"const": "yes"}},
}
PAIR = {"type": "array", "prefixItems": [{"type": "string"}, {"enum": [ID, 1]}], "minItems": 1, "maxItems": 3}
WIDE = {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(600)}}
SET = {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 1, "maxItems": 2}


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"const": ID}, [ID], [int(float(ID)), ID + 1]),
        (
            NODE,
            [{"id": ID}, {"a": "yes", "id": ID, "next": {"id": ID, "next": None}}],
            [{}, {"a": "no", "id": ID}],
        ),
        (PAIR, [["a"], ["a", ID], ["a", 1, {}]], [[], ["a", ID - 1], ["a", 1, 1, 1]]),
        ({"type": "object", "additionalProperties": {"const": ID}}, [{}, {"a": ID, "b": ID}], [{"a": 1}]),
        ({"type": ["null", "integer"], "minimum": ID}, [None, ID], [ID - 1]),
        (
            {"allOf": [{"type": "integer", "minimum": ID, "maximum": 2**64}]},
            [ID + 10**5],
            [ID - 1, 2**64 + 1],
        ),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [1.5, -7], [10**39]),
        (WIDE, [{}, {"p0": 1, "p599": 2}], [{"p0": "a"}]),
        (SET, [[3], [3, 1]], [[], [1, 1], [1, 2, 3]]),
        ({"type": "string", "format": "date-time"}, ["2024-02-29T23:59:59Z"], ["2023-02-29T10:00:00Z"]),
        ({"type": "string", "format": "time"}, ["12:34:56+01:00"], ["12:34:60Z"]),
        ({"type": "string", "format": "date", "pattern": "^2"}, ["2000-01-01"], ["1999-01-01", "2000-13-01"]),
        ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": "^(?!-$)[-0-9]*$"}]}, [1.5], ["-"]),
    ],
    ids=range(13),
)
def test_a_schema_allows_what_fits_it(allowed, schema, good, bad):
    assert allowed(map(json.dumps, good + bad), json=schema) == [*map(json.dumps, good)]


def test_a_number_is_not_rounded_onto_an_open_bound(allowed):
    schema = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    texts = ["0.5", "0.999", "0.0001", "0." + "9" * 20, "0." + "0" * 400 + "1"]
    assert allowed(texts, json=schema) == texts[:3]
    texts = ["-0.1", "0.12", "0.125", "-0.13", "0.126"]
    assert allowed(texts, json={"type": "number", "minimum": -0.125, "maximum": 0.125}) == texts[:3]


def test_dates_are_those_of_the_calendar(allowed):
    days = [(year, 2, 29) for year in (0, 4, 100, 400, 1900, 1996, 2000, 2023, 2024, 3945)]
    days += [(2025, month, day) for month in range(1, 13) for day in (0, 1, 28, 29, 30, 31, 32)]
    real = [each for each in days if each[0] and 0 < each[2] <= calendar.monthrange(*each[:2])[1]]
    texts, expected = (['"{:04}-{:02}-{:02}"'.format(*each) for each in dates] for dates in (days, real))
    assert allowed(texts, json={"type": "string", "format": "date"}) == expected


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


UUID = "123e4567-e89b-42d3-a456-426614174000"
TYPES = [
    (pydantic.UUID4, UUID),
    (pathlib.Path, "/a"),
    (bytes, "a"),
    (pydantic.SecretStr, "a"),
    (pydantic.Base64Str, "YQ=="),
    (pydantic.HttpUrl, "https://a.example/"),
    (pydantic.IPvAnyAddress, "::1"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (decimal.Decimal, 1.5),
    (datetime.timedelta, "P1D"),
    (set[Colour], ["blue", "red"]),
    (frozenset[str], ["a", "b"]),
    (tuple[int, str], [1, "a"]),
    (dict[Colour, int], {"blue": 1}),
    (dict[pydantic.UUID4, int], {UUID: 1}),
    (dict[Annotated[str, pydantic.Field(max_length=3)], int], {"abc": 1}),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}),
    (Annotated[int, pydantic.Field(ge=0, lt=2**64)], 2**64 - 1),
]


def test_the_common_types_of_pydantic_compile_alone_and_together(allowed):
    fields = {f"f{place}": (kind, ...) for place, (kind, _) in enumerate(TYPES)}
    whole = pydantic.create_model("All", **fields), {name: value for name, (_, value) in zip(fields, TYPES)}
    for kind, value in [*TYPES, whole]:
        adapter, text = pydantic.TypeAdapter(kind), json.dumps(value)
        adapter.validate_json(text)
        assert allowed([text, "true"], json=adapter.json_schema()) == [text], kind


@pytest.mark.parametrize(
    "grammar, good, bad",
    [
        ('root ::= line "."\nline ::= [^\\n]+', ["a.", "a.b."], ["a", ".", "a\n."]),
        ('root ::= w "b" | "(" root ")"\nw ::= [a-z]+', ["ab", "((abb))"], ["a", "(ab"]),
        ('root ::= "a" x | "ab" root\nx ::= "bc"', ["abc", "ababc"], ["ab"]),
        (r'root ::= "\u00e9\U0001F600\x41" [\u0041-\u005a&&-]{2, 3} .', ["é😀AB-\n"], ["é😀Aab."]),
        (
            '# a "note\nroot ::= (\n | A-b ) a_b\n  | "#"\nA-b ::= "x"\na_b ::= "\\"/"',
            ['"/', 'x"/', "#"],
            ["x"],
        ),
        ('?start: "\\u00e9" item\n?item: /[0-9]/ | "%json {"', ["é1", "é%json {"], ["é"]),
    ],
    ids=range(6),
)
def test_a_grammar_allows_its_sentences(allowed, grammar, good, bad):
    assert allowed(good + bad, grammar=grammar) == good
