"""What simulated workers answer: drawn at random, or read from a recording."""

from typing import Protocol

import numpy as np

from nebulasd.ragged import ranges, starts
from nebulasd.scheduler.layout import ROOT
from nebulasd.scheduler.messages import Branch, Floats, Ints, Ragged, Run
from nebulasd.scheduler.sim.recording import MAX_ID, RANKS, Recording

DRAWN_POSITIONS = 65521  # after this many, a request's drawn confidences repeat


class Answers(Protocol):
    def prompt(self, id: int, length: int) -> Ints: ...

    def guess(self, ids: Ints, positions: Ints) -> tuple[Ints, Floats]:
        """Return a drafter's token and confidence at each position, given that all before it were right."""

    def leaves(self, id: int, first: int, count: int) -> list[Branch]:
        """Return a drafter's runners-up for a chain of `count` tokens, which starts at position `first`."""

    def verify(self, run: Run) -> Ragged:
        """Return each sequence's accepted tokens, followed by its bonus token."""


def leading(flags: np.ndarray, sequence: np.ndarray, sequences: int) -> np.ndarray:
    """For each sequence, count its true flags before the first false one. `sequence` is each flag's owner."""
    misses = np.cumsum(~flags)
    before = (misses - ~flags)[sequence.searchsorted(sequence)]
    return np.bincount(sequence[misses == before], minlength=sequences)


def running_sum(values: np.ndarray, sequence: np.ndarray) -> np.ndarray:
    """Return the cumulative sum of `values`, starting again at each sequence."""
    sums = values.cumsum()
    return sums - (sums - values)[sequence.searchsorted(sequence)]


class Drawn:
    """Each position is accepted independently. A drafter always guesses 0, and a rejection is a 1.

    With `varied`, a position's acceptance probability is drawn from Beta(a, 1) with its request's acceptance
    rate as the mean. The drafter's confidence is that probability.
    """

    def __init__(self, acceptance: np.ndarray, varied: bool, rng: np.random.Generator) -> None:
        self._rng = rng
        probability = acceptance.clip(1e-9, 1 - 1e-9)
        if varied:
            # exp(-E / a) is Beta(a, 1) for a standard exponential E. Its mean is p if 1 / a = (1 - p) / p.
            self._scale = (1 - probability) / probability
            self._draws = rng.standard_exponential(DRAWN_POSITIONS)
            self._offsets = rng.integers(DRAWN_POSITIONS, size=len(probability))
        else:
            self._scale = -np.log(probability)
            self._draws = np.ones(1)
            self._offsets = np.zeros(len(probability), int)

    def _hazard(self, ids: Ints, positions: np.ndarray) -> np.ndarray:
        """Return -log(acceptance probability) at each position."""
        return self._scale[ids] * self._draws[(self._offsets[ids] + positions) % len(self._draws)]

    def prompt(self, id: int, length: int) -> Ints:
        return np.zeros(length, np.int32)

    def guess(self, ids: Ints, positions: Ints) -> tuple[Ints, Floats]:
        return np.zeros(len(ids), np.int32), np.exp(-self._hazard(ids, positions)).astype(np.float32)

    def leaves(self, id: int, first: int, count: int) -> list[Branch]:
        return []

    def verify(self, run: Run) -> Ragged:
        sequence, positions = run.layout.logits_sequences, run.layout.sample_positions
        hazard = running_sum(self._hazard(run.ids[sequence], positions), sequence)
        is_accepted = hazard < self._rng.standard_exponential(len(run.ids))[sequence]
        right = np.bincount(sequence[is_accepted], minlength=len(run.ids))
        counts = np.minimum(right + 1, run.picks).astype(np.int32)
        tokens = np.zeros(counts.sum(), np.int32)
        tokens[counts.cumsum()[right < counts] - 1] = 1
        return Ragged(counts, tokens)


class Replayed:
    """Request i replays answer `order[i]`.

    Each pass over the recording has token ids of its own, so that no lookup knows an answer from the last.
    """

    def __init__(self, recording: Recording, order: np.ndarray) -> None:
        answers = recording.answers
        lengths = np.array([answer.prompt_len + len(answer.agreed) for answer in answers])
        self._starts = starts(lengths)[order]
        self._last = lengths[order] - 1
        self._text = np.zeros(lengths.sum(), np.int32)
        self._wrong = np.zeros(lengths.sum(), np.int32)
        self._confidence = np.zeros(lengths.sum(), np.float32)
        self._right_rank = np.zeros(lengths.sum(), np.int8)
        self._rank_confidence = np.zeros((lengths.sum(), RANKS), np.float32)
        for answer, end in zip(answers, lengths.cumsum()):
            self._text[end - len(answer.tokens) : end] = answer.tokens
            self._wrong[end - len(answer.agreed) : end] = ~answer.agreed
            self._confidence[end - len(answer.agreed) : end] = answer.confidence
            if answer.runners_up:
                self._right_rank[end - len(answer.agreed) : end] = answer.runners_up.agreed
                self._rank_confidence[end - len(answer.agreed) : end] = answer.runners_up.confidence
        stride = int(self._text.max() | 1) + 1
        passes = np.arange(len(order)) // len(answers)
        self._shifts = (passes % ((MAX_ID + 1) // stride) * stride).astype(np.int32)

    def _places(self, ids: Ints, positions: np.ndarray) -> np.ndarray:
        return self._starts[ids] + np.minimum(positions, self._last[ids])

    def prompt(self, id: int, length: int) -> Ints:
        return self._text[self._starts[id] :][:length] + self._shifts[id]

    def guess(self, ids: Ints, positions: Ints) -> tuple[Ints, Floats]:
        places = self._places(ids, positions)
        return (self._text[places] ^ self._wrong[places]) + self._shifts[ids], self._confidence[places]

    def leaves(self, id: int, first: int, count: int) -> list[Branch]:
        places = self._places(np.full(count, id), first + np.arange(count))
        steps, ranks = self._rank_confidence[places].nonzero()
        places = places[steps]
        tokens = (self._text[places] ^ (self._right_rank[places] != ranks + 1)) + self._shifts[id]
        return [
            *map(Branch, (steps - 1).tolist(), tokens.tolist(), self._rank_confidence[places, ranks].tolist())
        ]

    def verify(self, run: Run) -> Ragged:
        sequence, positions = run.layout.logits_sequences, run.layout.sample_positions
        ids = run.ids[sequence]
        truth = self._text[self._places(ids, positions)] + self._shifts[ids]
        if run.layout.has_trees:
            return _follow_trees(run, truth)
        # A sequence's last row has no draft token. Whatever it is compared with, `num_logits` caps the count.
        right = leading(truth == np.roll(run.layout.draft_tokens, -1), sequence, len(run.ids))
        counts = np.minimum(right + 1, run.picks).astype(np.int32)
        return Ragged(counts, truth[ranges(run.layout.logits_starts, counts)])


def _follow_trees(run: Run, truth: Ints) -> Ragged:
    """Return the true tokens along each sequence's accepted path. `truth` has one for each logits row."""
    layout = run.layout
    accepted = (layout.parents == ROOT) | (layout.draft_tokens == truth[layout.parents])
    for row, parent in enumerate(layout.parents.tolist()):
        accepted[row] &= parent == ROOT or accepted[parent]
    counts = np.bincount(layout.logits_sequences[accepted], minlength=len(run.ids))
    return Ragged(counts.astype(np.int32), truth[accepted])
