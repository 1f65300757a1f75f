"""The one block allocator, used for every device pool and every host store."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nebulasd.ragged import BLOCK, blocks_for, owners, ranges, slots_of, starts
from nebulasd.scheduler.messages import Ints

IntArray: TypeAlias = "array[int]"


class Blocks:
    """A block is private to one table until it is full and published under the hash of its prefix.

    From then on it is immutable and counted by reference. With no references left it stays cached
    until its space is needed, which serves both prefix reuse and a request that returns.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._touched = 0  # blocks from here on were never handed out, so they cost no memory yet
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._references: dict[int, int] = {}
        self.overdue = 0  # blocks past `size` that tables still hold

    @property
    def available(self) -> int:
        return self.size - self._touched + len(self._free) + len(self._cached)

    def resize(self, size: int) -> None:
        """Blocks past a smaller size are never handed out or found again, and are overdue until released."""
        assert not self.overdue
        unused = {block for block in [*self._free, *self._cached] if block >= size}
        self.overdue = max(self._touched - size, 0) - len(unused)
        self.size, self._touched = size, min(self._touched, size)
        self._free = [block for block in self._free if block < size]
        for block in [block for block in self._key_of if block >= size]:
            del self._block_of[self._key_of.pop(block)]
            if block in unused:
                del self._cached[block], self._references[block]

    def extend(self, table: IntArray, count: int) -> None:
        """Freed blocks come back in their table's order, so that neighbours can be copied as one."""
        for _ in range(count):
            table.append(self._free.pop() if self._free else self._claim())

    def _claim(self) -> int:
        if self._touched < self.size:
            self._touched += 1
            return self._touched - 1
        block, _ = self._cached.popitem(last=False)
        del self._block_of[self._key_of.pop(block)], self._references[block]
        return block

    def find(self, keys: Sequence[bytes]) -> IntArray:
        """A new table that shares the longest published prefix of `keys`."""
        table = array("i")
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            self._references[block] += 1
            self._cached.pop(block, None)
            table.append(block)
        return table

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        """A block whose twin was published first stays private."""
        for block, key in zip(blocks, keys):
            if key not in self._block_of and block < self.size:
                self._block_of[key] = block
                self._key_of[block] = key
                self._references[block] = 1

    def release(self, table: Sequence[int]) -> None:
        if self.overdue:
            for block in [block for block in table if block >= self.size]:
                self._references[block] = self._references.get(block, 1) - 1
                if not self._references[block]:
                    del self._references[block]
                    self.overdue -= 1
            table = [block for block in table if block < self.size]
        if not self._references:
            self._free.extend(reversed(table))
            return
        for block in reversed(table):  # tails are evicted first: a prefix is useless without its head
            if block not in self._references:
                self._free.append(block)
                continue
            self._references[block] -= 1
            if not self._references[block]:
                self._cached[block] = None


def flatten(arrays: Sequence[IntArray]) -> Ints:
    return np.frombuffer(b"".join(arrays), np.int32)


def segments(first: Sequence[IntArray], second: Sequence[IntArray], start: Ints, stop: Ints) -> Ints:
    """Flat triples (slot in `first`, slot in `second`, tokens) for positions [start, stop) of each table."""
    counts = np.where(stop > start, blocks_for(stop) - start // BLOCK, 0)
    sequence = owners(counts)
    begins = np.maximum(ranges(start // BLOCK, counts) * BLOCK, start[sequence])
    triples = np.empty((len(sequence), 3), np.int32)
    for column, tables in enumerate((first, second)):
        table_starts = starts(np.array([len(table) for table in tables]))
        triples[:, column] = slots_of(flatten(tables), table_starts[sequence], begins)
    triples[:, 2] = np.minimum(BLOCK - begins % BLOCK, stop[sequence] - begins)
    return triples.ravel()
