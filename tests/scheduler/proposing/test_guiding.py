"""What a worker is told of requests with a grammar."""

import numpy as np

from nebulasd.scheduler.messages import Ragged, Request, Verified
from nebulasd.scheduler.tables.matchers import MatcherSlots
from nebulasd.scheduler.tables.requests import RequestTable


def test_a_grammar_is_sent_once_and_slots_are_bounded_and_reused():
    requests, slots = RequestTable(100, False), MatcherSlots(2)
    for id, grammar in enumerate(["zero é", "one", "two", ""]):
        requests.submit(Request(id, [9, 9], 50, grammar=grammar))
    rows = requests.offer(4)
    requests.admit(rows, 4, 0.0)

    def tell(*ids):
        own = rows[list(ids)]
        told = slots.tell(requests, own, requests.length[own], 0 * own)
        new = Verified(Ragged.of([[10 + length] for length in requests.length[own]]))
        requests.commit(own, np.ones_like(own), new)
        tokens = [run.tolist() for run in told.tokens.split()]
        return [*zip(told.sequences.tolist(), told.slots.tolist(), told.grammars.texts(), told.known, tokens)]

    assert tell(3, 0, 1) == [(1, 0, "zero é", 0, []), (2, 1, "one", 0, [])]
    assert tell(0) + tell(0) == [(0, 0, "", 0, [12]), (0, 0, "", 1, [13])]
    assert tell(2) == [(0, 1, "two", 0, [])]
    assert tell(1) == [(0, 0, "one", 0, [12])]

    slots = MatcherSlots(2)
    tell(0)
    requests.forget(requests.by_id[0])
    assert tell(2) == [(0, 0, "two", 0, [12])]
