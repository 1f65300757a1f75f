"""A drafter on a worker's device: nebulasd generate --draft examples.drafter:Bigrams --depth 2 "..." """

from typing import Any

import torch

from nebulasd import Proposals, Ragged


class Bigrams:
    """A table on the device, from each token to the one that last followed it."""

    kv_width = 1  # it keeps nothing for a request, so its KV pool is as small as can be

    def __init__(self, target: Any, start: int = 0) -> None:
        self.vocab = target.vocab_size
        self.start = start  # the token to propose after one that has not been seen

    def load(self, pool: torch.Tensor, limits: Any) -> None:
        self.following = torch.full((self.vocab,), self.start, device=pool.device)

    def propose(self, run: Any) -> Proposals:
        proposals = []
        for fed, depth in zip(run.tokens.split(), run.depth.tolist()):
            tokens = torch.tensor(fed.tolist(), device=self.following.device)
            self.following[tokens[:-1]] = tokens[1:]
            for _ in range(depth):
                tokens = torch.cat([tokens, self.following[tokens[-1:]]])
            proposals.append(tokens[len(fed) :].tolist())
        return Proposals(Ragged.of(proposals))
