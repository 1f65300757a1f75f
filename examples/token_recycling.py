"""A tree drafter: nebulasd generate --draft examples.token_recycling:TokenRecycling --explain "..." """

import heapq
from typing import Any

import numpy as np

from nebulasd import Drafter, Proposals, Ragged


class TokenRecycling(Drafter):
    """Proposes what the target found likeliest when it last ran each token (arXiv 2408.08696)."""

    kv_width = 1
    one_pass = True

    def __init__(self, target: Any, size: int = 16, width: int = 8) -> None:
        self.taps = (target.layers,)
        self.size = size
        self.width = width
        self.following: dict[int, list[tuple[float, int]]] = {}  # each token's (probability, next token)

    def load_weights(self, device: Any, dtype: Any, target: Any) -> None:
        self.target = target

    def propose(self, run: Any) -> Proposals:
        top = self.target.logits(run.states[:, 0]).float().softmax(1).topk(self.width)
        if run.ids.min() >= 0:  # a dummy batch teaches nothing
            for token, values, ids in zip(run.tokens.values, top.values.tolist(), top.indices.tolist()):
                self.following[token] = list(zip(values, ids))
        tokens, parents, confidence = [], [], []
        for new, depth in zip(run.verified().split(), run.depth):
            nodes = self.grow(new[-1], depth) if len(new) else []
            tokens.append([token for token, _, _ in nodes])
            parents.append([parent for _, parent, _ in nodes])
            confidence += [share for _, _, share in nodes]
        return Proposals(Ragged.of(tokens), np.array(confidence), parents=Ragged.of(parents))

    def grow(self, root: int, depth: int) -> list[tuple[int, int, float]]:
        """Return (token, parent, confidence) for the `size` likeliest nodes under `root`."""
        nodes: list[tuple[int, int, float]] = []
        heap = [(-1.0, 0, (root, -1, 1.0))]  # minus the path's probability, its length, and its last node
        while heap and len(nodes) <= self.size:
            score, length, node = heapq.heappop(heap)
            nodes.append(node)
            for share, token in self.following.get(node[0], []) if length < depth else []:
                heapq.heappush(heap, (score * share, length + 1, (token, len(nodes) - 2, share)))
        return nodes[1:]
