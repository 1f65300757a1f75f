"""The classic drafter: a small model that runs one forward for each draft token."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.sampling_metadata import make_metadata
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.base import Drafter, DraftRun
from nebulasd.model.drafters.collect import Collector
from nebulasd.model.drafters.growth import Growth
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.drafters.trees import branch_out
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.step.limits import BufferLimits, Int32s
from nebulasd.model.step.masks import MaskBuilder, matchers_of
from nebulasd.model.step.runner import Runner
from nebulasd.model.step.runners_up import confidences, num_ranks
from nebulasd.ragged import Ints, ranges, starts
from nebulasd.scheduler.layout import BatchLayout
from nebulasd.scheduler.messages import Floats, Proposals, Ragged


class ModelDrafter(Drafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        assert isinstance(spec.config, ModelConfig)
        self.kv_width = spec.kv_width
        self._config = spec.config
        self._source = spec.source
        self._reduced_size = spec.vocab_size
        self._vocab = min(target.vocab_size, spec.config.vocab_size)  # embeddings may be padded unequally

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        with self._source.loading() as name:
            self.decoder = load_decoder(name, device, dtype, dummy=self._source.dummy, config=self._config)
            self._reduced = self.decoder.reduced_lm_head(self._reduced_size) if self._reduced_size else None

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        self._runner = self._make_runner(pool, limits)
        self._limits = limits
        self._collect = Collector()
        self._mask_builder = MaskBuilder()

    def _make_runner(self, pool: Tensor, limits: BufferLimits) -> Runner:
        return Runner(self.decoder, pool, limits, self._vocab, verifies=False, reduced=self._reduced)

    def propose(self, run: DraftRun) -> Proposals:
        if self._limits.expands and run.runners_up and run.depth.any() and not len(run.guided.sequences):
            return self._grow_trees(run)
        draft = DraftRound(self._runner, self._mask_builder, run)
        draft.run()
        proposals = self._collect(draft.tokens, draft.confidence, draft.counts, draft.forced)
        # `kept` counts the proposed tokens whose KV is written. It never includes the last one.
        proposals = proposals._replace(kept=np.clip(proposals.tokens.counts - 1, 0, draft.fed))
        if not run.runners_up:
            return proposals
        return branch_out(
            proposals, draft.ranked, confidences(draft.shares), self._limits.tree, expands=False
        )

    def _grow_trees(self, run: DraftRun) -> Proposals:
        runner = self._runner

        def step(layout: BatchLayout) -> tuple[Int32s, Floats]:
            runner.forward(layout)
            return runner.sample_and_wait(layout, runners_up=True)

        runner.begin(run)
        runner.choose_vocabulary(run, run.request_slots)
        anchors = run.tokens.values[run.tokens.counts.cumsum() - 1]
        growth = Growth(run, anchors, run.layout.lengths, run.depth, self._limits)
        # The anchors are expanded in one forward with all the other new tokens.
        growth.expand(*step(replace(run.layout, num_logits=np.minimum(run.depth, 1))))
        growth.grow(step)
        return growth.proposals(self._collect)


class DraftRound:
    """One batch's proposals from a draft model, drafted a step at a time.

    On a GPU, each step reads the previous step's samples on the device, so the host queues all the steps and
    waits once. Until then, `tokens` holds the placeholder `~i` for row i of a sample (see `Runner.forward`).

    On a CPU, or with a grammar in the batch, the host reads the samples after every step. The draft then
    samples under the same masks as the target will. Forced tokens (jump-forward) need no forward of their
    own: they are fed together with the sample before them.
    """

    def __init__(self, runner: Runner, mask_builder: MaskBuilder, run: DraftRun) -> None:
        self._runner = runner
        self._mask_builder = mask_builder
        self._run = run
        self._guided = matchers_of(run, run.request_slots)
        self._lengths = run.layout.lengths
        self._active = run.depth > 0  # the sequences that are still drafting
        # For each step that the host has not read yet: rank, sequences, columns, samples, shares.
        self._pending: list[tuple[int, Ints, Ints, Int32s, Floats]] = []
        # [rank, sequence, step]: rank 0 is the chain, and the others are its runners-up, if any.
        self.ranked = np.full((num_ranks(bool(run.runners_up)), len(run.held), run.depth.max()), -1, np.int32)
        self.shares = np.ones(self.ranked.shape, np.float32)
        self.tokens = self.ranked[0]
        self.confidence = self.shares[0]
        self.forced = np.zeros(self.tokens.shape, bool)
        self.counts = np.zeros_like(run.depth)  # each sequence's draft tokens so far
        self.fed = np.zeros_like(run.depth)  # how many of those have been through a forward

    def run(self) -> None:
        sequences = np.arange(len(self._lengths))
        new_tokens = self._run.tokens
        self._runner.begin(self._run)
        self._runner.choose_vocabulary(self._run, self._run.request_slots)
        self._add_forced_tokens(tokens_used=len(new_tokens.values))
        while len(sequences):
            layout = self._forward(sequences, new_tokens)
            if layout.num_logits.any():
                self._sample(sequences[self._active[sequences]], layout)
            self._add_forced_tokens(tokens_used=len(sequences))
            sequences = np.flatnonzero(self._active)
            new_tokens = Ragged(np.zeros(len(sequences), np.int32))
        self._read_samples()

    def _add_forced_tokens(self, tokens_used: int) -> None:
        """Append the tokens that grammars force, and decide which sequences go on drafting.

        The next forward already has `tokens_used` tokens, and forced tokens take only the room that is left.
        """
        room = len(self._runner.hidden) - tokens_used
        for sequence, matcher in self._guided.items():
            if self._active[sequence]:
                count = self.counts[sequence]
                if forced := matcher.forced(min(self._run.depth[sequence] - count, room)):
                    self.tokens[sequence, count : count + len(forced)] = forced
                    self.forced[sequence, count : count + len(forced)] = True
                    self.counts[sequence] += len(forced)
                    room -= len(forced)
                    matcher.extend(forced)
                # Stop drafting once the grammar is complete, since the bonus token will be the EOS.
                # A matcher is not `ready` if its parser has failed, or has met an illegal token or an EOS.
                self._active[sequence] = matcher.ready and not matcher.parser.is_stopped()
        likely = self.confidence.prod(axis=1) >= self._run.min_confidence
        self._active &= likely & (self.counts < self._run.depth)

    def _forward(self, sequences: Ints, new_tokens: Ragged) -> BatchLayout:
        """Run each sequence's `new_tokens`, then its unfed draft tokens if active. Returns the layout."""
        fed = self.fed[sequences]
        num_unfed = (self.counts[sequences] - fed) * self._active[sequences]
        sizes = new_tokens.counts + num_unfed
        tokens = self.tokens[sequences.repeat(num_unfed), ranges(fed, num_unfed)]
        if len(new_tokens.values):
            tokens = np.insert(tokens, starts(num_unfed).repeat(new_tokens.counts), new_tokens.values)
        layout = self._run.layout.select(
            sequences,
            num_computed=self._lengths[sequences] + fed - new_tokens.counts,
            counts=sizes,
            num_logits=self._active[sequences].astype(np.int32),
            tokens=tokens,
        )
        self._runner.forward(layout)
        self.fed[sequences] += num_unfed
        return layout

    def _sample(self, sequences: Ints, layout: BatchLayout) -> None:
        """Sample one more draft token for each of these sequences."""
        runner = self._runner
        columns = self.counts[sequences]
        metadata = make_metadata(self._run.sampling[sequences], layout.sample_positions)
        guided = {i: self._guided[seq] for i, seq in enumerate(sequences.tolist()) if seq in self._guided}
        if guided:
            masks = self._mask_builder.masks([*guided.values()], [[]] * len(guided))
            usable = masks.any(axis=1)  # a grammar that has failed is for the target to report
            runner.mask(metadata, np.array([*guided])[usable], masks[usable])
        runner.sample(layout.logits_tokens, metadata, runners_up=bool(self._run.runners_up))
        received = [runner.receive(len(sequences), rank) for rank in range(len(self.ranked))]
        self._pending += [(rank, sequences, columns, *each) for rank, each in enumerate(received)]
        sampled = received[0][0]
        self.tokens[sequences, columns] = ~np.arange(len(sequences))
        self.counts[sequences] += 1
        if self._guided or runner.sampled.is_cpu:
            self._read_samples()
            self._active[sequences] = sampled >= 0
        for i, matcher in guided.items():
            if sampled[i] >= 0:
                matcher.extend([int(sampled[i])])

    def _read_samples(self) -> None:
        """Wait for the device, and replace the placeholders in `tokens` with the samples."""
        self._runner.staging.wait()
        for rank, sequences, columns, sampled, shares in self._pending:
            self.ranked[rank, sequences, columns] = sampled
            self.shares[rank, sequences, columns] = shares
        self._pending.clear()
