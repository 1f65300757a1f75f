"""A head as a `Drafter`: it drafts the next proposal right after a verification, with one wait for both.

Where a member's draft starts depends on how much of its proposal stood, which the host learns only at the
end. So while the device verifies, the host lays out a *window* of every position that the draft might use,
and plans attention as if all had stood. The device then takes its place in the window, and cuts the plan.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.attention.plan import AttentionPlan
from nebulasd.kernels.sampling_metadata import METADATA_WIDTH, make_metadata
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.base import Drafter, DraftRun
from nebulasd.model.drafters.collect import Collector
from nebulasd.model.drafters.heads.base import Head, Rows
from nebulasd.model.drafters.heads.config import DFlashConfig, Eagle3Config
from nebulasd.model.drafters.heads.dflash import DFlash
from nebulasd.model.drafters.heads.eagle3 import Eagle3
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.drafters.steps import TappedLimits
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.weights import Checkpoint, DummyWeights
from nebulasd.model.step import graphs
from nebulasd.model.step.attention import LayerPlanner
from nebulasd.model.step.limits import BufferLimits, Int32s
from nebulasd.model.step.runner import aligned
from nebulasd.ragged import BLOCK, Ints, slots_of
from nebulasd.scheduler.messages import Proposals, Run


class HeadDrafter(Drafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        self.kv_width = spec.kv_width
        self.taps = spec.taps
        self.one_pass = spec.one_pass
        self.max_depth = spec.max_depth
        self._spec = spec

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        """Each rank of a sharded target holds all of it."""
        config, source = self._spec.config, self._spec.source
        assert isinstance(config, Eagle3Config | DFlashConfig)
        # Its states may need the range that it was trained with. The pool's columns hold either type.
        if dtype == torch.float16 and config.shape.dtype != "float16":
            dtype = torch.bfloat16
        with source.loading(pickled=True) as name:
            weights = DummyWeights(device) if source.dummy else Checkpoint(name, pickled=True)
            if isinstance(weights, Checkpoint):
                config.check(name, weights.headers)
            loader = Loader(config.shape, weights, device, dtype)
            self._head: Head = (
                Eagle3(config, loader, target)
                if isinstance(config, Eagle3Config)
                else DFlash(config, loader, target)
            )

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        assert isinstance(limits, TappedLimits)
        head, device = self._head, pool.device
        config, shape = head.config, head.config.shape
        self._depth = limits.depth
        self._target = limits.target
        self._columns = pool.view(head.pool_dtype)
        self._scratch_slot = (len(pool) - 1) * BLOCK
        self._planner = LayerPlanner(
            shape, config.attention_masks, head.dtype, device, slack=2 * limits.depth
        )
        self._num_logits = min(head.width - head.first_row, limits.depth)  # for each member in a pass
        self._window_size = limits.depth + 2 + self._spec.reach(limits.depth)  # of a window
        self._collect = Collector()

        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self._absorb_inputs = zeros(4 * aligned(limits.tokens))
        self._pass_inputs = zeros(sum(self._field_lengths(limits.rows)))
        self._results = zeros(2 * limits.rows * self._num_logits)  # tokens, then confidences
        self._arange = torch.arange(max(limits.rows, self._window_size), dtype=torch.int32, device=device)

        self._absorb = graphs.Bucketed(self._run_absorb, self._target.buffers)
        self._pass = graphs.Bucketed(self._run_pass, self._target.buffers)
        if limits.graphs and (record := graphs.recorder(device)):
            self._absorb.capture(record, limits.tokens, partial(self._send_absorb, run=None))
            sequences = min(limits.rows, graphs.MAX_GRAPH // head.width)
            self._pass.capture(record, sequences, lambda size: self._send(self._blank_pass(size)[0]))
            torch.cuda.empty_cache()  # what the warm-up runs left on the capture stream
        self._target.staging.wait()

    def propose(self, run: DraftRun) -> Proposals:
        sequences = np.flatnonzero(run.depth)
        passes = self._launch(run, sequences)
        num_new = run.verified().counts

        tokens = np.zeros((len(run.held), len(passes) * self._num_logits), np.int32)
        confidence = np.zeros(tokens.shape, np.float32)
        if passes:
            results = np.concatenate([result.reshape(2, -1, self._num_logits) for result in passes], 2)[
                :, : len(sequences)
            ]
            tokens[sequences], confidence[sequences] = results[0], results[1].view(np.float32)
        # A row that lay past the end of its member's table proposes nothing.
        anchors = run.layout.anchors + num_new
        room = run.tables.counts * BLOCK - anchors - self._head.first_row
        return self._collect(tokens, confidence, np.minimum(run.depth, room) * (num_new > 0))

    def _launch(self, run: Run, sequences: Ints) -> list[Int32s]:
        """Returns each pass's results, readable after the wait."""
        size = self._absorb.padded(len(run.tokens.values))
        self._send_absorb(size, run)
        self._absorb(size)
        if not len(sequences):
            return []
        size = self._pass.padded(len(sequences))
        num_passes = 1 if self.one_pass else min(run.depth[sequences].max(), self._depth)
        self._send_pass(size, run, sequences, num_passes)
        passes = []
        for _ in range(num_passes):
            self._pass(size)
            passes.append(self._target.staging.receive(self._results, 2 * size * self._num_logits))
        return passes

    def _send_absorb(self, size: int, run: Run | None) -> None:
        packed = np.zeros((4, aligned(size)), np.int32)
        packed[2:] = self._scratch_slot
        if run:
            layout = run.layout
            table_starts = layout.table_starts.repeat(layout.counts)
            previous = slots_of(layout.block_tables, table_starts, np.maximum(layout.positions - 1, 0))
            packed[:, : len(previous)] = layout.tokens, layout.positions, layout.slots, previous
        self._target.staging.send(packed.ravel(), self._absorb_inputs)

    @torch.inference_mode()
    def _run_absorb(self, size: int) -> None:
        tokens, positions, slots, previous = self._absorb_inputs[: 4 * aligned(size)].view(4, -1)[:, :size]
        rows = Rows(tokens, self._head.cos_sin.index_select(0, positions), slots, previous)
        self._head.absorb(self._target.features[:size].flatten(1).to(self._head.dtype), rows, self._columns)

    def _field_lengths(self, size: int) -> list[int]:
        """Passes so far; each member's first pick; the windows' positions, slots, ends, rules; the plan."""
        window = aligned(size * self._window_size)
        plan = self._planner.packed_length(size * self._head.width)
        return [4, aligned(size), window, window, window, window * METADATA_WIDTH, plan]

    def _blank_pass(self, size: int) -> tuple[Int32s, list[Int32s]]:
        """A pass's words, all padding, and their fields."""
        lengths = self._field_lengths(size)
        packed = np.zeros(sum(lengths), np.int32)
        fields = np.split(packed, np.cumsum(lengths[:-1]))
        fields[3][:] = self._scratch_slot
        return packed, fields

    def _send(self, packed: Int32s) -> None:
        self._target.staging.send(packed, self._pass_inputs)

    def _send_pass(self, size: int, run: Run, sequences: Ints, num_passes: int) -> None:
        packed, (_, logits_starts, positions, slots, ends, metadata, plan) = self._blank_pass(size)
        width = self._head.width
        fed_lengths = run.layout.lengths[sequences]
        table_starts = run.layout.table_starts[sequences]
        capacity = run.tables.counts[sequences, None] * BLOCK
        window = run.layout.anchors[sequences, None] + np.arange(self._window_size)  # from the old anchor on
        table_slots = slots_of(run.tables.values, table_starts[:, None], np.minimum(window, capacity - 1))

        logits_starts[: len(sequences)] = run.layout.logits_starts[sequences]
        positions[: window.size] = np.minimum(window, len(self._head.cos_sin) - 1).ravel()
        slots[: window.size] = np.where(window < capacity, table_slots, self._scratch_slot).ravel()
        ends[: window.size] = np.minimum(window + width, capacity).ravel()
        step_metadata = make_metadata(run.sampling[sequences].repeat(self._window_size), window.ravel())
        metadata[: step_metadata.size] = step_metadata.ravel()
        self._planner.write(
            plan, size * width, fed_lengths + num_passes - 1, np.full_like(fed_lengths, width), table_starts
        )
        self._send(packed)

    @torch.inference_mode()
    def _run_pass(self, size: int) -> None:
        head, target, arange = self._head, self._target, self._arange
        lengths = self._field_lengths(size)
        passes_done, logits_starts, positions, slots, ends, metadata, plan = self._pass_inputs[
            : sum(lengths)
        ].split(lengths)
        passes_done, logits_starts = passes_done[:1], logits_starts[:size]
        results = self._results[: 2 * size * self._num_logits].view(2, size, self._num_logits)

        num_new = target.emitted.index_select(0, logits_starts).clamp_(
            1, self._depth + 1
        )  # it is -1 after a NaN
        latest = torch.where(
            passes_done == 0,
            target.sample_indices.index_select(0, logits_starts + num_new - 1),
            results[0, :, -1],
        )
        latest_index = (num_new + passes_done).add_(
            arange[:size], alpha=self._window_size
        )  # where `latest` is in the window
        query_indices = (latest_index[:, None] + arange[: head.width]).flatten()
        sample_indices = (latest_index[:, None] + arange[1 : self._num_logits + 1]).flatten()
        rows = Rows(
            tokens=latest.clamp_(0, head.config.shape.vocab_size - 1),
            cos_sin=head.cos_sin.index_select(0, positions.index_select(0, query_indices)),
            slots=slots.index_select(0, query_indices),
            previous=slots.index_select(0, latest_index - 1),
        )
        plans = self._planner.read(plan.clone(), size * head.width, target.tables)
        for mask_plan in plans:
            cut_plan(
                mask_plan,
                positions.index_select(0, latest_index),
                ends.index_select(0, latest_index),
                head.width,
            )
        metadata = (
            metadata.view(-1, METADATA_WIDTH).index_select(0, sample_indices).view(size, self._num_logits, -1)
        )
        tokens, confidence = head.draft(rows, metadata, self._columns, self._planner.attentions(plans))
        results[0] = tokens
        results[1] = confidence.view(torch.int32)
        passes_done += 1


def cut_plan(plan: AttentionPlan, num_computed: Tensor, ends: Tensor, width: int) -> None:
    """Move each member's `width` queries back to follow `num_computed` positions, and end its context at `ends`."""
    sequences = plan.sequences[: len(ends)]
    num_computed = torch.minimum(num_computed, ends - 1).clamp_(min=0)
    shift = num_computed - sequences[:, 0]
    sequences[:, 0] = num_computed
    sequences[:, 1] = (ends - num_computed).clamp_(max=width)
    for _, _, items in plan.work:
        sequence = items[:, 0] // width
        items[:, 2::5] += shift.index_select(0, sequence)[:, None]  # its first position, and its window's
        items[:, 5].clamp_(max=ends.index_select(0, sequence))
