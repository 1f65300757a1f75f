"""Request slots, on the engine's side and on the worker's."""

import weakref
from types import SimpleNamespace

import numpy as np

from nebulasd.model.step.slots import RequestSlots
from nebulasd.scheduler.messages import Ragged, Request, Verified
from nebulasd.scheduler.proposing.guiding import grammar_updates
from nebulasd.scheduler.tables.commit import commit
from nebulasd.scheduler.tables.requests import RequestTable
from nebulasd.scheduler.tables.slots import SlotTable


def test_a_grammar_is_sent_once_and_slots_are_bounded_and_reused():
    requests, slots = RequestTable(100, False), SlotTable(2)
    for id, grammar in enumerate(["zero é", "one", "two", ""]):
        requests.submit(Request(id, [9, 9], 50, grammar=grammar))
    all_rows = requests.offer(4)
    requests.admit(all_rows, 4, 0.0)

    def tell(*ids):
        rows = all_rows[list(ids)]
        numbers = slots.assign(requests.id[rows], requests.guided[rows]).numbers
        told = grammar_updates(requests, slots, rows, requests.length[rows], 0 * rows)
        new = Verified(Ragged.of([[10 + length] for length in requests.length[rows]]))
        commit(requests, rows, np.ones_like(rows), new)
        tokens = [run.tolist() for run in told.tokens.split()]
        return [*zip(told.sequences, numbers[told.sequences], told.grammars.texts(), told.known, tokens)]

    assert tell(3, 0, 1) == [(1, 0, "zero é", 0, []), (2, 1, "one", 0, [])]
    assert tell(0) + tell(0) == [(0, 0, "", 0, [12]), (0, 0, "", 1, [13])]
    assert tell(2) == [(0, 1, "two", 0, [])]
    assert tell(1) == [(0, 0, "one", 0, [12])]
    assert tell(0, 2) == [(0, 0, "zero é", 0, [12, 13, 14]), (1, 1, "", 0, [12])]  # 2 keeps its slot


def test_a_worker_keeps_a_requests_state_until_the_engine_releases_its_slot():
    table, worker = SlotTable(2), RequestSlots()

    def run(*ids):
        ids = np.array(ids)
        return worker.open(SimpleNamespace(ids=ids, slots=table.assign(ids, ids >= 0)))

    first, second, dummy = map(weakref.ref, run(7, 8, -1))
    assert dummy() is None and run(8, 7)[1] is first()
    table.release(7)
    assert run(8)[0] is second() and first() is None
    run(9, 10)
    assert second() is None
