"""A worker's recurrent states, and the plan by which a forward moves them (`kernels/recurrent/plan.py`)."""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.recurrent import plan as columns
from nebulasd.kernels.recurrent.plan import PLAN_WIDTH, LayerState
from nebulasd.model.checkpoint.recurrent import DeltaNet
from nebulasd.model.network.mixers import layer_states
from nebulasd.model.step.limits import BufferLimits, Int32s
from nebulasd.ragged import starts
from nebulasd.scheduler.layout import BatchLayout
from nebulasd.scheduler.messages import NO_INTS, Run

CPU_DUMMY_SLOTS = 8  # dummy batches share so many, since a CPU's slot takes memory only once it is used


class RecurrentPlanner:
    def __init__(self, delta: DeltaNet, limits: BufferLimits, device: torch.device) -> None:
        self._delta = delta
        self._limits = limits
        self._memory = limits.states
        if self._memory is None:
            self._memory = torch.empty(limits.rows, delta.state_bytes(limits.records) // 4, device=device)
        self._dummy_slots = len(self._memory[: CPU_DUMMY_SLOTS if device.type == "cpu" else None].zero_())
        most_steps = limits.tokens + min(limits.rows, limits.tokens) * limits.records
        self._steps = torch.empty(most_steps, delta.input_width, device=device)
        self._slots = self._starts = self._finals = NO_INTS
        self._snapshots: list[list[int]] = []

    def begin(self, run: Run) -> None:
        """Note where each state is, and how far the batch's first forward is to move it."""
        if len(run.recurrence.starts):
            self._slots = run.slots.numbers
            self._starts = run.recurrence.starts.copy()
            self._finals = run.recurrence.finals
        else:
            assert (run.ids < 0).all(), "only a dummy batch may leave out what becomes of its states"
            self._slots = np.arange(len(run.ids), dtype=np.int32) % self._dummy_slots
            self._starts = run.held.copy()
            self._finals = run.layout.lengths - np.maximum(run.picks - 1, 0)
        self._snapshots = run.recurrence.snapshots.reshape(-1, 3).tolist()

    def packed_length(self, size: int) -> int:
        return min(size, self._limits.rows) * PLAN_WIDTH

    def write(self, packed: Int32s, layout: BatchLayout) -> None:
        """Fill `packed`, which starts as zeros. A draft's later forwards only add records."""
        sequences = layout.sequences
        state_at = self._starts[sequences]
        finals = self._finals[sequences]
        steps = layout.lengths - state_at
        assert (state_at <= layout.num_computed).all() and (
            layout.lengths - finals <= self._limits.records
        ).all()
        plan = packed.reshape(-1, PLAN_WIDTH)[: len(sequences)]
        plan[:, columns.SLOT] = self._slots[sequences]
        plan[:, columns.HAS_STATE] = state_at > 0
        plan[:, columns.FIRST_TOKEN] = layout.token_starts
        plan[:, columns.FIRST_STEP] = starts(steps)
        plan[:, columns.REPLAYED] = layout.num_computed - state_at
        plan[:, columns.STEPS] = steps
        plan[:, columns.FOLDED] = finals - state_at
        # All snapshots fall in the first forward, which has every sequence.
        for sequence, position, slot in self._snapshots:
            free = plan[sequence, columns.SNAPSHOT_STEPS : columns.SNAPSHOT_SLOTS].tolist().index(0)
            plan[sequence, columns.SNAPSHOT_STEPS + free] = position - state_at[sequence]
            plan[sequence, columns.SNAPSHOT_SLOTS + free] = slot
        self._snapshots = []
        self._starts[sequences] = finals

    def read(self, packed: Tensor) -> list[LayerState]:
        assert self._memory is not None
        return layer_states(self._memory, self._delta, packed.view(-1, PLAN_WIDTH), self._steps)
