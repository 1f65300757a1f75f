"""Encodes JSON in blocks, so that a long reply is never whole in memory. Iterators are encoded as lists."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

BLOCK_BYTES = 2**16
_BATCH = 16  # items in one call of the encoder, which holds the GIL


class Nested(map):
    """An iterator whose items hold iterators themselves."""


# ASCII only: some clients split lines at U+2028.
at_once = json.JSONEncoder(default=list, check_circular=False).encode


def fragments(value: Any) -> Iterator[str]:
    """Yield the JSON text that `at_once` would return, in small parts."""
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
    """Join parts into a block of at least `BLOCK_BYTES`. Only the last block is shorter."""
    block = bytearray()
    for part in parts:
        block += part.encode()
        if len(block) >= BLOCK_BYTES:
            break
    return bytes(block)
