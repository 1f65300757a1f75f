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

from nebulasd.ragged import ranges, starts
from nebulasd.scheduler.layout import BatchLayout

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length", "error"]

DRAFT, TARGET = 0, 1
STAGES = ("draft", "target")
MAX_DEPTH = 16
MAX_TREE = 64  # the most tokens in one proposal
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
        ("prompt_len", "i4"),  # presence and frequency penalties count the tokens from here on
        ("min_len", "i4"),  # banned ids cannot be sampled at positions below this
        ("score_from", "i4"),  # the first position whose logprob is wanted; -1 for none
        ("logprobs", "i4"),  # alternatives wanted for each scored position
        ("admitted_len", "i4"),  # the length at admission, which selects LongRoPE's cos/sin cache
    ],
    align=True,
)


@dataclass(frozen=True)
class Sampling:
    """How the target samples tokens. The front end has already checked and clamped every value."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; below 2**31
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**64)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # no stop id is sampled until the output is this long; below 2**31

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Request:
    """A request as a client submits it."""

    id: int
    prompt: Sequence[int]  # not empty, and shorter than the engine's `max_len`
    max_tokens: int  # at least 1
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    speculate: bool = True  # False decodes it without proposals
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: bool = False  # also score the prompt from its second token on; needs `logprobs`
    grammar: str = ""  # constrains the output; in the form that `model/step/grammar.py` reads
    explain: bool = False  # report each round's proposal
    tenant: bytes = b""  # only requests of one tenant share cached KV and what a lookup has learnt
    account: int = 0  # under load, each account gets an equal share of the engine
    earlier_output: int = 0  # the prompt ends with this many tokens of output, which penalties count as such


class Update(NamedTuple):
    """A request's progress in one target batch. Every count is an increment."""

    id: int
    tokens: list[int]  # the new output tokens
    drafted: int = 0  # proposed tokens that were verified
    accepted: int = 0  # the first `accepted` of `tokens` were proposed ones
    sources: bytes = b""  # the source of each drafted token; trailing DRAFTED entries are left out
    migrations: int = 0  # moves from one worker to another
    cached_tokens: int = 0  # prompt tokens that hit the prefix cache
    finish: Finish | None = None
    error: str | None = None
    # One row per newly scored token, in order: prompt tokens (if asked for), then `tokens`.
    # Column 0 is the token itself; the other `Request.logprobs` columns are the likeliest ones.
    logprob_ids: NDArray[np.int32] | None = None
    logprobs: NDArray[np.float32] | None = None
    # Under `Request.explain`, the tokens that were verified, and the raw confidence in each.
    proposed: Sequence[int] = ()
    confidence: Sequence[float] = ()
    parents: Sequence[int] = ()  # for a tree, each draft token's parent; the accepted path is listed first


@dataclass
class Updates:
    """The `Update`s of one batch, by column. The client unpacks them, which saves the engine's time."""

    ids: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # the number of new tokens of each request
    tokens: list[int] = field(default_factory=list)  # all new tokens, end to end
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
    """A list of integers for each sequence of a batch: the lists' lengths, and their values end to end."""

    counts: Ints = NO_INTS
    values: Ints = NO_INTS

    @classmethod
    def of(cls, runs: Sequence[Collection[int]]) -> "Ragged":
        values = [value for run in runs for value in run]
        return cls(np.array([len(run) for run in runs], np.int32), np.array(values, np.int32))

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> "Ragged":
        """Pack strings as their code points. `texts` unpacks them."""
        joined = "".join(texts).encode("utf-32-le")
        return cls(np.array([len(text) for text in texts], np.int32), np.frombuffer(joined, np.int32))

    def split(self) -> list[Ints]:
        return np.split(self.values, np.maximum(self.counts, 0).cumsum())[:-1]

    def texts(self) -> list[str]:
        return [run.tobytes().decode("utf-32-le") for run in self.split()]


class Extras(NamedTuple):
    """Sampling inputs that only some sequences need. If none needs any, even the counts are empty."""

    history: Ragged = Ragged()  # all committed tokens, for sequences with a penalty or prompt logprobs
    bias_ids: Ragged = Ragged()  # the token ids of each sequence's logit bias
    bias: Floats = NO_FLOATS  # one for each of `bias_ids.values`
    banned: Ragged = Ragged()  # the stop ids of each sequence that has not reached `min_tokens`


class Slots(NamedTuple):
    """The request slots of a batch's sequences (`tables/slots.py`)."""

    numbers: Ints = NO_INTS  # for each sequence, or -1 if it needs none; empty if none does
    released: Ints = NO_INTS  # slots whose requests have ended, to be emptied before the batch runs


class Recurrence(NamedTuple):
    """What becomes of each sequence's recurrent state. The arrays are empty for a model that has none.

    `starts` is at most the computed tokens (`Run.held`), and at most `finals`. For each computed token past
    `starts`, the slot has a record from which the state can be advanced.
    """

    starts: Ints = NO_INTS  # the tokens that the state includes now
    finals: Ints = NO_INTS  # those that it is to include after the batch; none of them can be rejected
    snapshots: Ints = NO_INTS  # flat triples (sequence, position, the spare slot that gets that state)


class Guided(NamedTuple):
    """The sequences that sample or propose under a grammar. The worker keeps a matcher for each, in a slot.

    All fields have one entry for each such sequence.
    """

    sequences: Ints = NO_INTS  # the sequence's index in the batch
    grammars: Ragged = Ragged()  # texts; empty where the slot already has this request's matcher
    known: Ints = NO_INTS  # the number of output tokens that the slot has already been sent
    tokens: Ragged = Ragged()  # the output from there on, up to the first position that is sampled
    forced: Ints = NO_INTS  # the most jump-forward tokens that a target is to put in `Verified.forced`


class Proposals(NamedTuple):
    """The draft tokens that a drafter or a lookup returns. All fields but `tokens` may be empty."""

    tokens: Ragged = Ragged()  # for each sequence, from 0 to `depth` tokens
    # For each token, an estimate of its acceptance probability, given that those before it are accepted.
    confidence: Floats = NO_FLOATS
    kept: Ints = NO_INTS  # for each sequence, the number of proposed tokens whose KV the drafter has written
    forced: Ints = NO_INTS  # the indices in `tokens.values` at which a grammar left no choice
    # For a tree, each token's parent: an index into its proposal, or -1. See `trees.py`.
    parents: Ragged = Ragged()


class Branch(NamedTuple):
    """A token that is offered beside a chain."""

    parent: int  # an index into the chain followed by its branches, or -1 for the last committed token
    token: int
    confidence: float


def chain_parents(counts: Ints) -> Ints:
    """Return the parent of each token of chains with these lengths: -1, 0, 1, ... for each chain."""
    return ranges(np.full_like(counts, -1), counts).astype(np.int32)


def add_branches(chains: Proposals, branches: Sequence[Sequence[Branch]]) -> Proposals:
    """Give each chain its branches. The chains must have confidences."""
    if not any(branches):
        return chains
    counts = chains.tokens.counts
    added = np.array([len(each) for each in branches], np.int32)
    ends = counts.cumsum().repeat(added)
    parents, tokens, confidence = zip(*(branch for each in branches for branch in each))
    return chains._replace(
        tokens=Ragged(counts + added, np.insert(chains.tokens.values, ends, tokens)),
        confidence=np.insert(chains.confidence, ends, confidence),
        forced=(chains.forced + ends.searchsorted(chains.forced, side="right")).astype(np.int32),
        parents=Ragged(counts + added, np.insert(chain_parents(counts), ends, parents)),
    )


class Verified(NamedTuple):
    """The result of a target batch. The fields after `num_valid` are empty if no sequence needs them."""

    # For each sequence, the accepted tokens and then the bonus token. A count is 0 for a prefill chunk, and
    # -1 where no token could be sampled.
    tokens: Ragged = Ragged()
    # For each sequence, the leading positions whose KV agrees with its committed and its new tokens.
    num_valid: Ints = NO_INTS
    # For each sequence, the number of positions with logprobs. They are consecutive, from max(score_from,
    # held + 1) to the last new token, or for a prefill chunk to held + count.
    score_counts: Ints = NO_INTS
    score_ids: Ints = NO_INTS  # a row of 1 + max(logprobs) token ids for each such position, flattened
    scores: Floats = NO_FLOATS  # the logprob of each of `score_ids`
    forced: Ragged = Ragged()  # for each guided sequence, the tokens that must follow (jump-forward)
    faults: Ragged = Ragged()  # for each guided sequence, a text that says why its grammar failed, if it did
    # For each sequence, the number of new tokens up to its grammar's stop id, or 0.
    stop_after: Ints = NO_INTS


NO_EXTRAS = Extras()
NO_GUIDED = Guided()
NO_SLOTS = Slots()
NO_RECURRENCE = Recurrence()
NO_PROPOSALS = Proposals()
NO_VERIFIED = Verified()


@dataclass(frozen=True)
class Prepare:
    """Fetch KV from the host store for a batch that will run later."""

    worker: int
    batch: int
    # Flat triples (device slot, host slot, tokens), none crossing a block. These are KV slots, not request
    # slots: block id * BLOCK + offset.
    segments: Ints


@dataclass(frozen=True, kw_only=True)
class Run:
    """Run one batch, once its fetch has ended. The arrays have one entry for each sequence.

    A sequence whose `picks` and `depth` are both 0 is a chunk of a prefill, which only fills KV.
    """

    worker: int
    batch: int
    ids: Ints  # request ids
    held: Ints  # computed tokens: the leading positions whose KV the worker already has
    tokens: Ragged  # the tokens to run after those, at least 1; on a target, they end with the proposal
    tables: Ragged  # block tables, long enough for every position that the run writes
    sampling: NDArray[np.void]  # of dtype SAMPLING
    # `num_logits`: a target samples after each of the last `picks` tokens, which is 1 + the proposal's
    # length. It is 0 on a draft.
    picks: Ints
    depth: Ints  # the most tokens to propose, by a draft or by a target's draft head after it has sampled
    extras: Extras = NO_EXTRAS
    guided: Guided = NO_GUIDED
    slots: Slots = NO_SLOTS
    recurrence: Recurrence = NO_RECURRENCE
    # The parent of each draft token, as in `Proposals`. It is empty if every proposal is a chain.
    parents: Ints = field(default_factory=lambda: NO_INTS)
    runners_up: int = 0  # 1 if a built-in drafter is to add branches, from its next-best tokens
    # A draft that can stop early ends a proposal once the product of its confidences falls below this.
    min_confidence: float = 0.0

    @cached_property
    def layout(self) -> BatchLayout:
        return BatchLayout(
            sequences=np.arange(len(self.held)),
            num_computed=self.held,
            counts=self.tokens.counts,
            num_logits=self.picks,
            tokens=self.tokens.values,
            block_tables=self.tables.values,
            table_starts=starts(self.tables.counts),
            sampling=self.sampling,
            draft_parents=self.parents,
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
    source: int  # a node, as is `destination`
    destination: int
    segments: Ints  # flat triples (destination slot, source slot, tokens)


@dataclass(frozen=True)
class Fetched:
    """The copy of a `Prepare` has ended. In all events, `began` and `at` are times in seconds."""

    batch: int
    began: float
    at: float


@dataclass(frozen=True)
class Started:
    """A batch began to compute at `at`."""

    batch: int
    at: float


@dataclass(frozen=True, kw_only=True)
class Done:
    """A batch has been computed."""

    batch: int
    began: float
    at: float
    verified: Verified = NO_VERIFIED  # from a target
    proposals: Proposals = NO_PROPOSALS  # from a draft, or from a target's draft head
    drafting_s: float = 0.0  # the part of the time that a target's draft head took, or 0 if unknown


@dataclass(frozen=True)
class Exported:
    """The copy of an `Export` has landed in the host store."""

    batch: int
    began: float
    at: float


@dataclass(frozen=True)
class Shipped:
    """The copy of a `Ship` has landed, or has failed."""

    shipment: int
    ok: bool


Command = Prepare | Run | Export | Ship
Event = Fetched | Started | Done | Exported | Shipped
