"""All that a draft worker asks of a proposer."""

from typing import Protocol

from torch import Tensor

from nebulasd.model.step.limits import BufferLimits
from nebulasd.scheduler.messages import Proposals, Run


class Drafter(Protocol):
    """A user's class is built from the target's `ModelConfig` and the keywords of `draft_config`."""

    kv_width: int  # elements of its pool for each token

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        """What it keeps of a request belongs in `pool` [blocks + 1, 16, kv_width], and moves with it."""

    def propose(self, run: Run) -> Proposals:
        """Take in each member's tokens, and propose up to `depth` more."""
