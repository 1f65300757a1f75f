"""Calibration, the cut of a batch's proposals, and what becomes of a lookup's hits."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from nebulasd.scheduler import messages as m
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import DRAFT, MAX_DEPTH, TARGET
from nebulasd.scheduler.policies.budget import likeliest
from nebulasd.scheduler.policies.confidence import PLACES, Calibration
from nebulasd.scheduler.proposing.looking_up import REQUEST_S
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.scenario import Scenario, Traffic
from nebulasd.scheduler.sim.simulator import Simulation
from tests.scheduler.policies.test_policy import CPU_COSTS, FAST
from tests.scheduler.test_scripts import D, Script, T, request
from tests.scheduler.world import spec


def test_each_kind_of_proposal_is_calibrated_by_its_own_acceptance():
    rng, calibration = np.random.default_rng(0), Calibration()
    laws = [lambda raw: raw, lambda raw: raw**3, lambda raw: 1 - raw, lambda raw: 0.4 + 0 * raw]
    ones = np.ones(4000, int)
    for kind, law in enumerate(laws):
        raw = rng.random((len(ones), MAX_DEPTH), np.float32)
        calibration.observe(kind * ones, raw, ones[:, None] > PLACES, rng.random(len(ones)) < law(raw[:, 0]))
    raw = np.array([0.25, 0.55, 0.85], np.float32)
    for kind, law in enumerate(laws):
        chances = calibration.chances(kind * ones[:3], raw[:, None], ones[:3])
        np.testing.assert_allclose(chances[:, 0], law(raw), atol=0.07)


def test_unknown_and_wild_confidences_give_valid_probabilities():
    raw = np.array([[np.nan, np.inf, 7, -np.inf, -1, 0.5]], np.float32)
    chances = Calibration().chances(np.array([0]), raw, np.array([6]))
    assert (np.diff(chances, prepend=1) < 0).all() and chances.min() > 0


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_best_of_all_cuts(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 5, 3)
    chances = (rng.choice([0.2, 0.6, 1.0], (3, 4)) * (np.arange(4) < lengths[:, None])).cumprod(axis=1)
    seconds = 1 + (rng.random(lengths.sum() + 1) / 4).cumsum()

    def speed(counts):
        return (3 + sum(row[:count].sum() for row, count in zip(chances, counts))) / seconds[sum(counts)]

    cut = likeliest(chances, seconds)
    assert (cut <= lengths).all()
    assert speed(cut) == pytest.approx(max(map(speed, product(*(range(n + 1) for n in lengths)))))


class Fixed:
    """A lookup whose every hit is 7s of one confidence."""

    def __init__(self, confidence, most=MAX_DEPTH):
        self.confidence, self.most, self.asked = confidence, most, 0

    def propose(self, ids, tokens, depth):
        self.asked += len(ids)
        runs = m.Ragged.of([[7] * min(most, self.most) for most in depth])
        return m.Proposals(runs, np.full(len(runs.values), self.confidence, np.float32))


def on_a_cpu(costs=CPU_COSTS, **settings):
    s = Script(**settings)
    for stage in (DRAFT, TARGET):
        s.scheduler.lose(stage, 0)
        s.scheduler.join(spec(stage, stage, cost=costs[stage], device="cpu"))
    return s


@pytest.mark.parametrize(("depth", "verified"), [("auto", [51]), (3, [51, 52, 53])])
def test_only_auto_leaves_unlikely_tokens_unverified(depth, verified):
    s = on_a_cpu(depth=depth)
    s.submit(request(length=2))
    s.run(T, [50])
    run = s.start(D)
    proposals = m.Proposals(
        m.Ragged.of([[51, 52, 53]]), np.array([0.9, 0.01, 0.9], np.float32), np.array([2])
    )
    s.step(m.Done(batch=run.batch, began=s.now, at=s.now, proposals=proposals))
    assert s.start(T).tokens.values.tolist() == [50, *verified]


@pytest.mark.parametrize(("bonus", "rises"), [(7, True), (8, False)])
def test_the_bonus_token_judges_the_first_token_that_was_cut(bonus, rises):
    s = on_a_cpu(depth="auto", lookup=Fixed(0.01))
    s.scheduler.lose(D, 0)
    s.submit(request(length=2))
    s.run(T, [50])
    before = s.scheduler.state.tuner.chances(np.array([0]))[0, 0]
    assert s.run(T, [bonus]).tokens.values.tolist() == [50]
    assert (s.scheduler.state.tuner.chances(np.array([0]))[0, 0] > before) == rises


@pytest.mark.parametrize("depth", ["auto", 3])
@pytest.mark.parametrize(("confidence", "drafts"), [(0.97, False), (0.3, True)])
def test_only_a_confident_hit_skips_the_draft(depth, confidence, drafts):
    s = on_a_cpu(depth=depth, lookup=Fixed(confidence))
    s.submit(request(length=2))
    s.run(T, [50])
    assert (s.take(m.Run, D) is not None, s.take(m.Run, T) is None) == (drafts, drafts)


def test_a_lookup_goes_deep_where_the_draft_does_not_pay():
    slow = Cost((1, 2), (1.0, 2.0), 0, 1.0, 1, 1, 1)
    s = on_a_cpu((slow, FAST.stages[TARGET].cost), depth="auto", lookup=Fixed(0.97))
    s.submit(request(length=2))
    s.run(T, [50])
    assert s.start(T).tokens.values.tolist() == [50] + [7] * 15


@pytest.mark.parametrize(("confidence", "verified"), [(0.97, [7] * 3), (0.3, [51, 52, 53])])
def test_a_hit_replaces_only_a_worse_proposal_of_a_head(confidence, verified):
    s = Script(depth=3, lookup=Fixed(confidence))
    s.scheduler.lose(D, 0)
    s.scheduler.lose(T, 0)
    s.scheduler.join(replace(spec(T, TARGET, cost=CPU_COSTS[TARGET]), head=CPU_COSTS[DRAFT]))
    s.submit(request(length=2))
    run = s.start(T)
    proposals = m.Proposals(m.Ragged.of([[51, 52, 53]]), np.full(3, 0.7, np.float32))
    s.step(
        m.Done(
            batch=run.batch,
            began=0,
            at=0,
            verified=m.Verified(m.Ragged.of([[50]]), run.layout.anchors + 1),
            proposals=proposals,
        )
    )
    assert s.start(T).tokens.values.tolist() == [50, *verified]


class OnlyTheFirst:
    def propose(self, ids, tokens, depth):
        return m.Proposals(m.Ragged.of([[7] * (id == 0) for id in ids.tolist()]))


def test_a_hit_waits_for_its_cohorts_draft_to_start_and_is_verified_with_it():
    s = Script(lookup=OnlyTheFirst(), max_draft_batch=8, max_target_batch=8, slack_ms=1e6)
    s.submit(request(0), request(1))
    s.run(T, [50], [60])
    assert s.take(m.Run, T) is None
    s.run(D, [61])
    assert s.start(T).tokens.values.tolist() == [50, 7, 60, 61]


def test_a_hit_waits_too_if_its_verification_ended_before_the_draft_batch_was_planned():
    slow = [replace(cost, seconds=tuple(1000 * each for each in cost.seconds)) for cost in CPU_COSTS]
    s = on_a_cpu(slow, depth=3, lookup=OnlyTheFirst())
    s.submit(request(0), request(1))
    s.run(T, [50], [60])
    assert s.take(m.Run, T) is None
    s.run(D, [61])
    assert s.start(T).tokens.values.tolist() == [50, 7, 60, 61]


@pytest.mark.parametrize("requests", [1, 32, 256])
def test_a_lookup_that_never_hits_is_asked_for_about_a_hundredth_of_the_time(requests):
    lookup = Fixed(1.0, most=0)
    traffic = Traffic(requests=requests, output_len=200)
    outcome = Simulation(Scenario(Settings(draft_workers=0), (FAST,), traffic), lambda: lookup).run()
    assert 0 < lookup.asked * REQUEST_S < 0.013 * outcome.seconds


def test_a_lookup_may_keep_the_tokens_that_it_is_given():
    class Keeper(Fixed):
        def propose(self, ids, tokens, depth):
            kept.extend(tokens)
            return super().propose(ids, tokens, depth)

    kept = []
    s = Script(lookup=Keeper(1.0))
    s.submit(request(length=1))
    for answer in ([50], [7, 60], [7, 7, 7, 7, 70]):
        s.run(T, answer)
    assert [text.tolist() for text in kept] == [[0, 50], [0, 50, 7, 60], [0, 50, 7, 60, 7, 7, 7, 7, 70]]
