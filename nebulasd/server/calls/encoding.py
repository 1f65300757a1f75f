"""JSON in blocks, so that a long reply is never in memory whole. An iterator stands for a long list."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

BLOCK_BYTES = 2**16
_BATCH = 16  # items in one call of the encoder, which holds the interpreter lock


class Nested(map):
    """An iterator whose items hold iterators themselves."""


# ASCII only: some clients split lines at U+2028.
at_once = json.JSONEncoder(default=list, check_circular=False).encode


def fragments(value: Any) -> Iterator[str]:
    """The text of `at_once`, in parts."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from fragments(item)
        yield "}"
    elif isinstance(value, list | Nested):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from fragments(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, batch in enumerate(iter(lambda: list(islice(value, _BATCH)), [])):
            yield (", " if index else "") + at_once(batch)[1:-1]
        yield "]"
    else:
        yield json.dumps(value)


def next_block(parts: Iterator[str]) -> bytes:
    """At least `BLOCK_BYTES`, unless it is the last."""
    block = bytearray()
    for part in parts:
        block += part.encode()
        if len(block) >= BLOCK_BYTES:
            break
    return bytes(block)
