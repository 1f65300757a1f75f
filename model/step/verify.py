"""The target's step: prefill chunks, plain decoding and verification, in one ragged forward."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.accept import accept
from nebulasd.kernels.noise import noise_keys
from nebulasd.kernels.ragged import Ints, ranges, starts
from nebulasd.kernels.rules import ANY, END, make_rules
from nebulasd.kernels.sampling import pick
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.step.grammar import Matcher
from nebulasd.model.step.limits import FLOAT_ROWS, BufferLimits, Int32s
from nebulasd.model.step.masks import Matchers, report
from nebulasd.model.step.penalties import Edits, plan_edits
from nebulasd.model.step.runner import Runner
from nebulasd.model.step.scores import add_scores
from nebulasd.scheduler.messages import Ragged, Run, Verified


class Verifier:
    def __init__(
        self,
        decoder: Decoder,
        pool: Tensor,
        limits: BufferLimits,
        synthetic_acceptance: float | None = None,
        taps: Sequence[int] = (),
    ) -> None:
        """With `synthetic_acceptance`, for benchmarks, each proposed token stands with that probability."""
        vocab, picks = decoder.config.vocab_size, limits.depth + 1
        self.runner = Runner(decoder, pool, limits, vocab, verifies=True, picks=picks, taps=taps)
        self._synthetic_acceptance = synthetic_acceptance
        self._device = pool.device
        self._matchers = Matchers()

    def verify(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> Verified:
        """`meanwhile` may queue more work for the device, after the pick and before the one wait."""
        runner = self.runner
        runner.begin(run)
        runner.forward(np.arange(len(run.held)), run.held, run.tokens.counts, run.tokens.values)
        guided = self._matchers.of(run)
        if run.picks.any():
            verified = self._pick(run, guided, meanwhile)
        else:
            meanwhile()
            runner.staging.wait()
            verified = Verified(Ragged(run.picks))
        if (run.sampling["score_from"] >= 0).any():
            verified = add_scores(run, verified, runner.logits, self._device)
        return report(run, guided, verified) if guided else verified

    def _pick(self, run: Run, guided: dict[int, Matcher], meanwhile: Callable[[], None]) -> Verified:
        runner, picks = self.runner, run.picks
        picking = picks > 0
        firsts = starts(picks)[picking]
        rows = ranges(run.tokens.counts.cumsum() - picks, picks)
        positions = ranges(run.held + run.tokens.counts - picks + 1, picks)
        sampling = run.sampling.repeat(picks)
        rules = make_rules(sampling, positions)
        if guided:
            runner.mask(rules, *self._matchers.to_verify(run, guided))

        following = run.tokens.values.take(rows + 1, mode="clip")
        proposed = following.copy()
        if self._synthetic_acceptance is not None:
            draws = noise_keys(~sampling["seed"], positions) >> np.uint64(11)
            proposed[:] = np.where(draws * 2.0**-53 < self._synthetic_acceptance, ANY, END)
        proposed[firsts + picks[picking] - 1] = END

        if edits := plan_edits(run):
            self._pick_edited(rows, rules, proposed, edits)
        else:
            runner.pick(rows, rules, proposed)
        picked = runner.staging.receive(runner.picked, len(rows))
        emitted = runner.staging.receive(runner.emitted, len(rows))
        meanwhile()
        runner.staging.wait()

        counts = np.zeros_like(picks)
        counts[picking] = emitted[firsts]
        tokens = np.where(proposed == ANY, following, picked)
        return Verified(Ragged(counts, tokens[ranges(firsts, np.maximum(counts[picking], 0))]))

    def _pick_edited(self, rows: Ints, rules: Int32s, proposed: Ints, edits: Edits) -> None:
        """`Runner.pick` outside its graph, with the edits between the logits and the pick."""
        runner = self.runner
        on_device = [torch.from_numpy(array).to(self._device) for array in (rows, rules, proposed)]
        picked = runner.picked[: len(rows)]
        for first in range(0, len(rows), FLOAT_ROWS):
            slab = slice(first, first + FLOAT_ROWS)
            logits = runner.logits(on_device[0][slab]).float()
            edits.apply(logits, first)
            pick(logits, on_device[1][slab], picked[slab], None, runner.masks)
        accept(picked, on_device[2], runner.emitted[: len(rows)])
