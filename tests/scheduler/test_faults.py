from collections import Counter

import numpy as np
import pytest

from nebulasd.scheduler.proposing import branching
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.blocks import Blocks
from nebulasd.scheduler.tables.kv import KvLedger
from nebulasd.scheduler.tables.recurrent import RecurrentLedger
from nebulasd.scheduler.tables.workers import Loan, WorkerState
from tests.scheduler.world import World, failure


def test_seeded_faults():
    seen = Counter()
    for seed in range(400):
        try:
            world = World(seed).run()
        except Exception as error:
            error.add_note(f"replay with: python -m tests.scheduler.world {seed} 1")
            raise
        stats = world.scheduler.stats()
        seen += world.seen + Counter(deaths=stats.lost_workers, preemptions=stats.preemptions)
        seen += Counter(
            migrations=stats.target.migrations, reused=stats.cached_tokens, ahead=stats.drafts_saved
        )
    assert seen.keys() >= {"cancellations", "failures", "deaths", "preemptions", "migrations", "reused"}
    assert seen.keys() >= {*Loan, "head proposals", "ahead"}


def test_seeded_faults_with_a_policy_and_a_lookup_that_choose_at_random():
    seen = Counter()
    for seed in range(200):
        world = World(seed, plug_ins=True).run()
        stats = world.scheduler.stats()
        seen += world.seen + Counter(migrations=stats.target.migrations)
        seen += Counter(looked_up=stats.accepted * (stats.draft.batches == 0))
    assert seen.keys() >= {"shipments", "migrations", "looked_up", "forced", "lost KV"}
    assert seen.keys() >= {"replayed", "snapshots", "restores", "accepted branches"}


def counts_a_rejected_position(original):
    def settle(self, rows, num_valid):
        self.held[rows] = self.written[rows] = np.minimum(self.written[rows], self.requests.length[rows])

    return settle


def ignores_the_targets_report(original):
    return lambda self, rows, num_valid: original(self, rows, self.written[rows])


def trusts_a_writeback_before_it_lands(original):
    def begin(self, worker, rows):
        rows, ends, copies = original(self, worker, rows)
        self.end_writeback(rows, ends)
        return rows, ends, copies

    return begin


def frees_blocks_under_a_copy(original):
    def collect(self, dead):
        for kv in self.kv:
            for row in dead:
                kv.set_host(row, -1, [], 0)
        original(self, dead)

    return collect


def drafts_in_memory_that_it_has_lent(original):
    return property(lambda self: not self.draining)


def resumes_without_a_snapshot(original):
    def resume(self, worker, row, branch):
        return original(self, worker, row, branch)[:0]

    return resume


def restores_half_a_snapshot(original):
    return lambda self, worker, row, branch: original(self, worker, row, branch)[:3]


def folds_a_draft_token_into_the_state(original):
    return lambda self, batch, rows, finals: original(
        self, batch, rows, np.minimum(finals + 1, self.written[rows])
    )


def keeps_a_drafts_kv_of_a_rejected_sibling(original):
    return lambda state, rows, run, answer: (original(state, rows, run, answer)[0], answer)


def leaks_a_block(original):
    return lambda self, table: original(self, table[1:])


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (KvLedger, "settle", counts_a_rejected_position),
        (KvLedger, "settle", ignores_the_targets_report),
        (KvLedger, "begin_writeback", trusts_a_writeback_before_it_lands),
        (State, "_recycle", frees_blocks_under_a_copy),
        (RecurrentLedger, "_resume", resumes_without_a_snapshot),
        (RecurrentLedger, "_resume", restores_half_a_snapshot),
        (RecurrentLedger, "advance_states", folds_a_draft_token_into_the_state),
        (branching, "judge", keeps_a_drafts_kv_of_a_rejected_sibling),
        (Blocks, "release", leaks_a_block),
        (WorkerState, "serving", drafts_in_memory_that_it_has_lent),
    ],
)
def test_planted_bugs_are_caught(monkeypatch, owner, method, bug):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    assert any(failure(seed) for seed in range(400))
