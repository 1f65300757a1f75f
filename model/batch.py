"""What a worker is asked and what it answers, and the limits that size its buffers."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from nebulasd.kernels.dispatch import BLOCK
from nebulasd.kernels.ragged import Ints

Int32s = NDArray[np.int32]
Floats = NDArray[np.float32]

# Logits exist for only this many rows at a time: in the model's dtype, and in float32 for the rarer features.
PICK_ROWS = 512
FLOAT_ROWS = 128


class Batch(Protocol):
    """The fields of `scheduler.messages.Run`, which says what each means."""

    @property
    def held(self) -> Int32s: ...
    @property
    def counts(self) -> Int32s: ...
    @property
    def tokens(self) -> Int32s: ...
    @property
    def picks(self) -> Int32s: ...
    @property
    def table_counts(self) -> Int32s: ...
    @property
    def tables(self) -> Int32s: ...
    @property
    def sampling(self) -> NDArray[np.void]: ...
    @property
    def history_counts(self) -> Int32s: ...
    @property
    def history(self) -> Int32s: ...
    @property
    def bias_counts(self) -> Int32s: ...
    @property
    def bias_ids(self) -> Int32s: ...
    @property
    def bias(self) -> Floats: ...
    @property
    def banned_counts(self) -> Int32s: ...
    @property
    def banned(self) -> Int32s: ...
    @property
    def min_confidence(self) -> float: ...


@dataclass(frozen=True)
class Output:
    """Flat arrays, as in `scheduler.messages.Done`."""

    counts: Int32s
    tokens: Int32s
    score_counts: Int32s
    score_ids: Int32s = field(default_factory=lambda: np.empty(0, np.int32))
    scores: Floats = field(default_factory=lambda: np.empty(0, np.float32))

    @classmethod
    def unscored(cls, counts: Ints, tokens: Ints) -> "Output":
        return cls(counts.astype(np.int32), tokens.astype(np.int32), np.zeros(len(counts), np.int32))


@dataclass(frozen=True)
class BufferLimits:
    rows: int  # members per batch
    tokens: int  # tokens per forward
    length: int  # the longest request
    depth: int  # the deepest proposal
    graphs: bool

    @property
    def table_entries(self) -> int:
        return self.rows * ((self.length + self.depth) // BLOCK + 2)


def slots_of(tables: Ints, table_starts: Ints, positions: Ints) -> Ints:
    """The pool slot of each position, given where its member's table starts."""
    return tables[table_starts + positions // BLOCK] * BLOCK + positions % BLOCK
