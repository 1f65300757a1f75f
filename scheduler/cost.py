"""How long stages and copies take: phi of Eq. 4, and Eq. 9."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from nebulasd.scheduler.messages import MAX_DEPTH

MAX_ROUND_TOKENS = MAX_DEPTH + 2  # the most tokens that a round can need; anything longer is a prefill
Tokens = TypeVar("Tokens", float, np.ndarray)
_MIDDLES = 1.5 * 2.0 ** np.arange(31) - 0.5  # of the numbers of each bit length


class BatchShape(NamedTuple):
    """The descriptor z of Eq. 4."""

    rows: int
    tokens: int  # in the first forward
    context: int  # positions held, summed over the members
    steps: int = 0  # the longest proposal that it makes
    prefill: bool = False  # whether a member takes in more tokens than a round can need


@dataclass(frozen=True)
class Cost:
    """One model on one device."""

    tokens: tuple[int, ...]  # a forward of this many tokens, with no context ...
    seconds: tuple[float, ...]  # ... takes this long; linear between the points and past the last
    context_s: float  # added for each position of KV that a forward reads
    catch_up_s: float  # added for each token of a draft's first forward past one per member
    token_bytes: int
    fetch_bytes_per_s: float
    write_bytes_per_s: float
    one_pass: bool = False  # a drafter that proposes all its tokens in one forward

    def forward_s(self, tokens: int) -> float:
        if tokens <= self.tokens[0]:
            return self.seconds[0]
        i = min(bisect_left(self.tokens, tokens), len(self.tokens) - 1)
        slope = (self.seconds[i] - self.seconds[i - 1]) / (self.tokens[i] - self.tokens[i - 1])
        return self.seconds[i - 1] + slope * (tokens - self.tokens[i - 1])

    def batch_s(self, work: BatchShape) -> float:
        reading = self.context_s * work.context
        if not work.steps:
            return self.forward_s(work.tokens) + reading
        if self.one_pass:
            return self.forward_s(work.tokens + work.rows * (work.steps - 1)) + reading
        catching_up = self.catch_up_s * (work.tokens - work.rows)
        return work.steps * (self.forward_s(work.rows) + reading) + catching_up

    def head_shape(self, work: BatchShape) -> BatchShape:
        """A head's part of a target's batch. It costs by members, and a block is run whole at any depth."""
        return BatchShape(work.rows, work.rows, work.context, 1 if self.one_pass else work.steps)

    def fetch_s(self, tokens: Tokens) -> Tokens:
        """T_in of Eq. 9."""
        return tokens * (self.token_bytes / self.fetch_bytes_per_s)

    def write_s(self, tokens: float) -> float:
        """T_wb of Eq. 9."""
        return tokens * (self.token_bytes / self.write_bytes_per_s)


@dataclass(frozen=True)
class Network:
    """Between nodes."""

    latency_s: float = 2e-3
    bytes_per_s: float = 1e9

    def ship_s(self, cost: Cost, tokens: Tokens) -> Tokens:
        """From one node's host store to a device of another."""
        return self.latency_s + tokens * (cost.token_bytes / self.bytes_per_s) + cost.fetch_s(tokens)


class Predictor:
    """A cost, corrected by what batches really took: overall, and for each power of two of tokens.

    A prefill costs less for each token than a round does, so it corrects only other prefills.
    """

    def __init__(self, cost: Cost) -> None:
        self.cost = cost
        self._overall = 0.0  # logarithms of observed / modelled
        self._by_size = np.zeros((2, 32))  # for rounds, and for prefills

    def __call__(self, work: BatchShape) -> float:
        correction = self._overall + self._by_size.item(int(work.prefill), work.tokens.bit_length())
        return self.cost.batch_s(work) * math.exp(correction)

    def curve(self, tokens: np.ndarray, context: int) -> np.ndarray:
        """For one forward of each of these many tokens. Corrections blend, so that they add no steps."""
        cost = self.cost
        far = cost.tokens[-1] + int(tokens[-1])
        seconds = np.interp(tokens, (*cost.tokens, far), (*cost.seconds, cost.forward_s(far)))
        correction = self._overall + np.interp(tokens, _MIDDLES, self._by_size[0, 1:])
        return (seconds + cost.context_s * context) * np.exp(correction)

    def observe(self, work: BatchShape, seconds: float) -> None:
        if seconds <= 0:  # simulated prefills can be free
            return
        # Clipped, so that one stall moves little. Sizes not seen lately fall back to the model.
        error = min(0.7, max(-0.7, math.log(seconds / self(work))))
        self._by_size *= 0.995
        self._by_size[int(work.prefill), work.tokens.bit_length()] += 0.2 * error
        self._overall += 0.0 if work.prefill else 0.1 * error


class Contrast:
    """What a target's verifications really cost against its plain steps, for each power of two of members.

    A `Predictor` spreads an error over the sizes that it does not see. Alone, it would take slow
    verifications for a slow machine, and never find that plain decoding is faster.
    """

    def __init__(self, predict: Predictor) -> None:
        self._predict = predict
        self._plain: dict[int, float] = {}  # observed / modelled
        self._verifying: dict[int, float] = {}

    def observe(self, work: BatchShape, seconds: float) -> None:
        if work.prefill or seconds <= 0:
            return
        size = work.rows.bit_length()
        errors = self._plain if 8 * work.tokens <= 9 * work.rows else self._verifying
        error = seconds / self._predict.cost.batch_s(work)
        known = errors.get(size, error)
        errors[size] = known + 0.25 * (min(error, 2 * known) - known)
        if errors is self._plain and size in self._verifying:  # it fades, so that drafting is tried again
            self._verifying[size] += 0.002 * (errors[size] - self._verifying[size])

    def optimism(self, work: BatchShape) -> float:
        size = work.rows.bit_length()
        plain = self._plain.get(size, 1.0)
        assumed = [
            self._predict(w) / self._predict.cost.batch_s(w) for w in (work, work._replace(tokens=work.rows))
        ]
        return max(self._verifying.get(size, plain) / plain * assumed[1] / assumed[0], 1.0)
