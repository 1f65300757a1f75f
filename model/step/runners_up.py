"""A drafter's next-best tokens at each step, from which a tree's branches are made.

The sampled token has *rank* 0, and its runners-up follow. A token's *share* is its probability among the
tokens that no earlier rank took. For rank 0, that is its confidence.
"""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.sampling import sample
from nebulasd.scheduler.messages import Floats

RUNNERS_UP = 2  # beside each token that is sampled


def num_ranks(runners_up: bool) -> int:
    return 1 + RUNNERS_UP if runners_up else 1


def sample_runners_up(
    logits: Tensor, metadata: Tensor, tokens: Tensor, shares: Tensor, masks: Tensor | None = None
) -> None:
    """Fill rows 1 and on of `tokens` and `shares` [1 + RUNNERS_UP, rows], whose row 0 has been sampled.

    Each is sampled again with the same noise, without the tokens of earlier ranks. A token is -1 where none
    was left. This overwrites `logits`.
    """
    for rank in range(1, 1 + RUNNERS_UP):
        logits.scatter_(1, tokens[rank - 1, :, None].clamp(min=0), -torch.inf)
        sample(logits, metadata, tokens[rank], shares[rank], masks)


def confidences(shares: Floats) -> Floats:
    """Turn shares [ranks, ...] into confidences: multiply each by the probability that earlier ranks left."""
    shares = np.fmin(np.fmax(shares, 0), 1)  # a failed sample's share may be NaN
    shares[1:] *= np.cumprod(1 - shares[:-1], axis=0)
    return shares
