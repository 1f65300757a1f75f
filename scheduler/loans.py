"""A draft's pool, lent to the target on its GPU while requests queue for KV and drafting would not pay.

The draft's pool is the same memory as the target's spare blocks, so only one of the two may be in use.
"""

import numpy as np

from nebulasd.scheduler.blocks import Blocks
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.placement import in_step, wanted
from nebulasd.scheduler.state import State
from nebulasd.scheduler.workers import Loan, Worker

RETURN_AT = 0.75  # of a target's own pool; well under all of it, so that a loan is not taken up again at once


def step_loans(state: State, now: float) -> None:
    """Call it after admission, when whatever still queues has found no room."""
    targets = [worker for worker in state.kv[TARGET].workers.values() if worker.spec.spare_blocks]
    for target in targets:
        before = target.loan
        target.loan = _advance(state, target)
        if target.loan is not before:
            state.policy.invalidate()
            state.work.wake = now


def _advance(state: State, target: Worker) -> Loan:
    spec = target.spec
    match target.loan:
        case Loan.NONE if state.queue and in_step(state) and _pays(state, target):
            return Loan.ASKED
        case Loan.ASKED if target.sibling is None or target.sibling.idle:
            if target.sibling:
                _vacate(state, target.sibling)
            target.pool.resize(spec.blocks + spec.spare_blocks)
            return Loan.HELD
        case Loan.HELD if not state.queue and _needed(state, target) <= RETURN_AT * spec.blocks:
            target.pool.resize(spec.blocks)
            return Loan.RETURNING
        case Loan.RETURNING if not target.pool.overdue:
            return Loan.NONE
    return target.loan


def _pays(state: State, target: Worker) -> bool:
    """Whether plain decoding of the requests that would then fit beats the present operating point."""
    growth = min(
        1 + target.spec.spare_blocks / target.spec.blocks, len(state.jobs) / max(state.table.count, 1)
    )
    return state.policy.plain_wins(state.serving(TARGET), growth)


def _needed(state: State, target: Worker) -> int:
    return int(wanted(state, np.flatnonzero(state.table.live & (state.kv[TARGET].home == target.id))).sum())


def _vacate(state: State, draft: Worker) -> None:
    state.vacate(draft)
    assert draft.stage == DRAFT and draft.pool.available == draft.pool.size
    draft.pool = Blocks(draft.pool.size)  # what it had cached will be overwritten
