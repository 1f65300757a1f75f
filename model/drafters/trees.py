"""Grows a proposal into a tree by confidence, as EAGLE-2 does (arXiv 2406.16858).

A node's *probability* is the product of the confidences along its path. The *trunk* is the chain that the
drafter would have proposed alone, and every other node is a *branch*. Each draft step *expands* the nodes of
a *frontier*, which gives each its best next tokens as children. The next frontier is the trunk's newest node,
and those of the other new nodes that are likely enough to be in the finished tree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nebulasd.scheduler.layout import ROOT
from nebulasd.scheduler.messages import Branch, Floats, Ints, Proposals, add_branches


class Node(NamedTuple):
    parent: int
    token: int
    confidence: float
    probability: float


class GrowingTree:
    def __init__(self, depth: int, size: int, expansions: int, min_confidence: float = 0.0) -> None:
        """The finished tree has at most `size` tokens, and at most `expansions` branches are expanded.

        No node is expanded whose probability is below `min_confidence`, and growth ends with the trunk.
        """
        self._depth = depth
        self._size = size
        self._expansions = expansions
        self._min_confidence = min_confidence
        self.nodes: list[Node] = []
        self.trunk: list[int] = []
        self.frontier = [ROOT] if depth else []
        self._branches: list[int] = []

    def expand(self, tokens: Sequence[list[int]], confidence: Sequence[list[float]], widest: int) -> None:
        """Give each node of the frontier its children, best first, and choose up to `widest` to expand next.

        A token of -1 is a failed sample. On the trunk it is kept, and ends the growth.
        """
        tip = len(self.nodes)
        for parent, children, confidences in zip(self.frontier, tokens, confidence):
            parent_probability = 1.0 if parent == ROOT else self.nodes[parent].probability
            for token, token_confidence in zip(children, confidences):
                if token >= 0 or len(self.nodes) == tip:
                    probability = parent_probability * token_confidence
                    self.nodes.append(Node(parent, token, token_confidence, probability))
        self.trunk.append(tip)
        self._branches += range(tip + 1, len(self.nodes))

        steps_left = self._depth - len(self.trunk)
        trunk_grows = steps_left and self.nodes[tip].token >= 0 and self._is_likely(tip)
        self.frontier = [tip] if trunk_grows else []
        if trunk_grows and self._expansions:
            step_budget = -(-self._expansions // steps_left)
            new = [node for node in self._likeliest(self._depth) if node > tip and self._is_likely(node)]
            self.frontier += new[: min(step_budget, widest - 1)]
            self._expansions -= len(self.frontier) - 1

    def branches(self, trunk_length: int) -> list[Branch]:
        """Return the likeliest branches that fit beside the trunk's first `trunk_length` tokens."""
        index = {node: place for place, node in enumerate([ROOT, *self.trunk[:trunk_length]], -1)}
        branches: list[Branch] = []
        for node in self._likeliest(trunk_length):
            parent, token, confidence, _ = self.nodes[node]
            index[node] = trunk_length + len(branches)
            branches.append(Branch(index[parent], token, confidence))
        return branches

    def _is_likely(self, node: int) -> bool:
        return self.nodes[node].probability >= self._min_confidence

    def _likeliest(self, trunk_length: int) -> list[int]:
        """Return the branches that fit beside a trunk of this length, likeliest first.

        No child is likelier than its parent and the sort is stable, so a parent comes before its children.
        """
        ranked = sorted(self._branches, key=lambda node: -self.nodes[node].probability)
        return ranked[: max(self._size - trunk_length, 0)]


def branch_out(chains: Proposals, tokens: Ints, confidence: Floats, size: int, expands: bool) -> Proposals:
    """Make trees of up to `size` tokens from finished chains and the runners-up of each of their steps.

    `tokens` and `confidence` are [ranks, sequences, steps], and rank 0 is the chain. Runners-up are leaves,
    unless `expands` is set. Then all nodes of one depth have the same children, which suits a drafter that
    predicts each position without seeing the tokens before it.
    """
    branches = []
    by_sequence = (each.transpose(1, 2, 0).tolist() for each in (tokens, confidence))
    for count, step_tokens, step_confidences in zip(chains.tokens.counts.tolist(), *by_sequence):
        tree = GrowingTree(count, size, size * count if expands else 0)
        for step in range(count):
            width = len(tree.frontier)
            tree.expand([step_tokens[step]] * width, [step_confidences[step]] * width, size)
        branches.append(tree.branches(count))
    return add_branches(chains, branches)
