"""Logprobs of the target's raw logits, for prompts and for new tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.ragged import Ints, ranges, starts
from nebulasd.model.batch import FLOAT_ROWS, Batch, Output


def add_scores(
    batch: Batch, output: Output, logits_of: Callable[[Tensor], Tensor], device: torch.device
) -> Output:
    """Score the positions that members ask for. `logits_of` takes rows of the batch's forward."""
    score_from = batch.sampling["score_from"]
    ends, first_rows = batch.held + batch.counts, starts(batch.counts)
    new = np.maximum(output.counts, 0)
    first = np.maximum(score_from, batch.held + 1)
    last = ends - batch.picks + new
    counts = np.where((score_from >= 0) & (output.counts >= 0), np.maximum(last - first + 1, 0), 0)
    if not counts.any():
        return output

    # The token that follows each row: the next one fed, a new one, or the one after a chunk.
    following = np.roll(batch.tokens, -1)
    following[ranges(first_rows + batch.counts - batch.picks, new)] = output.tokens
    chunks = (batch.picks == 0) & (counts > 0)
    assert (batch.history_counts > ends)[chunks].all()
    following[(first_rows + batch.counts - 1)[chunks]] = batch.history[
        (starts(batch.history_counts) + ends)[chunks]
    ]

    rows = ranges(first_rows + first - 1 - batch.held, counts)
    alternatives = max(0, int(batch.sampling["logprobs"].max()))
    ids, scores = _score(rows, following[rows], alternatives, logits_of, device)
    return Output(
        output.counts,
        output.tokens,
        counts.astype(np.int32),
        ids.int().numpy().ravel(),
        scores.numpy().ravel(),
    )


def _score(
    rows: Ints, tokens: Ints, alternatives: int, logits_of: Callable[[Tensor], Tensor], device: torch.device
) -> tuple[Tensor, Tensor]:
    ids, scores = [], []
    for slab_rows, slab_tokens in torch.from_numpy(np.stack([rows, tokens])).to(device).split(FLOAT_ROWS, 1):
        logprobs = logits_of(slab_rows).log_softmax(1, dtype=torch.float32)
        ids.append(torch.cat([slab_tokens[:, None], logprobs.topk(alternatives).indices], 1))
        scores.append(logprobs.gather(1, ids[-1]))
    return torch.cat(ids).cpu(), torch.cat(scores).cpu()
