"""The target's step: prefill chunks, plain decoding and verification, in one ragged forward."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from nebulasd.kernels.sampling_metadata import ANY, END, make_metadata
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.step.acceptance import EXACT, Exact, Picks
from nebulasd.model.step.grammar import Matcher
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.masks import Matchers, report
from nebulasd.model.step.penalties import plan_edits
from nebulasd.model.step.runner import Runner
from nebulasd.model.step.scores import add_scores
from nebulasd.ragged import ranges, starts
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
        self._rule = rule
        self._device = pool.device
        self._matchers = Matchers()

    def verify(self, run: Run) -> Verified:
        return self.launch(run)()

    def launch(self, run: Run) -> Callable[[], Verified]:
        """Queue the batch's work. What this returns waits for the device, and gives the answer."""
        runner = self.runner
        runner.begin(run)
        runner.forward(np.arange(len(run.held)), run.held, run.tokens.counts, run.tokens.values)
        guided = self._matchers.of(run)
        new_tokens = self._sample(run, guided) if run.picks.any() else lambda: Ragged(run.picks)

        def finish() -> Verified:
            runner.staging.wait()
            verified = Verified(new_tokens())
            if (run.sampling["score_from"] >= 0).any():
                verified = add_scores(run, verified, runner.logits, self._device)
            return report(run, guided, verified) if guided else verified

        return finish

    def _sample(self, run: Run, guided: dict[int, Matcher]) -> Callable[[], Ragged]:
        """What this returns can be called after the wait."""
        runner = self.runner
        picking = run.picks > 0
        firsts = starts(run.picks)[picking]
        rows = ranges(run.tokens.counts.cumsum() - run.picks, run.picks)
        positions = ranges(run.held + run.tokens.counts - run.picks + 1, run.picks)
        sampling = run.sampling.repeat(run.picks)
        metadata = make_metadata(sampling, positions)
        if guided:
            runner.mask(metadata, *self._matchers.to_verify(run, guided))
        following = run.tokens.values.take(rows + 1, mode="clip")
        following[firsts + run.picks[picking] - 1] = END
        num_logits = Picks(
            counts=run.picks[picking],
            rows=rows,
            positions=positions,
            seeds=sampling["seed"],
            metadata=metadata,
            proposed=following,
            edits=plan_edits(run),
        )
        judged = self._rule.judge(runner, num_logits)
        sampled = runner.staging.receive(runner.sampled, len(rows))
        emitted = runner.staging.receive(runner.emitted, len(rows))

        def new_tokens() -> Ragged:
            counts = np.zeros_like(run.picks)
            counts[picking] = emitted[firsts]
            tokens = np.where(judged == ANY, following, sampled)
            return Ragged(counts, tokens[ranges(firsts, np.maximum(counts[picking], 0))])

        return new_tokens
