"""One request's place in its grammar, over llguidance. Nothing here imports torch.

A matcher is a cache of the output's tokens, as KV is: any worker can rebuild it from them.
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

# A grammar may take this long for each token, and fall this far behind. Most take a hundredth of it.
TOKEN_S, MAX_DEBT_S = 0.02, 1.0
MAX_FORCED_BYTES = 8192  # in a row; llguidance tokenizes all of them again for every token
NO_FORCING = '\n%llguidance {"no_forcing": true}'  # the end of a grammar whose text is never to be forced
STOPS = "\0"  # between a grammar, which is JSON and so has none, and its stop ids
DISTINCT = "nebulasd_distinct"  # a grammar's capture of JSON whose items or keys must all differ


class Vocabulary(NamedTuple):
    """Where a worker finds the tokenizer that the front end has. It is the first line of a grammar."""

    folder: str
    name: str  # on the Hub, for a node that lacks the folder
    digest: str  # of its tokenizer.json
    size: int  # of the target's logits, or of the tokenizer if that is larger
    ends: Sequence[int]

    def heading(self) -> str:
        return json.dumps(self)


def with_stop_ids(grammar: str, ids: Sequence[int], min_tokens: int) -> str:
    """Past `min_tokens`, each of the ids ends the output wherever the grammar may end."""
    return f"{grammar}{STOPS}{json.dumps([ids, min_tokens])}" if ids else grammar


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
    """An `LLMatcher` at the start, to be copied. All copies share its lexer, so one can break the others."""
    from llguidance import LLMatcher, LLParserLimits

    heading, _, text = grammar.partition("\n")
    # An object takes four items of a row for each optional property.
    limits = LLParserLimits(max_items_in_row=2**14, step_max_items=200_000, verbose_errors=False)
    parser = LLMatcher(load_tokenizer(heading), text, log_level=0, limits=limits)
    parser.compute_bitmask()  # the first mask is the dearest, and copies inherit its work
    return parser


def cause_of(parser: Any) -> str:
    """Its error in one line, less the quoted grammar."""
    quoting = re.compile(r"\s*(\d* \||\^+$)|<non-verbose")
    lines = [line for line in parser.get_error().split("\n") if not quoting.match(line)]
    error = " ".join(" ".join(lines).split())
    return "no token can follow" if error.startswith("NoExtension") else shortened(error)


def shortened(text: str, max_chars: int = 400) -> str:
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} ... {text[-max_chars // 2 :]}"


def _has_duplicates(text: bytes) -> bool:
    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        if text.lstrip().startswith(b"{"):
            parts = [key for key, _ in json.loads(text, object_pairs_hook=list)]
        else:
            items = json.loads(text, parse_float=number)
            parts = [json.dumps(item, sort_keys=True) for item in items] if isinstance(items, list) else []
    except (ValueError, RecursionError):  # what cannot be read cannot be vouched for
        return True
    return len(set(parts)) < len(parts)


class Matcher:
    """llguidance raises nothing: a parser that meets an error is broken for good, and allows only the end."""

    def __init__(self, grammar: str) -> None:
        grammar, _, stops = grammar.partition(STOPS)
        self.stop_ids, self.min_tokens = json.loads(stops or "[[], 0]")
        self.may_stop: list[bool] = []  # at each position of the running verification, if it has stop ids
        self.vocabulary = Vocabulary(*json.loads(grammar.partition("\n")[0]))
        self.output: list[int] = []
        self.parser: Any = None  # None where it is broken
        self.fault = ""  # why it last broke
        self.debt_s = 0.0
        self._grammar = grammar
        self._forces = not grammar.rstrip("}]").endswith(json.dumps(NO_FORCING)[1:])
        self._consumed = 0

    @property
    def ready(self) -> bool:
        """Whether the parser stands after the output. It stops short of an illegal token or an end."""
        return self.parser is not None and self._consumed == len(self.output)

    def follow(self, start: int, tokens: list[int]) -> None:
        """These are the output's tokens from `start` on."""
        num_unchanged = start + len(
            [*takewhile(lambda pair: pair[0] == pair[1], zip(self.output[start:], tokens))]
        )
        self.output[start:] = tokens
        shares_a_lexer = not self.fault
        self._catch_up(num_unchanged)
        if self.parser is None and shares_a_lexer:
            self._catch_up(0)

    def _catch_up(self, num_unchanged: int) -> None:
        """`same` of the tokens that the parser has consumed still stand."""
        if self.parser is None and not self._restart():
            return
        if self._consumed > num_unchanged:
            self.parser.rollback(self._consumed - num_unchanged)
            self._consumed = num_unchanged
        rest = self.before_end(self.output[self._consumed :])
        with self._timed(len(rest)):
            self._consumed += self.parser.try_consume_tokens(rest)
            forced = len(self.parser.compute_ff_bytes()) if self._forces else 0  # asking would force them
        if forced > MAX_FORCED_BYTES:
            self.fault = f"it leaves no choice for {forced} bytes in a row; the limit is {MAX_FORCED_BYTES}"
            self.parser = None

    def extend(self, tokens: list[int]) -> None:
        self.follow(len(self.output), tokens)

    def before_end(self, tokens: list[int]) -> list[int]:
        """A stopped parser takes an end token without counting it, which would upset a rollback."""
        return [*takewhile(lambda token: token not in self.vocabulary.ends, tokens)]

    def length_to_stop(self, tokens: list[int]) -> int:
        """How many tokens of the running verification lead up to and include a stop id, or else 0."""
        stops = (allowed and token in self.stop_ids for allowed, token in zip(self.may_stop, tokens))
        return next((length for length, is_stop in enumerate(stops, 1) if is_stop), 0)

    def forced(self, max_tokens: int) -> list[int]:
        """The next tokens for which the mask leaves no choice."""
        if max_tokens <= 0 or not self.ready:
            return []
        with self._timed(1):
            return self.parser.compute_ff_tokens()[:max_tokens]

    def fill(self, masks: NDArray[np.int32], proposal: list[int]) -> None:
        """Row j gets the mask after j proposed tokens. Past an illegal one or an error, rows stay zero."""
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
        """Whether the output, ending in these tokens, has an item or a key twice where all must differ."""
        if DISTINCT not in self._grammar:
            return False
        fresh = Matcher(self._grammar)  # its own parser has the captures of rejected proposals too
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
        """Once it has broken, it gets a lexer of its own, and pays for that."""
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
        """Counts the thread's own time, so that a busy machine is held against no grammar."""
        began = time.thread_time()
        yield
        self.debt_s = max(0.0, self.debt_s + time.thread_time() - began - TOKEN_S * tokens)
        self.drop_if_broken()
