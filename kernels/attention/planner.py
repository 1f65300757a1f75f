"""Host-side planning of attention: which program reads which part of which context.

A sequence's query tokens are cut into tiles. The contexts of all tiles are laid end to end, and that line is
cut into equal partitions, one for each program of a KV head (as in stream-K). So every program has the same
work however ragged the batch is, the grid never changes, and only the few tiles that straddle a cut need
merging.
"""

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from nebulasd.kernels.attention.attend import attend_footprint
from nebulasd.kernels.attention.mask import CAUSAL, AttentionMask
from nebulasd.kernels.attention.plan import BRANCH, ITEM, MERGE, AttentionPlan, Tiling
from nebulasd.kernels.dispatch import INTERPRETED
from nebulasd.ragged import Ints, ranges, starts

MAX_LAG = 64  # the most by which a tree token's cache index exceeds its position; windows start that early
PROGRAMS_PER_SM = 2  # where they fit: one computes while the other starts or ends an item
MIN_PARTITION_STEPS = 4  # a shorter partition costs more to merge than it saves
LONG_CHUNK = 64  # query tokens from which a sequence takes the long tiling
LONG_BATCH = 256  # smaller batches save the long tiling's launch

# By bytes per element: the short tilings, then the long ones, each in order of preference.
# 64 rows is the least that Hopper's wgmma takes. The block table's loads use up half of the stages, so 7
# of them keep three steps of KV in flight.
TILINGS = {
    2: ([Tiling(64, 32, 4, 7), Tiling(32, 32, 4, 5)], [Tiling(128, 32, 8, 7)]),
    4: ([Tiling(32, 32, 4, 1)], [Tiling(64, 32, 8, 1)]),
}
WIDE_FROM = 129  # from this head dimension on, TILINGS would spill registers or overflow shared memory
WIDE_TILINGS = {
    2: ([Tiling(32, 32, 8, 5)], [Tiling(64, 32, 8, 3)]),
    4: ([Tiling(32, 16, 8, 1)], [Tiling(32, 16, 8, 2)]),
}


def tilings(dim: int, dtype: torch.dtype) -> tuple[list[Tiling], list[Tiling]]:
    return (TILINGS if dim < WIDE_FROM else WIDE_TILINGS)[dtype.itemsize]


def fit_partitions(
    heads: int,
    kv_heads: int,
    dim: int,
    dtype: torch.dtype,
    device: torch.device,
    attention_mask: AttentionMask,
    trees: bool = False,
) -> dict[Tiling, int]:
    """Choose a GPU's short and long tiling, and return for each how many partitions can run at once.

    All partitions are equally long, so one that had to wait for an SM would double the kernel's time.
    """
    gpu = torch.cuda.get_device_properties(device)
    partitions = {}
    for candidates in tilings(dim, dtype):
        programs: dict[Tiling, int] = {}
        for tiling in candidates:
            footprint = attend_footprint(heads, kv_heads, dim, dtype, tiling, attention_mask, trees)
            programs[tiling] = min(PROGRAMS_PER_SM, footprint.per_sm(gpu.shared_memory_per_multiprocessor))
            if programs[tiling] == PROGRAMS_PER_SM:
                break  # the others need not be compiled
        best = max(programs, key=programs.__getitem__)
        partitions[best] = max(1, programs[best] * gpu.multi_processor_count // kv_heads)
    return partitions


class AttentionPlanner:
    """Packs plans into int32 arrays, reads them back as tensors, and owns the partial results' buffers."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        partitions: int | None = None,
        attention_mask: AttentionMask = CAUSAL,
        slack: int = 0,
        trees: bool = False,
    ) -> None:
        """Queries may later be moved back by up to `slack` positions, so windows start that early."""
        self.attention_mask = attention_mask
        self._slack = slack + MAX_LAG if trees else slack
        self._trees = trees
        self.group = heads // kv_heads
        # The partition counts of the short and the long tiling. Only the Triton kernel needs them.
        self.partitions: dict[Tiling, int] = {}
        if device.type == "cuda":
            self.partitions = fit_partitions(heads, kv_heads, dim, dtype, device, attention_mask, trees)
        elif INTERPRETED:
            self.partitions = {candidates[0]: PROGRAMS_PER_SM for candidates in tilings(dim, dtype)}
        if partitions:
            self.partitions = dict.fromkeys(self.partitions, partitions)
        # Each cut between partitions makes at most two partial tiles.
        rows = sum(2 * count * (tiling.rows // self.group) for tiling, count in self.partitions.items())
        self.partials = torch.empty(rows, heads, dim, dtype=torch.float32, device=device)
        self.weights = torch.empty(rows, heads, dtype=torch.float32, device=device)

    def packed_length(self, size: int) -> int:
        """Return the number of int32s in a plan for `size` tokens, padding included."""
        return sum(self._lengths(size))

    def write(
        self,
        packed: NDArray[np.int32],
        size: int,
        num_computed: Ints,
        counts: Ints,
        table_starts: Ints,
        branches: Ints | None = None,
    ) -> None:
        """Write a batch's plan into `packed`, which must start as zeros."""
        sequences = packed[: 4 * len(num_computed)].reshape(-1, 4)
        for column, values in enumerate((num_computed, counts, table_starts, starts(counts))):
            sequences[:, column] = values
        if branches is not None:
            assert self._trees
            packed[4 * size : 4 * size + branches.size] = branches.ravel()
        if not self.partitions:
            return
        _, _, merges, *work = np.split(packed, np.cumsum(self._lengths(size))[:-1])
        long = (counts >= LONG_CHUNK) & (size >= LONG_BATCH)
        used = 0
        for tiling, chosen, partitions, items in zip(self.partitions, (~long, long), work[::2], work[1::2]):
            if chosen.any():
                used = self._assign_tiles(
                    tiling, sequences[chosen], partitions, items, merges.reshape(-1, MERGE), used
                )

    def read(self, packed: Tensor, size: int, tables: Tensor) -> AttentionPlan:
        sequences, branches, merges, *lists = packed.split(self._lengths(size))
        work = [
            (tiling, partitions[: self.partitions[tiling] + 1], items.view(-1, ITEM))
            for tiling, partitions, items in zip(self.partitions, lists[::2], lists[1::2])
        ]
        return AttentionPlan(
            tables=tables,
            sequences=sequences.view(-1, 4),
            merges=merges.view(-1, MERGE),
            branches=branches.view(-1, BRANCH) if self._trees else None,
            work=work,
            partials=self.partials,
            weights=self.weights,
            attention_mask=self.attention_mask,
        )

    def plan(
        self,
        num_computed: Ints,
        counts: Ints,
        table_starts: Ints,
        tables: Tensor,
        branches: Ints | None = None,
    ) -> AttentionPlan:
        """Write and read a plan in one call, in newly allocated memory."""
        size = int(counts.sum())
        packed = np.zeros(self.packed_length(size), np.int32)
        self.write(packed, size, num_computed, counts, table_starts, branches)
        return self.read(torch.from_numpy(packed).to(tables.device), size, tables)

    def _lengths(self, size: int) -> list[int]:
        # All are multiples of 16 bytes: Triton compiles a kernel again for a pointer of another alignment.
        lengths = [4 * size, BRANCH * size if self._trees else 0, MERGE * size]
        for tiling, least in zip(self.partitions, (1, LONG_CHUNK) if size >= LONG_BATCH else (1,)):
            tiles = min(size, size // least + size // (tiling.rows // self.group))
            partitions = self.partitions[tiling]
            lengths += [4 * triton.cdiv(partitions + 1, 4), ITEM * (tiles + partitions)]
        return lengths

    def _assign_tiles(
        self, tiling: Tiling, sequences: Ints, partitions: Ints, items: Ints, merges: Ints, used: int
    ) -> int:
        """Spread the sequences' tiles over the partitions, and fill `partitions`, `items` and `merges`.

        Split tiles take rows of the partial results from `used` on. Return the next free row.
        """
        width = tiling.rows // self.group
        tiles = -(-sequences[:, 1] // width)
        num_computed, counts, table_starts, rows = sequences.repeat(tiles, axis=0).T
        offsets = ranges(np.zeros_like(tiles), tiles) * width
        rows = rows + offsets
        tokens = np.minimum(width, counts - offsets)
        positions = num_computed + offsets
        ends = positions + tokens if self.attention_mask.causal else num_computed + counts
        oldest = self.attention_mask.oldest(num_computed, positions)
        skipped = (oldest - self._slack).clip(min=0) // tiling.step

        # On the line, a tile takes one step more than it reads, for loading queries and storing results.
        steps = -(-ends // tiling.step) - skipped + 1
        begins, total = starts(steps), steps.sum()
        cuts = np.arange(self.partitions[tiling] + 1) * max(
            MIN_PARTITION_STEPS, -(-total // self.partitions[tiling])
        )
        # A work item starts wherever a tile begins or a partition does.
        marks = np.union1d(begins, cuts[cuts < total])
        tile = begins.searchsorted(marks, "right") - 1
        first = (marks - begins[tile] + skipped[tile]) * tiling.step
        last = np.minimum(first + np.diff(marks, append=total) * tiling.step, ends[tile])
        reads = first < last
        marks, tile, first, last = marks[reads], tile[reads], first[reads], last[reads]
        partitions[: len(cuts)] = marks.searchsorted(cuts)

        # The items of a split tile write partial results, one row per token, which `merges` points to.
        parts = np.bincount(tile)
        split = parts > 1
        taken = (tokens * split)[tile]
        partial_rows = used + starts(taken)
        columns = rows[tile], tokens[tile], positions[tile], table_starts[tile], first, last
        items.reshape(-1, ITEM)[: len(tile)] = np.array(
            [*columns, np.where(taken, partial_rows, -1), oldest[tile]]
        ).T
        rows, tokens = rows[split], tokens[split]
        merged = ranges(rows, tokens)
        merges[merged, 0] = ranges(partial_rows[starts(parts)[split]], tokens)
        merges[merged, 1] = tokens.repeat(tokens)
        merges[merged, 2] = parts[split].repeat(tokens)
        return used + int(taken.sum())
