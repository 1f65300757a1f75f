"""Which branches of a tree a target batch verifies, and what comes of them (`scheduler/trees.py`)."""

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
) -> np.ndarray:
    """Choose branches for a batch whose trunks have been cut, and return how many each row gets.

    A row runs `counts` tokens so far, and may run `room` more. At a fixed depth it gets all that fit. Under
    `auto` a branch must pay for its row in the forward, by the rule that cuts trunks.
    """
    requests = state.requests
    trunks = np.maximum(num_logits - 1, 0)
    end = np.minimum(state.kv[TARGET].block_count[rows] * BLOCK, requests.limit[rows] - 1)
    room = np.minimum(np.minimum(room, end - requests.length[rows] - trunks), requests.tree_room - trunks)
    room = np.where(num_logits > 0, room.clip(min=0), 0)
    trunk_probabilities = state.tuner.chances(rows) * (
        np.arange(requests.proposed[rows].max()) < trunks[:, None]
    )
    probabilities = np.zeros((len(rows), room.max()))
    candidates: dict[int, list[int]] = {}
    for index, tree in enumerate(requests.tree[rows].tolist()):
        if tree and room[index]:
            ranked = _ranked(state, rows[index], tree, trunk_probabilities[index, : trunks[index]])[
                : room[index]
            ]
            candidates[index] = [node for node, _ in ranked]
            probabilities[index, : len(ranked)] = [probability for _, probability in ranked]
    chosen = np.array([len(candidates.get(index, ())) for index in range(len(rows))], np.int32)
    if state.view.settings.depth == "auto" and chosen.any():
        expected = len(rows) + trunk_probabilities.sum()
        chosen = np.minimum(
            chosen, state.tuner.cut_branches(worker, rows, probabilities, int(counts.sum()), expected)
        )
    for index in chosen.nonzero()[0].tolist():
        requests.tree[rows[index]].verified = [*range(trunks[index]), *candidates[index][: chosen[index]]]
    return chosen


def _ranked(state: State, row: int, tree: Tree, trunk: np.ndarray) -> list[tuple[int, float]]:
    """Return the branches of the trunk's verified part, with their probabilities, likeliest first."""
    each = state.tuner.calibration.each(_kind(state, row), tree.confidence[None])[0].tolist()
    probability = dict(enumerate([1.0, *trunk.tolist()], -1))
    ranked = []
    for node in range(tree.trunk, len(tree.tokens)):
        if tree.parents[node] in probability:
            probability[node] = probability[tree.parents[node]] * each[node]
            ranked.append((node, probability[node]))
    return sorted(ranked, key=lambda pair: -pair[1])  # it is stable, so a parent stays before its children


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
    return Ragged(np.array([len(run) for run in tokens], np.int32), np.concatenate(tokens)), np.array(
        parents, np.int32
    )


def judge(state: State, rows: np.ndarray, run: Run, answer: Ragged) -> tuple[np.ndarray, Ragged]:
    """Learn from a verification's branches, and note each tree for its next update. Call it before commit.

    Return the logits rows and the new tokens that each row would have had with its trunk alone.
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
            _note(state, row, tree, path)
            num_logits[index] = 1 + sum(node < tree.trunk for node in tree.verified)
            answers[index] = new[: 1 + sum(node < tree.trunk for node in path)]
    return num_logits, Ragged.of(answers)


def _calibrate(state: State, row: int, tree: Tree, path: list[int], new: list[int]) -> None:
    """The target's token after an accepted node judges all that node's children, verified or not."""
    following = dict(zip([-1, *path], new))
    nodes = [node for node in range(tree.trunk, len(tree.tokens)) if tree.parents[node] in following]
    right = np.array([tree.tokens[node] == following[tree.parents[node]] for node in nodes], int)
    kind = _kind(state, row).repeat(len(nodes))
    state.tuner.calibration.observe(kind, tree.confidence[nodes, None], np.ones((len(nodes), 1), bool), right)


def _note(state: State, row: int, tree: Tree, path: list[int]) -> None:
    """List the accepted path first, so that an update's first `accepted` draft tokens are that path."""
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
