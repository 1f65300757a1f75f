"""The target's step: prefill chunks, plain decoding and verification, in one ragged forward.

`run.picks` counts each sequence's logits rows. A row's draft token is accepted if its parent row samples the
same token. An anchor's row has END in place of a draft token, which never matches. An acceptance rule puts
ANY in place of a draft token that it accepts whatever the sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.sampling_metadata import END
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.step.acceptance import EXACT, Exact, LogitsRows
from nebulasd.model.step.grammar import Matcher
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.masks import MaskBuilder, matchers_of, report
from nebulasd.model.step.penalties import plan_edits
from nebulasd.model.step.runner import Runner, metadata_of
from nebulasd.model.step.scores import add_scores
from nebulasd.model.step.slots import RequestSlots, Slot
from nebulasd.ragged import ranges
from nebulasd.scheduler.layout import ROOT
from nebulasd.scheduler.messages import NO_INTS, Ragged, Run, Verified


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
            decoder,
            pool,
            limits,
            vocab,
            verifies=True,
            num_logits=max(limits.depth, limits.tree) + 1,
            taps=taps,
        )
        self.slots = RequestSlots()
        self._rule = rule
        self._device = pool.device
        self._kv_slots = pool.flatten(0, 1)
        self._mask_builder = MaskBuilder()

    def verify(self, run: Run) -> Verified:
        return self.launch(run, self.slots.open(run))[1]()

    def launch(self, run: Run, slots: Sequence[Slot]) -> tuple[Run, Callable[[], Verified]]:
        """Queue the batch's work. Return the batch as chains, and a function that waits and gives the result.

        A batch with trees is waited for here, and cut down to its accepted paths. So all that comes after
        verification, such as logprobs and draft heads, handles only chains.
        """
        runner = self.runner
        runner.begin(run)
        runner.forward(run.layout)
        guided = matchers_of(run, slots)
        new_tokens = self._sample(run, guided) if run.picks.any() else lambda: Ragged(run.picks)
        if run.layout.has_trees:
            run = self._keep_accepted_paths(run)

        def finish() -> Verified:
            runner.staging.wait()
            tokens = new_tokens()
            # The KV of the anchor and of each accepted token is valid. The bonus token has not run yet.
            verified = Verified(tokens, num_valid=run.layout.anchors + np.maximum(tokens.counts, 0))
            if (run.sampling["score_from"] >= 0).any():
                verified = add_scores(run, verified, runner.logits, self._device)
            return report(run, guided, verified) if guided else verified

        return run, finish

    @torch.inference_mode()
    def _keep_accepted_paths(self, run: Run) -> Run:
        """Move each accepted token's KV to its position, and drop the runner's other rows."""
        runner, layout = self.runner, run.layout
        last = runner.staging.receive(runner.last, len(layout.parents))
        runner.staging.wait()
        roots = np.flatnonzero(layout.parents == ROOT)
        paths = [layout.paths[row] for row in last[roots].tolist()]
        kept_logits = np.array([row for path in paths for row in path])
        is_kept = np.ones(len(layout.tokens), bool)
        is_kept[layout.logits_tokens] = False
        is_kept[layout.logits_tokens[kept_logits]] = True
        kept_tokens = np.flatnonzero(is_kept)
        num_logits = np.zeros_like(run.picks)
        num_logits[run.picks > 0] = [len(path) for path in paths]
        tokens = Ragged(run.tokens.counts - run.picks + num_logits, run.tokens.values[kept_tokens])
        chains = replace(run, tokens=tokens, picks=num_logits, parents=NO_INTS)
        move = runner.staging.move_rows
        move(self._kv_slots, layout.slots[kept_tokens], chains.layout.slots)
        for buffer in runner.hidden, runner.features:
            move(buffer, kept_tokens, np.arange(len(kept_tokens)))
        for buffer in runner.sampled, runner.emitted:
            move(buffer, kept_logits, np.arange(len(kept_logits)))
        return chains

    def _sample(self, run: Run, guided: dict[int, Matcher]) -> Callable[[], Ragged]:
        """Queue sampling and acceptance. Returns a function that gives the new tokens after the wait."""
        runner, layout = self.runner, run.layout
        metadata = metadata_of(layout)
        if guided:
            runner.mask(metadata, *self._mask_builder.to_verify(run, guided))
        is_draft = layout.parents != ROOT
        proposed = np.where(is_draft, layout.draft_tokens, END).astype(np.int32)
        to_parent = np.where(is_draft, np.arange(len(proposed)) - layout.parents, 0).astype(np.int32)
        self._rule.judge(runner, LogitsRows(layout, metadata, proposed, to_parent, plan_edits(run)))
        sampled, emitted, last = (
            runner.staging.receive(buffer, len(proposed))
            for buffer in (runner.sampled, runner.emitted, runner.last)
        )

        def new_tokens() -> Ragged:
            """Return the draft tokens on the path to each sequence's last row, and then that row's sample."""
            counts = np.zeros_like(run.picks)
            counts[layout.num_logits > 0] = emitted[~is_draft]
            bonus_rows = last[~is_draft][emitted[~is_draft] > 0]
            if layout.has_trees:
                rows = np.array([row for end in bonus_rows.tolist() for row in layout.paths[end]], int)
            else:
                rows = ranges(layout.logits_starts, np.maximum(counts, 0))
            tokens = np.roll(proposed[rows], -1)
            tokens[counts[counts > 0].cumsum() - 1] = sampled[bonus_rows]
            return Ragged(counts, tokens)

        return new_tokens
