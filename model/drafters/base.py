"""The contract of every drafter, built in or plugged in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.sampling import sample
from nebulasd.kernels.sampling_metadata import make_metadata
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.slots import Slot
from nebulasd.ragged import Ints
from nebulasd.scheduler.messages import MAX_DEPTH, Proposals, Ragged, Run

NO_STATES = torch.empty(0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class DraftRun(Run):
    """A batch, as a drafter gets it. `held` counts each sequence's computed tokens."""

    request_slots: Sequence[Slot] = ()  # for each sequence
    states: Tensor = NO_STATES  # with taps: [tokens, taps, hidden], valid during this call
    verified: Callable[[], Ragged] = Ragged  # with taps: waits, then gives each sequence's new tokens

    @classmethod
    def of(cls, run: Run, request_slots: Sequence[Slot], **more: Any) -> "DraftRun":
        fields = {name: getattr(run, name) for name in Run.__annotations__}
        draft_run = cls(**fields, request_slots=request_slots, **more)
        vars(draft_run)["layout"] = run.layout  # so that what a target has derived is not derived again
        return draft_run

    def pick(
        self, logits: Tensor, members: Sequence[int] | Ints, positions: Sequence[int] | Ints
    ) -> tuple[Tensor, Tensor]:
        """Sample a token from each row of `logits`, and return the tokens and their confidences.

        Row i is for the sequence with index `members[i]` in the batch, at position `positions[i]`. The
        request's temperature, filters and seeded noise are applied as the target will apply them. A
        confidence is the token's softmax probability after the noise is added. A row with a NaN gives -1.
        """
        if logits.ndim != 2 or not len(logits) == len(members) == len(positions):
            raise ValueError(
                f"pick takes a row of logits for each member and position, not {list(logits.shape)} "
                f"for {len(members)} and {len(positions)}"
            )
        metadata = make_metadata(
            self.sampling[np.asarray(members, np.int32)], np.asarray(positions, np.int32)
        )
        tokens = logits.new_empty(len(logits), dtype=torch.int32)
        confidence = logits.new_empty(len(logits), dtype=torch.float32)
        if len(logits):
            step_metadata = torch.from_numpy(metadata).to(logits.device)
            sample(logits.detach().float().contiguous(), step_metadata, tokens, confidence)
        return tokens, confidence


class Drafter:
    """The base of all drafters. The constructor takes the target's `ModelConfig` and keywords, and loads
    nothing.

    A drafter without `taps` runs on the draft workers. One with `taps` runs on the target's worker, after
    each forward.
    """

    kv_width: int  # elements of the KV pool for each token
    taps: tuple[int, ...] = ()  # the target's layers whose input it reads
    one_pass: bool = False  # whether a deep proposal takes no longer than a short one
    max_depth: int = MAX_DEPTH

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        """Called once for each device, before the KV pools are sized.

        If the drafter has taps, `target` is the target model, with `embed` and `logits`.
        """

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        """Called on each worker's shallow copy of the drafter.

        `pool` is the paged KV pool, [blocks + 1, 16, kv_width]. What is written there moves with its request.
        """

    def propose(self, run: DraftRun) -> Proposals:
        """Run each sequence's new tokens, and propose up to `run.depth` draft tokens after them."""
        raise NotImplementedError("a drafter must have propose(run)")
