"""A small model that drafts one token a forward."""

import numpy as np
from torch import Tensor

from nebulasd.kernels.ragged import Ints
from nebulasd.kernels.rules import make_rules
from nebulasd.model.drafters.collect import Collector
from nebulasd.model.drafters.guided import GuidedRound
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.masks import Matchers
from nebulasd.model.step.runner import Runner
from nebulasd.scheduler.messages import Proposals, Run


class ModelDrafter:
    def __init__(self, decoder: Decoder, vocab: int) -> None:
        """`vocab` is the size of the target's table, which may be padded differently."""
        self.kv_width = decoder.config.kv_width
        self._decoder = decoder
        self._vocab = min(vocab, decoder.config.vocab_size)
        self._collect = Collector()
        self._matchers = Matchers()

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        self._runner = Runner(self._decoder, pool, limits, self._vocab, verifies=False)

    def propose(self, run: Run) -> Proposals:
        if len(run.guided.members):
            return self._propose_guided(run)
        runner = self._runner
        members = np.arange(len(run.held))
        runner.begin(run)
        runner.forward(members, run.held, run.tokens.counts, run.tokens.values)

        # Each step feeds on the last one's picks on the device, so the host runs ahead and waits once.
        ends = run.held + run.tokens.counts
        members = np.flatnonzero(run.depth)
        rows: Ints = run.tokens.counts.cumsum()[members] - 1
        steps = []
        chance = np.ones(len(ends))  # that all of a member's proposal so far will stand
        for step in range(run.depth.max()):
            if step:
                going = np.flatnonzero((run.depth[members] > step) & (chance[members] >= run.min_confidence))
                if not len(going):
                    break
                members, rows = members[going], np.arange(len(going))
                runner.forward(members, ends[members] + step - 1, np.ones_like(members), ~going)
            runner.pick(rows, make_rules(run.sampling[members], ends[members] + step))
            picked, shares = runner.receive(len(members))
            steps.append((members, picked, shares))
            if runner.picked.is_cpu:  # a GPU would have to wait for them
                chance[members] *= shares
        runner.staging.wait()

        tokens = np.zeros((len(ends), len(steps)), np.int32)
        confidence = np.zeros(tokens.shape, np.float32)
        counts = np.zeros(len(ends), np.int32)
        for step, (members, picked, shares) in enumerate(steps):
            tokens[members, step] = picked
            confidence[members, step] = shares
            counts[members] += 1
        proposals = self._collect(tokens, confidence, counts)
        return proposals._replace(kept=np.maximum(proposals.tokens.counts - 1, 0))  # the last is never fed

    def _propose_guided(self, run: Run) -> Proposals:
        guided = GuidedRound(self._runner, self._matchers, run)
        guided.draft()
        proposals = self._collect(guided.tokens, guided.confidence, guided.counts)
        return proposals._replace(kept=np.clip(proposals.tokens.counts - 1, 0, guided.fed))
