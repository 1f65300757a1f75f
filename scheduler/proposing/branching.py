"""Chooses the nodes of each tree (`scheduler/trees.py`) that a target verifies, and records the results."""

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import DRAFTED, FORCED, TARGET, Ints, Ragged, Run
from nebulasd.scheduler.policies.confidence import BRANCH, kinds
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.workers import WorkerState
from nebulasd.scheduler.trees import Tree, renumbered


def choose(
    state: State,
    worker: WorkerState,
    rows: np.ndarray,
    counts: np.ndarray,
    num_logits: np.ndarray,
    room: np.ndarray,
) -> tuple[Ints, Ints]:
    """Choose the nodes to verify, and set `Tree.verified`. For each row, return (trunk nodes, branches).

    `counts` and `num_logits` include each trunk as the policy has cut it, and `room` is the scheduled tokens
    that are left over. At a fixed depth, a row gets the likeliest branches that fit. Under `auto`, the tuner
    keeps the likeliest nodes of the whole batch, so a likely branch may replace the end of a trunk.
    """
    requests = state.requests
    trunks = np.maximum(num_logits - 1, 0)
    end = np.minimum(state.kv[TARGET].block_count[rows] * BLOCK, requests.limit[rows] - 1)
    room = np.minimum(np.minimum(room, end - requests.length[rows] - trunks), requests.tree_room - trunks)
    room = np.where(num_logits > 0, room.clip(min=0), 0)
    trunk_probabilities = state.tuner.chances(rows).tolist()
    ranked = [
        _ranked(state, row, each[:trunk], most)
        for row, each, trunk, most in zip(rows.tolist(), trunk_probabilities, trunks.tolist(), room.tolist())
    ]
    sizes = [len(nodes) for nodes in ranked]
    if state.view.settings.depth == "auto" and sum(sizes) > trunks.sum():
        probabilities = np.zeros((len(rows), max(sizes)))
        for index, nodes in enumerate(ranked):
            probabilities[index, : len(nodes)] = [*nodes.values()]
        others = int(counts.sum() - trunks.sum())
        sizes = state.tuner.cut_nodes(worker, rows, probabilities, others, sum(sizes)).tolist()

    trunks, branches = np.array(sizes, np.int32), np.zeros(len(rows), np.int32)
    for index, tree in enumerate(requests.tree[rows].tolist()):
        if tree:
            chosen = sorted([*ranked[index]][: sizes[index]])
            branches[index] = sum(node >= tree.trunk for node in chosen)
            tree.verified = chosen if branches[index] else []
    return trunks - branches, branches


def _ranked(state: State, row: int, trunk: list[float], room: int) -> dict[int, float]:
    """Return the acceptance probabilities of a trunk's nodes and of its best `room` branches, highest first.

    No child is likelier than its parent and the sorts are stable, so a parent stays before its children.
    """
    probability = dict(enumerate([1.0, *trunk], -1))
    branches = []
    if room and (tree := state.requests.tree[row]):
        each = state.tuner.calibration.each(_kind(state, row), tree.confidence[None])[0].tolist()
        for node in range(tree.trunk, len(tree.tokens)):
            if tree.parents[node] in probability:
                probability[node] = probability[tree.parents[node]] * each[node]
                branches.append(node)
        branches.sort(key=lambda node: -probability[node])
    nodes = sorted([*range(len(trunk)), *branches[:room]], key=lambda node: -probability[node])
    return {node: probability[node] for node in nodes}


def _kind(state: State, row: int) -> np.ndarray:
    return BRANCH + kinds(state.requests.source[row, :1], state.requests.greedy[row : row + 1])


def with_branches(
    state: State, rows: np.ndarray, trunks: Ragged, num_logits: np.ndarray
) -> tuple[Ragged, Ints]:
    """Add the chosen branches to each row's tokens, and return those with the batch's `Run.parents`."""
    tokens = []
    parents: list[int] = []
    for tree, run, count in zip(state.requests.tree[rows].tolist(), trunks.split(), num_logits.tolist()):
        nodes = tree.verified if tree else []
        tokens.append(
            np.array([*run, *(tree.tokens[node] for node in nodes if node >= tree.trunk)], np.int32)
        )
        parents += renumbered(tree.parents, nodes) if nodes else range(-1, count - 2)
    counts = np.array([len(run) for run in tokens], np.int32)  # `Ragged.of` would be slow for a prefill chunk
    return Ragged(counts, np.concatenate(tokens)), np.array(parents, np.int32)


def judge(state: State, rows: np.ndarray, run: Run, answer: Ragged) -> tuple[np.ndarray, Ragged]:
    """Update the branches' calibration, and add each verified tree to its request's next `Update`.

    Call it before commit. Return the `num_logits` and the new tokens that each row would have had if only its
    trunk had been verified.
    """
    requests = state.requests
    num_logits = run.picks.copy()
    answers = [tokens.tolist() for tokens in answer.split()]
    for index, (row, tree) in enumerate(zip(rows.tolist(), requests.tree[rows].tolist())):
        new = answers[index]
        if not (tree and new and requests.live[row]):
            continue
        path = tree.follow(new[:-1], tree.verified or range(tree.trunk))
        if state.view.settings.depth == "auto":
            _calibrate(state, row, tree, path, new)
        if tree.verified:
            _report_tree(state, row, tree, path)
            num_logits[index] = 1 + sum(node < tree.trunk for node in tree.verified)
            answers[index] = new[: 1 + sum(node < tree.trunk for node in path)]
    return num_logits, Ragged.of(answers)


def _calibrate(state: State, row: int, tree: Tree, path: list[int], new: list[int]) -> None:
    """Update the calibration from the branches whose parent was accepted or is the last committed token.

    The target has sampled the token after such a parent, so even a branch that was not verified is known to
    be right or wrong.
    """
    following = dict(zip([-1, *path], new))
    nodes = [node for node in range(tree.trunk, len(tree.tokens)) if tree.parents[node] in following]
    right = np.array([tree.tokens[node] == following[tree.parents[node]] for node in nodes], int)
    kind = _kind(state, row).repeat(len(nodes))
    state.tuner.calibration.observe(kind, tree.confidence[nodes, None], np.ones((len(nodes), 1), bool), right)


def _report_tree(state: State, row: int, tree: Tree, path: list[int]) -> None:
    """Add the verified nodes to the request's next `Update`, with the accepted path listed first."""
    requests = state.requests
    order = path + [node for node in tree.verified if node not in path]
    sources = requests.source[row].tolist()
    proposer = next((source for source in sources if source != FORCED), DRAFTED)
    fields = requests.state[row].unreported
    fields["parents"] = tuple(renumbered(tree.parents, order))
    fields["sources"] = bytes(sources[node] if node < tree.trunk else proposer for node in order)
    if requests.explained[row]:
        fields["proposed"] = [tree.tokens[node] for node in order]
        fields["confidence"] = tree.confidence[order].tolist()
