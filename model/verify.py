"""The target's step: prefill chunks, plain decoding and verification, in one ragged forward."""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.accept import ANY, END, accept
from nebulasd.kernels.noise import noise_keys
from nebulasd.kernels.ragged import Ints, ranges, starts
from nebulasd.kernels.sampling import make_rules, pick
from nebulasd.model.batch import FLOAT_ROWS, Batch, BufferLimits, Int32s, Output
from nebulasd.model.decoder import Decoder
from nebulasd.model.penalties import Edits, plan_edits
from nebulasd.model.runner import Runner
from nebulasd.model.scores import add_scores


class Verifier:
    def __init__(
        self, decoder: Decoder, pool: Tensor, limits: BufferLimits, synthetic_acceptance: float | None = None
    ) -> None:
        """With `synthetic_acceptance`, for benchmarks, each proposed token stands with that probability."""
        self._runner = Runner(decoder, pool, limits, decoder.config.vocab_size, verifies=True)
        self._synthetic_acceptance = synthetic_acceptance
        self._device = pool.device

    def verify(self, batch: Batch) -> Output:
        runner = self._runner
        runner.begin(batch)
        runner.forward(np.arange(len(batch.held)), batch.held, batch.counts, batch.tokens)
        if batch.picks.any():
            output = self._pick(batch)
        else:
            runner.staging.wait()
            output = Output.unscored(batch.picks, batch.tokens[:0])
        if (batch.sampling["score_from"] >= 0).any():
            output = add_scores(batch, output, runner.logits, self._device)
        return output

    def _pick(self, batch: Batch) -> Output:
        runner, picks = self._runner, batch.picks
        picking = picks > 0
        firsts = starts(picks)[picking]
        rows = ranges(batch.counts.cumsum() - picks, picks)
        positions = ranges(batch.held + batch.counts - picks + 1, picks)
        sampling = batch.sampling.repeat(picks)
        rules = make_rules(sampling, positions)

        following = batch.tokens.take(rows + 1, mode="clip")
        proposed = following.copy()
        if self._synthetic_acceptance is not None:
            draws = noise_keys(~sampling["seed"], positions) >> np.uint64(11)
            proposed[:] = np.where(draws * 2.0**-53 < self._synthetic_acceptance, ANY, END)
        proposed[firsts + picks[picking] - 1] = END

        if edits := plan_edits(batch):
            self._pick_edited(rows, rules, proposed, edits)
        else:
            runner.pick(rows, rules, proposed)
        picked = runner.staging.receive(runner.picked, len(rows))
        emitted = runner.staging.receive(runner.emitted, len(rows))
        runner.staging.wait()

        counts = np.zeros_like(picks)
        counts[picking] = emitted[firsts]
        tokens = np.where(proposed == ANY, following, picked)
        return Output.unscored(counts, tokens[ranges(firsts, np.maximum(counts[picking], 0))])

    def _pick_edited(self, rows: Ints, rules: Int32s, proposed: Ints, edits: Edits) -> None:
        """`Runner.pick` outside its graph, with the edits between the logits and the pick."""
        runner = self._runner
        on_device = [torch.from_numpy(array).to(self._device) for array in (rows, rules, proposed)]
        picked = runner.picked[: len(rows)]
        for first in range(0, len(rows), FLOAT_ROWS):
            slab = slice(first, first + FLOAT_ROWS)
            logits = runner.logits(on_device[0][slab]).float()
            edits.apply(logits, first)
            pick(logits, on_device[1][slab], picked[slab])
        accept(picked, on_device[2], runner.emitted[: len(rows)])
