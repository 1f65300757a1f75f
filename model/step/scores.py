"""Logprobs of the target's raw logits, for prompts and for new tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.step.limits import FLOAT_ROWS
from nebulasd.ragged import Ints, ranges, starts
from nebulasd.scheduler.messages import Run, Verified


def add_scores(
    run: Run, verified: Verified, logits_of: Callable[[Tensor], Tensor], device: torch.device
) -> Verified:
    """Add the logprobs that requests ask for. `logits_of` maps token rows of the forward to their logits."""
    layout = run.layout
    score_from = run.sampling["score_from"]
    new = np.maximum(verified.tokens.counts, 0)
    first = np.maximum(score_from, layout.num_computed + 1)
    last = layout.anchors + new
    counts = np.where((score_from >= 0) & (verified.tokens.counts >= 0), np.maximum(last - first + 1, 0), 0)
    if not counts.any():
        return verified

    # Each row scores the token that follows it: the next input token, a new token, or the first token of
    # the next prefill chunk.
    following = np.roll(layout.tokens, -1)
    following[layout.logits_tokens[ranges(layout.logits_starts, new)]] = verified.tokens.values
    chunks = (layout.num_logits == 0) & (counts > 0)
    if chunks.any():
        history = run.extras.history
        assert (history.counts > layout.lengths)[chunks].all()
        last_rows = layout.token_starts + layout.counts - 1
        following[last_rows[chunks]] = history.values[(starts(history.counts) + layout.lengths)[chunks]]

    rows = ranges(layout.token_starts + first - 1 - layout.num_computed, counts)
    alternatives = max(0, int(run.sampling["logprobs"].max()))
    ids, scores = _score(rows, following[rows], alternatives, logits_of, device)
    return verified._replace(
        score_counts=counts.astype(np.int32),
        score_ids=ids.int().numpy().ravel(),
        scores=scores.numpy().ravel(),
    )


def _score(
    rows: Ints, tokens: Ints, alternatives: int, logits_of: Callable[[Tensor], Tensor], device: torch.device
) -> tuple[Tensor, Tensor]:
    ids, scores = [], []
    for chunk_rows, chunk_tokens in (
        torch.from_numpy(np.stack([rows, tokens])).to(device).split(FLOAT_ROWS, 1)
    ):
        logprobs = logits_of(chunk_rows).log_softmax(1, dtype=torch.float32)
        likeliest = logprobs.topk(min(alternatives, logprobs.shape[1])).indices
        # If the vocabulary has fewer tokens than `alternatives`, pad with the least likely one.
        repeats = likeliest[:, -1:].expand(-1, alternatives - likeliest.shape[1])
        ids.append(torch.cat([chunk_tokens[:, None], likeliest, repeats], 1))
        scores.append(logprobs.gather(1, ids[-1]))
    return torch.cat(ids).cpu(), torch.cat(scores).cpu()
