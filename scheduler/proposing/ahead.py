"""Drafting ahead: a draft proposes for the next round while the target still verifies this one.

The draft runs the proposal under verification, guesses the bonus token, and proposes from there. Its requests
keep waiting for an ordinary draft batch. Once both batches have ended, a request whose committed tokens match
the guess takes the new proposal, and skips that draft batch.
"""

import numpy as np

from nebulasd.scheduler import trees
from nebulasd.scheduler.messages import DRAFT, DRAFTED, MAX_DEPTH, NO_FLOATS, Proposals, Ragged, Run
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.offers import Offer
from nebulasd.scheduler.tables.request_state import Guess


def step(state: State, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row, return (computed tokens, new tokens to run, depth), all within what a round reserves.

    The depth includes the guess at the bonus token.
    """
    requests = state.requests
    longest = requests.max_length[rows]
    num_computed = np.minimum(state.kv[DRAFT].written[rows], longest - 2)
    depth = np.minimum(requests.asked[rows], requests.limit[rows] - longest - 1)
    return num_computed, longest - 1 - num_computed, np.minimum(depth + 1, MAX_DEPTH)


def done(state: State, rows: np.ndarray, run: Run, proposals: Proposals) -> None:
    """Store each row's guess. The proposed tokens' KV is not kept, since recomputing it costs little."""
    proposals = trees.trunks(proposals)  # a guess is a chain
    cuts = proposals.tokens.counts.cumsum()[:-1]
    forced = np.zeros(len(proposals.tokens.values), bool)
    forced[proposals.forced] = True
    parts = proposals.tokens.split(), np.split(proposals.confidence, cuts), np.split(forced, cuts)
    guesses = [
        Guess(
            start=num_computed,
            premise=[*fed.tolist(), int(drafted[0])],
            proposal=drafted[1:],
            confidence=confidence[1:],
            forced=marks[1:],
        )
        if len(drafted) > 1
        else None
        for num_computed, fed, drafted, confidence, marks in zip(
            run.held.tolist(), run.tokens.split(), *parts
        )
    ]
    state.requests.stop_ahead(rows, guesses)


def judge(state: State, rows: np.ndarray) -> Offer | None:
    """Offer the guesses that were right. Call it for live rows when either of their two batches has ended."""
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
