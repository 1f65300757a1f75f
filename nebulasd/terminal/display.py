"""Prints answers, as text or explained token by token. A model's text never controls the terminal."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from nebulasd.results import Chunk, Result, Round
from nebulasd.scheduler.messages import SOURCES
from nebulasd.text.tokenizer import Tokenizer, Utf8Decoder

FROM_TARGET = "target"  # the source of a token that nobody proposed, such as the bonus token
COLOURS = dict(draft=32, lookup=36, grammar=35)
OR = "¦"  # between rejected branches that start at the same place
FAINT, STRUCK = 2, 9  # ANSI styles
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Span(NamedTuple):
    text: str
    source: str  # one of SOURCES, or FROM_TARGET
    accepted: bool = True


LEGEND = [
    *(Span(name, name) for name in (*SOURCES, FROM_TARGET)),
    Span("rejected", SOURCES[0], accepted=False),
]


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _marked(span: Span) -> str:
    """Colour a span by its source. Without colour, write `[d|text]`, or `[d-|text]` if it was rejected.

    The letter is the source's initial.
    """
    text = printable(span.text if span.accepted else span.text.replace("\n", "\\n"))
    if not _in_colour():
        text = re.sub(r"([\[\]])", r"\\\1", text)
        return (
            text if span.source == FROM_TARGET else f"[{span.source[0]}{'' if span.accepted else '-'}|{text}]"
        )
    if span.source == FROM_TARGET:
        return text
    style = COLOURS[span.source] if span.accepted else f"{COLOURS[span.source]};{FAINT};{STRUCK}"
    return f"\x1b[{style}m{text}\x1b[0m"


def legend() -> str:
    return "legend: " + " ".join(map(_marked, LEGEND))


class Display:
    """Formats one output for the terminal, a chunk at a time."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._decoder = Utf8Decoder("replace")

    def show(self, text: str, rounds: list[Round] | None, last: bool = True) -> str:
        if rounds is not None:
            return "".join(map(_marked, self.spans(rounds, last)))
        return printable(text) if sys.stdout.isatty() else text

    def spans(self, rounds: Iterable[Round], last: bool = True) -> Iterator[Span]:
        """Yield the text of some rounds as runs of tokens with the same source and outcome.

        A character that is split across tokens goes with the last of them. Control tokens are spelled out.
        """
        for each in rounds:
            for (source, accepted), run in groupby(_token_outcomes(each), lambda outcome: outcome[1:]):
                data = b"".join(self._spelled(token) for token, *_ in run)
                yield Span(
                    self._decoder.decode(data) if accepted else data.decode(errors="replace"),
                    source,
                    accepted,
                )
        if last and (rest := self._decoder.decode(b"", True)):
            yield Span(rest, FROM_TARGET)

    def _spelled(self, token: int | None) -> bytes:
        if token is None:
            return OR.encode()
        return (self._tokenizer and self._tokenizer.token_bytes(token)) or f"<{token}>".encode()


def _token_outcomes(each: Round) -> Iterator[tuple[int | None, str, bool]]:
    """Yield (token, source, whether accepted) for a round's proposed tokens, then for its bonus token.

    A rejected branch comes right after the text that it would have followed, with None between two of them.
    Where it forks again, only its first path is shown.
    """
    children: dict[int, list[int]] = {}
    for node, parent in enumerate(each.parents or range(-1, len(each.proposed) - 1)):
        if node >= each.accepted:
            children.setdefault(parent, []).append(node)
    for last in range(-1, each.accepted):
        if last >= 0:
            yield each.proposed[last], each.sources[last], True
        for rank, node in enumerate(children.get(last, [])):
            if rank:
                yield None, each.sources[node], False
            yield each.proposed[node], each.sources[node], False
            while node in children:
                node = children[node][0]
                yield each.proposed[node], each.sources[node], False
    for token in each.token_ids[each.accepted :]:
        yield token, FROM_TARGET, True


def print_answer(chunks: Iterable[Chunk], display: Display) -> Result:
    """Print one output as its chunks arrive, and return its result."""
    try:
        for chunk in chunks:
            print(display.show(chunk.text, chunk.rounds, chunk.result is not None), end="", flush=True)
    finally:
        print(flush=True)
    assert chunk.result
    return chunk.result
