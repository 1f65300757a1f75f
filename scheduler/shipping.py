"""Migrating requests to the homes that the policy gives them.

Inside a node, a move only changes the home: the next PREPARE fetches the KV that is missing. Between nodes,
the row is not scheduled in that stage until its host KV has been shipped, or given up to be recomputed.
"""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import DRAFT, TARGET, Ship, Shipped
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.blocks import IntArray, segments
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.workers import WorkerState


@dataclass(frozen=True)
class Shipment:
    """One request's KV on its way to the host store of another node."""

    row: int
    worker: WorkerState  # the new home
    blocks: IntArray  # its block table in the destination's host store
    stored: int = 0  # the positions that `blocks` will hold on arrival
    bytes: int = 0


class Shipper:
    def __init__(self, state: State) -> None:
        self._state = state
        self._leaving: list[tuple[int, int, WorkerState]] = []  # a row, its request's id, its new worker
        self.shipments: dict[int, Shipment] = {}
        self._ids = count()

    @property
    def busy(self) -> bool:
        return bool(self.shipments)

    def rebalance(self) -> None:
        state = self._state
        for stage in (DRAFT, TARGET):
            rows, homes = state.policy.rebalance(state.view, stage)
            for id in dict.fromkeys(homes.tolist()):
                self._move(rows[homes == id], state.view.workers[id])
        if self._leaving:
            self._leaving = [move for move in self._leaving if not self._depart(*move)]

    def _move(self, rows: np.ndarray, worker: WorkerState) -> None:
        requests = self._state.requests
        kv = self._state.kv[worker.stage]
        near = kv.node[rows] == worker.node
        kv.assign(rows[near], worker)
        far = rows[~near]
        kv.assign(far, None)
        self._leaving += [(row, requests.id[row], worker) for row in far.tolist()]
        if worker.stage == DRAFT:
            self._state.skip_draft(far[requests.phase[far] == DRAFT])

    def _depart(self, row: int, id: int, worker: WorkerState) -> bool:
        """Ship a row's KV to `worker`'s node, unless there is no room or recomputing it is faster.

        Return False if a bank still pins the row, so that the move must be tried again.
        """
        state = self._state
        kv = state.kv[worker.stage]
        if not state.requests.live[row] or state.requests.id[row] != id or kv.node[row] != NONE:
            return True
        if kv.pins[row]:
            return False
        kv.drop_device(row)
        store = kv.stores[worker.node]
        blocks = store.find(kv.reusable_keys(row))
        start = len(blocks) * BLOCK
        stop = int(kv.stored[row])
        missing = int(kv.host_count[row]) - len(blocks)
        ship_s = state.view.network.ship_s(worker.spec.cost, stop - start)
        # KV is of no use to a recurrent model without a snapshot, and those stay on their node.
        pays = ship_s < (stop - start) * worker.spec.prefill_s and not worker.spec.states
        if not (pays and 0 < missing <= store.available):
            self._land(Shipment(row, worker, blocks, start))
            return True
        store.extend(blocks, missing)
        kv.pin(row)
        id = next(self._ids)
        size = (stop - start) * worker.spec.cost.token_bytes
        self.shipments[id] = Shipment(row=row, worker=worker, blocks=blocks, stored=stop, bytes=size)
        copies = segments([blocks], [kv.host_blocks[row]], np.array([start]), np.array([stop]))
        source = int(kv.host_node[row])
        ship = Ship(shipment=id, stage=worker.stage, source=source, destination=worker.node, segments=copies)
        state.actions.commands.append(ship)
        return True

    def shipped(self, event: Shipped) -> None:
        state = self._state
        shipment = self.shipments.pop(event.shipment)
        stage = shipment.worker.stage
        store = state.kv[stage].stores[shipment.worker.node]
        if event.ok:
            store.publish(shipment.blocks, state.requests.state[shipment.row].keys(shipment.stored // BLOCK))
            state.tally.stages[stage].shipped_bytes += shipment.bytes
        else:
            store.release(shipment.blocks)
            shipment = replace(shipment, blocks=shipment.blocks[:0], stored=0)
        live = state.requests.live[shipment.row]
        state.unpin(stage, np.array([shipment.row]))
        if live:
            self._land(shipment)
        else:
            store.release(shipment.blocks)

    def _land(self, shipment: Shipment) -> None:
        """Give the row its new host table and home, or evict it if that worker no longer serves."""
        worker = shipment.worker
        kv = self._state.kv[worker.stage]
        kv.set_host(shipment.row, worker.node, shipment.blocks, shipment.stored)
        if kv.workers.get(worker.id) is worker and worker.serving:
            kv.assign(shipment.row, worker)
        else:
            self._state.evacuate(worker.stage, np.array([shipment.row]))
            self._state.actions.wake = self._state.view.now  # it may be back in the queue
