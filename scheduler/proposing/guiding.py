"""Requests with a grammar: what a worker is told of them, and what a target's answer says of them."""

from collections.abc import Iterator

import numpy as np

from nebulasd.scheduler.messages import FORCED, NO_GUIDED, TARGET, Guided, Proposals, Ragged, Run, Verified
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.requests import Offer, RequestTable
from nebulasd.scheduler.tables.slots import SlotTable
from nebulasd.scheduler.tables.workers import WorkerState


def tell(state: State, worker: WorkerState, rows: np.ndarray, firsts: np.ndarray) -> Guided:
    """A target looks for forced tokens unless a draft is likely to, which keeps no verification waiting."""
    requests = state.requests
    asked = requests.may_propose(rows) & ~requests.uses_draft[rows] & (worker.stage == TARGET)
    most = max(state.tuner.point.depth, state.tuner.lookup_prices.depth)
    return grammar_updates(requests, worker.slots, rows, firsts, most * asked)


def grammar_updates(
    requests: RequestTable, slots: SlotTable, rows: np.ndarray, firsts: np.ndarray, forced: np.ndarray
) -> Guided:
    """What a worker's matchers lack. A grammar is sent once for each slot, and then only new tokens are.

    `firsts` is the position of the first token that each sequence samples, or 0 for a prefill chunk.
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
    """The members whose grammars cannot go on, and why."""
    for sequence, cause in zip(run.guided.sequences.tolist(), verified.faults.texts()):
        if cause:
            yield sequence, f"the grammar failed in the middle of the output: {cause}"


def offer_forced(requests: RequestTable, rows: np.ndarray, forced: Ragged, room: np.ndarray) -> Offer:
    """Forced tokens are sure to stand, so they replace any proposal that does not begin with them.

    Those that wait for a draft are left to it.
    """
    runs = [run[:most].tolist() for run, most in zip(forced.split(), room.tolist())]
    wanted = requests.live[rows] & ~requests.for_draft(rows)
    for i in wanted.nonzero()[0].tolist():
        length = requests.length[rows[i]]
        wanted[i] = requests.state[rows[i]].tokens[length : length + len(runs[i])].tolist() != runs[i]
    tokens = Ragged.of(runs)
    return Offer(rows, Proposals(tokens, np.ones(len(tokens.values), np.float32)), wanted, FORCED)
