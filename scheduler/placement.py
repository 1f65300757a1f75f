"""Admission, and each request's home in a stage."""

import heapq
from dataclasses import dataclass

import numpy as np

from nebulasd.scheduler.blocks import blocks_for
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import BLOCK, DRAFT, TARGET
from nebulasd.scheduler.state import State
from nebulasd.scheduler.table import NONE
from nebulasd.scheduler.workers import Worker

HEADROOM = 4 * BLOCK  # tokens of growth kept free for every request, so that preemption is rare


@dataclass
class Place:
    """Where KV rests between rounds: a worker's pool under `retain`, a node's store under `evict`."""

    worker: Worker  # under `evict`, any one of the node's
    owner: int  # its value in the column that `owners` returns
    speed: float
    count: int
    room: int  # blocks neither used nor promised

    def pressure(self, extra: int = 0) -> float:
        return (self.count + extra) / self.speed

    def holds(self, blocks: int) -> bool:
        return blocks <= self.room or not self.count


def owners(state: State, stage: int) -> np.ndarray:
    return state.kv[stage].home if state.retain else state.kv[stage].node


def wanted(state: State, rows: np.ndarray) -> np.ndarray:
    return blocks_for(np.minimum(state.table.length[rows] + HEADROOM, state.table.limit[rows]))


def survey(state: State, stage: int) -> list[Place]:
    kv, owner = state.kv[stage], owners(state, stage)
    rows = np.flatnonzero(state.table.live & (owner != NONE))
    where, count = (kv.site, kv.block_count) if state.retain else (kv.host_node, kv.host_count)
    owed = np.maximum(wanted(state, rows) - count[rows] * (where[rows] == owner[rows]), 0)
    size = 1 + max([*kv.workers, *kv.stores], default=0)
    counts, promised = np.bincount(owner[rows], minlength=size), np.bincount(owner[rows], owed, size)
    places: dict[int, Place] = {}
    typical = state.policy.point.rows[stage]
    for worker in state.serving(stage):
        key, blocks = (worker.id, worker.pool) if state.retain else (worker.node, kv.stores[worker.node])
        room = blocks.available - int(promised[key])
        place = places.setdefault(key, Place(worker, key, 0.0, int(counts[key]), room))
        place.speed += 1 / worker.predict(BatchShape(typical, typical, 0))
    return list(places.values())


def settle_in(state: State, stage: int, row: int, place: Place, blocks: int) -> None:
    state.kv[stage].node[row] = place.worker.node
    owners(state, stage)[row] = place.owner
    place.count += 1
    place.room -= blocks


def admit(state: State, now: float) -> None:
    """Admit jobs in order of arrival, for as long as a target has room for the next one."""
    if not state.queue:
        return
    places = survey(state, TARGET)
    cohorts = state.settings.cohorts if state.settings.topology == "paired" else 1
    if not state.pooled:
        size = {place.owner: cohorts * cohort_size(state, place.worker) for place in places}
    while state.queue:
        job = state.queue[0][1]
        if state.jobs.get(job.request.id) is job:
            blocks = -(-min(len(job.tokens) + HEADROOM, job.limit) // BLOCK)
            roomy = [p for p in places if p.holds(blocks) and (state.pooled or p.count < size[p.owner])]
            if not roomy:
                return
            place = min(roomy, key=lambda p: p.pressure(1))
            row = state.admit(job, now)
            if not state.pooled:
                members = state.table.cohort[state.table.live & (state.kv[TARGET].home == place.owner)]
                state.table.cohort[row] = np.bincount(members, minlength=cohorts).argmin()
            settle_in(state, TARGET, row, place, blocks)
        heapq.heappop(state.queue)


def partner(state: State, target: Worker) -> Worker | None:
    return next((draft for draft in state.serving(DRAFT) if draft.spec.pair == target.spec.pair), None)


def cohort_size(state: State, target: Worker) -> int:
    """A pair drafts its cohort at once. Co-located workers also verify it at once."""
    draft = partner(state, target) or target
    if state.settings.topology == "paired":
        return draft.spec.max_rows
    return min(draft.spec.max_rows, target.spec.max_rows)


def in_step(state: State) -> bool:
    """Whether each draft shares a device with a target. It then takes that target's requests."""
    return state.retain and all(worker.sibling for kv in state.kv for worker in kv.workers.values())


def place_drafts(state: State, target: Worker, rows: np.ndarray) -> np.ndarray:
    """Find room in the draft stage for rows that have none. Returns which rows can be drafted now.

    Where the pools are of one size a target's partner comes first: a batch then waits for one draft.
    """
    kv = state.kv[DRAFT]
    new = (kv.node[rows] == NONE) & (kv.host_node[rows] == NONE) & (kv.pins[rows] == 0)
    if target.sibling and in_step(state):
        new |= (kv.node[rows] == target.node) & (kv.home[rows] != target.sibling.id)
    if np.count_nonzero(new):
        mate = partner(state, target)
        places = [place for place in survey(state, DRAFT) if state.pooled or place.worker is mate]
        matched = state.retain and len(places) == len(state.kv[TARGET].workers)
        for row, blocks in zip(rows[new].tolist(), wanted(state, rows[new]).tolist()):
            roomy = [p for p in places if p.holds(blocks) and (kv.node[row] == NONE or p.worker is mate)]
            if roomy:
                best = min(roomy, key=lambda p: (not (matched and p.worker is mate), p.pressure(1)))
                settle_in(state, DRAFT, row, best, blocks)
    return kv.node[rows] != NONE
