"""Lays out the forwards that grow a batch's trees (`trees.py`), with the host reading each step's samples.

A forward runs every tree's frontier. A node's KV goes to its sequence's next free cache index, and the node
attends only to its own path. So the KV of the trunk is in place only until the first branch is expanded.

    cache index   0 1 2 | 3 | 4  5  | 6  7  8       A is the anchor, and d1 and d2 are the trunk
    token      computed | A | d1 b1 | d2 b2 b3      b1 is a runner-up of d1, and b2 and b3 follow d1 or b1
    step                | 1 | 2     | 3
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nebulasd.model.drafters.collect import Collector
from nebulasd.model.drafters.trees import GrowingTree
from nebulasd.model.step.limits import BufferLimits, Int32s
from nebulasd.ragged import BLOCK, starts
from nebulasd.scheduler.layout import ROOT, BatchLayout
from nebulasd.scheduler.messages import Floats, Ints, Proposals, Run, add_branches

# Runs a forward, and returns the best tokens after each logits row with their confidences, as [ranks, rows].
DraftStep = Callable[["FrontierLayout"], tuple[Ints, Floats]]


@dataclass(frozen=True, kw_only=True)
class FrontierLayout(BatchLayout):
    """A forward over nodes whose ancestors have run in earlier forwards. Every token is a logits row."""

    ancestry: Int32s  # [tokens, 4], as `BatchLayout.branches` describes it; column 3 is the lag
    parent_indices: Ints  # for each token, the cache index of the token before it on its path

    @cached_property
    def has_trees(self) -> bool:
        return bool(self.ancestry[:, 3].any())

    @cached_property
    def positions(self) -> Ints:
        return self.cache_indices - self.ancestry[:, 3]

    @cached_property
    def sample_positions(self) -> Ints:
        return self.positions + 1

    def branches(self) -> Int32s:
        return self.ancestry


class _Place(NamedTuple):
    offset: int  # of a node's cache index from that of the first draft token; -1 for the anchor
    path: int  # a bit for the offset of each draft token on the node's path, its own included


class Growth:
    def __init__(self, run: Run, anchors: Ints, lengths: Ints, depth: Ints, limits: BufferLimits) -> None:
        """Each sequence has `lengths` committed tokens, and `anchors` holds the last of them."""
        self._run = run
        self._anchors = anchors.tolist()
        self._lengths = lengths.tolist()
        self._max_rows = limits.frontier_rows
        # Every node that is expanded needs a KV slot. The branches get those that the trunk leaves.
        room = np.minimum(limits.tree - 1, run.tables.counts * BLOCK - lengths)
        expansions = (room - (depth - 1)).clip(min=0) * limits.expands
        self._trees = [
            GrowingTree(tree_depth, limits.tree, tree_expansions, run.min_confidence)
            for tree_depth, tree_expansions in zip(depth.tolist(), expansions.tolist())
        ]
        self._places = [{ROOT: _Place(-1, 0)} for _ in self._trees]

    def grow(self, step: DraftStep) -> None:
        while any(tree.frontier for tree in self._trees):
            self.expand(*step(self._layout()))

    def expand(self, tokens: Ints, confidence: Floats) -> None:
        """Give each frontier node its children. Both arrays are [ranks, frontier nodes of all trees]."""
        growing = [tree for tree in self._trees if tree.frontier]
        children, confidences = tokens.T.tolist(), confidence.T.tolist()
        first = 0
        for tree in growing:
            end = first + len(tree.frontier)
            tree.expand(children[first:end], confidences[first:end], self._max_rows // len(growing))
            first = end

    def proposals(self, collect: Collector) -> Proposals:
        counts = np.array([len(tree.trunk) for tree in self._trees], np.int32)
        is_drafted = np.arange(counts.max()) < counts[:, None]
        trunks = [tree.nodes[node] for tree in self._trees for node in tree.trunk]
        tokens, confidence = np.zeros(is_drafted.shape, np.int32), np.zeros(is_drafted.shape, np.float32)
        tokens[is_drafted] = [node.token for node in trunks]
        confidence[is_drafted] = [node.confidence for node in trunks]
        chains = collect(tokens, confidence, counts)
        lengths = chains.tokens.counts.tolist()
        chains = chains._replace(
            kept=np.array([*map(_num_valid, self._trees, self._places, lengths)], np.int32)
        )
        return add_branches(chains, [tree.branches(length) for tree, length in zip(self._trees, lengths)])

    def _layout(self) -> FrontierLayout:
        sequences = np.array([index for index, tree in enumerate(self._trees) if tree.frontier])
        counts = np.array([len(self._trees[index].frontier) for index in sequences], np.int32)
        rows = np.array([row for index in sequences.tolist() for row in self._place_frontier(index)])
        tokens, cache_indices, parent_indices = rows[:, :3].T
        layout = self._run.layout.select(
            sequences,
            num_computed=cache_indices[starts(counts)],
            counts=counts,
            num_logits=counts,
            tokens=tokens,
        )
        return FrontierLayout(
            **vars(layout), ancestry=rows[:, 3:].astype(np.int32), parent_indices=parent_indices
        )

    def _place_frontier(self, sequence: int) -> list[tuple[int, ...]]:
        """Give each frontier node a cache index. Return its token, index, parent's index and ancestry."""
        tree, places, first = self._trees[sequence], self._places[sequence], self._lengths[sequence]
        if not tree.trunk:
            return [(self._anchors[sequence], first - 1, first - 2, 0, 0, 0, 0)]
        rows: list[tuple[int, ...]] = []
        for node in tree.frontier:
            parent = places[tree.nodes[node].parent]
            offset = len(places) - 1
            places[node] = _Place(offset, parent.path | 1 << offset)
            high, low = divmod(places[node].path, 1 << 32)
            lag = offset + 1 - len(tree.trunk)
            rows.append(
                (tree.nodes[node].token, first + offset, first + parent.offset, first, low, high, lag)
            )
        return rows


def _num_valid(tree: GrowingTree, places: dict[int, _Place], length: int) -> int:
    """Count the trunk's tokens whose KV is valid, because their cache index is their position.

    The last of the `length` tokens never counts.
    """
    return sum(places[node].offset == step for step, node in enumerate(tree.trunk[: max(length - 1, 0)]))
