"""The one block allocator, used for every device pool and every host store."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nebulasd.scheduler.messages import BLOCK, Ints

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

    @property
    def available(self) -> int:
        return self.size - self._touched + len(self._free) + len(self._cached)

    def take(self, count: int) -> list[int]:
        assert 0 <= count <= self.available, (count, self.available)
        keep = max(0, len(self._free) - count)
        taken = self._free[keep:]
        del self._free[keep:]
        fresh = min(count - len(taken), self.size - self._touched)
        taken.extend(range(self._touched, self._touched + fresh))
        self._touched += fresh
        while len(taken) < count:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._key_of.pop(block)], self._references[block]
            taken.append(block)
        return taken

    def extend(self, tables: Sequence[IntArray], counts: np.ndarray) -> None:
        taken, ends = self.take(int(counts.sum())), np.cumsum(counts).tolist()
        for table, start, end in zip(tables, [0, *ends], ends):
            table.extend(taken[start:end])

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
        for block, key in zip(blocks, keys):
            if key not in self._block_of:  # a copy computed at the same time stays private
                self._block_of[key] = block
                self._key_of[block] = key
                self._references[block] = 1

    def release(self, table: Sequence[int]) -> None:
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


def blocks_for(tokens: Ints) -> Ints:
    return (tokens + (BLOCK - 1)) // BLOCK


def flatten(arrays: Sequence[IntArray]) -> Ints:
    return np.frombuffer(b"".join(arrays), np.int32)


def segments(first: Sequence[IntArray], second: Sequence[IntArray], start: Ints, stop: Ints) -> Ints:
    """Flat triples (slot in `first`, slot in `second`, tokens) for positions [start, stop) of each table."""
    if not len(start):
        return np.empty(0, np.int32)
    first_block = start // BLOCK
    counts = np.where(stop > start, blocks_for(stop) - first_block, 0)
    member = np.repeat(np.arange(len(counts)), counts)
    index = first_block[member] + np.arange(len(member)) - (np.cumsum(counts) - counts)[member]
    begin = np.maximum(index * BLOCK, start[member])
    triples = np.empty((len(member), 3), np.int32)
    for column, tables in enumerate((first, second)):
        sizes = np.fromiter(map(len, tables), int, len(tables))
        triples[:, column] = (
            flatten(tables)[(np.cumsum(sizes) - sizes)[member] + index] * BLOCK + begin % BLOCK
        )
    triples[:, 2] = np.minimum((index + 1) * BLOCK, stop[member]) - begin
    return triples.ravel()
