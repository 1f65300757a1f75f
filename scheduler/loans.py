"""Lending a draft's KV pool to the target on its GPU, while requests queue for KV and drafting would not pay.

The draft's KV pool is the same memory as the target's spare blocks, so only one of the two may be in use.
"""

import numpy as np

from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.policies.places import wanted
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.blocks import Blocks
from nebulasd.scheduler.tables.workers import Loan, WorkerState

# A loan is returned once the target needs at most this share of its own blocks. The share is well under 1, so
# that the loan is not taken up again at once.
RETURN_AT = 0.75


def step_loans(state: State, now: float) -> None:
    """Advance each target's loan. Call it after admission, when whatever still queues has found no room."""
    for target in state.kv[TARGET].workers.values():
        if target.spec.spare_blocks and (loan := _advance(state, target)) is not target.loan:
            target.loan = loan
            state.workers_changed()
            state.actions.wake = now


def _advance(state: State, target: WorkerState) -> Loan:
    """Take the next step of a target's loan if it is due, and return the loan's state."""
    spec = target.spec
    match target.loan:
        case Loan.NONE if state.requests.queue and state.view.all_colocated and _loan_pays(state, target):
            return Loan.ASKED
        case Loan.ASKED if target.sibling is None or target.sibling.idle:
            if target.sibling:
                _empty_pool(state, target.sibling)
            target.pool.resize(spec.blocks + spec.spare_blocks)
            return Loan.LENT
        case Loan.LENT if (
            not state.requests.queue and _blocks_needed(state, target) <= RETURN_AT * spec.blocks
        ):
            target.pool.resize(spec.blocks)
            return Loan.RETURNING
        case Loan.RETURNING if not target.pool.overdue:
            return Loan.NONE
    return target.loan


def _loan_pays(state: State, target: WorkerState) -> bool:
    """Whether plain decoding of the requests that would fit with the loan beats the operating point."""
    demand = len(state.requests.by_id) / max(state.requests.count, 1)
    growth = min(1 + target.spec.spare_blocks / target.spec.blocks, demand)
    return state.tuner.plain_wins(state.view.serving[TARGET], growth)


def _blocks_needed(state: State, target: WorkerState) -> int:
    rows = np.flatnonzero(state.requests.live & (state.kv[TARGET].home == target.id))
    return int(wanted(state.view, rows).sum())


def _empty_pool(state: State, draft: WorkerState) -> None:
    state.vacate(draft)
    assert draft.stage == DRAFT and draft.pool.available == draft.pool.size
    draft.pool = Blocks(draft.pool.size)  # what it had cached will be overwritten
