"""Load balancing between *places*, where KV is kept between rounds.

A place is a worker's KV pool under `retain`, and a node's host store under `evict`.
"""

import math
from dataclasses import dataclass

import numpy as np

from nebulasd.ragged import BLOCK, blocks_for
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT
from nebulasd.scheduler.policies.algorithm1 import first
from nebulasd.scheduler.policies.tuning import TUNING
from nebulasd.scheduler.policies.view import View
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.workers import WorkerState

HEADROOM = 4 * BLOCK  # tokens of growth kept free for every request, so that preemption is rare
TOLERANCE = 1.25  # requests move only if one place's pressure is more than this many times another's


@dataclass
class Place:
    worker: WorkerState  # under `evict`, any one of the node's workers
    owner: int  # the worker's or node's id, as in the column that `owners` returns
    count: int  # requests
    room: int  # blocks neither used nor promised
    speed: float = 0.0  # typical batches a second, summed over the place's workers

    @property
    def vacancies(self) -> float:
        """How many more requests it has recurrent states for."""
        states = self.worker.spec.states
        return max(states.requests - self.count, 0) if states else math.inf

    def pressure(self, extra: int = 0) -> float:
        return (self.count + extra) / self.speed

    def holds(self, blocks: int) -> bool:
        """Whether a request of this many blocks fits. An empty place takes any request."""
        return (blocks <= self.room and self.vacancies > 0) or not self.count

    def take(self, blocks: int) -> int:
        self.count += 1
        self.room -= blocks
        return self.worker.id


def owners(view: View, stage: int) -> np.ndarray:
    """For each row, return the id of its place: a worker's under `retain`, and a node's under `evict`."""
    return view.kv[stage].home if view.settings.retains else view.kv[stage].node


def wanted(view: View, rows: np.ndarray) -> np.ndarray:
    """For each row, return the blocks to set aside: its present length and some room to grow."""
    return blocks_for(np.minimum(view.requests.length[rows] + HEADROOM, view.requests.limit[rows]))


def survey(view: View, stage: int) -> list[Place]:
    """Return the stage's places, each with its present load, free room and speed."""
    kv = view.kv[stage]
    retains = view.settings.retains
    rows = np.flatnonzero(view.requests.live & (owners(view, stage) != NONE))
    owner = owners(view, stage)[rows]
    where, have = (kv.resident_on, kv.block_count) if retains else (kv.host_node, kv.host_count)
    owed = np.maximum(wanted(view, rows) - have[rows] * (where[rows] == owner), 0)
    size = 1 + max([*view.pools[stage], *view.stores[stage]], default=0)
    counts = np.bincount(owner, minlength=size).tolist()
    promised = np.bincount(owner, owed, size).tolist()
    typical = view.tuner.point.rows[stage]
    places: dict[int, Place] = {}
    for worker in view.serving[stage]:
        key, blocks = (worker.id, worker.pool) if retains else (worker.node, view.stores[stage][worker.node])
        place = places.setdefault(key, Place(worker, key, counts[key], blocks.available - int(promised[key])))
        place.speed += 1 / worker.predict(BatchShape(typical, typical, 0))
    return list(places.values())


def even_out(view: View, stage: int, source: Place, destination: Place) -> np.ndarray:
    """Return the rows whose move from a busy place to an idle one pays, the cheapest first.

    A move pays if it takes less time than it saves over the request's remaining rounds:

      move_s < remaining rounds * round_s * max(relief, 0.05)
      relief = 1 - forward time at the destination's fair share of requests / forward time at the source
    """
    if source.pressure() <= TOLERANCE * destination.pressure(1):
        return np.empty(0, int)
    requests = view.requests
    point = view.tuner.point
    cost = source.worker.spec.cost
    fair = int((source.count + destination.count) * destination.speed / (source.speed + destination.speed))
    rows = np.flatnonzero(
        requests.live & (owners(view, stage) == source.owner) & (view.kv[stage].node != NONE)
    )
    # A batch of two takes about as long as a batch of one, so the gain is measured in time, not in requests.
    width = 1 if stage == DRAFT else point.depth + 1
    relief = 1 - cost.forward_s(width * fair) / cost.forward_s(width * source.count)
    remaining = np.minimum(requests.limit[rows] - requests.length[rows], TUNING.far_tokens) / (
        point.depth + 1
    )
    move_s = _move_s(view, rows, source.worker, destination.worker)
    pays = move_s < remaining * point.round_s * max(relief, 0.05)
    rows = rows[pays]
    rows = rows[first(move_s[pays], requests.order[rows], max(1, fair - destination.count))]
    has_room = np.cumsum(wanted(view, rows)) <= destination.room
    return rows[has_room & (np.arange(len(rows)) < destination.vacancies)]


def _move_s(view: View, rows: np.ndarray, source: WorkerState, destination: WorkerState) -> np.ndarray:
    """For each row, return the time to move its KV: fetch or ship what is stored, and recompute the rest."""
    kv = view.kv[source.stage]
    spec = destination.spec
    stored = view.resumable(source.stage, rows)
    # A prompt that is being prefilled will have been computed by the time that the row can move.
    num_computed = np.where(kv.pins[rows] > 0, view.requests.length[rows], kv.held[rows])
    recompute = np.maximum(num_computed - stored, 0) * spec.prefill_s
    if source.node == destination.node:
        snapshots = np.where(stored, spec.states.tokens, 0) if spec.states else 0
        return recompute + spec.cost.fetch_s(stored + snapshots)
    if spec.states:  # snapshots are not shipped
        return num_computed * spec.prefill_s
    return recompute + np.minimum(view.network.ship_s(spec.cost, stored), stored * spec.prefill_s)
