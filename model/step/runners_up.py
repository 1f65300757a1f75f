"""A drafter's next-best tokens at each step, which become the leaves of a tree."""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.sampling import sample
from nebulasd.scheduler.messages import Floats, Ints, Leaf, Proposals, add_leaves

RUNNERS_UP = 2  # for each token of the trunk


def sample_runners_up(
    logits: Tensor, metadata: Tensor, tokens: Tensor, shares: Tensor, masks: Tensor | None = None
) -> None:
    """Fill rows 1 and on of `tokens` and `shares` [1 + RUNNERS_UP, rows], whose row 0 has been sampled.

    Each is sampled again with the same noise, without the tokens before it. This overwrites `logits`.
    """
    for rank in range(1, 1 + RUNNERS_UP):
        logits.scatter_(1, tokens[rank - 1, :, None].clamp(min=0), -torch.inf)
        sample(logits, metadata, tokens[rank], shares[rank], masks)


def add_runners_up(chains: Proposals, tokens: Ints, shares: Floats) -> Proposals:
    """Add each step's runners-up as siblings of its token.

    `tokens` and `shares` are [1 + RUNNERS_UP, sequences, steps], with -1 where there is no token. A share is
    a token's probability among those that were left. Times the probability of those, it is the confidence.
    """
    left = np.cumprod(1 - shares, axis=0)[:-1]
    confidence = shares[1:] * left
    leaves = []
    for sequence, count in enumerate(chains.tokens.counts.tolist()):
        ranks, steps = (tokens[1:, sequence, :count] >= 0).nonzero()
        found = zip(steps.tolist(), tokens[1 + ranks, sequence, steps], confidence[ranks, sequence, steps])
        leaves.append([Leaf(*leaf) for leaf in found])
    return add_leaves(chains, leaves)
