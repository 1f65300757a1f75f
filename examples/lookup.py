"""A lookup that learns from all requests: nebulasd generate --lookup examples.lookup:SharedTrigrams "..." """

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nebulasd import Proposals, Ragged


class SharedTrigrams:
    """Proposes what last followed a request's two latest tokens, in any request."""

    def __init__(self, most: int = 100_000) -> None:
        self.following: dict[tuple[int, ...], int] = {}
        self.read: dict[int, int] = {}  # for each request, how many of its tokens have been indexed
        self.most = most  # the table is cleared once it has more entries than this

    def propose(self, ids: np.ndarray, tokens: Sequence[np.ndarray], depth: np.ndarray) -> Proposals:
        if len(self.following) > self.most:
            self.following.clear()
        proposals = []
        for id, history, max_depth in zip(ids.tolist(), tokens, depth.tolist()):
            new = history[max(self.read.get(id, 0) - 2, 0) :].tolist()
            self.following.update(zip(pairwise(new), new[2:]))
            self.read[id] = len(history)
            text = new[-2:]
            while len(text) < 2 + max_depth and tuple(text[-2:]) in self.following:
                text.append(self.following[tuple(text[-2:])])
            proposals.append(text[2:])
        return Proposals(Ragged.of(proposals))

    def finish(self, id: int, tokens: np.ndarray, prompt_len: int) -> None:
        self.read.pop(id, None)
