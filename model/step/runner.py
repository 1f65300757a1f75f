"""One worker's forward and sampling, over static buffers. Neither waits for the device.

They are two graphs, replayed back to back, because their sizes are independent: a prefill chunk has thousands
of tokens and at most one logits row. On a CPU, a *tape* of recorded kernel launches replaces each CUDA graph.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.accept import accept
from nebulasd.kernels.attention.flash import flash_attention, load_flash, suits_flash
from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.kernels.cpu.tape import Buffers
from nebulasd.kernels.sampling import sample
from nebulasd.kernels.sampling_metadata import END, MASK_COLUMN, METADATA_WIDTH, make_metadata
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.linear import runs_cpu_kernels
from nebulasd.model.network.mixers import Attention, layer_pools
from nebulasd.model.network.reduced import ReducedLmHead
from nebulasd.model.step import graphs
from nebulasd.model.step.attention import LayerPlanner
from nebulasd.model.step.limits import SAMPLE_ROWS, BufferLimits, Int32s
from nebulasd.model.step.recurrence import RecurrentPlanner
from nebulasd.model.step.runners_up import RUNNERS_UP, confidences, num_ranks, sample_runners_up
from nebulasd.model.step.slots import Slot
from nebulasd.model.step.vocabulary import DraftVocabulary
from nebulasd.ragged import BLOCK, Ints
from nebulasd.scheduler.layout import BatchLayout
from nebulasd.scheduler.messages import SAMPLING, Floats, Run

NOTHING = np.empty(0, np.int32)
EMPTY = BatchLayout(
    sequences=NOTHING,
    num_computed=NOTHING,
    counts=NOTHING,
    num_logits=NOTHING,
    tokens=NOTHING,
    block_tables=NOTHING,
    table_starts=NOTHING,
    sampling=np.empty(0, SAMPLING),
)


def aligned(count: int) -> int:
    """Round a count of int32s up to 16 bytes, since Triton recompiles for a pointer of another alignment."""
    return -(-count // 4) * 4


def metadata_of(layout: BatchLayout) -> Int32s:
    """Return the sampling metadata of each logits row."""
    return make_metadata(layout.sampling.repeat(layout.num_logits), layout.sample_positions)


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        pool: Tensor,
        limits: BufferLimits,
        vocab: int,
        *,
        verifies: bool,
        num_logits: int = 1,
        taps: Sequence[int] = (),
        reduced: ReducedLmHead | None = None,
    ) -> None:
        """A sequence has up to `num_logits` logits rows in one forward, and only ids below `vocab` are
        sampled.

        A runner that `verifies` also counts the accepted tokens. The buffer `features` gets the residual
        stream before each of the layers in `taps`. A draft may have a `reduced` lm_head.
        """
        config = decoder.config
        device = pool.device
        self.decoder = decoder
        self.vocab = vocab
        self.verifies = verifies
        self._on_cpu = device.type == "cpu"
        self.staging = graphs.Staging(device)
        self._kv = layer_pools(pool, config)
        self.scratch_slot = (len(pool) - 1) * BLOCK  # where padding rows write their KV
        attention_masks = [AttentionMask(window=spec.window) for spec in config.attention_specs]
        trees = limits.tree > 0 if verifies else limits.expands
        self._planner = LayerPlanner(config, attention_masks, decoder.activation_dtype, device, trees=trees)
        self._recurrence = config.delta and RecurrentPlanner(config.delta, limits, device)
        self._flash = (
            None
            if any(attention_mask.window for attention_mask in attention_masks)
            else load_flash(device, pool.dtype)
        )

        def zeros(count: int) -> Tensor:
            return torch.zeros(count, dtype=torch.int32, device=device)

        num_logits = min(limits.tokens, max(limits.rows * num_logits, limits.frontier_rows))
        self.tables = zeros(limits.table_entries)
        self._forward_inputs = zeros(self._field_ends(limits.tokens)[-1])
        self._sample_inputs = zeros((3 + METADATA_WIDTH) * aligned(num_logits))
        self.hidden = torch.empty(limits.tokens, config.hidden, dtype=decoder.activation_dtype, device=device)
        self.hidden[0] = 0  # padding rows of a sample read this row, even before any forward
        self._taps = taps
        self.features = pool.new_zeros(limits.tokens, len(taps), config.hidden)
        # Row 0 has the samples, and the others a draft's runners-up. Each row is aligned to 16 bytes.
        self._ranked = zeros((1 + RUNNERS_UP) * aligned(num_logits)).view(1 + RUNNERS_UP, -1)
        self._shares = torch.zeros_like(self._ranked, dtype=torch.float32)
        self.sampled = self._ranked[0]
        self.last = zeros(num_logits)  # at a sequence's first logits row: the row of its bonus token
        self.emitted = zeros(num_logits)  # at a sequence's first logits row: its number of new tokens
        self.masks = torch.empty(num_logits, -(-vocab // 32), dtype=torch.int32, device=device)

        self.vocabulary = reduced and DraftVocabulary(
            reduced, config.eos_ids, self.staging, limits.rows, num_logits
        )
        self.is_reduced = False  # whether the present batch's logits come from `vocabulary`

        # A collective cannot be taped.
        tapes = limits.graphs and runs_cpu_kernels(device) and decoder.shard.size == 1
        self.buffers = Buffers() if tapes else None
        self._forward = graphs.Bucketed(self._run_forward, self.buffers)
        self._samplers = {
            (is_reduced, runners_up): graphs.Bucketed(
                partial(self._run_sample, is_reduced=is_reduced, runners_up=runners_up), self.buffers
            )
            for is_reduced in {False, reduced is not None}
            for runners_up in {False, limits.runners_up and not verifies}
        }

        def blank_sample(size: int) -> None:
            self._send_sample(size, NOTHING, NOTHING, NOTHING, NOTHING)

        if tapes:
            self._forward.tape_ahead(min(limits.taped_ahead, limits.tokens), self._send_forward)
            for sampler in self._samplers.values():
                sampler.tape_ahead(min(limits.taped_ahead, num_logits), blank_sample)
        if limits.graphs and (record := graphs.recorder(device)):
            self._forward.capture(record, limits.tokens, self._send_forward)
            for sampler in self._samplers.values():
                sampler.capture(record, num_logits, blank_sample)
            torch.cuda.empty_cache()  # what the warm-up runs left on the capture stream
        self.staging.wait()

    def begin(self, run: Run) -> None:
        """Send the batch's block tables, which all its forwards read."""
        self.staging.send(run.tables.values, self.tables)
        if self._recurrence:
            self._recurrence.begin(run)

    def choose_vocabulary(self, run: Run, slots: Sequence[Slot]) -> None:
        """Decide whether a draft's batch uses the reduced vocabulary.

        A batch with a grammar never does, since the grammar may allow none of those tokens.
        """
        if self.vocabulary:
            self.vocabulary.observe(slots, run.tokens.split())
            self.is_reduced = not len(run.guided.sequences) and self.vocabulary.begin(slots)

    def forward(self, layout: BatchLayout) -> None:
        """Run the layout's tokens, and leave their hidden states in `hidden`.

        A negative token `~i` refers to row i of the last `sample`, which the host has not seen yet.
        """
        count = len(layout.tokens)
        if self.vocabulary and self.is_reduced and layout.num_logits.any():
            self.vocabulary.select(layout.sequences[layout.logits_sequences])
        if self._flash and not layout.has_trees and suits_flash(layout.num_computed, layout.counts):
            self._send_forward(count, layout)
            config, device = self.decoder.config, self.hidden.device
            attention = flash_attention(
                self._flash, layout.counts, config.kv_heads, device, config.scales.attention
            )
            self._run_forward(count, [attention] * len(self._kv))
        else:
            size = self._forward.padded(count)
            self._send_forward(size, layout)
            self._forward(size)

    def mask(self, metadata: Int32s, rows: Ints, masks: Int32s) -> None:
        """Send a grammar mask for each of these rows of the next `sample`, and point `metadata` to it."""
        if len(rows):
            metadata[rows, MASK_COLUMN] = 1 + np.arange(len(rows))
            self.staging.send(masks[:, : self.masks.shape[1]].ravel(), self.masks.view(-1))

    def sample(
        self,
        rows: Ints,
        metadata: Int32s,
        proposed: Ints = NOTHING,
        to_parent: Ints = NOTHING,
        runners_up: bool = False,
    ) -> None:
        """Sample from these token rows of the last forward, into `sampled`.

        A runner that verifies also compares the samples with `proposed`, as `accept` does. With
        `runners_up`, a draft also finds its next-best tokens.
        """
        sampler = self._samplers[self.is_reduced, runners_up]
        size = sampler.padded(len(rows))
        self._send_sample(size, rows, metadata, proposed, to_parent)
        sampler(size)

    def receive(self, count: int, rank: int = 0) -> tuple[Int32s, Floats]:
        """Return a draft's last samples of one rank, with their shares. Read them after `staging.wait`."""
        confidence = self.staging.receive(self._shares[rank].view(torch.int32), count)
        return self.staging.receive(self._ranked[rank], count), confidence.view(np.float32)

    def sample_and_wait(self, layout: BatchLayout, runners_up: bool) -> tuple[Int32s, Floats]:
        """Sample a draft's last forward, and return tokens and confidences, each [ranks, logits rows]."""
        self.sample(layout.logits_tokens, metadata_of(layout), runners_up=runners_up)
        received = [self.receive(len(layout.logits_tokens), rank) for rank in range(num_ranks(runners_up))]
        self.staging.wait()
        tokens, shares = map(np.array, zip(*received))
        return tokens, confidences(shares)

    def logits(self, rows: Tensor, is_reduced: bool = False, first: int = 0) -> Tensor:
        """Return the logits of these token rows, which are the forward's logits rows from `first` on."""
        x = self.hidden.index_select(0, rows)
        logits = (
            self.vocabulary.logits(x, first) if self.vocabulary and is_reduced else self.decoder.logits(x)
        )
        return logits[:, : self.vocab]

    def _field_ends(self, size: int) -> tuple[int, int, int]:
        """Return where a forward's packed inputs end: ids, positions and slots; attention; recurrence."""
        tokens = 3 * aligned(size)
        attention = tokens + self._planner.packed_length(size)
        return (
            tokens,
            attention,
            attention + (self._recurrence.packed_length(size) if self._recurrence else 0),
        )

    def _send_forward(self, size: int, layout: BatchLayout = EMPTY) -> None:
        width, count = aligned(size), len(layout.tokens)
        config = self.decoder.config
        tokens_end, attention_end, end = self._field_ends(size)
        packed = np.zeros(end, np.int32)
        ids, positions, slots = packed[:tokens_end].reshape(3, width)
        ids[:count] = layout.tokens
        if not self.verifies and self._on_cpu:  # on a GPU, `_run_forward` resolves and clamps the ids
            if layout.tokens.min(initial=0) < 0:
                ids[ids < 0] = self.sampled.numpy()[~ids[ids < 0]]
            np.minimum(np.maximum(ids, 0), config.vocab_size - 1, out=ids)
        positions[:count] = layout.positions
        if config.switch_len:  # under LongRoPE, a long text reads the second half of the cos/sin cache
            is_long = layout.sampling["admitted_len"] > config.switch_len
            positions[:count] += is_long.repeat(layout.counts) * config.max_len
        slots[:count] = layout.slots
        slots[count:] = self.scratch_slot
        self._planner.write_layout(packed[tokens_end:attention_end], size, layout)
        if self._recurrence:
            self._recurrence.write(packed[attention_end:], layout)
        self.staging.send(packed, self._forward_inputs)

    def _run_forward(self, size: int, attentions: list[Attention] | None = None) -> None:
        width, config = aligned(size), self.decoder.config
        tokens_end, attention_end, end = self._field_ends(size)
        ids, positions, slots = self._forward_inputs[:tokens_end].view(3, width)[:, :size]
        if not self.verifies and not self._on_cpu:
            ids = torch.where(ids < 0, self.sampled.index_select(0, (~ids).clamp_(min=0)), ids)
            # A failed sample is -1, and the target's embedding may have more rows than the draft's.
            ids.clamp_(0, config.vocab_size - 1)
        if attentions is None:
            packed = self._forward_inputs[tokens_end:attention_end]
            attentions = self._planner.attentions(self._planner.read(packed, size, self.tables))
        taps = [(layer, self.features[:size, index]) for index, layer in enumerate(self._taps)]
        states = self._recurrence.read(self._forward_inputs[attention_end:end]) if self._recurrence else ()
        self.hidden[:size] = self.decoder.forward(ids, positions, slots, self._kv, attentions, taps, states)

    def _send_sample(self, size: int, rows: Ints, metadata: Int32s, proposed: Ints, to_parent: Ints) -> None:
        width = aligned(size)
        packed = np.zeros((3 + METADATA_WIDTH) * width, np.int32)
        packed[: len(rows)] = rows
        packed[width : 2 * width] = END
        packed[width : width + len(proposed)] = proposed
        packed[2 * width : 2 * width + len(to_parent)] = to_parent
        packed[3 * width : 3 * width + metadata.size] = metadata.ravel()
        self.staging.send(packed, self._sample_inputs)

    @torch.inference_mode()
    def _run_sample(self, size: int, is_reduced: bool, runners_up: bool) -> None:
        width = aligned(size)
        rows, proposed, to_parent = self._sample_inputs[: 3 * width].view(3, width)[:, :size]
        metadata = self._sample_inputs[3 * width : 3 * width + size * METADATA_WIDTH].view(size, -1)
        for first in range(0, size, SAMPLE_ROWS):
            chunk = slice(first, min(first + SAMPLE_ROWS, size))
            logits = self.logits(rows[chunk], is_reduced, first)
            confidence = None if self.verifies else self._shares[0, chunk]
            sample(logits, metadata[chunk], self.sampled[chunk], confidence, self.masks)
            if runners_up:
                sample_runners_up(
                    logits, metadata[chunk], self._ranked[:, chunk], self._shares[:, chunk], self.masks
                )
        if self.verifies:
            accept(self.sampled[:size], proposed, to_parent, self.emitted[:size], self.last[:size])
