"""Drafting while the target verifies.

A draft batch that runs ahead takes in the proposal under verification, guesses the target's own token, and
proposes from there. Its members keep waiting for their draft. Once both batches have ended, those whose
committed tokens are just what was guessed take the proposal and skip it.
"""

import numpy as np

from nebulasd.scheduler.messages import DRAFT, DRAFTED, MAX_DEPTH, NO_FLOATS, Proposals, Ragged, Run
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.request_state import Guess
from nebulasd.scheduler.tables.requests import Offer


def step(state: State, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What each row holds, the tokens that it takes in, and its depth. All fit what a round reserves."""
    requests = state.requests
    longest = requests.max_length[rows]
    num_computed = np.minimum(state.kv[DRAFT].written[rows], longest - 2)
    depth = np.minimum(requests.asked[rows], requests.limit[rows] - longest - 1)
    return num_computed, longest - 1 - num_computed, np.minimum(depth + 1, MAX_DEPTH)


def done(state: State, rows: np.ndarray, run: Run, proposals: Proposals) -> None:
    """The KV of what it proposed is not kept: taking those few tokens in again costs little."""
    cuts = proposals.tokens.counts.cumsum()[:-1]
    forced = np.zeros(len(proposals.tokens.values), bool)
    forced[proposals.forced] = True
    parts = proposals.tokens.split(), np.split(proposals.confidence, cuts), np.split(forced, cuts)
    guesses = [
        Guess(
            start=num_computed,
            premise=[*fed.tolist(), int(own[0])],
            proposal=own[1:],
            confidence=sure[1:],
            forced=marks[1:],
        )
        if len(own) > 1
        else None
        for num_computed, fed, own, sure, marks in zip(run.held.tolist(), run.tokens.split(), *parts)
    ]
    state.requests.stop_ahead(rows, guesses)


def judge(state: State, rows: np.ndarray) -> Offer | None:
    """The guesses that were right. Call it for live rows when either of their two batches has ended."""
    requests = state.requests
    rows = rows[requests.went_ahead[rows] & ~requests.running_ahead[rows] & ~requests.running[rows]]
    if not (right := requests.take_guesses(rows)):
        return None
    runs = Ragged.of([guess.proposal for guess in right.values()])
    confidence = np.concatenate([NO_FLOATS, *(guess.confidence for guess in right.values())])
    marks = np.concatenate([guess.forced for guess in right.values()])
    proposals = Proposals(
        tokens=runs,
        confidence=confidence if len(confidence) == len(runs.values) else NO_FLOATS,
        forced=marks.nonzero()[0].astype(np.int32),
    )
    state.tally.totals.drafts_saved += len(right)
    return Offer(np.array([*right]), proposals, np.ones(len(right), bool), DRAFTED)
