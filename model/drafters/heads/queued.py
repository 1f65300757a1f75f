"""Queues a draft head's passes behind a verification, so that the host waits only once for both.

A pass runs `head.width` query rows for each sequence, and the rows from `head.first_row` on give draft
tokens. The *anchor* is the last token that was committed before the verification.

Where a sequence's draft starts depends on how many tokens the target accepts, which the host learns only
after the wait. So while the device verifies, the host prepares inputs for a *window* of all the positions
that the draft might use, and plans attention as if every token were accepted. Each pass then indexes the
window on the device, and shortens the plan with `cut_plan`.

  window index   0       1 ... n - 1   n             n + 1 ...
  token          anchor  accepted      bonus token   new draft tokens
"""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.attention.plan import AttentionPlan
from nebulasd.kernels.sampling_metadata import METADATA_WIDTH, make_metadata
from nebulasd.model.drafters.base import DraftRun
from nebulasd.model.drafters.heads.base import Head, LmHead, Rows
from nebulasd.model.drafters.heads.passes import Passes, read_results
from nebulasd.model.drafters.steps import TappedLimits
from nebulasd.model.drafters.trees import branch_out
from nebulasd.model.network.reduced import ReducedLmHead
from nebulasd.model.step import graphs
from nebulasd.model.step.attention import LayerPlanner
from nebulasd.model.step.limits import Int32s
from nebulasd.model.step.runner import aligned
from nebulasd.ragged import BLOCK, Ints, slots_of
from nebulasd.scheduler.messages import Proposals, Run


class QueuedPasses(Passes):
    def __init__(
        self, head: Head, columns: Tensor, limits: TappedLimits, reduced: ReducedLmHead | None
    ) -> None:
        config, device = head.config, columns.device
        self._num_logits = min(head.width - head.first_row, limits.depth)  # for each sequence in a pass
        super().__init__(head, columns, limits, reduced, limits.rows * self._num_logits)
        self._planner = LayerPlanner(
            config.shape, config.attention_masks, head.dtype, device, slack=2 * limits.depth
        )
        # A window has the anchor, the accepted tokens, the bonus token, and the positions of the new draft.
        self._window_size = limits.depth + 2 + (config.block or limits.depth)
        self._inputs = self._zeros(sum(self._field_lengths(limits.rows)))
        self._arange = torch.arange(max(limits.rows, self._window_size), dtype=torch.int32, device=device)

    def capture(self, record: graphs.Record) -> None:
        sequences = min(self._limits.rows, graphs.MAX_GRAPH // self._head.width)
        self._capture_each(record, sequences, lambda size: self._send(self._blank_pass(size)[0]))

    def propose(self, run: DraftRun) -> Proposals:
        sequences = np.flatnonzero(run.depth)
        ranks = self._ranks(run)
        passes = self._launch(run, sequences, ranks) if len(sequences) else []
        num_new = run.verified().counts
        self._observe_new_tokens(run)

        results = np.zeros((2, ranks, len(run.held), len(passes) * self._num_logits), np.int32)
        if passes:
            padded = np.concatenate([result.reshape(2, ranks, -1, self._num_logits) for result in passes], 3)
            results[:, :, sequences] = padded[:, :, : len(sequences)]
        tokens, confidence = read_results(results)
        # Drop draft tokens whose rows lie past the block table, and those of sequences with no new token.
        anchors = run.layout.anchors + num_new
        room = run.tables.counts * BLOCK - anchors - self._head.first_row
        chains = self._collect(tokens[0], confidence[0], np.minimum(run.depth, room) * (num_new > 0))
        if ranks == 1:
            return chains
        return branch_out(chains, tokens, confidence, self._limits.tree, self._limits.expands)

    def _launch(self, run: DraftRun, sequences: Ints, ranks: int) -> list[Int32s]:
        """Queue the passes, and return each one's results, which can be read after the wait."""
        is_reduced = self._begin_reduced(run, sequences)
        if self._vocabulary and is_reduced:
            self._vocabulary.select(np.arange(len(sequences)).repeat(self._num_logits))
        graph = self._graphs[is_reduced, ranks]
        size = graph.padded(len(sequences))
        num_passes = 1 if self._head.config.one_pass else min(run.depth[sequences].max(), self._limits.depth)
        self._send_pass(size, run, sequences, num_passes)
        passes = []
        for _ in range(num_passes):
            graph(size)
            passes.append(self._staging.receive(self._results, 2 * ranks * size * self._num_logits))
        return passes

    def _field_lengths(self, size: int) -> list[int]:
        """Return the length of each field of the packed inputs of a pass over `size` sequences."""
        window = aligned(size * self._window_size)
        plan = self._planner.packed_length(size * self._head.width)
        return [
            4,  # the number of passes done, padded for alignment
            aligned(size),  # each sequence's first logits row in the verification
            window,  # for each window entry: its position,
            window,  # its KV slot,
            window,  # the end of the context of a pass that starts there,
            window * METADATA_WIDTH,  # and its sampling metadata
            plan,  # the attention plans
        ]

    def _blank_pass(self, size: int) -> tuple[Int32s, list[Int32s]]:
        """Return packed inputs that are all padding, and a view of each of their fields."""
        lengths = self._field_lengths(size)
        packed = np.zeros(sum(lengths), np.int32)
        fields = np.split(packed, np.cumsum(lengths[:-1]))
        fields[3][:] = self._limits.target.scratch_slot  # the KV slots
        return packed, fields

    def _send(self, packed: Int32s) -> None:
        self._staging.send(packed, self._inputs)

    def _send_pass(self, size: int, run: Run, sequences: Ints, num_passes: int) -> None:
        """Send the windows, and an attention plan for the longest context that any of the passes can have."""
        packed, (_, logits_starts, positions, slots, ends, metadata, plan) = self._blank_pass(size)
        width = self._head.width
        fed_lengths = run.layout.lengths[sequences]
        table_starts = run.layout.table_starts[sequences]
        capacity = run.tables.counts[sequences, None] * BLOCK
        window = run.layout.anchors[sequences, None] + np.arange(self._window_size)  # from the old anchor on
        table_slots = slots_of(run.tables.values, table_starts[:, None], np.minimum(window, capacity - 1))

        logits_starts[: len(sequences)] = run.layout.logits_starts[sequences]
        positions[: window.size] = np.minimum(window, len(self._head.cos_sin) - 1).ravel()
        slots[: window.size] = np.where(
            window < capacity, table_slots, self._limits.target.scratch_slot
        ).ravel()
        ends[: window.size] = np.minimum(window + width, capacity).ravel()
        step_metadata = make_metadata(run.sampling[sequences].repeat(self._window_size), window.ravel())
        metadata[: step_metadata.size] = step_metadata.ravel()
        self._planner.write(
            plan, size * width, fed_lengths + num_passes - 1, np.full_like(fed_lengths, width), table_starts
        )
        self._send(packed)

    @torch.inference_mode()
    def _run(self, size: int, lm_head: LmHead, ranks: int) -> None:
        """Run one pass on the device. Each pass counts itself, so the next one starts a position later."""
        head = self._head
        target = self._limits.target
        arange = self._arange
        lengths = self._field_lengths(size)
        passes_done, logits_starts, positions, slots, ends, metadata, plan = self._inputs[
            : sum(lengths)
        ].split(lengths)
        passes_done, logits_starts = passes_done[:1], logits_starts[:size]
        results = self._results[: 2 * ranks * size * self._num_logits].view(2, ranks, size, self._num_logits)

        # The accepted tokens plus the bonus token. `emitted` is -1 after a NaN, hence the clamp.
        num_new = target.emitted.index_select(0, logits_starts).clamp_(1, self._limits.depth + 1)
        # The first pass starts from the bonus token, and a later one from the previous pass's draft token.
        bonus_tokens = target.sampled.index_select(0, logits_starts + num_new - 1)
        latest = torch.where(passes_done == 0, bonus_tokens, results[0, 0, :, -1])
        # Where `latest` is in the flat windows: sequence * window_size + num_new + passes_done.
        latest_index = (num_new + passes_done).add_(arange[:size], alpha=self._window_size)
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
        tokens, shares = head.draft(
            rows, metadata, self._columns, self._planner.attentions(plans), lm_head, ranks
        )
        results[0] = tokens
        results[1] = shares.view(torch.int32)
        passes_done += 1


def cut_plan(plan: AttentionPlan, num_computed: Tensor, ends: Tensor, width: int) -> None:
    """Shorten, in place, an attention plan that was made for longer contexts.

    Each sequence's `width` queries move back to follow `num_computed` positions, and its context ends at
    `ends`. `kernels/attention/plan.py` describes the columns.
    """
    sequences = plan.sequences[: len(ends)]
    num_computed = torch.minimum(num_computed, ends - 1).clamp_(min=0)
    shift = num_computed - sequences[:, 0]
    sequences[:, 0] = num_computed
    sequences[:, 1] = (ends - num_computed).clamp_(max=width)
    for _, _, items in plan.work:
        sequence = items[:, 0] // width  # column 0 is the item's first query row
        # Columns 2 and 7 are the first query's position and the start of its sliding window.
        items[:, 2::5] += shift.index_select(0, sequence)[:, None]
        items[:, 5].clamp_(max=ends.index_select(0, sequence))  # the end of the item's KV range
