"""Logit bias, penalties and banned ids, as sparse edits of the target's logits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nebulasd.ragged import Ints
from nebulasd.scheduler.messages import Floats, Run


@dataclass(frozen=True)
class Edits:
    """At most one edit for each (row, id), ordered by row."""

    rows: Ints
    ids: Ints
    terms: Floats  # [3, edits]: the bias, the repetition penalty, and the amount subtracted last

    def apply(self, logits: Tensor, first: int) -> None:
        """Edit float32 `logits` in place. They are the batch's logits rows from row `first` on."""
        edits = slice(*self.rows.searchsorted([first, first + len(logits)]))
        rows, ids = torch.from_numpy(np.stack([self.rows[edits] - first, self.ids[edits]])).to(logits.device)
        bias, repetition, subtracted = torch.from_numpy(self.terms[:, edits]).to(logits.device)
        biased = logits[rows, ids] + bias
        edited = torch.where(biased > 0, biased / repetition, biased * repetition) - subtracted
        logits[rows, ids] = edited


def plan_edits(run: Run) -> Edits | None:
    if not len(run.extras.history.counts):
        return None
    sampling = run.sampling
    first_positions = run.layout.anchors + 1
    banning = (run.extras.banned.counts > 0) & (first_positions < sampling["min_len"])
    banning[run.guided.sequences] = False  # under a grammar, the masks ban the ids
    penalized = sampling["repetition_penalty"] != 1
    penalized |= (sampling["presence_penalty"] != 0) | (sampling["frequency_penalty"] != 0)
    sequences = np.flatnonzero((run.picks > 0) & (penalized | banning | (run.extras.bias_ids.counts > 0)))
    if not len(sequences):
        return None
    first_rows = run.layout.logits_starts
    rows, ids, terms = [], [], []
    for sequence in sequences.tolist():
        sequence_ids, sequence_terms = _sequence_edits(
            run, sequence, first_positions[sequence], penalized[sequence], banning[sequence]
        )
        num_logits = run.picks[sequence]
        rows.append(
            np.arange(first_rows[sequence], first_rows[sequence] + num_logits).repeat(len(sequence_ids))
        )
        ids.append(np.tile(sequence_ids, num_logits))
        terms.append(sequence_terms.reshape(3, -1))
    return Edits(np.concatenate(rows), np.concatenate(ids).astype(np.int64), np.concatenate(terms, axis=1))


def _slice_of(sequence: int, counts: Ints) -> slice:
    first = counts[:sequence].sum()
    return slice(first, first + counts[sequence])


def _sequence_edits(
    run: Run, sequence: int, first_position: int, penalized: bool, banning: bool
) -> tuple[Ints, Floats]:
    """Return the ids that any of a sequence's logits rows edits, and their terms [3, rows, ids]."""
    sampling, num_logits = run.sampling[sequence], run.picks[sequence]
    biased = _slice_of(sequence, run.extras.bias_ids.counts)
    history = proposal = banned = run.tokens.values[:0]
    if banning:
        banned = run.extras.banned.values[_slice_of(sequence, run.extras.banned.counts)]
    if penalized:
        history = run.extras.history.values[_slice_of(sequence, run.extras.history.counts)][:first_position]
        proposal = run.layout.proposal(sequence)
    ids = np.unique(np.concatenate([history, proposal, run.extras.bias_ids.values[biased], banned]))

    # uses[j, i] counts ids[i] in the output. Row j samples after j draft tokens, which count as output too.
    uses = np.zeros((num_logits, len(ids)), np.float32)
    uses[0] = np.bincount(ids.searchsorted(history[sampling["prompt_len"] :]), minlength=len(ids))
    uses[np.arange(len(proposal)) + 1, ids.searchsorted(proposal)] = 1
    first_row = run.layout.logits_starts[sequence]
    rows = slice(first_row, first_row + num_logits)
    for row, parent in enumerate((run.layout.parents[rows][1:] - first_row).tolist(), 1):
        uses[row] += uses[parent]
    seen = uses > 0
    seen[:, ids.searchsorted(history)] = True

    terms = np.zeros((3, num_logits, len(ids)), np.float32)
    terms[0][:, ids.searchsorted(run.extras.bias_ids.values[biased])] = run.extras.bias[biased]
    terms[1] = np.where(seen, sampling["repetition_penalty"], 1)
    terms[2] = sampling["frequency_penalty"] * uses + sampling["presence_penalty"] * (uses > 0)
    too_early = run.layout.sample_positions[rows] < sampling["min_len"]
    terms[2][np.ix_(too_early, ids.searchsorted(banned))] = np.inf
    return ids, terms
