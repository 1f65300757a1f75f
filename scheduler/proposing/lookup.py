"""Lookups: proposers that need no model or worker. They run in the engine, right after a commit."""

from collections.abc import Sequence
from typing import Protocol

from nebulasd import checks
from nebulasd.scheduler.messages import Ints, Proposals, Ragged
from nebulasd.scheduler.proposing.suffix import SuffixLookup

LOOKUPS = ("ngram", "suffix")
MAX_NGRAM = 64


class Lookup(Protocol):
    def propose(self, ids: Ints, tokens: Sequence[Ints], depth: Ints) -> Proposals:
        """Return up to `depth` tokens for each request, given its id and its prompt and output so far.

        A lookup may also have `finish(id, tokens, prompt_len)`, which is called once as each request ends.
        """


def built_in_lookup(name: str, shared: bool, runners_up: bool, /, **window: int) -> Lookup:
    """Make one of `LOOKUPS`. Unless `shared`, no request's text affects another's proposals."""
    return NgramLookup(**window) if name == "ngram" else SuffixLookup(shared, runners_up=runners_up)


class NgramLookup:
    """Prompt lookup: proposes what followed the last time that a request's latest tokens appeared in it."""

    def __init__(self, shortest: int = 1, longest: int = 4) -> None:
        checks.integer("the longest n-gram", longest, 1, MAX_NGRAM)
        shortest = checks.integer("the shortest n-gram", shortest, 1, longest)
        self._sizes = range(longest, shortest - 1, -1)

    def propose(self, ids: Ints, tokens: Sequence[Ints], depth: Ints) -> Proposals:
        found = [_continuation(text, most, self._sizes) for text, most in zip(tokens, depth.tolist())]
        return Proposals(Ragged.of(found))


def _continuation(tokens: Ints, depth: int, sizes: range) -> list[int]:
    """Return the `depth` tokens after the latest match of the longest n-gram that ends `tokens`.

    If they reach the end of the text, they repeat. With no match, the list is empty.
    """
    text = tokens.tobytes()
    width = tokens.itemsize
    for size in (count * width for count in sizes):
        found = text.rfind(text[-size:], 0, -width)
        while found > 0 and found % width:  # the bytes match across tokens
            found = text.rfind(text[-size:], 0, found + size - 1)
        if found >= 0:
            start = (found + size) // width
            return (tokens[start : start + depth].tolist() * depth)[:depth]
    return []
