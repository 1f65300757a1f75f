"""One forward's attention as `attend` and its twin read it. `planner.py` writes it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.ragged import BLOCK, Ints, ranges

# Words: first query row, query tokens, first position, table start, KV begin, KV end, partial row, window.
ITEM = 8
MERGE = 4  # words per token: first partial row, rows between its parts, parts
TWIN_TILE = 128  # query tokens; the twin cuts longer chunks, which bounds its scores and skips hidden keys
GATHER_ELEMENTS = 1 << 20  # of K or V that the twin copies for one group, so that they stay in a cache


@dataclass(frozen=True)
class Tiling:
    rows: int  # query tokens times the grouped heads of one KV head
    step: int  # KV positions per iteration
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionGroup:
    """Tiles of similar size, padded for the twin. Padding repeats a tile's last token.

    A matrix is one KV head of one tile. As in the kernel, its rows are (query token, head of the group).
    """

    queries: tuple[Tensor, Tensor]  # [matrices, rows]: the token and the head of each row
    slots: Tensor  # [positions * tiles]
    mask: Tensor  # [matrices, rows, positions]: 0, or -inf where the sight or padding hides a key


@dataclass(frozen=True)
class AttentionPlan:
    """One forward's attention, as views of device memory. Its shapes depend only on the token count."""

    tables: Tensor  # flat block ids
    sequences: Tensor  # [tokens, 4]: held, count, table start, first row; rows past the batch are 0
    merges: Tensor  # [tokens, MERGE]
    work: list[tuple[Tiling, Tensor, Tensor]]  # each lane's first item [lanes + 1], and the items [n, ITEM]
    partials: Tensor  # float32 [rows, heads, dim]: attention over one part of a context
    weights: Tensor  # float32 [rows, heads]: log2 of that part's softmax denominator
    kv_heads: int
    attention_mask: AttentionMask

    @cached_property
    def groups(self) -> list[AttentionGroup]:
        """The twin's work, which every layer repeats."""
        sequences = self.sequences.cpu().numpy().astype(np.int64)
        tiles = -(-sequences[:, 1] // TWIN_TILE)
        num_computed, counts, table_starts, rows = sequences.repeat(tiles, axis=0).T
        offsets = ranges(np.zeros_like(tiles), tiles) * TWIN_TILE
        lengths = num_computed + counts
        oldest = self.attention_mask.oldest(num_computed, num_computed + offsets)
        num_computed, counts, rows = (
            num_computed + offsets,
            np.minimum(counts - offsets, TWIN_TILE),
            rows + offsets,
        )
        ends = num_computed + counts if self.attention_mask.causal else lengths
        most = GATHER_ELEMENTS // (self.kv_heads * self.partials.shape[2])
        columns = np.array([num_computed, counts, oldest, ends, table_starts, rows])
        return [
            self._group(*columns[:, chosen]) for chosen in _similar(counts, ends - oldest.clip(min=0), most)
        ]

    def _group(
        self, num_computed: Ints, counts: Ints, oldest: Ints, ends: Ints, table_starts: Ints, rows: Ints
    ) -> AttentionGroup:
        heads = np.arange(self.partials.shape[1]).reshape(self.kv_heads, -1)
        offsets = np.minimum(np.arange(counts.max()), counts[:, None] - 1).repeat(heads.shape[1], axis=1)
        begins = oldest.clip(min=0)
        span = begins[:, None] + np.arange((ends - begins).max())
        positions = np.minimum(span.T, ends - 1)
        slots = self.tables.cpu().numpy()[table_starts + positions // BLOCK] * BLOCK + positions % BLOCK
        own = num_computed[:, None] + offsets
        first = oldest[:, None] + offsets * bool(
            self.attention_mask.window and self.attention_mask.slides
        )  # that each row sees
        first = np.maximum(first, self.attention_mask.shifted & (own > 0))
        last = own if self.attention_mask.causal else ends[:, None] - 1
        hidden = (span[:, None] < first[:, :, None]) | (span[:, None] > last[:, :, None])
        row_tokens, row_heads, flat_slots, mask = (
            torch.from_numpy(array).to(self.tables.device)
            for array in (
                (rows[:, None] + offsets).repeat(self.kv_heads, axis=0),
                np.tile(heads, (len(num_computed), counts.max())),
                slots.ravel(),
                np.where(hidden, np.float32("-inf"), np.float32(0)),
            )
        )
        mask = mask[:, None].expand(-1, self.kv_heads, -1, -1).flatten(0, 1)
        return AttentionGroup((row_tokens, row_heads), flat_slots, mask)


def _similar(counts: Ints, ends: Ints, most_positions: int) -> list[Ints]:
    """Split the tiles into groups that need little padding."""
    widths = np.ceil(np.log2(np.maximum(counts, 8)))
    kinds = 64 * widths + np.ceil(2 * np.log2(np.maximum(ends, 64)))
    groups: list[Ints] = []
    for kind in np.unique(kinds):
        chosen = np.flatnonzero(kinds == kind)
        most = max(1, most_positions // ends[chosen].max())
        groups += np.split(chosen, range(most, len(chosen), most))
    return groups
