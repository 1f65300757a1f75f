"""One forward's attention as `attend` and its twin read it. `planner.py` writes it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.dispatch import BLOCK
from nebulasd.kernels.ragged import Ints, starts

ITEM = 8  # words: first query row, query tokens, first position, table start, KV begin, KV end, partial row
MERGE = 4  # words per token: first partial row, rows between its parts, parts
GATHER_TOKENS = 8192  # bounds the twin's copy of KV


@dataclass(frozen=True)
class Tiling:
    rows: int  # query tokens times the grouped heads of one KV head
    step: int  # KV positions per iteration
    warps: int
    stages: int


@dataclass(frozen=True)
class Group:
    """Members of similar size, padded for the twin. Padding repeats a member's last token."""

    queries: Tensor  # [members, tokens] rows of q
    slots: Tensor  # [members, positions]
    visible: Tensor  # bool [members, tokens, positions]


@dataclass(frozen=True)
class Plan:
    """One forward's attention, as views of device memory. Its shapes depend only on the token count."""

    tables: Tensor  # flat block ids
    members: Tensor  # [tokens, 4]: held, count, table start; rows past the batch are 0
    merges: Tensor  # [tokens, MERGE]
    work: list[tuple[Tiling, Tensor, Tensor]]  # each lane's first item [lanes + 1], and the items [n, ITEM]
    partials: Tensor  # float32 [rows, heads, dim]: attention over one part of a context
    weights: Tensor  # float32 [rows, heads]: log2 of that part's softmax denominator

    @cached_property
    def groups(self) -> list[Group]:
        held, counts, table_starts, _ = self.members.cpu().numpy().T.astype(np.int64)
        tables, rows, ends = self.tables.cpu().numpy(), starts(counts), held + counts
        groups = []
        for chosen in _similar(counts, ends):
            offsets = np.minimum(np.arange(counts[chosen].max()), counts[chosen, None] - 1)
            span = np.arange(ends[chosen].max())
            positions = np.minimum(span, ends[chosen, None] - 1)
            slots = tables[table_starts[chosen, None] + positions // BLOCK] * BLOCK + positions % BLOCK
            visible = span <= (held[chosen, None] + offsets)[:, :, None]
            arrays = rows[chosen, None] + offsets, slots, visible
            groups.append(Group(*(torch.from_numpy(array).to(self.tables.device) for array in arrays)))
        return groups


def _similar(counts: Ints, ends: Ints) -> list[Ints]:
    """Split the members into groups that need little padding."""
    live = np.flatnonzero(counts)
    kinds = np.ceil(np.log2(np.maximum(counts[live], 8))) * 64 + np.ceil(
        2 * np.log2(np.maximum(ends[live], 64))
    )
    groups = []
    for kind in np.unique(kinds):
        chosen = live[kinds == kind]
        most = max(1, GATHER_TOKENS // ends[chosen].max())
        groups += np.split(chosen, range(most, len(chosen), most))
    return groups
