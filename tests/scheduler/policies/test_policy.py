"""What the scheduler's choices achieve, in simulated time on an invented fast GPU."""

from dataclasses import replace

import numpy as np
import pytest

from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import TARGET
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.answers import Drawn
from nebulasd.scheduler.sim.profile import PAPER, Profile, StageProfile
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic
from nebulasd.scheduler.sim.simulator import simulate

DRAFT_COST = Cost((1, 64, 2048), (0.0009, 0.001, 0.005), 4e-8, 2.4e-6, 112 << 10, 5e10, 5e10)
TARGET_COST = Cost((1, 200, 2048), (0.006, 0.007, 0.048), 5e-8, 0, 144 << 10, 5e10, 5e10)
FAST = Profile("fast", (StageProfile(DRAFT_COST, 0), StageProfile(TARGET_COST, 0)), 10**11, 512, 2048, 1e-4)
# Near SmolLM2 135M and 1.7B on a CPU: past a few rows, a verification costs in proportion to its tokens.
CPU_COSTS = (
    Cost((1, 16, 64), (0.015, 0.036, 0.09), 2e-6, 0.0015, 45 << 10, 5e9, 5e9),
    Cost((1, 6, 7, 15, 32, 112), (0.14, 0.2, 0.244, 0.37, 0.59, 1.4), 2e-5, 0, 384 << 10, 5e9, 5e9),
)
CPU = Profile("cpu", tuple(StageProfile(c, 0) for c in CPU_COSTS), 10**11, 64, 512, 1e-4, stops_early=True)


def run(traffic, acceptance=0.8, gpus=(1,), profiles=(FAST,), conditions=None, **settings):
    conditions = conditions or Conditions(acceptance=acceptance, jitter=0.01)
    return simulate(Scenario(Settings(**settings), profiles, traffic, conditions, gpus))


def rate(*args, **kwargs):
    outcome = run(*args, **kwargs)
    return outcome.stats.generated / outcome.seconds


def closed_loop(concurrency, output_len=200):
    return Traffic(
        requests=2 * concurrency,
        concurrency=concurrency,
        input_len=256,
        output_len=output_len,
        length_spread=0.3,
    )


@pytest.mark.parametrize("concurrency", [1, 8, 64])
def test_stages_that_share_a_gpu_keep_up_with_colocation(concurrency):
    traffic = closed_loop(concurrency)
    assert rate(traffic, depth=4) >= 0.95 * rate(traffic, depth=4, topology="colocated")
    assert (
        run(traffic, depth=4).stats.draft.rows / run(traffic, depth=4).stats.draft.batches > 0.5 * concurrency
    )


@pytest.mark.parametrize(
    ("concurrency", "input_len", "fixed"),
    [(512, 32, dict(cohorts=2, max_draft_batch=128, max_target_batch=128)), (8, 8192, {})],
)
def test_dedicated_pools_keep_up_with_the_best_fixed_pairs(concurrency, input_len, fixed):
    traffic = Traffic(requests=2 * concurrency, concurrency=concurrency, input_len=input_len, output_len=64)
    same = dict(gpus=(4,), profiles=(PAPER,), conditions=Conditions(prefill=False), depth=4, target_workers=2)
    pooled, paired = (
        sum(timing.last - timing.arrived for timing in run(traffic, **same, **settings).timings)
        for settings in ({}, dict(topology="paired", **fixed))
    )
    assert pooled <= 1.03 * paired


@pytest.mark.parametrize(
    ("concurrency", "acceptance", "least"), [(2, 0.8, 1.6), (2, 0.1, 0.97), (32, 0.1, 0.97)]
)
def test_auto_depth_against_plain_decoding(concurrency, acceptance, least):
    traffic = closed_loop(concurrency, 400)
    assert rate(traffic, acceptance) >= least * rate(traffic, depth=0)


def test_auto_depth_stops_under_load_and_comes_back_when_it_falls():
    records = run(Traffic(requests=400, input_len=512, output_len=60, length_spread=1.0), 0.7).records
    ran = [record for record in records if record.stage == TARGET and record.rounds]
    crowded, quiet = [r for r in ran if r.rounds > 100], [r for r in ran if r.rounds < 8]
    assert sum(r.generated for r in crowded) < 1.1 * sum(r.rounds for r in crowded)
    assert sum(r.generated for r in quiet) > 1.8 * sum(r.rounds for r in quiet)


@pytest.mark.parametrize("overlap", [1.25, 2])
def test_workers_that_share_a_device_gain_its_overlap(overlap):
    traffic, settings = Traffic(requests=8, output_len=100), dict(depth=0, target_workers=2)
    gain = rate(traffic, profiles=(replace(FAST, overlap=overlap),), **settings) / rate(traffic, **settings)
    assert gain == pytest.approx(overlap, rel=0.04)


def test_a_faster_gpu_takes_more_of_the_requests():
    slow_cost = replace(TARGET_COST, seconds=tuple(3 * seconds for seconds in TARGET_COST.seconds))
    slow = replace(FAST, stages=(FAST.stages[0], StageProfile(slow_cost, 0)))
    records = run(closed_loop(32, 50), gpus=(1, 1), profiles=(FAST, slow), depth=0, target_workers=2).records
    made = [sum(record.generated for record in records if record.worker == worker) for worker in (0, 1)]
    assert made[0] > 2 * made[1] > 0


@pytest.mark.parametrize(("network_gbps", "ships"), [(400, True), (1e-3, False)])
def test_a_request_changes_node_by_the_cheaper_of_shipping_and_recomputing(network_gbps, ships):
    traffic = Traffic(requests=24, input_len=200, output_len=150, length_spread=1.0, seed=1)
    conditions = Conditions(network_gbps=network_gbps, network_latency_ms=0.1)
    stats = run(traffic, gpus=(1, 1), conditions=conditions, depth=0, target_workers=2).stats
    assert stats.target.migrations > 0 and (stats.target.shipped_bytes > 0) == ships


def test_the_fixed_topologies_never_move_kv():
    for topology in ("paired", "colocated"):
        stats = run(
            closed_loop(16, 30), gpus=(), topology=topology, target_workers=2, depth=4, kv="evict"
        ).stats
        moved = [(s.fetched_bytes, s.written_bytes, s.migrations) for s in (stats.draft, stats.target)]
        assert moved == [(0, 0, 0)] * 2 and stats.accepted > 0


def test_admission_keeps_throughput_when_demand_is_past_capacity():
    traffic, settings = Traffic(requests=200, output_len=96), PAPER.settings | dict(kv="retain")
    roomy, tight = (
        rate(traffic, gpus=(), profiles=(PAPER,), device_kv_tokens=n, **settings) for n in (26000, 21000)
    )
    assert tight > 0.8 * roomy


@pytest.mark.parametrize("acceptance", [0, 0.8])
def test_a_target_borrows_the_pool_of_a_draft_that_does_not_pay(monkeypatch, acceptance):
    """The two pools of 6,000 tokens are the memory of one of 10,656, and the requests want more than that."""
    traffic = Traffic(requests=100, input_len=200, output_len=200)
    plain = rate(traffic, depth=0, device_kv_tokens=10_656)
    fixed = rate(traffic, acceptance, device_kv_tokens=6000)
    specs = Scenario.specs
    monkeypatch.setattr(
        Scenario,
        "specs",
        lambda self: [replace(s, spare_blocks=291 * (s.stage == TARGET)) for s in specs(self)],
    )
    lending = rate(traffic, acceptance, device_kv_tokens=6000)
    assert lending >= 0.97 * max(plain, fixed)
    assert (fixed < 0.8 * plain) == (acceptance == 0)


@pytest.mark.parametrize(
    ("profile", "concurrency", "acceptance"),
    [(CPU, 4, 0), (CPU, 4, 0.4), (CPU, 16, 0.4), (CPU, 16, 0.7), (FAST, 128, 0.4), (FAST, 512, 0.8)],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize("informative", [False, True])
def test_auto_depth_loses_little_in_one_short_wave(
    monkeypatch, profile, concurrency, acceptance, informative
):
    """A new engine knows no acceptance, and the draft's prefill of every prompt would be lost."""
    if not informative:
        guess, rng = Drawn.guess, np.random.default_rng(0)
        monkeypatch.setattr(
            Drawn, "guess", lambda *args: (guess(*args)[0], rng.random(len(args[1]), np.float32))
        )
    traffic = Traffic(requests=concurrency, input_len=40 if profile is CPU else 128, output_len=64)
    same = dict(profiles=(profile,), conditions=Conditions(acceptance=acceptance))
    assert rate(traffic, **same) >= 0.97 * rate(traffic, **same, depth=0)


def test_auto_depth_stops_where_verification_is_more_expensive_than_it_seemed_at_start_up(monkeypatch):
    seemed, real = (
        replace(CPU_COSTS[TARGET], tokens=(1, 16, 112), seconds=(0.14, 0.37, last)) for last in (0.95, 2.6)
    )
    join = Scheduler.join
    monkeypatch.setattr(
        Scheduler,
        "join",
        lambda self, spec: join(self, replace(spec, cost=seemed) if spec.cost is real else spec),
    )
    profiles = (replace(CPU, stages=(CPU.stages[0], StageProfile(real, 0))),)
    traffic = Traffic(requests=96, concurrency=16, input_len=40, output_len=64)
    assert rate(traffic, 0.7, profiles=profiles) >= 0.97 * rate(traffic, profiles=profiles, depth=0)


def test_auto_depth_counts_the_time_between_batches():
    """A draft of one token would pay here, if its messages took no time."""
    same = dict(traffic=Traffic(requests=1, output_len=600), profiles=(replace(FAST, latency_s=2e-3),))
    assert rate(**same, acceptance=0.3) >= 0.97 * rate(**same, depth=0)


def test_auto_depth_finds_out_that_a_draft_is_better_than_it_dared_to_assume():
    traffic = Traffic(requests=48, concurrency=16, input_len=40, output_len=200)
    assert rate(traffic, 0.95, profiles=(CPU,)) >= 1.15 * rate(traffic, profiles=(CPU,), depth=0)


def test_confidence_beats_the_best_fixed_depth():
    traffic = Traffic(requests=1, output_len=1200)
    auto, *fixed = (rate(traffic, 0.65, profiles=(CPU,), depth=depth) for depth in ("auto", 2, 3, 4))
    assert auto >= 1.03 * max(fixed)


@pytest.mark.parametrize("head", [False, True])
def test_a_one_pass_drafter_goes_deeper_than_one_that_takes_steps(head):
    one_pass = StageProfile(replace(DRAFT_COST, one_pass=True), 0)
    profile = replace(FAST, stages=(one_pass, FAST.stages[1]), head=head)
    traffic = Traffic(requests=2, output_len=600)
    auto, seven = (rate(traffic, 0.9, profiles=(profile,), depth=depth) for depth in ("auto", 7))
    assert auto >= 1.2 * seven
