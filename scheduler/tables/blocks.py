"""The block allocator and prefix cache, used for every device's KV pool and every host store."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nebulasd.ragged import BLOCK, blocks_for, owners, ranges, slots_of, starts
from nebulasd.scheduler.messages import Ints

IntArray: TypeAlias = "array[int]"


class Blocks:
    """A block is private to one block table until it is full and published under the hash of its prefix.

    From then on it is immutable and reference-counted. With no references left it stays cached until its
    space is needed, which serves both prefix caching and a request that returns.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._high_water = 0  # blocks from here on were never handed out, so they cost no memory yet
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._references: dict[int, int] = {}
        self.overdue = 0  # blocks past `size` that tables still hold

    @property
    def available(self) -> int:
        """The number of blocks that can be allocated, counting cached ones that would be evicted."""
        return self.size - self._high_water + len(self._free) + len(self._cached)

    def resize(self, size: int) -> None:
        """Grow or shrink the pool, for a loan (`loans.py`).

        Blocks past a smaller size are never allocated or found again. Those in use are `overdue` until they
        are released.
        """
        assert not self.overdue
        unused = {block for block in [*self._free, *self._cached] if block >= size}
        self.overdue = max(self._high_water - size, 0) - len(unused)
        self.size = size
        self._high_water = min(self._high_water, size)
        self._free = [block for block in self._free if block < size]
        for block in [block for block in self._key_of if block >= size]:
            del self._block_of[self._key_of.pop(block)]
            if block in unused:
                del self._cached[block], self._references[block]

    def extend(self, table: IntArray, count: int) -> None:
        """Append `count` blocks to `table`. The caller has checked `available`.

        Freed blocks come back in their old table's order, so that neighbours can be copied as one.
        """
        for _ in range(count):
            table.append(self._free.pop() if self._free else self._claim())

    def _claim(self) -> int:
        """Take a block that was never used, or else evict the least recently used cached one."""
        if self._high_water < self.size:
            self._high_water += 1
            return self._high_water - 1
        block, _ = self._cached.popitem(last=False)
        del self._block_of[self._key_of.pop(block)], self._references[block]
        return block

    def find(self, keys: Sequence[bytes]) -> IntArray:
        """Return a new block table with the longest cached prefix of `keys`. The caller must release it."""
        table = array("i")
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            self._references[block] += 1
            self._cached.pop(block, None)
            table.append(block)
        return table

    def cached_length(self, keys: Sequence[bytes]) -> int:
        """Return how many blocks `find` would give, without using them."""
        return next((index for index, key in enumerate(keys) if key not in self._block_of), len(keys))

    def discard(self, keys: Sequence[bytes]) -> None:
        """Free the cached blocks with these keys, unless a table uses them."""
        for key in reversed(keys):
            if (block := self._block_of.get(key, -1)) in self._cached:
                del self._cached[block], self._block_of[key], self._key_of[block], self._references[block]
                self._free.append(block)

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        """Enter full blocks in the prefix cache. A block whose key is already there stays private."""
        for block, key in zip(blocks, keys):
            if key not in self._block_of and block < self.size:
                self._block_of[key] = block
                self._key_of[block] = key
                self._references[block] = 1

    def release(self, table: Sequence[int]) -> None:
        """Give up a block table. Private blocks become free, and published ones stay cached."""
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
        for block in reversed(table):  # evict from the end: a block is useless without those before it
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
