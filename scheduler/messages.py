"""Commands that the scheduler gives and events that it is told: plain numbers and flat arrays.

Batch and shipment ids are never reused, so an event about one that is gone is recognised as stale.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

DRAFT, TARGET = 0, 1
STAGES = ("draft", "target")
BLOCK = 16  # tokens per KV block; a slot is block * BLOCK + offset
NO_INTS: Ints = np.empty(0, np.int32)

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
    ],
    align=True,
)


@dataclass(frozen=True)
class Prepare:
    """Fetch KV from the host store for a batch that will run later."""

    worker: int
    batch: int
    segments: Ints  # flat triples (device slot, host slot, tokens), none crossing a block


@dataclass(frozen=True)
class Run:
    """Each member holds `held` positions; run the tokens after them once the batch's fetch has ended.

    Ragged fields are flat, with one count per member.
    """

    worker: int
    batch: int
    held: Ints
    counts: Ints  # at least 1
    tokens: Ints  # on a target, they end with the member's proposal
    # Tokens to pick. A draft proposes this many. A target picks after each of its last `picks`
    # tokens, which is 1 + the proposal's length. 0 on either marks a chunk that only fills KV.
    picks: Ints
    table_counts: Ints
    tables: Ints  # block ids, enough for every position that the run writes
    sampling: NDArray[np.void]  # of dtype SAMPLING
    # The rest is empty for most members, and for every member of a draft batch.
    history_counts: Ints
    history: Ints  # every committed token, for members with a penalty or with prompt logprobs
    bias_counts: Ints
    bias_ids: Ints
    bias: Floats
    banned_counts: Ints
    banned: Ints
    # A draft that can stops a greedy member's proposal once its chance to stand whole falls below this.
    min_confidence: float = 0.0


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


@dataclass(frozen=True)
class Done:
    batch: int
    began: float
    at: float
    # New tokens per member: a draft's proposal (it may be short), or a target's accepted tokens and
    # its own next one. -1 where a target's logits were NaN.
    counts: Ints
    tokens: Ints
    # Scored positions per member: consecutive, from max(score_from, held + 1) to the last new token,
    # or for a chunk to held + count. Rows are flat, 1 + max(logprobs) wide.
    score_counts: Ints
    score_ids: Ints
    scores: Floats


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
