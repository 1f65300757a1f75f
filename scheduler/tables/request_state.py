"""What is kept of a request outside the table's arrays: its tokens, their hashes, and a guess made ahead."""

from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import NO_INTS, TARGET, Floats, Ints, Request
from nebulasd.scheduler.tables.blocks import IntArray
from nebulasd.scheduler.tables.columns import NONE


@dataclass(eq=False, kw_only=True, slots=True)
class RequestState:
    """A request from its arrival to its end. It outlives its row when it goes back to the queue."""

    request: Request
    id: int  # this and `stop_ids` are copied from `request`, since every commit reads them
    stop_ids: frozenset[int]
    order: int  # as in `RequestColumns`
    limit: int  # the longest that prompt plus output may grow
    tokens: IntArray  # the committed tokens, then the proposal that awaits verification
    salt: bytes  # seeds its block hashes: its tenant, or a unique value if prefix caching is off
    score_from: int  # the next position whose logprob is owed, or NONE
    row: int = NONE  # NONE while it is queued
    draft_deaths: int = 0  # draft workers in a row that died while running it
    target_deaths: int = 0  # the same for target workers
    last_worker: list[int] = field(default_factory=lambda: [NONE, NONE])  # by stage
    unreported: dict[str, Any] = field(default_factory=dict)  # fields for its next `Update`
    _keys: list[bytes] = field(default_factory=list)
    _text: Ints = field(default_factory=lambda: NO_INTS)  # the first `_copied` tokens, and room for more
    _copied: int = 0

    def text(self, length: int) -> Ints:
        """Return the first `length` tokens, which must be committed, as an array that a lookup may keep.

        Only new tokens are copied, unless the buffer has to grow.
        """
        if length > len(self._text):
            self._text = np.empty(min(2 * length, self.limit), np.int32)
            self._copied = 0
        self._text[self._copied : length] = self.tokens[self._copied : length]
        self._copied = length
        return self._text[:length]

    def keys(self, blocks: int) -> list[bytes]:
        """Return the chained hashes of the first `blocks` blocks, which must be full of committed tokens."""
        keys = self._keys
        for i in range(len(keys), blocks):
            block = self.tokens[i * BLOCK : (i + 1) * BLOCK].tobytes()
            keys.append(blake2b((keys[-1] if keys else self.salt) + block, digest_size=16).digest())
        return keys[:blocks]

    def as_long(self) -> "RequestState":
        """Return a copy with new block hashes, since the same tokens have other KV past LongRoPE's switch."""
        return replace(self, tokens=self.tokens[:], salt=self.salt + b"long", _keys=[])

    def arrive(self, stage: int, worker: int, num_computed: int) -> bool:
        """Note for the client that the request's KV is now on `worker`. Return whether it has migrated."""
        last = self.last_worker[stage]
        self.last_worker[stage] = worker
        if last == NONE and stage == TARGET:
            self.unreported["cached_tokens"] = num_computed
        moved = last not in (NONE, worker)
        if moved:
            self.unreported["migrations"] = self.unreported.get("migrations", 0) + 1
        return moved


class Guess(NamedTuple):
    """A proposal that was drafted ahead. It is valid if the tokens from `start` on equal `premise`."""

    start: int
    premise: list[int]
    proposal: Ints
    confidence: Floats
    forced: np.ndarray  # whether a grammar forced each of its tokens
