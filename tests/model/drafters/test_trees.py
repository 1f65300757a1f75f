"""A wrong tree changes no output, so each node is compared with an oracle's prediction after its own path."""

import math
import random
from dataclasses import replace
from itertools import islice, product

import numpy as np
import pytest
import torch

from nebulasd.model.drafters.trees import GrowingTree
from nebulasd.scheduler.messages import Ragged
from nebulasd.scheduler.trees import depths, trunk_length
from tests.heads import LAYERS, MASK, Oracle, make_pard
from tests.model.drafters.test_heads import SMALL, Rig, load_head, names, three_members
from tests.model.driver import TABLES, load, load_drafter, make_pool, make_run, noisy, prompts, split
from tests.tiny import load_reference, make_pair

SIZE = 14
TREES = replace(SMALL, tree=SIZE, runners_up=True, expands=True)


def paths_of(tokens, parents):
    paths = []
    for token, parent in zip(tokens, parents):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return paths


def trees_of(proposals):
    """Each proposal as its nodes' paths, their confidences, and their parents."""
    confidences = Ragged(proposals.tokens.counts, proposals.confidence).split()
    for tokens, parents, confidence in zip(split(proposals), proposals.parents.split(), confidences):
        yield paths_of(tokens, parents), confidence, parents.tolist()


def check(proposals, sequences, depth, shares_after, size=SIZE):
    """Every node is among the three best after its path, and some branch has a child."""
    expanded = False
    for sequence, deepest, (paths, confidence, parents) in zip(sequences, depth, trees_of(proposals)):
        assert len({*paths}) == len(paths) == min(size, sum(3**step for step in range(1, deepest + 1)))
        assert trunk_length(parents) == max(depths(parents), default=0) == deepest
        for node, (*before, token) in enumerate(paths):
            shares = shares_after(sequence, before)
            assert token in shares.topk(1 if node < deepest else 3).indices
            assert confidence[node] == pytest.approx(float(shares[token]), rel=5e-3, abs=1e-6)
        expanded |= max(parents, default=0) >= deepest > 0
    assert expanded


def with_trees(run, reach=SIZE):
    ends = run.layout.lengths + reach
    tables = Ragged.of([TABLES[row, : -(-end // 16)] for row, end in zip(run.ids, ends)])
    return replace(run, runners_up=1, tables=tables)


def grown(depth, size, expansions, min_confidence=0.0, seed=0):
    """Grow a tree from a model whose three confidences after each path are random. Return both."""
    rng = random.Random(seed)
    model = {}
    for length in range(depth):
        for path in product(range(3), repeat=length):
            weights = sorted((rng.random() ** 3 for _ in range(3)), reverse=True)
            model[path] = [weight / sum(weights) for weight in weights]
    tree = GrowingTree(depth, size, expansions, min_confidence)
    expanded = []
    while tree.frontier:
        paths = [*paths_of([node.token for node in tree.nodes], [node.parent for node in tree.nodes]), ()]
        expanded += [paths[node] for node in tree.frontier]
        tree.expand([[0, 1, 2]] * size, [model[paths[node]] for node in tree.frontier], size)
    return tree, expanded, lambda path: math.prod(model[path[:at]][token] for at, token in enumerate(path))


@pytest.mark.parametrize("seed", range(20))
def test_with_room_to_expand_a_tree_has_the_likeliest_branches_of_all(seed):
    depth, size = 4, 5 + 2 * seed
    tree, _, probability = grown(depth, size, expansions=1000, seed=seed)
    branches = tree.branches(depth)
    tokens = [0] * depth + [branch.token for branch in branches]
    paths = paths_of(tokens, [*range(-1, depth - 1), *(branch.parent for branch in branches)])
    every = [path for length in range(depth) for path in product(range(3), repeat=length + 1) if any(path)]
    assert paths[depth:] == sorted(every, key=probability, reverse=True)[: size - depth]


@pytest.mark.parametrize("seed", range(10))
def test_expansions_are_bounded_and_skip_unlikely_nodes(seed):
    assert sum(map(any, grown(5, 64, expansions=seed, seed=seed)[1])) == seed
    tree, expanded, probability = grown(5, 64, expansions=1000, min_confidence=0.2, seed=seed)
    assert min(map(probability, expanded)) >= 0.2
    assert len(tree.trunk) == 5 or probability((0,) * len(tree.trunk)) < 0.2


@pytest.mark.parametrize("size", [SIZE, 64])
def test_a_draft_model_drafts_on_from_each_branch(size, pairs, device):
    draft, sequences = pairs["qwen3"][1], three_members()
    drafter = load_drafter(draft, device)
    drafter.load(make_pool(drafter.decoder), replace(TREES, tree=size, tokens=100, graphs=size == SIZE))

    @torch.no_grad()
    def shares_after(sequence, path):
        logits = load_reference(draft)(torch.tensor([sequence.tokens + path])).logits[0, -1:]
        return noisy(logits, sequence, len(sequence.tokens) + len(path))[0].softmax(0)

    held = [0, 0, 0]
    for depth in [4, 5, 3], [5, 0, 1]:
        parts = [(each, n, each.tokens[n:], deepest) for each, n, deepest in zip(sequences, held, depth)]
        proposals = drafter.propose(with_trees(make_run(*parts, drafting=True), size))
        check(proposals, sequences, depth, shares_after, size)
        for index, (sequence, tokens) in enumerate(zip(sequences, split(proposals))):
            held[index] = len(sequence.tokens) + proposals.kept[index]  # the next round reads that KV
            sequence.tokens += [*tokens[: depth[index]], 9]


def test_a_tree_stays_inside_its_block_table(pairs):
    drafter, [sequence] = load_drafter(pairs["qwen3"][1]), prompts(12)
    pool = make_pool(drafter.decoder)
    drafter.load(pool, TREES)
    proposals = drafter.propose(with_trees(make_run((sequence, 0, sequence.tokens, 4), drafting=True), 3))
    assert trunk_length(proposals.parents.values) == 4
    assert not pool[TABLES[0, 0]].isnan().any() and pool[TABLES[0, 1:]].isnan().all()


@names(["eagle3", "eagle3-speculators", "dflash"], ["eagle3"])
def test_a_head_drafts_on_from_each_branch(name, device, tmp_path):
    target = make_pair(tmp_path, "qwen3", num_hidden_layers=LAYERS)[0]
    oracle, sequences, depth = Oracle(name, target), three_members(), [4, 0, 5]
    rig = Rig(oracle, load_head(oracle.save(tmp_path / "head"), load(target, device)), TREES)

    def shares_after(sequence, path):
        return next(islice(oracle.steps(sequence, path), len(path), None))[0]

    parts = [(sequence, 0, sequence.tokens, 1) for sequence in sequences]
    for _ in range(2):  # the second round runs over the KV that the first one's branches left
        verified, proposals, _ = rig.run(with_trees(make_run(*parts, then=np.array(depth, np.int32)), 20))
        for sequence, new in zip(sequences, split(verified)):
            sequence.tokens += new
        check(proposals, sequences, depth, shares_after)
        parts = [(sequence, len(sequence.tokens) - 1, sequence.tokens[-1:], 1) for sequence in sequences]


def test_pard_gives_all_nodes_of_one_depth_the_same_children(pairs, device, tmp_path):
    draft, sequences, depth = pairs["qwen3"][1], three_members(), [4, 0, 5]
    drafter = load_drafter(make_pard(draft, tmp_path), device)
    drafter.load(make_pool(drafter.decoder), TREES)

    @torch.no_grad()
    def shares_after(sequence, path):
        logits = load_reference(draft)(torch.tensor([sequence.tokens + [MASK] * len(path)])).logits[0, -1:]
        return noisy(logits, sequence, len(sequence.tokens) + len(path))[0].softmax(0)

    run = make_run(*[(each, 0, each.tokens, n) for each, n in zip(sequences, depth)], drafting=True)
    check(drafter.propose(with_trees(run)), sequences, depth, shares_after)
