"""One rank's part in a decoder that is sharded over several devices (tensor parallelism).

The qkv and gate_up matmuls are column-parallel (split by outputs), and the out and down matmuls are
row-parallel (split by inputs), so the ranks all-reduce once after attention and once after the MLP. The
embedding and lm_head are split by vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor


@dataclass(frozen=True)
class Shard:
    rank: int
    size: int
    all_reduce: Callable[[Tensor], Tensor]  # the sum over the ranks, the same on each; it may be in place
    all_gather: Callable[[Tensor], Tensor]  # [size, *shape]

    def parts(self, length: int) -> list[slice]:
        """Each rank's part of a dimension. Their lengths differ by one at most."""
        bounds = [length * rank // self.size for rank in range(self.size + 1)]
        return [slice(begin, end) for begin, end in pairwise(bounds)]

    def local_slice(self, length: int, head_dim: int = 1) -> slice:
        """Return this rank's part of a dimension.

        Where there are fewer KV heads than ranks, neighbouring ranks each get a copy of the same head.
        """
        heads = length // head_dim
        if head_dim > 1 and heads < self.size:
            first = self.rank * heads // self.size * head_dim
            return slice(first, first + head_dim)
        return self.parts(length)[self.rank]


WHOLE = Shard(0, 1, all_reduce=lambda x: x, all_gather=lambda x: x[None])
