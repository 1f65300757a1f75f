"""Schemas to test with, and the naive loop that structured output must equal."""

import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from nebulasd.model.step.grammar import Vocabulary, digest_of
from nebulasd.structured.params import read_structured
from nebulasd.structured.schema_rules import with_exact_schemas
from tests.model.driver import Request, noisy
from tests.tiny import EOS, VOCAB, load_reference

llguidance = pytest.importorskip("llguidance")

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
WISHES = [
    dict(json=PERSON),
    dict(regex="[a-f]{3,12}-(yes|no)-[0-9]{4}"),
    dict(choice=["positive", "negative", "neutral é"]),
    dict(grammar='start: sum\nsum: TERM | "(" sum " + " sum ")"\nTERM: /[x-z]/'),
    dict(grammar='root ::= "SELECT " [a-c]{1,9} " FROM t"'),
    dict(json_object=True),
]
# Past `abb` it forces too much, which breaks the lexer that its matchers share. Past `ac` all is well.
BREAKS_LATER = 'start: "a" ("b" /[bB]/ /(x{1000}){1000}/ | "c" /[0-9]{20}/)'


def grammar_of(folder, wish, size=VOCAB, ends=(EOS,)):
    """As the front end makes it, but unchecked."""
    digest = digest_of(Path(folder, "tokenizer.json").read_bytes())
    heading = Vocabulary(str(folder), "tiny", digest, size, ends).heading()
    return f"{heading}\n{_lark(wish)}"


def _lark(wish):
    kind, text = read_structured(wish).source()
    return llguidance.grammar_from(kind, with_exact_schemas(text) if kind == "lark" else text)


@functools.cache
def _tokenizer(folder):
    return llguidance.LLTokenizer(Path(folder, "tokenizer.json").read_text(), n_vocab=VOCAB, eos_token=EOS)


def naive(folder, prompt, wish, max_tokens, top_k=0, bias=None, **sampling):
    """A token at a time with transformers, under a matcher that never goes back."""
    matcher = llguidance.LLMatcher(_tokenizer(folder), _lark(wish))
    member = Request(prompt, 0, sampling)
    while len(member.output) < max_tokens and EOS not in member.output:
        with torch.no_grad():
            logits = load_reference(folder)(torch.tensor([member.tokens])).logits[:, -1]
        for token, value in (bias or {}).items():
            logits[0, token] += value
        logits[0, np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCAB] == 0] = -torch.inf
        if top_k:
            logits[logits < logits.topk(top_k).values.min()] = -torch.inf
        member.tokens.append(int(noisy(logits, member, len(member.tokens)).argmax()))
        assert matcher.consume_token(member.tokens[-1])
    return member.output


def random_schema(rng: random.Random, depth: int = 2):
    """One whose instances are all short."""
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 5)},
        {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(3, 999), "multipleOf": 3},
        {"type": ["boolean", "null"]},
        {"enum": rng.sample(['a"b', "é\n", "\\", 1.5, None, [1, {"k": 2}]], 3)},
        {"const": "\U0001f600"},
        {"type": "integer", "minimum": (big := rng.getrandbits(64) - 2**63), "exclusiveMaximum": big + 99},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        {"enum": [big, {"id": big + 1}]},
        {"type": "array", "items": {"enum": [*"abc"]}, "uniqueItems": True},
    ]
    kind = rng.choice(["object", "object", "array", "anyOf"]) if depth else "leaf"
    inner = [random_schema(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3) if depth else 0)]
    if kind == "object":
        keys = rng.sample(["id", "idx", "a b", 'q"', "ключ"], len(inner))
        required = rng.sample(keys, rng.randint(0, len(keys)))
        return dict(
            type=kind, properties=dict(zip(keys, inner)), required=required, additionalProperties=False
        )
    if kind == "array":
        return dict(type=kind, items=inner[0], minItems=rng.randint(0, 1), maxItems=2)
    return {"anyOf": inner} if kind == "anyOf" else rng.choice(leaves)


def assert_valid(text, schema):
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
