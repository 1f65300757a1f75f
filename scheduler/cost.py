"""The cost model: predicted times of a batch (phi of Eq. 4) and of KV copies (Eq. 9)."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from nebulasd.scheduler.messages import MAX_DEPTH

MAX_ROUND_TOKENS = MAX_DEPTH + 2  # the most that a round with a chain can need, and the least prefill chunk
Tokens = TypeVar("Tokens", float, np.ndarray)


class BatchShape(NamedTuple):
    """The descriptor z of Eq. 4."""

    rows: int
    tokens: int  # in the first forward
    context: int  # computed tokens, summed over the requests
    steps: int = 0  # the longest proposal that the batch drafts
    prefill: bool = False  # whether a request has more tokens to run than a round can need


@dataclass(frozen=True)
class Cost:
    """The times of one model on one device."""

    tokens: tuple[int, ...]  # a forward of this many tokens, with no context ...
    seconds: tuple[float, ...]  # ... takes this long; linear between the points and past the last
    context_s: float  # added for each position of KV that a forward reads
    catch_up_s: float  # added for each token of a draft's first forward beyond one per request
    token_bytes: int  # of KV
    fetch_bytes_per_s: float
    write_bytes_per_s: float
    one_pass: bool = False  # a drafter that proposes all its tokens in one forward
    sequence_s: float = 0.0  # added for each sequence of a forward, to read and write its recurrent state

    def forward_s(self, tokens: int) -> float:
        point, part = self.locate(tokens)
        return self.seconds[point] + part * (self.seconds[point + 1] - self.seconds[point])

    def locate(self, tokens: int) -> tuple[int, float]:
        """Return the index of the curve's point before `tokens`, and the fraction of the way to the next."""
        after = max(min(bisect_left(self.tokens, tokens), len(self.tokens) - 1), 1)
        before = self.tokens[after - 1]
        return after - 1, max(tokens - before, 0) / (self.tokens[after] - before)

    def terms(self, work: BatchShape) -> tuple[int, int, int]:
        """Return a batch's number of forwards, the tokens of each, and the first one's catch-up tokens."""
        if not work.steps:
            return 1, work.tokens, 0
        if self.one_pass:
            return 1, work.tokens + work.rows * (work.steps - 1), 0
        return work.steps, work.rows, work.tokens - work.rows

    def batch_s(self, work: BatchShape) -> float:
        forwards, tokens, further = self.terms(work)
        each_s = self.forward_s(tokens) + self.context_s * work.context + self.sequence_s * work.rows
        return forwards * each_s + self.catch_up_s * further

    def curve(self, tokens: np.ndarray, context: int) -> np.ndarray:
        """Return the time of one forward for each count in `tokens`, whose last must be the largest."""
        far = self.tokens[-1] + int(tokens[-1])
        seconds = np.interp(tokens, (*self.tokens, far), (*self.seconds, self.forward_s(far)))
        return seconds + self.context_s * context

    def head_shape(self, work: BatchShape) -> BatchShape:
        """Return a draft head's part of a target batch.

        A head's time depends on the requests, not on their tokens. A one-pass head runs its whole block at
        any depth.
        """
        return BatchShape(work.rows, work.rows, work.context, 1 if self.one_pass else work.steps)

    def fetch_s(self, tokens: Tokens) -> Tokens:
        """T_in of Eq. 9."""
        return tokens * (self.token_bytes / self.fetch_bytes_per_s)

    def write_s(self, tokens: float) -> float:
        """T_wb of Eq. 9."""
        return tokens * (self.token_bytes / self.write_bytes_per_s)


@dataclass(frozen=True)
class Network:
    """The link between nodes."""

    latency_s: float = 2e-3
    bytes_per_s: float = 1e9

    def ship_s(self, cost: Cost, tokens: Tokens) -> Tokens:
        """The time to move KV from one node's host store to a device of another node."""
        return self.latency_s + tokens * (cost.token_bytes / self.bytes_per_s) + cost.fetch_s(tokens)
