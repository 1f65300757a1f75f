"""Evening out homes, inside a node and between nodes."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from nebulasd.scheduler.blocks import IntArray, segments
from nebulasd.scheduler.messages import BLOCK, DRAFT, Ship, Shipped
from nebulasd.scheduler.placement import Place, in_step, owners, survey, wanted
from nebulasd.scheduler.reconstruct import first
from nebulasd.scheduler.state import State
from nebulasd.scheduler.table import NONE
from nebulasd.scheduler.workers import Worker

TOLERANCE = 1.25  # between the busiest place and the idlest


@dataclass(frozen=True)
class Network:
    latency_s: float = 2e-3
    bytes_per_s: float = 1e9


@dataclass(frozen=True)
class Shipment:
    stage: int
    row: int
    worker: Worker
    blocks: IntArray
    stored: int
    bytes: int = 0


class Balancer:
    """Inside a node a new home is all that a move takes: its next PREPARE fetches what is missing.

    Between nodes the row sits out the stage until its host copy has been shipped, or given up.
    """

    def __init__(self, state: State, network: Network) -> None:
        self._state, self._network = state, network
        self._due = 0.0
        self._leaving: list[tuple[int, int, int, Worker]] = []  # stage, row, its job's order, new worker
        self._shipments: dict[int, Shipment] = {}
        self._ids = count()

    def step(self, now: float) -> None:
        state = self._state
        if state.pooled and now >= self._due:
            self._due = now + 2 * state.policy.point.round_s
            for stage, kv in enumerate(state.kv):
                if len(kv.workers if state.retain else kv.stores) > 1 and not (
                    stage == DRAFT and in_step(state)
                ):
                    places = sorted(survey(state, stage), key=Place.pressure)
                    for idlest, busiest in zip(places[: len(places) // 2], reversed(places)):
                        self._even_out(stage, busiest, idlest)
        self._leaving = [move for move in self._leaving if not self._depart(*move)]

    def _even_out(self, stage: int, source: Place, destination: Place) -> None:
        if source.pressure() <= TOLERANCE * destination.pressure(1):
            return
        state, kv, table = self._state, self._state.kv[stage], self._state.table
        fair = (source.count + destination.count) * destination.speed / (source.speed + destination.speed)
        rows = np.flatnonzero(table.live & (owners(state, stage) == source.owner) & (kv.node != NONE))
        # Two requests leave a batch about as long as one, so the gain counts only what a move relieves.
        cost, point = source.worker.spec.cost, state.policy.point
        width = 1 if stage == DRAFT else point.depth + 1
        relief = 1 - cost.forward_s(width * int(fair)) / cost.forward_s(width * source.count)
        remaining = np.minimum(table.limit[rows] - table.length[rows], 256) / (point.depth + 1)
        price = self._price(stage, rows, source.worker, destination.worker)
        pays = price < remaining * point.round_s * max(relief, 0.05)
        rows, price = rows[pays], price[pays]
        rows = rows[first(price, table.order[rows], max(1, int(fair) - destination.count))]
        rows = rows[np.cumsum(wanted(state, rows)) <= destination.room]
        if source.worker.node == destination.worker.node:
            kv.home[rows] = destination.owner
        else:
            kv.home[rows] = kv.node[rows] = NONE
            self._leaving += [(stage, row, table.order[row], destination.worker) for row in rows.tolist()]
            if stage == DRAFT:
                state.decode_plainly(rows[table.waiting[rows] == DRAFT])

    def _price(self, stage: int, rows: np.ndarray, source: Worker, destination: Worker) -> np.ndarray:
        kv, cost = self._state.kv[stage], destination.spec.cost
        stored = kv.stored[rows]
        # A prompt that is being prefilled will be held by the time that the row can move.
        held = np.where(kv.pins[rows] > 0, self._state.table.length[rows], kv.held[rows])
        recompute = np.maximum(held - stored, 0) * _recompute_s(destination)
        if source.node == destination.node:
            return recompute + cost.fetch_s(stored)
        return recompute + np.minimum(self._ship_s(destination, stored), stored * _recompute_s(destination))

    def _ship_s(self, worker: Worker, tokens: np.ndarray) -> np.ndarray:
        cost, network = worker.spec.cost, self._network
        return network.latency_s + tokens * (cost.token_bytes / network.bytes_per_s) + cost.fetch_s(tokens)

    def _depart(self, stage: int, row: int, order: int, worker: Worker) -> bool:
        state, kv = self._state, self._state.kv[stage]
        if not state.table.live[row] or state.table.order[row] != order or kv.node[row] != NONE:
            return True
        if kv.pins[row]:
            return False
        kv.drop_device(row)
        store = kv.stores[worker.node]
        blocks = store.find(kv.reusable_keys(row))
        start, stop = np.array([len(blocks) * BLOCK]), kv.stored[[row]]
        missing, tokens = int(kv.host_count[row]) - len(blocks), stop - start
        cheaper = self._ship_s(worker, tokens) < tokens * _recompute_s(worker)
        if not 0 < missing <= store.available or not cheaper[0]:
            self._land(Shipment(stage, row, worker, blocks, int(start[0])))
            return True
        blocks.extend(store.take(missing))
        kv.pins[row] += 1
        shipment = next(self._ids)
        size = int(tokens[0]) * worker.spec.cost.token_bytes
        self._shipments[shipment] = Shipment(stage, row, worker, blocks, int(stop[0]), size)
        copies = segments([blocks], [kv.host_blocks[row]], start, stop)
        state.work.commands.append(Ship(shipment, stage, int(kv.host_node[row]), worker.node, copies))
        return True

    def shipped(self, event: Shipped) -> None:
        shipment = self._shipments.pop(event.shipment)
        state, row, blocks = self._state, shipment.row, shipment.blocks
        store = state.kv[shipment.stage].stores[shipment.worker.node]
        if event.ok:
            store.publish(blocks, state.table.job[row].keys(shipment.stored))
            state.stage_stats(shipment.stage).shipped_bytes += shipment.bytes
        else:
            store.release(blocks)
            shipment = Shipment(shipment.stage, row, shipment.worker, blocks[:0], 0)
        live = state.table.live[row]
        state.unpin(shipment.stage, np.array([row]))
        if live:
            self._land(shipment)
        else:
            store.release(shipment.blocks)

    def _land(self, shipment: Shipment) -> None:
        state, row, worker = self._state, shipment.row, shipment.worker
        kv = state.kv[shipment.stage]
        kv.set_host(row, worker.node, shipment.blocks, shipment.stored)
        if kv.workers.get(worker.id) is not worker or not worker.serving:
            state.evacuate(shipment.stage, np.array([row]))
            return
        kv.node[row] = worker.node
        if state.retain:
            kv.home[row] = worker.id


def _recompute_s(worker: Worker) -> float:
    """Per token, in a full forward."""
    return worker.spec.cost.forward_s(worker.spec.max_tokens) / worker.spec.max_tokens
