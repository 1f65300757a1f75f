"""The result of MoE routing: which experts a batch's tokens visit.

A pair is one token's visit to one expert. Token t's pairs are numbered from t * chosen, best expert first.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    counts: Tensor  # int32 [experts]: each expert's number of pairs
    pairs: Tensor  # int32 [experts, tokens]: each expert's pairs, in any order, in its first `counts` entries
    shares: Tensor  # float32 [tokens, chosen]: the weight of each pair's output; 0 for padding


def new_routing(logits: Tensor, chosen: int) -> Routing:
    """Allocate an uninitialized `Routing` for the router's logits [tokens, experts]."""
    tokens, experts = logits.shape
    return Routing(
        counts=logits.new_empty(experts, dtype=torch.int32),
        pairs=logits.new_empty(experts, tokens, dtype=torch.int32),
        shares=logits.new_empty(tokens, chosen, dtype=torch.float32),
    )
