"""Drafting while the target verifies.

A draft batch that runs ahead takes in the proposal under verification, guesses the target's own token, and
proposes from there. Its members keep waiting for their draft. Once both batches have ended, those whose
committed tokens are just what was guessed take the proposal and skip it.

A batch that only *reads* a long prompt runs ahead too. It guesses nothing, and nobody waits for it.
"""

import numpy as np

from nebulasd.scheduler.messages import DRAFT, MAX_DEPTH, NO_FLOATS, Proposals, Ragged, Run
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.request_state import Guess
from nebulasd.scheduler.tables.workers import WorkerState


def worth_reading(state: State, rows: np.ndarray) -> np.ndarray:
    """Which of these rows are not too far behind in the draft stage for what is left of their answers."""
    kv = state.kv[DRAFT]
    worth = state.requests.length[rows] - kv.held[rows] <= state.tuner.long_read
    for index in np.flatnonzero(~worth).tolist():
        row = rows[index : index + 1]
        worker = kv.workers.get(kv.home.item(row[0])) or state.view.serving[DRAFT][0]
        worth[index] = state.tuner.pays_to_read(row.item(), kv.estimate(worker, row, True)[1].item())
    return worth


def is_due(state: State, worker: WorkerState, rows: np.ndarray) -> bool:
    """Whether this draft would idle until these rows have been verified, and should not."""
    if not state.tuner.drafts_ahead or worker.stage != DRAFT or worker.computing or not len(rows):
        return False
    if worker.sibling and worker.sibling.computing and state.view.settings.draft_ahead != "on":
        return False
    requests = state.requests
    longest = requests.max_length[rows]
    verifying = longest > requests.length[rows]
    return bool((verifying & ~requests.went_ahead[rows] & (requests.limit[rows] - longest > 1)).all())


def step(state: State, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What each row holds, the tokens that it takes in, and its depth. All fit what a round reserves."""
    requests = state.requests
    longest = requests.max_length[rows]
    held = np.minimum(state.kv[DRAFT].written[rows], longest - 2)
    depth = np.minimum(requests.depth[rows], requests.limit[rows] - longest - 1)
    return held, longest - 1 - held, np.minimum(depth + 1, MAX_DEPTH)


def done(state: State, rows: np.ndarray, run: Run, proposals: Proposals) -> None:
    """The KV of what it proposed is not kept: taking those few tokens in again costs little."""
    confidence = np.split(proposals.confidence, proposals.tokens.counts.cumsum()[:-1])
    members = zip(run.held.tolist(), run.tokens.split(), proposals.tokens.split(), confidence)
    guesses = [
        Guess(held, [*fed.tolist(), int(tokens[0])], tokens[1:], sure[1:]) if len(tokens) > 1 else None
        for held, fed, tokens, sure in members
    ]
    state.requests.stop_ahead(rows, guesses)
    live = rows[state.requests.live[rows]]
    state.kv[DRAFT].hold(live)
    settle(state, live)


def settle(state: State, rows: np.ndarray) -> None:
    """Call it for live rows when either of their two batches has ended."""
    requests = state.requests
    rows = rows[requests.went_ahead[rows] & ~requests.running_ahead[rows] & ~requests.running[rows]]
    if right := requests.take_guesses(rows):
        rows = np.array([*right])
        runs = Ragged.of([guess.proposal for guess in right.values()])
        confidence = np.concatenate([NO_FLOATS, *(guess.confidence for guess in right.values())])
        known = len(confidence) == len(runs.values)
        state.skip_draft(rows)
        requests.propose(rows, Proposals(runs, confidence if known else NO_FLOATS), rows >= 0, drafted=True)
        state.tally.totals.drafts_saved += len(rows)
