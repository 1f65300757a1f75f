"""Runs a draft head as a `Drafter`: it drafts right after a verification, with one host wait for both.

A step has two parts, each a CUDA graph or its CPU counterpart, a tape. *Absorb* stores the head's KV for the
tokens that the target has just run. A *pass* drafts one token (EAGLE-3, MTP) or a block (DFlash, DSpark).
It runs `head.width` query rows for each sequence, and the rows from `head.first_row` on give draft tokens.
The *anchor* is the last token that was committed before the verification.

Where a sequence's draft starts depends on how many tokens the target accepts, which the host learns only
after the wait. So while the device verifies, the host prepares inputs for a *window* of all the positions
that the draft might use, and plans attention as if every token were accepted. Each pass then indexes the
window on the device, and shortens the plan with `cut_plan`.

  window index   0       1 ... n - 1   n             n + 1 ...
  token          anchor  accepted      bonus token   new draft tokens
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
from nebulasd.model.drafters.heads.base import Head, LmHead, Rows
from nebulasd.model.drafters.heads.config import DFlashConfig, Eagle3Config, HeadConfig, MtpConfig
from nebulasd.model.drafters.heads.dflash import DFlash
from nebulasd.model.drafters.heads.eagle3 import Eagle3
from nebulasd.model.drafters.heads.mtp import Mtp
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.drafters.steps import TappedLimits
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.weights import Checkpoint, DummyWeights
from nebulasd.model.step import graphs
from nebulasd.model.step.attention import LayerPlanner
from nebulasd.model.step.limits import BufferLimits, Int32s
from nebulasd.model.step.runner import aligned
from nebulasd.model.step.runners_up import RUNNERS_UP, add_runners_up
from nebulasd.model.step.vocabulary import DraftVocabulary
from nebulasd.ragged import BLOCK, Ints, slots_of
from nebulasd.scheduler.messages import Proposals, Run

HEADS: dict[type, Any] = {Eagle3Config: Eagle3, DFlashConfig: DFlash, MtpConfig: Mtp}


class HeadDrafter(Drafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        self.kv_width = spec.kv_width
        self.taps = spec.taps
        self.one_pass = spec.one_pass
        self.max_depth = spec.max_depth
        self._spec = spec
        self._end_ids = target.eos_ids

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        """Load the whole head, also on each rank of a tensor-parallel target."""
        config, source = self._spec.config, self._spec.source
        assert isinstance(config, HeadConfig)
        # A head that was not saved in float16 may overflow it. The KV pool's columns can hold either type.
        if dtype == torch.float16 and config.shape.dtype != "float16":
            dtype = torch.bfloat16
        with source.loading(pickled=True) as name:
            weights = DummyWeights(device) if source.dummy else Checkpoint(name, pickled=True)
            if isinstance(weights, Checkpoint):
                config.check(name, weights.headers)
            loader = Loader(config.shape, weights, device, dtype)
            self._head: Head = HEADS[type(config)](config, loader, target)
            size = self._spec.vocab_size
            self._reduced = self._head.reduced_lm_head(size) if size else None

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
        self._num_logits = min(head.width - head.first_row, limits.depth)  # for each sequence in a pass
        # A window has the anchor, the accepted tokens, the bonus token, and the positions of the new draft.
        self._window_size = limits.depth + 2 + self._spec.reach(limits.depth)
        self._collect = Collector()

        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self._absorb_inputs = zeros(4 * aligned(limits.tokens))
        self._pass_inputs = zeros(sum(self._field_lengths(limits.rows)))
        self._results = zeros(
            2 * (1 + RUNNERS_UP) * limits.rows * self._num_logits
        )  # tokens, then confidences
        self._arange = torch.arange(max(limits.rows, self._window_size), dtype=torch.int32, device=device)

        self._absorb = graphs.Bucketed(self._run_absorb, self._target.buffers)
        self._vocabulary = self._reduced and DraftVocabulary(
            self._reduced, self._end_ids, self._target.staging, limits.rows, limits.rows * self._num_logits
        )
        lm_heads = [head.full_logits, *([self._vocabulary.logits] if self._vocabulary else [])]
        self._most_ranks = 1 + RUNNERS_UP if limits.runners_up and not self.one_pass else 1
        self._passes = {
            (bool(is_reduced), ranks): graphs.Bucketed(
                partial(self._run_pass, lm_head=lm_head, ranks=ranks), self._target.buffers
            )
            for is_reduced, lm_head in enumerate(lm_heads)
            for ranks in {1, self._most_ranks}
        }
        if limits.graphs and (record := graphs.recorder(device)):
            self._absorb.capture(record, limits.tokens, partial(self._send_absorb, run=None))
            sequences = min(limits.rows, graphs.MAX_GRAPH // head.width)
            for each in self._passes.values():
                each.capture(record, sequences, lambda size: self._send(self._blank_pass(size)[0]))
            torch.cuda.empty_cache()  # what the warm-up runs left on the capture stream
        self._target.staging.wait()

    def propose(self, run: DraftRun) -> Proposals:
        sequences = np.flatnonzero(run.depth)
        ranks = self._most_ranks if run.runners_up else 1
        passes = self._launch(run, sequences, ranks)
        new_tokens = run.verified()
        num_new = new_tokens.counts
        if self._vocabulary:
            self._vocabulary.observe(run.request_slots, new_tokens.split())

        tokens = np.zeros((ranks, len(run.held), len(passes) * self._num_logits), np.int32)
        confidence = np.zeros(tokens.shape, np.float32)
        if passes:
            # [2, ranks, padded sequences, draft tokens]: the tokens, then the bits of their confidences.
            results = np.concatenate([result.reshape(2, ranks, -1, self._num_logits) for result in passes], 3)
            tokens[:, sequences] = results[0, :, : len(sequences)]
            confidence[:, sequences] = results[1, :, : len(sequences)].view(np.float32)
        # Drop the draft tokens of rows past the end of a block table, and of sequences with no new token.
        anchors = run.layout.anchors + num_new
        room = run.tables.counts * BLOCK - anchors - self._head.first_row
        chains = self._collect(tokens[0], confidence[0], np.minimum(run.depth, room) * (num_new > 0))
        return add_runners_up(chains, tokens, confidence) if ranks > 1 else chains

    def _launch(self, run: DraftRun, sequences: Ints, ranks: int) -> list[Int32s]:
        """Queue absorb and the draft passes. Returns each pass's results, readable after the wait."""
        size = self._absorb.padded(len(run.tokens.values))
        self._send_absorb(size, run)
        self._absorb(size)
        if self._vocabulary:  # only a prefill has tokens before its anchor
            prompts = zip(run.tokens.split(), run.layout.anchors - run.held)
            self._vocabulary.observe(run.request_slots, [tokens[:count] for tokens, count in prompts])
        if not len(sequences):
            return []
        draft_pass = self._passes[False, ranks]
        if self._vocabulary and self._vocabulary.begin([run.request_slots[i] for i in sequences]):
            self._vocabulary.select(np.arange(len(sequences)).repeat(self._num_logits))
            draft_pass = self._passes[True, ranks]
        size = draft_pass.padded(len(sequences))
        num_passes = 1 if self.one_pass else min(run.depth[sequences].max(), self._depth)
        self._send_pass(size, run, sequences, num_passes)
        passes = []
        for _ in range(num_passes):
            draft_pass(size)
            passes.append(self._target.staging.receive(self._results, 2 * ranks * size * self._num_logits))
        return passes

    def _send_absorb(self, size: int, run: Run | None) -> None:
        """Send each token's id, position, KV slot and previous KV slot. Without a `run`, send padding."""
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
        fields[3][:] = self._scratch_slot  # the KV slots
        return packed, fields

    def _send(self, packed: Int32s) -> None:
        self._target.staging.send(packed, self._pass_inputs)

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
        slots[: window.size] = np.where(window < capacity, table_slots, self._scratch_slot).ravel()
        ends[: window.size] = np.minimum(window + width, capacity).ravel()
        step_metadata = make_metadata(run.sampling[sequences].repeat(self._window_size), window.ravel())
        metadata[: step_metadata.size] = step_metadata.ravel()
        self._planner.write(
            plan, size * width, fed_lengths + num_passes - 1, np.full_like(fed_lengths, width), table_starts
        )
        self._send(packed)

    @torch.inference_mode()
    def _run_pass(self, size: int, lm_head: LmHead, ranks: int) -> None:
        """Run one pass on the device. Each pass counts itself, so the next one starts a position later."""
        head = self._head
        target = self._target
        arange = self._arange
        lengths = self._field_lengths(size)
        passes_done, logits_starts, positions, slots, ends, metadata, plan = self._pass_inputs[
            : sum(lengths)
        ].split(lengths)
        passes_done, logits_starts = passes_done[:1], logits_starts[:size]
        results = self._results[: 2 * ranks * size * self._num_logits].view(2, ranks, size, self._num_logits)

        # The accepted tokens plus the bonus token. `emitted` is -1 after a NaN, hence the clamp.
        num_new = target.emitted.index_select(0, logits_starts).clamp_(1, self._depth + 1)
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
        tokens, confidence = head.draft(
            rows, metadata, self._columns, self._planner.attentions(plans), lm_head, ranks > 1
        )
        results[0] = tokens
        results[1] = confidence.view(torch.int32)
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
