"""The attention mask: which positions of its sequence a query sees. This module does not import torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class AttentionMask:
    causal: bool = True  # a query sees no position after its own
    shifted: bool = False  # position 0 is seen only by itself
    window: int = 0  # the sliding window, in positions up to and including the query; 0 for none
    slides: bool = True  # otherwise every query of a sequence has the window of the first

    def oldest(self, num_computed: Any, position: Any) -> Any:
        """Return the first position in the window of the query at `position`, which may be negative.

        The query's sequence has `num_computed` computed tokens. With no window, the result is 0. The
        arguments may be integers, arrays or tensors.
        """
        if not self.window:
            return 0 * position  # zeros in the shape of `position`
        newest = position if self.slides else num_computed
        return newest + 1 - self.window


CAUSAL = AttentionMask()
