"""A small model that drafts one token a forward."""

import logging

import numpy as np
from torch import Tensor

from nebulasd.kernels.ragged import Ints
from nebulasd.kernels.sampling import make_rules
from nebulasd.model.decoder import Decoder
from nebulasd.model.limits import BufferLimits
from nebulasd.model.runner import Runner
from nebulasd.scheduler.messages import Proposals, Ragged, Run

logger = logging.getLogger(__name__)


class ModelDrafter:
    def __init__(self, decoder: Decoder, vocab: int) -> None:
        """`vocab` is the size of the target's table, which may be padded differently."""
        self.kv_width = decoder.config.kv_width
        self._decoder = decoder
        self._vocab = min(vocab, decoder.config.vocab_size)
        self._warned = False

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        self._runner = Runner(self._decoder, pool, limits, self._vocab, verifies=False)

    def propose(self, run: Run) -> Proposals:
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
        confidence = np.full((len(ends), run.depth.max()), np.nan, np.float32)
        for step in range(run.depth.max()):
            if step:
                going = np.flatnonzero((run.depth[members] > step) & (chance[members] >= run.min_confidence))
                if not len(going):
                    break
                members, rows = members[going], np.arange(len(going))
                runner.forward(members, ends[members] + step - 1, np.ones_like(members), ~going)
            runner.pick(rows, make_rules(run.sampling[members], ends[members] + step))
            steps.append((members, runner.staging.receive(runner.picked, len(members))))
            if runner.confidence is not None:  # under shared noise, an unlikely pick often stands too
                greedy = run.sampling["temperature"][members] == 0
                confidence[members, step] = np.where(
                    greedy, runner.confidence.numpy()[: len(members)], np.nan
                )
                chance[members] *= np.nan_to_num(confidence[members, step], nan=1)
        runner.staging.wait()

        proposals = np.full((len(ends), len(steps)), -1, np.int32)
        for step, (members, picked) in enumerate(steps):
            proposals[members, step] = picked
        sound = np.logical_and.accumulate(proposals >= 0, axis=1)
        counts = sound.sum(1, dtype=np.int32)
        if not self._warned and any((picked < 0).any() for _, picked in steps):
            self._warned = True
            logger.warning("the draft model's logits hold NaN; its proposals are cut short there")
        return Proposals(
            tokens=Ragged(counts, proposals[sound]),
            confidence=confidence[:, : len(steps)][sound],
            kept=np.maximum(counts - 1, 0),  # the last token is never fed
        )
