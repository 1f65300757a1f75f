"""Proposers that need no worker: they run in the engine, right after a commit."""

from collections.abc import Sequence
from typing import Protocol

from nebulasd import checks
from nebulasd.scheduler.messages import Ints, Proposals, Ragged
from nebulasd.scheduler.proposing.suffix import SuffixLookup

LOOKUPS = ("ngram", "suffix")
MAX_NGRAM = 64


class Lookup(Protocol):
    def propose(self, ids: Ints, tokens: Sequence[Ints], depth: Ints) -> Proposals:
        """For each request: its id, its prompt and output so far, and the most tokens to propose.

        A lookup may also have `finish(id, tokens, prompt_len)`, which is called once as each request ends.
        """


def built_in_lookup(name: str, shared: bool, **window: int) -> Lookup:
    """One of `LOOKUPS`. Unless `shared`, no request's text bears on another's proposals."""
    return NgramLookup(**window) if name == "ngram" else SuffixLookup(shared)


class NgramLookup:
    """Proposes what followed the last time that a request's latest tokens appeared in it."""

    def __init__(self, shortest: int = 1, longest: int = 4) -> None:
        checks.integer("the longest n-gram", longest, 1, MAX_NGRAM)
        self._sizes = range(longest, checks.integer("the shortest n-gram", shortest, 1, longest) - 1, -1)

    def propose(self, ids: Ints, tokens: Sequence[Ints], depth: Ints) -> Proposals:
        found = [_continuation(own, most, self._sizes) for own, most in zip(tokens, depth.tolist())]
        return Proposals(Ragged.of(found))


def _continuation(tokens: Ints, depth: int, sizes: range) -> list[int]:
    """From the latest of the longest matches of the suffix, repeating if that reaches the end."""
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
