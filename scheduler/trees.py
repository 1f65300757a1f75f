"""Proposals that are trees: a *trunk*, which follows the most confident children, and its *branches*.

A tree lists its trunk first, and parents before their children. A node's parent is an index into the same
proposal, or -1 for the last committed token. So a chain is a tree with no branches, and code that is written
for chains also works on a trunk. A plug-in may list its nodes in any order that has parents first, and
`trunk_first` reorders them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nebulasd.ragged import ranges, starts
from nebulasd.scheduler.messages import NO_FLOATS, Proposals, Ragged


@dataclass
class Tree:
    """A request's proposal, from when it is offered until it has been verified."""

    tokens: list[int]
    parents: list[int]
    confidence: np.ndarray  # raw; NaN where it is unknown
    trunk: int  # the length of the trunk
    verified: list[int] = field(default_factory=list)  # the nodes that a target was sent, if any is a branch

    def follow(self, tokens: Sequence[int], among: Sequence[int]) -> list[int]:
        """Return the path through the nodes `among` that matches `tokens`. The first match is taken."""
        path: list[int] = []
        for node in among:
            extends = self.parents[node] == (path[-1] if path else -1)
            if extends and len(path) < len(tokens) and self.tokens[node] == tokens[len(path)]:
                path.append(node)
        return path


def split(proposals: Proposals) -> tuple[Proposals, list[Tree | None]]:
    """Return the trunks as chains, and each proposal that has branches as a tree."""
    counts, values = proposals.tokens
    confidence = (
        proposals.confidence if len(proposals.confidence) else np.full(len(values), np.nan, np.float32)
    )
    found: list[Tree | None] = []
    lengths = np.zeros_like(counts)
    for index, (first, count) in enumerate(zip(starts(counts).tolist(), counts.tolist())):
        span = slice(first, first + count)
        parents = proposals.parents.values[span].tolist()
        trunk = lengths[index] = trunk_length(parents)
        found.append(Tree(values[span].tolist(), parents, confidence[span], trunk) if trunk < count else None)
    nodes = ranges(starts(counts), lengths)
    chains = Proposals(
        tokens=Ragged(lengths, values[nodes]),
        confidence=confidence[nodes] if len(proposals.confidence) else NO_FLOATS,
        kept=proposals.kept,
        forced=nodes.searchsorted(proposals.forced).astype(np.int32),
    )
    return chains, found


def trunks(proposals: Proposals) -> Proposals:
    """Return the proposals without their branches."""
    return split(proposals)[0] if len(proposals.parents.counts) else proposals


def trunk_length(parents: Sequence[int]) -> int:
    return next((node for node, parent in enumerate(parents) if parent != node - 1), len(parents))


def trunk_lengths(proposals: Proposals) -> list[int]:
    if not len(proposals.parents.counts):
        return proposals.tokens.counts.tolist()
    return [trunk_length(parents.tolist()) for parents in proposals.parents.split()]


def depths(parents: Sequence[int]) -> list[int]:
    """Return each node's depth, which is 1 for a child of the last committed token."""
    found: list[int] = []
    for parent in parents:
        found.append(found[parent] + 1 if parent >= 0 else 1)
    return found


def renumbered(parents: Sequence[int], order: Sequence[int]) -> list[int]:
    """Return the parents of the tree that has only the nodes in `order`, in that order."""
    index = {node: place for place, node in enumerate(order)} | {-1: -1}
    return [index[parents[node]] for node in order]


def trunk_first(
    parents: Sequence[int], usable: Sequence[bool], confidence: Sequence[float], most: int
) -> list[int]:
    """Return up to `most` nodes: the trunk, and then the likeliest branches.

    A node is left out if it or an ancestor is not `usable`. The trunk takes the most confident child at each
    step, or the first where confidences are equal or unknown.
    """
    probability = {-1: 1.0}
    best_child: dict[int, int] = {}
    for node, parent in enumerate(parents):
        if usable[node] and parent in probability:
            probability[node] = probability[parent] * confidence[node]
            if parent not in best_child or confidence[node] > confidence[best_child[parent]]:
                best_child[parent] = node
    trunk = [-1]
    while trunk[-1] in best_child:
        trunk.append(best_child[trunk[-1]])
    branches = sorted(probability.keys() - set(trunk), key=lambda node: (-probability[node], node))
    return (trunk[1:] + branches)[:most]
