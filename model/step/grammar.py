"""Tracks one request's position in its grammar, using llguidance. Nothing here imports torch.

Like KV, a matcher is only a cache of the output tokens: any worker can rebuild it from them.
"""

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nebulasd.model.checkpoint.hub import fetch_tokenizer

TOKEN_S = 0.02  # a grammar's time budget for each token; most grammars need a hundredth of it
MAX_DEBT_S = 1.0  # a request fails once its grammar is this far over that budget
MAX_FORCED_BYTES = 8192  # in a row; llguidance tokenizes all of them again for every token
NO_FORCING = '\n%llguidance {"no_forcing": true}'  # a grammar that ends in this has no jump-forward
STOPS = "\0"  # separates a grammar from its stop ids; a grammar is JSON, so it contains no NUL
DISTINCT = "nebulasd_distinct"  # names a capture of JSON whose items or keys must all differ


class Vocabulary(NamedTuple):
    """Where a worker finds the front end's tokenizer. As JSON, this is the first line of every grammar."""

    folder: str
    name: str  # on the Hub, for a node that lacks the folder
    digest: str  # of its tokenizer.json
    size: int  # of the target's logits, or of the tokenizer if that is larger
    ends: Sequence[int]  # the EOS token ids

    def heading(self) -> str:
        return json.dumps(self)


def with_stop_ids(grammar: str, ids: Sequence[int] | None, min_tokens: int) -> str:
    """Attach stop ids to a grammar. After `min_tokens`, each ends the output wherever the grammar may end."""
    return f"{grammar}{STOPS}{json.dumps([ids, min_tokens])}" if grammar and ids else grammar


def digest_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


@functools.cache
def load_tokenizer(heading: str) -> Any:
    from llguidance import LLTokenizer

    folder, name, digest, size, ends = Vocabulary(*json.loads(heading))
    if not os.path.isdir(folder):
        folder = fetch_tokenizer(name, os.path.basename(folder))
    data = Path(folder, "tokenizer.json").read_bytes()
    if digest_of(data) != digest:
        raise ValueError(f"tokenizer.json in {folder} is not the one that the engine started with")
    return LLTokenizer(data.decode(), n_vocab=size, eos_token=list(ends))


@functools.lru_cache(32)
def compiled(grammar: str) -> Any:
    """Return an `LLMatcher` at the start of the grammar, for requests to copy.

    All the copies share one lexer, so an error in one copy can break the others.
    """
    from llguidance import LLMatcher, LLParserLimits

    heading, _, text = grammar.partition("\n")
    # Each optional property of a JSON object takes four items in a row of the Earley parser.
    limits = LLParserLimits(max_items_in_row=2**14, step_max_items=200_000, verbose_errors=False)
    parser = LLMatcher(load_tokenizer(heading), text, log_level=0, limits=limits)
    parser.compute_bitmask()  # the first mask is the most expensive, and copies inherit its work
    return parser


def cause_of(parser: Any) -> str:
    """Return the parser's error as one line, without the part that quotes the grammar."""
    quoting = re.compile(r"\s*(\d* \||\^+$)|<non-verbose")
    lines = [line for line in parser.get_error().split("\n") if not quoting.match(line)]
    error = " ".join(" ".join(lines).split())
    return "no token can follow" if error.startswith("NoExtension") else shortened(error)


def shortened(text: str, max_chars: int = 400) -> str:
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} ... {text[-max_chars // 2 :]}"


def _has_duplicates(text: bytes) -> bool:
    """Whether this JSON object repeats a key, or this JSON array repeats an item. 1.0 equals 1."""

    def number(digits: str) -> float:
        value = float(digits)
        return int(value) if value.is_integer() else value

    try:
        if text.lstrip().startswith(b"{"):
            parts = [key for key, _ in json.loads(text, object_pairs_hook=list)]
        else:
            items = json.loads(text, parse_float=number)
            parts = [json.dumps(item, sort_keys=True) for item in items] if isinstance(items, list) else []
    except (ValueError, RecursionError):  # JSON that cannot be parsed fails the check
        return True
    return len(set(parts)) < len(parts)


class Matcher:
    """One request's output, and an llguidance parser that follows it.

    llguidance raises no exceptions: a parser that meets an error is broken for good, and allows only EOS. The
    matcher drops a broken parser, and builds a new one on the next call to `follow`.
    """

    def __init__(self, grammar: str) -> None:
        grammar, _, stops = grammar.partition(STOPS)
        self.stop_ids, self.min_tokens = json.loads(stops or "[[], 0]")
        # With stop ids: the runs of draft tokens in this verification after which one may end the output.
        self.may_stop: set[tuple[int, ...]] = set()
        self.vocabulary = Vocabulary(*json.loads(grammar.partition("\n")[0]))
        self.output: list[int] = []
        self.parser: Any = None  # None until it is built, and after it breaks
        self.fault = ""  # why the parser last broke
        self.debt_s = 0.0  # the time spent beyond TOKEN_S for each token
        self._grammar = grammar
        # The grammar is JSON, so NO_FORCING is escaped there, and closing brackets follow it.
        self._forces = not grammar.rstrip("}]").endswith(json.dumps(NO_FORCING)[1:])
        self._consumed = 0  # how many tokens of `output` the parser has consumed

    @property
    def ready(self) -> bool:
        """Whether the parser has consumed the whole output. It stops before an illegal token or an EOS."""
        return self.parser is not None and self._consumed == len(self.output)

    def follow(self, start: int, tokens: list[int]) -> None:
        """Replace the output from index `start` on with `tokens`, and bring the parser up to date."""
        num_unchanged = start
        for old, new in zip(self.output[start:], tokens):
            if old != new:
                break
            num_unchanged += 1
        self.output[start:] = tokens
        shares_a_lexer = not self.fault
        self._catch_up(num_unchanged)
        if self.parser is None and shares_a_lexer:
            # Another request may have broken the shared lexer, so retry with a private one. That happens once
            # and is free, since the cause may also be a draft token that will be rejected.
            debt_s = self.debt_s
            self._catch_up(0)
            self.debt_s = debt_s

    def _catch_up(self, num_unchanged: int) -> None:
        """Roll the parser back to the first `num_unchanged` tokens, then feed it the rest of the output."""
        if self.parser is None and not self._restart():
            return
        if self._consumed > num_unchanged:
            self.parser.rollback(self._consumed - num_unchanged)
            self._consumed = num_unchanged
        rest = self.before_end(self.output[self._consumed :])
        with self._timed(len(rest)):
            self._consumed += self.parser.try_consume_tokens(rest)
            # Asking llguidance for the forced bytes forces them, so a NO_FORCING grammar is never asked.
            forced = len(self.parser.compute_ff_bytes()) if self._forces else 0
        if forced > MAX_FORCED_BYTES:
            self.fault = f"it leaves no choice for {forced} bytes in a row; the limit is {MAX_FORCED_BYTES}"
            self.parser = None

    def extend(self, tokens: list[int]) -> None:
        self.follow(len(self.output), tokens)

    def before_end(self, tokens: list[int]) -> list[int]:
        """Return the tokens before the first EOS.

        The parser is never fed an EOS: a stopped parser takes one without counting it, which would make a
        later rollback go too far.
        """
        return [*takewhile(lambda token: token not in self.vocabulary.ends, tokens)]

    def length_to_stop(self, tokens: list[int]) -> int:
        """Count this verification's `tokens` up to and including the first allowed stop id; 0 if none."""
        stops = (
            token in self.stop_ids and tuple(tokens[:i]) in self.may_stop for i, token in enumerate(tokens)
        )
        return next((length for length, is_stop in enumerate(stops, 1) if is_stop), 0)

    def forced(self, max_tokens: int) -> list[int]:
        """Jump-forward: return the next tokens for which the grammar leaves no choice."""
        if max_tokens <= 0 or not self.ready:
            return []
        with self._timed(1):
            return self.parser.compute_ff_tokens()[:max_tokens]

    def fill(self, masks: NDArray[np.int32], proposal: list[int]) -> None:
        """Write to row j of `masks` the token bitmask after j draft tokens, then roll the proposal back.

        The rows after an illegal draft token or a parser error stay zero.
        """
        start = len(self.output)
        for step, row in enumerate(masks):
            if step:
                self.extend(proposal[step - 1 : step])
            if not self.ready:
                break
            with self._timed(1):
                self.parser.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
            if self.parser is None:
                row[:] = 0
                break
        if self.parser is None:
            del self.output[start:]
        else:
            self.follow(start, [])

    def repeats(self, last: list[int]) -> bool:
        """Whether the output followed by `last` repeats an item or a key where all must differ."""
        if DISTINCT not in self._grammar:
            return False
        fresh = Matcher(self._grammar)  # `self.parser` also has the captures of rejected proposals
        fresh.extend(self.output + last)
        if fresh.parser is None:
            return True
        fresh.parser.is_accepting()
        return any(_has_duplicates(text) for name, text in fresh.parser.get_captures() if name == DISTINCT)

    def drop_if_broken(self) -> bool:
        if broken := self.parser.is_error():
            self.fault = cause_of(self.parser)
            self.parser = None
        return broken

    def _restart(self) -> bool:
        """Build a parser at the start of the grammar, and return whether that succeeded.

        A matcher that has broken before compiles a private lexer, and that time counts against its budget.
        """
        self._consumed = 0
        try:
            if self.fault:
                with self._timed(0):
                    self.parser = compiled.__wrapped__(self._grammar)
            else:
                self.parser = compiled(self._grammar).deep_copy()
        except (ImportError, OSError, ValueError) as error:
            self.fault = f"a worker could not load it: {error}"
        return self.parser is not None

    @contextmanager
    def _timed(self, tokens: int) -> Iterator[None]:
        """Charge the block's time to `debt_s`, less the budget for `tokens`, and drop a parser that broke.

        The time is this thread's CPU time, so that a busy machine does not count against a grammar.
        """
        began = time.thread_time()
        yield
        self.debt_s = max(0.0, self.debt_s + time.thread_time() - began - TOKEN_S * tokens)
        self.drop_if_broken()
