"""Proposers: a small model, and prompt lookup."""

import logging
from typing import Protocol

import numpy as np
from torch import Tensor

from nebulasd.kernels.ragged import Ints, ranges, starts
from nebulasd.kernels.sampling import make_rules
from nebulasd.model.batch import Batch, BufferLimits, Output, slots_of
from nebulasd.model.decoder import Decoder
from nebulasd.model.runner import Runner

logger = logging.getLogger(__name__)

MAX_NGRAM = 4


class Drafter(Protocol):
    """All that the runtime asks of a proposer. What it keeps of a request belongs in its worker's pool."""

    def propose(self, batch: Batch) -> Output:
        """Take in each member's tokens, and propose up to `picks` more."""


class ModelDrafter:
    def __init__(self, decoder: Decoder, pool: Tensor, limits: BufferLimits, vocab: int) -> None:
        """`vocab` is the size of the target's table, which may be padded differently."""
        self._runner = Runner(decoder, pool, limits, min(vocab, decoder.config.vocab_size), verifies=False)
        self._warned = False

    def propose(self, batch: Batch) -> Output:
        runner = self._runner
        members = np.arange(len(batch.held))
        runner.begin(batch)
        runner.forward(members, batch.held, batch.counts, batch.tokens)

        # Each step feeds on the last one's picks on the device, so the host runs ahead and waits once.
        ends = batch.held + batch.counts
        members = np.flatnonzero(batch.picks)
        rows: Ints = batch.counts.cumsum()[members] - 1
        steps = []
        chance = np.ones(len(ends))  # that all of a member's proposal so far will stand
        for step in range(batch.picks.max()):
            if step:
                going = np.flatnonzero(
                    (batch.picks[members] > step) & (chance[members] >= batch.min_confidence)
                )
                if not len(going):
                    break
                members, rows = members[going], np.arange(len(going))
                runner.forward(members, ends[members] + step - 1, np.ones_like(members), ~going)
            runner.pick(rows, make_rules(batch.sampling[members], ends[members] + step))
            steps.append((members, runner.staging.receive(runner.picked, len(members))))
            if runner.confidence is not None:  # under shared noise, an unlikely pick often stands too
                greedy = batch.sampling["temperature"][members] == 0
                chance[members] *= np.where(greedy, runner.confidence.numpy()[: len(members)], 1)
        runner.staging.wait()

        proposals = np.full((len(ends), len(steps)), -1)
        for step, (members, picked) in enumerate(steps):
            proposals[members, step] = picked
        sound = np.logical_and.accumulate(proposals >= 0, axis=1)
        counts = sound.sum(1)
        if not self._warned and any((picked < 0).any() for _, picked in steps):
            self._warned = True
            logger.warning("the draft model's logits hold NaN; its proposals are cut short there")
        return Output.unscored(counts, proposals[sound])


class NgramDrafter:
    """Proposes what followed the last time that a request's latest tokens appeared in it.

    Its KV is the token ids themselves, in an int32 pool [blocks + 1, 16, 1] on the CPU.
    """

    def __init__(self, pool: Tensor) -> None:
        self._slots = pool.view(-1).numpy()

    def propose(self, batch: Batch) -> Output:
        table_starts = starts(batch.table_counts)
        positions = ranges(batch.held, batch.counts)
        self._slots[slots_of(batch.tables, table_starts.repeat(batch.counts), positions)] = batch.tokens
        proposals = []
        for start, end, depth in zip(table_starts, batch.held + batch.counts, batch.picks):
            proposal: Ints = batch.tokens[:0]
            if depth:
                proposal = _look_up(self._slots[slots_of(batch.tables, start, np.arange(end))], depth)
                # As with a model, all but the last proposed token are held, and count once accepted.
                kept = proposal[: depth - 1]
                self._slots[slots_of(batch.tables, start, end + np.arange(len(kept)))] = kept
            proposals.append(proposal)
        return Output.unscored(np.array([len(proposal) for proposal in proposals]), np.concatenate(proposals))


def _look_up(tokens: Ints, depth: int) -> Ints:
    """Continue from the latest of the longest matches of the suffix, repeating if that reaches the end."""
    matches = np.flatnonzero(tokens[:-1] == tokens[-1])
    if not len(matches):
        return tokens[:0]
    for back in range(1, min(MAX_NGRAM, len(tokens))):
        longer = matches[(matches >= back) & (tokens[matches - back] == tokens[-1 - back])]
        if not len(longer):
            break
        matches = longer
    return np.resize(tokens[matches[-1] + 1 :][:depth], depth)
