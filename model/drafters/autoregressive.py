"""A small model that drafts one token a forward."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.ragged import Ints, ranges, starts
from nebulasd.kernels.sampling_metadata import make_metadata
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.base import Drafter
from nebulasd.model.drafters.collect import Collector
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.step.limits import BufferLimits, Int32s
from nebulasd.model.step.masks import Matchers
from nebulasd.model.step.runner import Runner
from nebulasd.scheduler.messages import Floats, Proposals, Ragged, Run


class ModelDrafter(Drafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        assert isinstance(spec.config, ModelConfig)
        self.kv_width = spec.kv_width
        self._config = spec.config
        self._source = spec.source
        self._vocab = min(target.vocab_size, spec.config.vocab_size)  # tables may be padded differently

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        with self._source.loading() as name:
            self.decoder = load_decoder(name, device, dtype, dummy=self._source.dummy, config=self._config)

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        self._runner = self._make_runner(pool, limits)
        self._collect = Collector()
        self._matchers = Matchers()

    def _make_runner(self, pool: Tensor, limits: BufferLimits) -> Runner:
        return Runner(self.decoder, pool, limits, self._vocab, verifies=False)

    def propose(self, run: Run) -> Proposals:
        draft = _Round(self._runner, self._matchers, run)
        draft.run()
        proposals = self._collect(draft.tokens, draft.confidence, draft.counts, draft.forced)
        return proposals._replace(kept=np.clip(proposals.tokens.counts - 1, 0, draft.fed))


class _Round:
    """Each step feeds on the last one's picks on the device, so the host runs ahead and waits once.

    On a CPU, or with a grammar in the batch, it sees each pick instead. The draft then picks under the masks
    that the target will have. Forced tokens get no forward of their own: they are fed with the pick before.
    """

    def __init__(self, runner: Runner, matchers: Matchers, run: Run) -> None:
        self._runner = runner
        self._matchers = matchers
        self._run = run
        self._guided = matchers.of(run)
        self._ends = run.held + run.tokens.counts
        self._going = run.depth > 0
        self._unseen: list[tuple[Ints, Ints, Int32s, Floats]] = []  # members, places, picks and confidences
        self.tokens = np.zeros((len(run.held), run.depth.max()), np.int32)
        self.confidence = np.ones(self.tokens.shape, np.float32)
        self.forced = np.zeros(self.tokens.shape, bool)
        self.counts = np.zeros_like(run.depth)
        self.fed = np.zeros_like(run.depth)  # of the proposed tokens

    def run(self) -> None:
        members = np.arange(len(self._ends))
        intake = self._run.tokens
        self._runner.begin(self._run)
        self._force(taken=len(intake.values))
        while len(members):
            last_rows = self._forward(members, intake)
            if (going := self._going[members]).any():
                self._sample(members[going], last_rows[going])
            self._force(taken=len(members))
            members = np.flatnonzero(self._going)
            intake = Ragged(np.zeros(len(members), np.int32))
        self._see()

    def _force(self, taken: int) -> None:
        """Add forced tokens, as far as the next forward has room beside `taken`, and see who goes on."""
        room = len(self._runner.hidden) - taken
        for member, matcher in self._guided.items():
            if self._going[member]:
                count = self.counts[member]
                if forced := matcher.forced(min(self._run.depth[member] - count, room)):
                    self.tokens[member, count : count + len(forced)] = forced
                    self.forced[member, count : count + len(forced)] = True
                    self.counts[member] += len(forced)
                    room -= len(forced)
                    matcher.extend(forced)
                # The target's own token will be the end.
                self._going[member] = matcher.ready and not matcher.parser.is_stopped()
        likely = self.confidence.prod(axis=1) >= self._run.min_confidence
        self._going &= likely & (self.counts < self._run.depth)

    def _forward(self, members: Ints, intake: Ragged) -> Ints:
        """Feed the intake, then what those that go on have proposed since. Returns each one's last row."""
        fed = self.fed[members]
        fresh = (self.counts[members] - fed) * self._going[members]
        sizes = intake.counts + fresh
        tokens = self.tokens[members.repeat(fresh), ranges(fed, fresh)]
        if len(intake.values):
            tokens = np.insert(tokens, starts(fresh).repeat(intake.counts), intake.values)
        self._runner.forward(members, self._ends[members] + fed - intake.counts, sizes, tokens)
        self.fed[members] += fresh
        return sizes.cumsum() - 1

    def _sample(self, members: Ints, rows: Ints) -> None:
        runner = self._runner
        places = self.counts[members]
        metadata = make_metadata(self._run.sampling[members], self._ends[members] + places)
        guided = {i: self._guided[m] for i, m in enumerate(members.tolist()) if m in self._guided}
        if guided:
            masks = self._matchers.masks([*guided.values()], [[]] * len(guided))
            sound = masks.any(axis=1)  # a grammar that has failed is for the target to report
            runner.mask(metadata, np.array([*guided])[sound], masks[sound])
        runner.sample(rows, metadata)
        sampled, shares = runner.receive(len(members))
        self._unseen.append((members, places, sampled, shares))
        self.tokens[members, places] = ~np.arange(len(members))
        self.counts[members] += 1
        if self._guided or runner.sampled.is_cpu:
            self._see()
            self._going[members] = sampled >= 0
        for i, matcher in guided.items():
            if sampled[i] >= 0:
                matcher.extend([int(sampled[i])])

    def _see(self) -> None:
        self._runner.staging.wait()
        for members, places, sampled, shares in self._unseen:
            self.tokens[members, places] = sampled
            self.confidence[members, places] = shares
        self._unseen.clear()
