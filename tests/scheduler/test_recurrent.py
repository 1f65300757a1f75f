"""Snapshots of recurrent states, as scripts."""

from dataclasses import replace

import numpy as np
import pytest

from nebulasd.scheduler import messages as m
from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.messages import TARGET, Request
from nebulasd.scheduler.policies.places import _move_s
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.tables.workers import StateSlots
from tests.scheduler.test_scripts import Script
from tests.scheduler.world import spec

PROMPT = list(range(1, 41))
STATES = StateSlots(requests=2, slot_blocks=6, snapshot_blocks=5)


class Recurrent(Script):
    def __init__(self, targets=1):
        self.scheduler = Scheduler(Settings(depth=0), 512, recurrent_stages=[TARGET])
        for id in range(targets):
            self.join(id)
        self.now, self.commands, self.updates = 0.0, [], []

    def join(self, id):
        self.scheduler.join(replace(spec(id, TARGET, pair=id), states=STATES))

    def prefill(self, request, export=True):
        self.submit(request)
        run = self.start(0)
        self.finish(run, [7], export=export)
        return run


def test_a_snapshot_serves_only_its_own_tenant():
    s = Recurrent()
    assert s.prefill(Request(0, PROMPT, 1, tenant=b"a")).recurrence.snapshots[1::3].tolist() == [32]
    assert s.prefill(Request(1, PROMPT, 1, tenant=b"b")).held.tolist() == [0]
    assert s.prefill(Request(2, PROMPT, 1, tenant=b"a")).held.tolist() == [32]


@pytest.mark.parametrize(("lands", "resumed"), [(True, 32), (False, 0)])
def test_a_snapshot_counts_only_once_it_has_landed(lands, resumed):
    s = Recurrent()
    s.prefill(Request(0, PROMPT, 1))  # this puts the KV in the host store
    store = s.scheduler.state.kv[TARGET].stores[0]
    store.discard([key for key in store._block_of if len(key) > 16])
    s.prefill(Request(1, PROMPT, 1), export=lands)
    s.scheduler.lose(0, s.now)
    s.join(0)
    s.commands.clear()
    assert s.prefill(Request(2, PROMPT, 1)).held.tolist() == [resumed]


def test_a_worker_admits_only_as_many_requests_as_it_has_states_for():
    s = Recurrent()
    s.submit(*(Request(id, [id + 1], 9) for id in range(3)))
    assert s.take(m.Run, 0).ids.tolist() == [0, 1] and s.scheduler.stats().queued == 1


def test_a_move_is_priced_with_its_snapshot_and_with_the_tokens_after_that():
    s = Recurrent(targets=2)
    s.prefill(Request(0, PROMPT, 9))
    view = s.scheduler.state.view
    source, destination = view.workers[0], view.workers[1]
    expected = destination.spec.cost.fetch_s(32 + STATES.tokens) + (41 - 32) * destination.spec.prefill_s
    assert _move_s(view, np.flatnonzero(view.requests.live), source, destination) == pytest.approx([expected])
