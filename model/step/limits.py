"""The limits that size a worker's buffers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebulasd.ragged import BLOCK

Int32s = NDArray[np.int32]

# To bound memory, logits are computed for only this many rows at a time.
SAMPLE_ROWS = 512  # in the model's dtype
FLOAT_ROWS = 128  # in float32, which penalties, logprobs and users' verifiers need


@dataclass(frozen=True)
class BufferLimits:
    rows: int  # sequences per batch
    tokens: int  # tokens per forward
    length: int  # the longest request
    depth: int  # the deepest proposal
    graphs: bool
    taped_ahead: int = field(default=0, kw_only=True)  # on a CPU, the sizes up to this are taped at start-up
    tree: int = field(default=0, kw_only=True)  # the most tokens of a tree; 0 if there are only chains
    runners_up: bool = field(default=False, kw_only=True)  # whether a built-in drafter may add branches
    expands: bool = field(default=False, kw_only=True)  # whether branches get children, or are all leaves
    # Float32 [slots, floats], for a model with recurrent layers. By default a runner allocates its own.
    states: Any = field(default=None, kw_only=True)

    @property
    def records(self) -> int:
        """The most tokens by which a request's computed tokens may be ahead of its recurrent state."""
        return self.depth + 1

    @property
    def frontier_rows(self) -> int:
        """The most nodes that one draft step may expand, in all of a batch's trees."""
        widest = min(self.rows * self.tree, self.tokens, SAMPLE_ROWS) if self.expands else 0
        return max(self.rows, widest)

    @property
    def table_entries(self) -> int:
        """The most entries that one batch's block tables can have in all."""
        return self.rows * ((self.length + max(self.depth, self.tree)) // BLOCK + 2)
