"""Structured output: keeping workers' grammar matchers up to date, and proposing jump-forward tokens."""

from collections.abc import Iterator

import numpy as np

from nebulasd.scheduler.messages import FORCED, NO_GUIDED, TARGET, Guided, Proposals, Ragged, Run, Verified
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.offers import Offer
from nebulasd.scheduler.tables.requests import RequestTable
from nebulasd.scheduler.tables.slots import SlotTable
from nebulasd.scheduler.tables.workers import WorkerState


def tell(state: State, worker: WorkerState, rows: np.ndarray, firsts: np.ndarray) -> Guided:
    """Return the `Guided` part of a batch's RUN.

    A target is asked for forced tokens only where no draft is likely to find them, since a draft does so
    without holding up a verification.
    """
    requests = state.requests
    asked = requests.may_propose(rows) & ~requests.uses_draft[rows] & (worker.stage == TARGET)
    most = max(state.tuner.point.depth, state.tuner.lookup_prices.depth)
    return grammar_updates(requests, worker.slots, rows, firsts, most * asked)


def grammar_updates(
    requests: RequestTable, slots: SlotTable, rows: np.ndarray, firsts: np.ndarray, forced: np.ndarray
) -> Guided:
    """Return what a worker's matchers lack. A grammar is sent once for each slot, and then only new tokens.

    `firsts` is the position of the first token that each sequence samples, or 0 for a prefill chunk. `forced`
    is the most forced tokens to ask for.
    """
    sequences = np.logical_and(requests.guided[rows], firsts).nonzero()[0]
    if not len(sequences):
        return NO_GUIDED
    grammars, known, tokens = [], [], []
    for row, first in zip(rows[sequences].tolist(), firsts[sequences].tolist()):
        state = requests.state[row]
        slot = slots.by_id[state.id]
        prompt_len = len(state.request.prompt)
        grammars.append(state.request.grammar if slot.grammar_tokens == NONE else "")
        known.append(max(slot.grammar_tokens, 0))
        tokens.append(state.tokens[prompt_len + known[-1] : first])
        slot.grammar_tokens = requests.length.item(row) - prompt_len
    return Guided(
        sequences=sequences.astype(np.int32),
        grammars=Ragged.of_texts(grammars),
        known=np.array(known, np.int32),
        tokens=Ragged.of(tokens),
        forced=forced[sequences].astype(np.int32),
    )


def faults(run: Run, verified: Verified) -> Iterator[tuple[int, str]]:
    """Yield (index in the batch, error message) for each sequence whose grammar cannot go on."""
    for sequence, cause in zip(run.guided.sequences.tolist(), verified.faults.texts()):
        if cause:
            yield sequence, f"the grammar failed in the middle of the output: {cause}"


def offer_forced(requests: RequestTable, rows: np.ndarray, forced: Ragged, room: np.ndarray) -> Offer:
    """Offer the tokens that grammars force, up to `room` for each row (jump-forward).

    They are sure to be accepted, so they replace any proposal that does not begin with them. Requests that
    wait for a draft are left to the draft.
    """
    runs = [run[:most].tolist() for run, most in zip(forced.split(), room.tolist())]
    wanted = requests.live[rows] & ~requests.for_draft(rows)
    for i in wanted.nonzero()[0].tolist():
        length = requests.length[rows[i]]
        wanted[i] = requests.state[rows[i]].tokens[length : length + len(runs[i])].tolist() != runs[i]
    tokens = Ragged.of(runs)
    return Offer(rows, Proposals(tokens, np.ones(len(tokens.values), np.float32)), wanted, FORCED)
