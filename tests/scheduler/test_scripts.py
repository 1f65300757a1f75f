"""Races and edge cases, each as a script that says when the slow event completes."""

import pickle

import numpy as np
import pytest

from nebulasd.scheduler import messages as m
from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.messages import DRAFT, TARGET, Request
from nebulasd.scheduler.policies.places import survey
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.tables.blocks import Blocks
from tests.scheduler.world import COST, spec

D, T = 0, 1  # worker ids


class Script:
    def __init__(self, rows=8, lookup=None, **settings):
        self.scheduler = Scheduler(
            Settings(**dict(depth=4) | settings), 512, lookup=lookup and (lambda: lookup)
        )
        self.scheduler.join(spec(D, DRAFT, rows=rows))
        self.scheduler.join(spec(T, TARGET, rows=rows))
        self.now, self.commands, self.updates = 0.0, [], []

    def step(self, *events):
        """Late enough that nothing is still waiting to freeze."""
        for event in events:
            self.scheduler.handle(event)
        for _ in range(2):
            work = self.scheduler.plan(self.now)
            self.commands += work.commands
            self.updates += [update for updates in work.updates for update in updates]
            self.now += 1

    def submit(self, *requests):
        for request in requests:
            self.scheduler.submit(request)
        self.step()

    def take(self, kind, worker):
        found = next((c for c in self.commands if isinstance(c, kind) and c.worker == worker), None)
        self.commands = [c for c in self.commands if c is not found]
        return found

    def start(self, worker):
        if prepare := self.take(m.Prepare, worker):
            self.step(m.Fetched(prepare.batch, self.now, self.now))
        run = self.take(m.Run, worker)
        self.step(m.Started(run.batch, self.now))
        return run

    def finish(self, run, *results, export=True):
        counts = np.array([-1 if result is None else len(result) for result in results], np.int32)
        tokens = m.Ragged(counts, np.array([token for result in results for token in result or ()], np.int32))
        answer = dict(
            verified=m.Verified(tokens, run.layout.anchors + counts),
            proposals=m.Proposals(tokens, kept=np.maximum(counts - 1, 0)),
        )
        self.step(m.Done(batch=run.batch, began=self.now, at=self.now, **answer))
        if export and (copy := self.take(m.Export, run.worker)):
            self.step(m.Exported(copy.batch, self.now, self.now))

    def run(self, worker, *results):
        run = self.start(worker)
        self.finish(run, *results)
        return run

    def used(self):
        stats = self.scheduler.stats()
        pools = [worker.pool.size - worker.pool.available for worker in self.scheduler.workers.values()]
        return sum(pools) + stats.draft.host_blocks_used + stats.target.host_blocks_used


def request(id=0, length=20, max_tokens=100, stop=()):
    return Request(id, list(range(100 * id, 100 * id + length)), max_tokens, frozenset(stop))


def test_eq_1_stages_alternate_and_each_runs_only_what_it_lacks():
    s = Script()
    s.submit(request())
    assert s.take(m.Run, D) is None
    s.run(T, [50])
    assert s.run(D, [51, 52, 53, 54]).tokens.values.tolist() == [*range(20), 50]
    assert s.run(T, [51, 52, 60]).tokens.values.tolist() == [50, 51, 52, 53, 54]
    assert s.run(D, [61, 62, 63, 64]).tokens.values.tolist() == [60]
    s.run(T, [61, 62, 63, 64, 65])
    assert s.run(D, [1, 2, 3, 4]).tokens.values.tolist() == [64, 65]  # it never ran its own last proposal


def test_eq_f3_kv_is_fetched_under_the_draft_and_run_waits_for_the_proposal():
    s = Script(kv="evict")
    s.submit(request())
    s.run(T, [50])
    draft = s.start(D)
    assert s.take(m.Prepare, T).segments[2::3].tolist() == [16, 4] and s.take(m.Run, T) is None
    s.finish(draft, [51, 52, 53, 54])
    assert s.take(m.Run, T).held.tolist() == [20]


def test_only_the_committed_suffix_is_written_back():
    s = Script(kv="evict")
    s.submit(request(length=30))
    s.run(T, [50])
    s.run(D, [51, 52, 53, 54])
    s.finish(s.start(T), [51, 52, 60], export=False)
    assert [(host % 16, count) for _, host, count in s.take(m.Export, T).segments.reshape(-1, 3)] == [
        (14, 2),
        (0, 1),
    ]


def test_retained_suffixes_are_written_back_together_once_one_is_a_block_long():
    s = Script(depth=0)
    s.submit(request(0, length=20), request(1, length=7))
    written = []
    for _ in range(33):
        s.run(T, [50], [50])
        written.append(s.scheduler.stats().target.written_bytes // COST.token_bytes)
    assert written == [27] * 16 + [27 + 32] * 16 + [27 + 64]


def test_at_depth_0_the_next_batch_does_not_wait_for_writeback():
    s = Script(depth=0, kv="evict")
    s.submit(request())
    s.finish(s.start(T), [50], export=False)
    assert s.take(m.Prepare, T) is None and s.take(m.Run, T).tokens.values.tolist() == [50]


@pytest.mark.parametrize("position", range(5))
def test_a_stop_token_cuts_an_accepted_run(position):
    s = Script()
    s.submit(request(stop=[51 + position]))
    s.run(T, [50])
    s.run(D, [51, 52, 53, 54])
    s.run(T, [51, 52, 53, 54, 55])
    last = s.updates[-1]
    assert (last.tokens, last.finish) == (list(range(51, 52 + position)), "stop")
    assert last.accepted == last.drafted == min(position + 1, 4)
    assert s.take(m.Run, D) is None and s.used() == 0  # the prepared draft batch is freed unrun


def test_a_rejected_stop_token_stops_nothing():
    s = Script()
    s.submit(request(stop=[52]))
    s.run(T, [50])
    s.run(D, [51, 52, 53, 54])
    s.run(T, [51, 60])
    assert s.updates[-1].finish is None


@pytest.mark.parametrize(("max_tokens", "depth"), [(1, None), (2, None), (3, 1), (5, 3), (6, 4), (7, 4)])
def test_the_proposal_shrinks_to_the_limit(max_tokens, depth):
    s = Script()
    s.submit(request(max_tokens=max_tokens))
    s.run(T, [50])
    run = s.take(m.Run, D)
    assert (run and int(run.depth[0])) == depth


def test_cancelling_frees_blocks_only_after_the_copies_in_flight():
    s = Script(kv="evict")
    s.submit(request())
    s.run(T, [50])
    s.finish(s.start(D), [51, 52, 53, 54], export=False)
    fetch, export, run = s.take(m.Prepare, T), s.take(m.Export, D), s.take(m.Run, T)
    before = s.used()
    s.scheduler.cancel(0)
    s.step()
    assert s.used() == before
    s.step(m.Exported(export.batch, s.now, s.now))
    assert 0 < s.used() < before
    s.step(m.Fetched(fetch.batch, s.now, s.now), m.Started(run.batch, s.now))
    s.finish(run, [60])
    assert s.used() == 0 and len(s.updates) == 1


def test_a_lost_workers_result_is_not_believed():
    s = Script(depth=0)
    s.submit(request())
    old = s.start(T)
    s.scheduler.lose(T, s.now)
    s.scheduler.join(spec(T, TARGET))
    s.finish(old, [50])
    assert s.updates == []
    assert s.run(T, [51]).held.tolist() == [0] and s.updates[0].tokens == [51]


def test_nan_logits_fail_one_request_and_not_its_batch():
    s = Script(depth=0)
    s.submit(request(0), request(1))
    s.run(T, None, [50])
    assert [(u.id, u.finish) for u in s.updates] == [(0, "error"), (1, None)]


def test_a_request_that_keeps_killing_workers_fails_alone():
    s = Script(depth=0)
    s.submit(request(0, max_tokens=1), request(1, max_tokens=1))
    sizes = []
    while len(s.updates) < 2:
        run = s.start(T)
        sizes.append(len(run.held))
        if 0 in run.tokens.values:
            s.scheduler.lose(T, s.now)
            s.scheduler.join(spec(T, TARGET))
            s.step()
        else:
            s.finish(run, [50])
    assert sizes == [2, 2, 1, 1]
    assert {u.id: u.finish for u in s.updates} == {0: "error", 1: "length"}


def test_a_long_prompt_among_short_requests_is_served_within_a_few_rounds():
    s = Script(rows=2, depth=0)
    s.submit(*(request(id, length=2) for id in range(6)), request(6, length=200))
    for _ in range(16):
        run = s.start(T)
        s.finish(run, *([1] * num_logits for num_logits in run.picks))
    assert 6 in {update.id for update in s.updates}


def test_a_cached_prefix_is_shared_but_its_last_token_runs():
    s = Script(depth=0)
    s.submit(Request(0, list(range(32)), 1))
    s.run(T, [50])
    s.submit(
        Request(1, list(range(32)), 1), Request(2, list(range(40)), 1), Request(3, list(range(1, 40)), 1)
    )
    assert s.run(T, [50], [50], [50]).held.tolist() == [16, 32, 0]
    assert [update.cached_tokens for update in s.updates] == [0, 16, 32, 0]


def take(blocks, count):
    table = []
    blocks.extend(table, count)
    return table


def test_cached_blocks_are_evicted_oldest_first_and_from_the_tail():
    blocks = Blocks(4)
    for keys in ([b"a", b"ab"], [b"x", b"xy"]):
        table = take(blocks, 2)
        blocks.publish(table, keys)
        blocks.release(table)
    take(blocks, 1)
    assert [len(blocks.find(keys)) for keys in ([b"a", b"ab"], [b"x", b"xy"])] == [1, 2]
    assert blocks.available == 0


def test_freed_blocks_come_back_in_order():
    blocks = Blocks(8)
    blocks.release(take(blocks, 5))
    assert take(blocks, 7) == list(range(7))


def test_a_new_home_keeps_room_for_all_that_is_still_elsewhere():
    s = Script(depth=0)
    s.submit(request(length=60, max_tokens=20))
    s.finish(s.start(T), [50])
    s.scheduler.join(spec(2, TARGET))
    s.scheduler.state.kv[TARGET].home[0] = 2
    assert survey(s.scheduler.state.view, TARGET)[1].room == 64 - 5


def test_an_output_is_shared_from_its_end_while_a_copy_still_holds_it():
    s = Script(depth=0)
    s.submit(request(length=31, max_tokens=2))
    s.run(T, [50])
    s.scheduler.state.kv[TARGET].stored[0] = 0  # so that the last batch has something to write back
    s.finish(s.start(T), [51], export=False)
    assert s.take(m.Export, T)
    s.submit(Request(1, [*range(31), 50, 51], 1))
    assert s.start(T).held.tolist() == [32]


def test_asking_what_a_row_needs_changes_nothing():
    s = Script()
    s.submit(request(length=40, max_tokens=1))
    s.run(T, [50])
    s.scheduler.submit(Request(1, request(length=40).prompt, 9))  # its prefix is cached
    state = s.scheduler.state
    rows = state.offer(1)
    ledger = state.kv[TARGET].view
    before = pickle.dumps(vars(ledger))
    state.view.estimate(s.scheduler.workers[T], rows)
    assert pickle.dumps(vars(ledger)) == before
