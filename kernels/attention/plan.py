"""One forward's attention as `attend` and its twin read it. `planner.py` writes it."""

from dataclasses import dataclass

from torch import Tensor

from nebulasd.kernels.attention.mask import AttentionMask

# Words: first query row, query tokens, first position, table start, KV begin, KV end, partial row, window.
ITEM = 8
MERGE = 4  # words per token: first partial row, rows between its parts, parts


@dataclass(frozen=True)
class Tiling:
    rows: int  # query tokens times the grouped heads of one KV head
    step: int  # KV positions per iteration
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionPlan:
    """One forward's attention, as views of device memory. Its shapes depend only on the token count."""

    tables: Tensor  # flat block ids
    sequences: Tensor  # [tokens, 4]: held, count, table start, first row; rows past the batch are 0
    merges: Tensor  # [tokens, MERGE]
    work: list[tuple[Tiling, Tensor, Tensor]]  # each lane's first item [lanes + 1], and the items [n, ITEM]
    partials: Tensor  # float32 [rows, heads, dim]: attention over one part of a context
    weights: Tensor  # float32 [rows, heads]: log2 of that part's softmax denominator
    attention_mask: AttentionMask
