"""Drafting while the target verifies: each race as a script, then what it gains in simulated time."""

from dataclasses import replace

import pytest

from nebulasd.scheduler import messages as m
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.sim.profile import PAPER
from nebulasd.scheduler.sim.scenario import Traffic
from tests.scheduler.policies.test_confidence import Fixed
from tests.scheduler.policies.test_policy import CPU, FAST, rate, run
from tests.scheduler.test_scripts import D, Script, T, request
from tests.scheduler.world import spec

GUESS = [55, 56, 57, 58, 59]
ORDERS = pytest.mark.parametrize("draft_first", [True, False])


def racing(max_tokens=100, **settings):
    """The target is verifying 51 to 54, and the draft is running ahead of it."""
    s = Script(draft_ahead="on", **settings)
    s.submit(request(max_tokens=max_tokens))
    prefill = s.start(T)
    s.run(D, [49, 1, 2, 3, 4])
    s.finish(prefill, [50])
    s.run(D, [51, 52, 53, 54])
    verification = s.start(T)
    return s, verification, s.start(D)


def finish_both(s, verification, verified, ahead, draft_first):
    for batch, tokens in [(ahead, GUESS), (verification, verified)][:: 1 if draft_first else -1]:
        assert not [command for command in s.commands if isinstance(command, m.Run)]
        s.finish(batch, tokens)


def test_a_draft_prefills_the_prompt_during_the_targets_prefill():
    s = Script(draft_ahead="on")
    s.submit(request())
    prefill = s.start(T)
    assert s.run(D, [50, 51, 52, 53, 54]).tokens.values.tolist() == [*range(20)]
    s.finish(prefill, [50])
    assert s.start(T).tokens.values.tolist() == [50, 51, 52, 53, 54]


@ORDERS
@pytest.mark.parametrize("kv", ["retain", "evict"])
def test_if_all_is_accepted_the_next_round_needs_no_draft(draft_first, kv):
    s, verification, ahead = racing(kv=kv)
    assert (ahead.held + ahead.tokens.counts, ahead.tokens.values[-1], ahead.depth) == (25, 54, 5)
    finish_both(s, verification, [51, 52, 53, 54, 55], ahead, draft_first)
    assert s.take(m.Run, D) is None
    assert s.start(T).tokens.values.tolist() == GUESS
    assert s.scheduler.stats().drafts_saved == 1


def test_a_tree_that_was_drafted_ahead_gives_only_its_trunk():
    s, verification, ahead = racing()
    tree = m.Proposals(m.Ragged.of([[*GUESS[:3], 70]]), parents=m.Ragged.of([[-1, 0, 1, 0]]))
    s.step(m.Done(batch=ahead.batch, began=s.now, at=s.now, proposals=tree))
    s.finish(verification, [51, 52, 53, 54, 55])
    assert s.start(T).tokens.values.tolist() == GUESS[:3]


@ORDERS
@pytest.mark.parametrize("verified", [[60], [55], [51, 52, 55], [51, 52, 53, 54, 60]])
def test_otherwise_the_draft_keeps_only_the_kv_that_agrees(draft_first, verified):
    s, verification, ahead = racing()
    finish_both(s, verification, verified, ahead, draft_first)
    draft = s.start(D)
    assert (draft.held.tolist(), draft.tokens.values.tolist()) == ([20 + len(verified)], verified[-1:])
    assert draft.depth.tolist() == [4] and s.scheduler.stats().drafts_saved == 0


def test_it_continues_from_the_end_of_what_is_verified_if_that_was_cut(monkeypatch):
    s, verification, ahead = racing()
    finish_both(s, verification, [60], ahead, draft_first=True)
    monkeypatch.setattr(
        s.scheduler.state.policy, "cut", lambda view, rows, budget: view.requests.depth[rows] - 3
    )
    s.run(D, [61, 62, 63, 64])
    assert s.start(T).tokens.values.tolist() == [60, 61]
    ahead = s.start(D)
    assert (ahead.held.tolist(), ahead.tokens.values.tolist()) == ([22], [61])


def test_it_proposes_nothing_past_the_limit():
    s, verification, ahead = racing(max_tokens=8)
    assert ahead.depth.tolist() == [2]
    s.finish(ahead, [55, 56])
    s.finish(verification, [51, 52, 53, 54, 55])
    assert s.start(T).tokens.values.tolist() == [55, 56] and s.take(m.Run, D) is None


def test_it_asks_no_drafter_for_more_than_the_deepest_proposal():
    assert racing(depth=m.MAX_DEPTH)[2].depth.tolist() == [m.MAX_DEPTH]


def test_a_guess_that_comes_after_a_lookups_hit_is_dropped():
    lookup = Fixed(0.99, most=0)
    s, verification, ahead = racing(lookup=lookup)
    lookup.most = 4
    s.finish(verification, [51, 52, 53, 54, 55])
    assert s.run(T, [7, 60]).tokens.values.tolist() == [55, 7, 7, 7, 7]
    s.finish(ahead, GUESS)
    assert s.start(T).tokens.values.tolist() == [60, 7, 7, 7, 7]
    assert s.start(D).tokens.values.tolist() == [55, 7, 60, 7, 7, 7, 7]


def test_a_request_that_ends_keeps_its_blocks_until_the_draft_has_finished_with_them():
    s, verification, ahead = racing()
    s.scheduler.cancel(0)
    s.finish(verification, [51, 52, 53, 54, 55])
    assert s.used() > 0
    s.finish(ahead, GUESS)
    assert s.used() == 0 and not s.commands


@ORDERS
def test_a_draft_that_dies_ahead_does_not_disturb_the_verification(draft_first):
    s, verification, _ = racing()
    steps = [lambda: s.scheduler.lose(D, s.now), lambda: s.finish(verification, [51, 52, 53, 54, 55])]
    for step in steps if draft_first else steps[::-1]:
        assert s.take(m.Run, T) is None
        step()
        s.step()
    s.scheduler.join(spec(D, DRAFT))
    s.step()
    assert s.start(T).tokens.values.tolist() == [55]
    assert s.start(D).tokens.values[-7:].tolist() == [19, *range(50, 56)]


def test_a_guess_dies_with_its_target():
    s, _, ahead = racing()
    s.scheduler.lose(T, s.now)
    s.scheduler.join(spec(T, TARGET))
    s.step()
    s.finish(ahead, GUESS)
    assert s.start(T).tokens.values[-1] == 50


def test_auto_drafts_ahead_on_a_device_of_its_own():
    same = dict(traffic=Traffic(requests=2, output_len=400), gpus=(4,), target_workers=2, acceptance=0.85)
    assert rate(**same) >= 1.1 * rate(**same, draft_ahead="off")


def test_by_default_drafts_move_to_idle_devices_and_come_back_when_the_load_rises():
    same = dict(gpus=(4,), target_workers=4, acceptance=0.85, depth=4)
    light = Traffic(requests=6, concurrency=2, output_len=150)
    assert rate(light, **same) >= 1.1 * rate(light, **same, topology="colocated")
    bursts = Traffic(requests=40, request_rate=10, output_len=60, length_spread=0.5)
    pooled, colocated = (run(bursts, **same, topology=name) for name in ("pooled", "colocated"))
    assert pooled.stats.drafts_saved > 0 and pooled.stats.draft.migrations > 0
    assert sum(t.last - t.arrived for t in pooled.timings) <= sum(
        t.last - t.arrived for t in colocated.timings
    )


@pytest.mark.parametrize(
    "case",
    [
        dict(gpus=(1,)),
        dict(gpus=(2,), profiles=(PAPER,)),  # its draft is slower than its target
        dict(gpus=(2,), profiles=(replace(FAST, head=True),)),
    ],
)
def test_auto_does_not_where_it_would_hold_the_target_up(case):
    assert run(Traffic(requests=1, output_len=100), depth=4, **case).stats.drafts_saved == 0


@pytest.mark.parametrize(("output_len", "drafts"), [(8, False), (24, False), (48, True), (256, True)])
def test_a_draft_prefills_a_long_prompt_only_for_an_answer_that_repays_it(output_len, drafts):
    traffic = Traffic(requests=1, input_len=2000, output_len=output_len)
    auto, plain = (run(traffic, 0.8, profiles=(CPU,), depth=depth) for depth in ("auto", 0))
    assert any(record.stage == DRAFT for record in auto.records) == drafts
    assert plain.seconds / auto.seconds > (1.03 if drafts else 0.99)
