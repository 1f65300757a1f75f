"""Which positions of its member a query sees. Importing this costs no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class AttentionMask:
    causal: bool = True  # up to its own; otherwise later ones too
    shifted: bool = False  # position 0 is seen only by itself
    window: int = 0  # if any, the latest so many up to its own
    slides: bool = True  # otherwise every query of a member has the window of the first

    def oldest(self, num_computed: Any, position: Any) -> Any:
        """Where the window starts, which may be below 0, for a query after `num_computed` cached positions."""
        return (position if self.slides else num_computed) + 1 - self.window if self.window else 0 * position


CAUSAL = AttentionMask()
