"""Plug-ins that choose at random among legal answers."""

import random

import numpy as np

from nebulasd import Choice, Proposals, Ragged
from nebulasd.scheduler.cost import MAX_ROUND_TOKENS
from nebulasd.scheduler.plugins import legal_proposals

rng = random.Random()


class RandomPolicy:
    """It shares no code with the built-in ones, and declines only while something else is under way."""

    def place(self, view, stage, rows):
        ids = [worker.id for worker in view.serving[stage]]
        may_decline = stage == 0 or bool(view.requests.live.any())
        return [rng.choice(ids + [-1] * may_decline or [-1]) for _ in rows]

    def rebalance(self, view, stage):
        placed = np.flatnonzero(view.requests.live & (view.kv[stage].node >= 0)).tolist()
        if not placed or not view.serving[stage] or rng.random() < 0.9:
            return [], []
        rows = rng.sample(placed, rng.randint(1, len(placed)))
        return rows, [rng.choice(view.serving[stage]).id for _ in rows]

    def batch(self, view, worker, rows):
        if worker.computing and rng.random() < 0.2:
            return None
        rows = np.array(rng.sample(rows.tolist(), rng.randint(1, min(len(rows), worker.spec.max_rows))))
        needs = view.estimate(worker, rows)[1].tolist()
        grants = np.array(
            [min(need, rng.randint(MAX_ROUND_TOKENS, worker.spec.max_tokens)) for need in needs]
        )
        fits = grants.cumsum() <= worker.spec.max_tokens
        return Choice(rows[fits], grants[fits], freeze_at=view.now + rng.choice([0, 0, 0, 1e-3]))

    def depths(self, view, rows):
        return [rng.randint(0, view.settings.max_depth) for _ in rows]

    def cut(self, view, rows, budget):
        proposed = view.requests.proposed[rows].tolist()
        assert proposed == view.requests.depth[rows].tolist(), "by now, the room fits the proposal"
        return [rng.choice([length, rng.randint(0, length)]) for length in proposed]


class RandomLookup:
    """Often right, sometimes wrong, and sometimes silent."""

    def __init__(self, next_token, vocab):
        self.next_token, self.vocab = next_token, vocab

    def trees(self, tokens, depth):
        """Each node grows from any earlier one, so the right path is seldom the trunk."""
        proposals, parents = [], []
        for committed in tokens:
            texts = {-1: committed.tolist()}
            parents.append([rng.randint(-1, node - 1) for node in range(rng.choice([0, 3, 9, 70]))])
            for node, parent in enumerate(parents[-1]):
                token = self.next_token(texts[parent]) if rng.random() < 0.5 else rng.randrange(self.vocab)
                texts[node] = [*texts[parent], token]
            proposals.append([texts[node][-1] for node in range(len(parents[-1]))])
        runs = Ragged.of(proposals)
        confidence = np.array([rng.random() for _ in runs.values] * rng.randint(0, 1), np.float32)
        return legal_proposals(Proposals(runs, confidence, parents=Ragged.of(parents)), depth, self.vocab)

    def propose(self, ids, tokens, depth):
        proposals = []
        for committed, most in zip(tokens, depth.tolist()):
            text = committed.tolist()
            for _ in range(rng.choice([0, most, rng.randint(0, most)])):
                text.append(self.next_token(text) if rng.random() < 0.8 else rng.randrange(self.vocab))
            proposals.append(text[len(committed) :])
        if rng.random() < 0.5:
            return self.trees(tokens, depth)
        runs = Ragged.of(proposals)
        return Proposals(runs, np.array([rng.random() for _ in runs.values] * rng.randint(0, 1), np.float32))
