"""Host-side planning of attention: which program reads which part of which context.

A member's query tokens are cut into tiles. The contexts of all tiles are laid end to end, and that line is
cut into equal lanes, one for each program of a KV head. So every program has the same work however ragged
the batch is, the grid never changes, and only the few tiles that straddle a cut need merging.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from nebulasd.kernels.dispatch import BLOCK, INTERPRETED
from nebulasd.kernels.ragged import Ints, ranges, starts

ITEM = 8  # words: first query row, query tokens, first position, table start, KV begin, KV end, partial row
MERGE = 4  # words per token: first partial row, rows between its parts, parts
PROGRAMS_PER_SM = 2
MIN_LANE_STEPS = 4  # a shorter lane costs more to merge than it saves
LONG_CHUNK = 64  # query tokens from which a member takes the long tiling
LONG_BATCH = 256  # smaller batches save the long tiling's launch
GATHER_TOKENS = 8192  # bounds the twin's copy of KV


@dataclass(frozen=True)
class Tiling:
    rows: int  # query tokens times the grouped heads of one KV head
    step: int  # KV positions per iteration
    warps: int
    stages: int


# The short and the long tiling, by bytes per element. 64 rows is the least that Hopper's wgmma takes.
# The block table's loads use up half of the stages, so 7 of them keep three steps of KV in flight.
TILINGS = {
    2: (Tiling(64, 32, 4, 7), Tiling(128, 32, 8, 7)),
    4: (Tiling(32, 32, 4, 1), Tiling(64, 32, 8, 1)),
}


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


class Planner:
    """Writes plans as flat int32 words, reads them back as tensors, and holds the partial results."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        lanes: int | None = None,
    ) -> None:
        on_gpu = device.type == "cuda"
        self.group = heads // kv_heads
        self.tilings = TILINGS[dtype.itemsize] if on_gpu or INTERPRETED else ()
        sms = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else kv_heads
        self.lanes = lanes or max(1, PROGRAMS_PER_SM * sms // kv_heads)
        # Each cut between lanes makes at most two partial tiles.
        rows = 2 * self.lanes * sum(tiling.rows // self.group for tiling in self.tilings)
        self.partials = torch.empty(rows, heads, dim, dtype=torch.float32, device=device)
        self.weights = torch.empty(rows, heads, dtype=torch.float32, device=device)

    def words(self, size: int) -> int:
        """The length of a plan for `size` tokens, padding included."""
        return sum(self._lengths(size))

    def write(
        self, words: NDArray[np.int32], size: int, held: Ints, counts: Ints, table_starts: Ints
    ) -> None:
        """Fill `words`, which start as zeros."""
        members, merges, *work = np.split(words, np.cumsum(self._lengths(size))[:-1])
        members = members.reshape(-1, 4)[: len(held)]
        members[:, 0], members[:, 1], members[:, 2], members[:, 3] = (
            held,
            counts,
            table_starts,
            starts(counts),
        )
        long = (counts >= LONG_CHUNK) & (size >= LONG_BATCH)
        used = 0
        for tiling, chosen, lanes, items in zip(self.tilings, (~long, long), work[::2], work[1::2]):
            if chosen.any():
                used = self._deal(tiling, members[chosen], lanes, items, merges.reshape(-1, MERGE), used)

    def read(self, words: Tensor, size: int, tables: Tensor) -> Plan:
        members, merges, *lists = words.split(self._lengths(size))
        work = [
            (tiling, lanes[: self.lanes + 1], items.view(-1, ITEM))
            for tiling, lanes, items in zip(self.tilings, lists[::2], lists[1::2])
        ]
        return Plan(tables, members.view(-1, 4), merges.view(-1, MERGE), work, self.partials, self.weights)

    def plan(self, held: Ints, counts: Ints, table_starts: Ints, tables: Tensor) -> Plan:
        """A plan in memory of its own."""
        size = int(counts.sum())
        words = np.zeros(self.words(size), np.int32)
        self.write(words, size, held, counts, table_starts)
        return self.read(torch.from_numpy(words).to(tables.device), size, tables)

    def _lengths(self, size: int) -> list[int]:
        # All are multiples of 16 bytes: Triton compiles a kernel again for a pointer of another alignment.
        lengths = [4 * size, MERGE * size]
        for tiling, least in zip(self.tilings, (1, LONG_CHUNK) if size >= LONG_BATCH else (1,)):
            tiles = min(size, size // least + size // (tiling.rows // self.group))
            lengths += [4 * triton.cdiv(self.lanes + 1, 4), ITEM * (tiles + self.lanes)]
        return lengths

    def _deal(self, tiling: Tiling, members: Ints, lanes: Ints, items: Ints, merges: Ints, used: int) -> int:
        """Deal the members' tiles to the lanes. Partial rows are taken from `used` on; returns their end."""
        width = tiling.rows // self.group
        tiles = -(-members[:, 1] // width)
        held, counts, table_starts, rows = members.repeat(tiles, axis=0).T
        offsets = ranges(np.zeros_like(tiles), tiles) * width
        rows, tokens, positions = rows + offsets, np.minimum(width, counts - offsets), held + offsets

        # On the line, a tile takes one step more than it reads, for loading queries and storing results.
        steps = -(-(positions + tokens) // tiling.step) + 1
        begins, total = starts(steps), steps.sum()
        cuts = np.arange(self.lanes + 1) * max(MIN_LANE_STEPS, -(-total // self.lanes))
        marks = np.union1d(begins, cuts[cuts < total])
        tile = begins.searchsorted(marks, "right") - 1
        first = (marks - begins[tile]) * tiling.step
        last = np.minimum(first + np.diff(marks, append=total) * tiling.step, (positions + tokens)[tile])
        reads = first < last
        marks, tile, first, last = marks[reads], tile[reads], first[reads], last[reads]
        lanes[: len(cuts)] = marks.searchsorted(cuts)

        parts = np.bincount(tile)
        split = parts > 1
        taken = (tokens * split)[tile]
        partial_rows = used + starts(taken)
        columns = rows[tile], tokens[tile], positions[tile], table_starts[tile], first, last
        items.reshape(-1, ITEM)[: len(tile), :7] = np.array([*columns, np.where(taken, partial_rows, -1)]).T
        rows, tokens = rows[split], tokens[split]
        merged = ranges(rows, tokens)
        merges[merged, 0] = ranges(partial_rows[starts(parts)[split]], tokens)
        merges[merged, 1] = tokens.repeat(tokens)
        merges[merged, 2] = parts[split].repeat(tokens)
        return used + int(taken.sum())
