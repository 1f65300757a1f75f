"""A draft's pool, lent to the target on its GPU while requests queue for KV and drafting would not pay.

The draft's pool is the same memory as the target's spare blocks, so only one of the two may be in use.
"""

import numpy as np

from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.policies.places import wanted
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.blocks import Blocks
from nebulasd.scheduler.tables.workers import Loan, WorkerState

RETURN_AT = 0.75  # of a target's own pool; well under all of it, so that a loan is not taken up again at once


def step_loans(state: State, now: float) -> None:
    """Call it after admission, when whatever still queues has found no room."""
    for target in state.kv[TARGET].workers.values():
        if target.spec.spare_blocks and (loan := _advance(state, target)) is not target.loan:
            target.loan = loan
            state.workers_changed()
            state.actions.wake = now


def _advance(state: State, target: WorkerState) -> Loan:
    spec = target.spec
    match target.loan:
        case Loan.NONE if state.requests.queue and state.view.all_colocated and _pays(state, target):
            return Loan.ASKED
        case Loan.ASKED if target.sibling is None or target.sibling.idle:
            if target.sibling:
                _vacate(state, target.sibling)
            target.pool.resize(spec.blocks + spec.spare_blocks)
            return Loan.LENT
        case Loan.LENT if not state.requests.queue and _needed(state, target) <= RETURN_AT * spec.blocks:
            target.pool.resize(spec.blocks)
            return Loan.RETURNING
        case Loan.RETURNING if not target.pool.overdue:
            return Loan.NONE
    return target.loan


def _pays(state: State, target: WorkerState) -> bool:
    """Whether plain decoding of the requests that would then fit beats the present operating point."""
    demand = len(state.requests.by_id) / max(state.requests.count, 1)
    growth = min(1 + target.spec.spare_blocks / target.spec.blocks, demand)
    return state.tuner.plain_wins(state.view.serving[TARGET], growth)


def _needed(state: State, target: WorkerState) -> int:
    rows = np.flatnonzero(state.requests.live & (state.kv[TARGET].home == target.id))
    return int(wanted(state.view, rows).sum())


def _vacate(state: State, draft: WorkerState) -> None:
    state.vacate(draft)
    assert draft.stage == DRAFT and draft.pool.available == draft.pool.size
    draft.pool = Blocks(draft.pool.size)  # what it had cached will be overwritten
