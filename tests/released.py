"""The plug-ins of release 0.1.0's manual and examples, which every later release must run as they are."""

import numpy as np
import torch

from nebulasd import Policy, Proposals, Ragged


class Echo:
    def propose(self, ids, tokens, depth):
        proposals = []
        for text, most in zip(tokens, depth):
            earlier = (text[:-1] == text[-1]).nonzero()[0]
            proposals.append(text[earlier[-1] + 1 :][:most] if len(earlier) else [])
        return Proposals(Ragged.of(proposals))


class NewestFirst(Policy):
    def batch(self, view, worker, rows):
        rows = view.own(worker, rows)
        newest = rows[np.argsort(-view.requests.order[rows])]
        return super().batch(view, worker, newest[: worker.spec.max_rows])


class Repeats:
    """A drafter that uses all that the manual names. It proposes a request's first token, from its pool."""

    kv_width = 1

    def __init__(self, target):
        assert target.vocab_size and target.hidden and target.layers

    def load(self, pool, limits):
        assert limits.rows and limits.tokens and limits.depth
        self.pool = pool

    def propose(self, run):
        proposals = []
        for held, fed, table, depth in zip(run.held, run.tokens.split(), run.tables.split(), run.depth):
            for position, token in enumerate(fed.tolist(), held):
                self.pool[table[position // 16], position % 16] = token
            proposals.append([int(torch.nan_to_num(self.pool[table[0], 0]))] * depth)
        return Proposals(Ragged.of(proposals), kept=[0] * len(proposals))
