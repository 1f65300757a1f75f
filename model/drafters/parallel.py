"""PARD: a small model that drafts a whole proposal in one forward, from mask tokens."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from nebulasd.model.drafters.autoregressive import ModelDrafter
from nebulasd.model.drafters.base import DraftRun
from nebulasd.model.drafters.trees import branch_out
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.masks import matchers_of
from nebulasd.model.step.runner import Runner
from nebulasd.model.step.runners_up import num_ranks
from nebulasd.ragged import ranges, starts
from nebulasd.scheduler.messages import Proposals


class ParallelDrafter(ModelDrafter):
    one_pass = True

    def _make_runner(self, pool: Tensor, limits: BufferLimits) -> Runner:
        # Mask tokens come on top of a batch's tokens, and drafting ahead asks for `depth` + 1 draft tokens.
        limits = replace(limits, tokens=limits.tokens + limits.rows * limits.depth, expands=False)
        return Runner(
            self.decoder,
            pool,
            limits,
            self._vocab,
            verifies=False,
            num_logits=limits.depth + 1,
            reduced=self._reduced,
        )

    def propose(self, run: DraftRun) -> Proposals:
        """Run each sequence's new tokens and `depth - 1` mask tokens, and sample the whole proposal at once.

        A mask token's KV is wrong even if the draft token at its position is accepted, so none is kept.
        Tokens that a grammar forces open the proposal, and are fed in place of the first mask tokens.
        """
        runner, depth = self._runner, run.depth
        counts = run.tokens.counts + np.maximum(depth - 1, 0)
        fed = np.full(counts.sum(), self._config.pard_token, np.int32)
        fed[ranges(starts(counts), run.tokens.counts)] = run.tokens.values
        forced = {
            sequence: matcher.forced(depth[sequence])
            for sequence, matcher in matchers_of(run, run.request_slots).items()
        }
        first_masks = starts(counts) + run.tokens.counts
        for sequence, forced_tokens in forced.items():
            known = forced_tokens[: depth[sequence] - 1]
            fed[first_masks[sequence] : first_masks[sequence] + len(known)] = known
        runner.begin(run)
        runner.choose_vocabulary(run, run.request_slots)
        layout = replace(run.layout, counts=counts, num_logits=depth, tokens=fed)
        runner.forward(layout)

        wanted = np.arange(depth.max()) < depth[:, None]
        runners_up = bool(run.runners_up)
        shape = num_ranks(runners_up), *wanted.shape
        tokens, confidence = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        if wanted.any():
            tokens[:, wanted], confidence[:, wanted] = runner.sample_and_wait(layout, runners_up)
        else:
            runner.staging.wait()
        is_forced = np.zeros_like(wanted)
        for sequence, forced_tokens in forced.items():
            is_forced[sequence, : len(forced_tokens)] = True
            tokens[0, sequence, : len(forced_tokens)] = forced_tokens
        confidence[0, is_forced] = 1
        tokens[1:, is_forced] = -1  # a forced token has no runners-up
        chains = self._collect(tokens[0], confidence[0], depth, is_forced)
        if not runners_up:
            return chains
        return branch_out(chains, tokens, confidence, self._limits.tree, self._limits.expands)
