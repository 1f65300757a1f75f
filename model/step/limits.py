"""The limits that size a worker's buffers."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nebulasd.ragged import BLOCK

Int32s = NDArray[np.int32]

# Logits exist for only this many rows at a time: in the model's dtype, and in float32 for the rarer features.
SAMPLE_ROWS = 512
FLOAT_ROWS = 128


@dataclass(frozen=True)
class BufferLimits:
    rows: int  # members per batch
    tokens: int  # tokens per forward
    length: int  # the longest request
    depth: int  # the deepest proposal
    graphs: bool
    taped_ahead: int = field(default=0, kw_only=True)  # on a CPU, the sizes up to this are taped at start-up

    @property
    def table_entries(self) -> int:
        return self.rows * ((self.length + self.depth) // BLOCK + 2)
