"""The attention metadata of one forward, which `planner.py` writes and every form of `attend` reads."""

from dataclasses import dataclass

from torch import Tensor

from nebulasd.kernels.attention.mask import AttentionMask

# The int32s of a work item: first query row, query tokens, first position, block table start, KV begin,
# KV end, first partial row (-1 if the context is not split), and the start of the first query's window.
ITEM = 8
# The int32s of a token in `AttentionPlan.branches`. A token's lag is its cache index less its position.
BRANCH = 4
TREE_START, ANCESTORS, LAG = 0, 1, 3  # its columns; the mask of ancestors takes two
MERGE = 4  # int32s per token: first partial row, rows between its parts, number of parts, padding


@dataclass(frozen=True)
class Tiling:
    rows: int  # query tokens times the grouped heads of one KV head
    step: int  # KV positions per iteration
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionPlan:
    """One forward's attention metadata, as views of device memory.

    Its shapes depend only on the token count. A work item is one tile of queries over one range of its
    context, and a partition is the run of items that one program computes.
    """

    tables: Tensor  # the sequences' block tables, end to end
    sequences: Tensor  # [tokens, 4]: num_computed, count, block table start, first row; 0 past the batch
    merges: Tensor  # [tokens, MERGE]
    # For each tiling: each partition's first item [partitions + 1], and the items [n, ITEM].
    work: list[tuple[Tiling, Tensor, Tensor]]
    partials: Tensor  # float32 [rows, heads, dim]: attention over one part of a context
    weights: Tensor  # float32 [rows, heads]: log2 of that part's softmax denominator
    # [tokens, BRANCH] where proposals may be trees, as `BatchLayout.branches` describes it; otherwise None.
    branches: Tensor | None
    attention_mask: AttentionMask
