"""The target's step: prefill chunks, plain decoding and verification, in one ragged forward.

`run.picks` counts each sequence's logits rows. A row's sample is compared with the next draft token, or with
END, which never matches. A rule puts ANY in place of a draft token that it accepts whatever the sample.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from nebulasd.kernels.sampling_metadata import ANY, END, make_metadata
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.step.acceptance import EXACT, Exact, LogitsRows
from nebulasd.model.step.grammar import Matcher
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.masks import MaskBuilder, matchers_of, report
from nebulasd.model.step.penalties import plan_edits
from nebulasd.model.step.runner import Runner
from nebulasd.model.step.scores import add_scores
from nebulasd.model.step.slots import RequestSlots, Slot
from nebulasd.ragged import ranges
from nebulasd.scheduler.layout import ROOT
from nebulasd.scheduler.messages import Ragged, Run, Verified


class Verifier:
    def __init__(
        self,
        decoder: Decoder,
        pool: Tensor,
        limits: BufferLimits,
        rule: Exact = EXACT,
        taps: Sequence[int] = (),
    ) -> None:
        vocab = decoder.config.vocab_size
        self.runner = Runner(
            decoder, pool, limits, vocab, verifies=True, num_logits=limits.depth + 1, taps=taps
        )
        self.slots = RequestSlots()
        self._rule = rule
        self._device = pool.device
        self._mask_builder = MaskBuilder()

    def verify(self, run: Run) -> Verified:
        return self.launch(run, self.slots.open(run))()

    def launch(self, run: Run, slots: Sequence[Slot]) -> Callable[[], Verified]:
        """Queue the batch's work. Returns a function that waits for the device and gives the result."""
        runner = self.runner
        runner.begin(run)
        runner.forward(run.layout)
        guided = matchers_of(run, slots)
        new_tokens = self._sample(run, guided) if run.picks.any() else lambda: Ragged(run.picks)

        def finish() -> Verified:
            runner.staging.wait()
            tokens = new_tokens()
            # The KV of the anchor and of each accepted token is valid. The bonus token has not run yet.
            verified = Verified(tokens, num_valid=run.layout.anchors + np.maximum(tokens.counts, 0))
            if (run.sampling["score_from"] >= 0).any():
                verified = add_scores(run, verified, runner.logits, self._device)
            return report(run, guided, verified) if guided else verified

        return finish

    def _sample(self, run: Run, guided: dict[int, Matcher]) -> Callable[[], Ragged]:
        """Queue sampling and acceptance. Returns a function that gives the new tokens after the wait."""
        runner, layout = self.runner, run.layout
        metadata = make_metadata(run.sampling.repeat(layout.num_logits), layout.sample_positions)
        if guided:
            runner.mask(metadata, *self._mask_builder.to_verify(run, guided))
        is_draft = layout.parents != ROOT
        proposed = np.full(len(metadata), END, np.int32)
        proposed[layout.parents[is_draft]] = layout.draft_tokens[is_draft]
        judged = self._rule.judge(runner, LogitsRows(layout, metadata, proposed, plan_edits(run)))
        sampled = runner.staging.receive(runner.sampled, len(proposed))
        emitted = runner.staging.receive(runner.emitted, len(proposed))

        def new_tokens() -> Ragged:
            counts = np.zeros_like(run.picks)
            counts[layout.num_logits > 0] = emitted[~is_draft]
            tokens = np.where(judged == ANY, proposed, sampled)
            return Ragged(counts, tokens[ranges(layout.logits_starts, np.maximum(counts, 0))])

        return new_tokens
