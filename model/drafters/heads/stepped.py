"""Runs a stepwise head's passes one at a time, with the host reading each one's samples.

The host can then expand a tree's branches, and stop once a proposal is unlikely. A CPU has no queue of
work to drain, so there it costs nothing to read the samples.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.sampling_metadata import METADATA_WIDTH
from nebulasd.model.drafters.base import DraftRun
from nebulasd.model.drafters.growth import FrontierLayout, Growth
from nebulasd.model.drafters.heads.base import Head, LmHead, Rows
from nebulasd.model.drafters.heads.passes import Passes, read_results
from nebulasd.model.drafters.steps import TappedLimits
from nebulasd.model.network.reduced import ReducedLmHead
from nebulasd.model.step import graphs
from nebulasd.model.step.attention import LayerPlanner
from nebulasd.model.step.limits import Int32s
from nebulasd.model.step.runner import aligned, metadata_of
from nebulasd.ragged import BLOCK, Ints, slots_of
from nebulasd.scheduler.messages import Floats, Proposals

FIELDS = 4  # for each row: its token, its position, its KV slot and its parent's


class SteppedPasses(Passes):
    def __init__(
        self, head: Head, columns: Tensor, limits: TappedLimits, reduced: ReducedLmHead | None
    ) -> None:
        super().__init__(head, columns, limits, reduced, limits.frontier_rows)
        config = head.config
        self._planner = LayerPlanner(
            config.shape, config.attention_masks, head.dtype, columns.device, trees=limits.expands
        )
        self._inputs = self._zeros(self._field_ends(limits.frontier_rows)[-1])

    def capture(self, record: graphs.Record) -> None:
        self._capture_each(record, self._limits.frontier_rows, self._send)

    def propose(self, run: DraftRun) -> Proposals:
        new_tokens = run.verified()
        self._observe_new_tokens(run)
        num_new = np.maximum(new_tokens.counts, 0)  # a count is -1 after a NaN
        lengths = run.layout.anchors + num_new + 1
        depth = np.minimum(run.depth, run.tables.counts * BLOCK - lengths + 1).clip(min=0) * (num_new > 0)
        bonus_tokens = np.append(0, new_tokens.values)[num_new.cumsum()]
        growth = Growth(run, bonus_tokens, lengths, depth, self._limits)
        if len(sequences := np.flatnonzero(depth)):
            reduced = sequences if self._begin_reduced(run, sequences) else None
            growth.grow(partial(self._step, ranks=self._ranks(run), reduced=reduced))
        return growth.proposals(self._collect)

    def _step(self, layout: FrontierLayout, ranks: int, reduced: Ints | None) -> tuple[Int32s, Floats]:
        """Run one pass, and return its tokens and their confidences, each [ranks, rows].

        `reduced` has the sequences that were given to `_begin_reduced`, or is None for the full vocabulary.
        """
        if self._vocabulary and reduced is not None:
            self._vocabulary.select(reduced.searchsorted(layout.sequences).repeat(layout.counts))
        graph = self._graphs[reduced is not None, ranks]
        size = graph.padded(len(layout.tokens))
        self._send(size, layout)
        graph(size)
        results = self._staging.receive(self._results, 2 * ranks * size)
        self._staging.wait()
        return read_results(results.reshape(2, ranks, size)[:, :, : len(layout.tokens)])

    def _field_ends(self, size: int) -> tuple[int, int, int]:
        """Return where the packed inputs end: the FIELDS of all rows, the sampling metadata and the plan."""
        fields = FIELDS * aligned(size)
        metadata = fields + METADATA_WIDTH * size
        return fields, metadata, metadata + self._planner.packed_length(size)

    def _send(self, size: int, layout: FrontierLayout | None = None) -> None:
        """Send the packed inputs of one pass. Without a `layout`, send padding."""
        fields_end, metadata_end, end = self._field_ends(size)
        packed = np.zeros(end, np.int32)
        fields = packed[:fields_end].reshape(FIELDS, -1)
        fields[2:] = self._limits.target.scratch_slot
        if layout:
            table_starts = layout.table_starts.repeat(layout.counts)
            parent_slots = slots_of(layout.block_tables, table_starts, layout.parent_indices)
            positions = np.minimum(layout.positions, len(self._head.cos_sin) - 1)
            fields[:, : len(positions)] = layout.tokens, positions, layout.slots, parent_slots
            metadata = metadata_of(layout)
            packed[fields_end : fields_end + metadata.size] = metadata.ravel()
            self._planner.write_layout(packed[metadata_end:], size, layout)
        self._staging.send(packed, self._inputs)

    @torch.inference_mode()
    def _run(self, size: int, lm_head: LmHead, ranks: int) -> None:
        head = self._head
        fields_end, metadata_end, end = self._field_ends(size)
        tokens, positions, slots, parent_slots = self._inputs[:fields_end].view(FIELDS, -1)[:, :size]
        rows = Rows(tokens, head.cos_sin.index_select(0, positions), slots, parent_slots)
        metadata = self._inputs[fields_end:metadata_end].view(size, 1, METADATA_WIDTH)
        plans = self._planner.read(self._inputs[metadata_end:end], size, self._limits.target.tables)
        drafted = head.draft(rows, metadata, self._columns, self._planner.attentions(plans), lm_head, ranks)
        for result, values in zip(self._results[: 2 * ranks * size].view(2, ranks, size, 1), drafted):
            result.copy_(values.view(torch.int32))
