"""What passes between clients, the scheduler and workers: plain numbers and flat arrays.

Batch and shipment ids are never reused, so an event about one that is gone is recognised as stale.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nebulasd.ragged import starts
from nebulasd.scheduler.layout import BatchLayout

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length", "error"]

DRAFT, TARGET = 0, 1
STAGES = ("draft", "target")
MAX_DEPTH = 16
MAX_LOGPROBS = 20
DRAFTED, LOOKED_UP, FORCED = 0, 1, 2  # where a proposed token came from
SOURCES = ("draft", "lookup", "grammar")
NO_INTS: Ints = np.empty(0, np.int32)
NO_FLOATS: Floats = np.empty(0, np.float32)

SAMPLING = np.dtype(
    [
        ("seed", "u8"),
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("prompt_len", "i4"),
        ("min_len", "i4"),  # banned ids cannot be picked at positions below this
        ("score_from", "i4"),  # the first position whose logprob is wanted; -1 for none
        ("logprobs", "i4"),  # alternatives wanted for each scored position
        ("admitted_len", "i4"),  # of its text then, which chooses its rotations under LongRoPE
    ],
    align=True,
)


@dataclass(frozen=True)
class Sampling:
    """How the target picks tokens. The front end has already checked and clamped every value."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; below 2**31
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**64)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # no stop id is picked until the output is this long; below 2**31

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Sequence[int]  # not empty, and shorter than the engine's `max_len`
    max_tokens: int  # at least 1
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    speculate: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: bool = False  # also score the prompt from its second token on; needs `logprobs`
    grammar: str = ""  # that the output must match, as `model/step/grammar.py` reads it
    explain: bool = False  # report each round's proposal
    tenant: bytes = b""  # requests share KV and what a lookup has learnt only within one
    account: int = 0  # under load, each account gets an equal share of the engine


class Update(NamedTuple):
    """A request's progress in one target batch. Every count is an increment."""

    id: int
    tokens: list[int]
    drafted: int = 0
    accepted: int = 0  # the first `accepted` of `tokens` came from the draft
    sources: bytes = b""  # of each drafted token; those past its end are DRAFTED
    migrations: int = 0
    cached_tokens: int = 0
    finish: Finish | None = None
    error: str | None = None
    # One row per newly scored token, in order: prompt tokens (if asked for), then `tokens`.
    # Column 0 is the token itself; the other `Request.logprobs` columns are the likeliest ones.
    logprob_ids: NDArray[np.int32] | None = None
    logprobs: NDArray[np.float32] | None = None
    # Under `Request.explain`, the tokens that were verified, and the raw confidence in each.
    proposed: Sequence[int] = ()
    confidence: Sequence[float] = ()


@dataclass
class Updates:
    """Many an `Update`, by column, since the engine's time is scarcer than a client's."""

    ids: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # `counts` of them for each
    drafted: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    sources: list[bytes] = field(default_factory=list)
    rare: dict[int, dict[str, Any]] = field(default_factory=dict)  # by id: the other fields, where set

    def __iter__(self) -> Iterator[Update]:
        spans = pairwise(accumulate(self.counts, initial=0))
        for id, (start, end), drafted, accepted, sources in zip(
            self.ids, spans, self.drafted, self.accepted, self.sources
        ):
            yield Update(id, self.tokens[start:end], drafted, accepted, sources, **self.rare.get(id, {}))


class Ragged(NamedTuple):
    """A run of values for each member of a batch, end to end."""

    counts: Ints = NO_INTS
    values: Ints = NO_INTS

    @classmethod
    def of(cls, runs: Sequence[Collection[int]]) -> "Ragged":
        values = [value for run in runs for value in run]
        return cls(np.array([len(run) for run in runs], np.int32), np.array(values, np.int32))

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> "Ragged":
        joined = "".join(texts).encode("utf-32-le")
        return cls(np.array([len(text) for text in texts], np.int32), np.frombuffer(joined, np.int32))

    def split(self) -> list[Ints]:
        return np.split(self.values, np.maximum(self.counts, 0).cumsum())[:-1]

    def texts(self) -> list[str]:
        return [run.tobytes().decode("utf-32-le") for run in self.split()]


class Extras(NamedTuple):
    """What only some members' sampling needs. If none needs any, even the counts are empty."""

    history: Ragged = Ragged()  # every committed token, for members with a penalty or with prompt logprobs
    bias_ids: Ragged = Ragged()
    bias: Floats = NO_FLOATS
    banned: Ragged = Ragged()


class Slots(NamedTuple):
    """The request slots of a batch's sequences (`tables/slots.py`)."""

    numbers: Ints = NO_INTS  # for each sequence, or -1 if it needs none; empty if none does
    released: Ints = NO_INTS  # slots whose requests have ended, to be emptied before the batch runs


class Guided(NamedTuple):
    """The members that pick or propose under a grammar. The worker has a matcher for each, in a slot."""

    sequences: Ints = NO_INTS  # their places in the batch
    grammars: Ragged = Ragged()  # texts; empty where the slot already has this request's matcher
    known: Ints = NO_INTS  # output tokens that the slot has been sent before
    tokens: Ragged = Ragged()  # the output from there on, up to the member's first pick
    forced: Ints = NO_INTS  # the most tokens that a target is to put in `Verified.forced`


class Proposals(NamedTuple):
    """What a drafter or a lookup answers."""

    tokens: Ragged = Ragged()  # for each member, from none to its `depth`
    confidence: Floats = NO_FLOATS  # if known, a guess at each token's chance to stand if those before it do
    kept: Ints = NO_INTS  # if any, for each member the proposed tokens whose KV the drafter has written
    forced: Ints = NO_INTS  # if any, the places in `tokens.values` at which a grammar left no choice


class Verified(NamedTuple):
    """What a target answers."""

    tokens: Ragged = Ragged()  # those accepted, then its own; a count is -1 where no token could be picked
    # For each sequence, the leading positions whose KV agrees with its committed and its new tokens.
    num_valid: Ints = NO_INTS
    # If any, the scored positions of each member: consecutive, from max(score_from, held + 1) to the last
    # new token, or for a chunk to held + count. Rows are flat, 1 + max(logprobs) wide.
    score_counts: Ints = NO_INTS
    score_ids: Ints = NO_INTS
    scores: Floats = NO_FLOATS
    forced: Ragged = Ragged()  # for each guided member, the only tokens that can follow its new ones
    faults: Ragged = Ragged()  # if any, a text for each guided member: why its grammar cannot go on
    stop_after: Ints = NO_INTS  # if any, for each member the new tokens up to its grammar's stop id, or 0


NO_EXTRAS = Extras()
NO_GUIDED = Guided()
NO_SLOTS = Slots()
NO_PROPOSALS = Proposals()
NO_VERIFIED = Verified()


@dataclass(frozen=True)
class Prepare:
    """Fetch KV from the host store for a batch that will run later."""

    worker: int
    batch: int
    segments: Ints  # flat triples (device slot, host slot, tokens), none crossing a block


@dataclass(frozen=True, kw_only=True)
class Run:
    """Each member holds `num_computed` positions; run the tokens after them once the batch's fetch has ended.

    A member with neither picks nor depth is a chunk of a prefill, which only fills KV.
    """

    worker: int
    batch: int
    ids: Ints  # of the requests
    held: Ints
    tokens: Ragged  # at least 1 each; on a target, they end with the member's proposal
    tables: Ragged  # block ids, enough for every position that the run writes
    sampling: NDArray[np.void]  # of dtype SAMPLING
    picks: Ints  # a target picks after each of a member's last `num_logits` tokens: 1 + its proposal's length
    depth: Ints  # a draft proposes up to this many tokens, and so does a target's head after its picks
    extras: Extras = NO_EXTRAS
    guided: Guided = NO_GUIDED
    slots: Slots = NO_SLOTS
    # A draft that can stops a member's proposal once the product of its confidences falls below this.
    min_confidence: float = 0.0

    @cached_property
    def layout(self) -> BatchLayout:
        return BatchLayout(
            num_computed=self.held,
            counts=self.tokens.counts,
            num_logits=self.picks,
            tokens=self.tokens.values,
            block_tables=self.tables.values,
            table_starts=starts(self.tables.counts),
            sampling=self.sampling,
        )


@dataclass(frozen=True)
class Export:
    """Write the new committed KV of a batch that has run back to the host store."""

    worker: int
    batch: int
    segments: Ints  # as in Prepare


@dataclass(frozen=True)
class Ship:
    """Copy KV from one node's host store to another's."""

    shipment: int
    stage: int
    source: int
    destination: int
    segments: Ints  # flat triples (destination slot, source slot, tokens)


@dataclass(frozen=True)
class Fetched:
    batch: int
    began: float
    at: float


@dataclass(frozen=True)
class Started:
    batch: int
    at: float


@dataclass(frozen=True, kw_only=True)
class Done:
    batch: int
    began: float
    at: float
    verified: Verified = NO_VERIFIED
    proposals: Proposals = NO_PROPOSALS
    drafting_s: float = 0.0  # how much of its time a target's head took, if that is known


@dataclass(frozen=True)
class Exported:
    batch: int
    began: float
    at: float


@dataclass(frozen=True)
class Shipped:
    shipment: int
    ok: bool


Command = Prepare | Run | Export | Ship
Event = Fetched | Started | Done | Exported | Shipped
