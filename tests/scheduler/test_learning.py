from dataclasses import replace

import numpy as np
import pytest

from nebulasd.scheduler.cost import BatchShape, Cost
from nebulasd.scheduler.learning import Learner
from nebulasd.scheduler.messages import TARGET
from nebulasd.scheduler.tables.workers import WorkerState
from tests.scheduler.world import spec

# Five tokens cost what one does, and each further one a sixth of that.
TRUE = Cost((1, 3, 5, 6, 8, 16, 32), (0.12, 0.122, 0.13, 0.145, 0.19, 0.34, 0.66), 2e-5, 0, 1, 1e9, 1e9)
NOISY = replace(TRUE, seconds=(0.11, 0.15, 0.17, 0.175, 0.18, 0.42, 0.6), context_s=1.3e-5)


def train(learner, cost, sizes, count, speed=1.0, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        work = BatchShape(1, int(rng.choice(sizes)), int(rng.integers(2000)))
        learner.observe(work, cost.batch_s(work) / speed * rng.normal(1, 0.03))


def test_the_curve_is_learned_size_by_size():
    learner = Learner(NOISY)
    train(learner, TRUE, range(1, 17), 2000)
    np.testing.assert_allclose(learner.cost.seconds[:-1], TRUE.seconds[:-1], rtol=0.04)
    assert learner.cost.context_s == pytest.approx(TRUE.context_s, rel=0.1)


def test_a_machine_that_slows_down_is_slower_at_sizes_that_did_not_run():
    learner = Learner(TRUE)
    train(learner, TRUE, [1, 5], 100)
    train(learner, TRUE, [5], 30, speed=0.7)
    np.testing.assert_allclose(learner.cost.seconds, np.array(TRUE.seconds) / 0.7, rtol=0.1)


def test_a_size_that_turns_out_expensive_does_not_make_a_familiar_one_look_so():
    learner = Learner(TRUE)
    train(learner, TRUE, [1], 20)
    train(learner, TRUE, [32], 30, speed=0.6)
    assert learner.cost.forward_s(32) == pytest.approx(0.66 / 0.6, rel=0.05)
    assert learner.cost.forward_s(1) == pytest.approx(0.12, rel=0.08)


def test_one_stall_moves_little():
    learner = Learner(TRUE)
    train(learner, TRUE, [1], 20)
    learner.observe(BatchShape(1, 1, 0), 60.0)
    assert learner.cost.forward_s(1) < 1.2 * 0.12


def test_a_drafts_steps_and_its_catching_up_are_told_apart():
    true = Cost((1, 16), (0.008, 0.03), 0, 0.002, 1, 1e9, 1e9)
    learner, rng = Learner(replace(true, seconds=(0.011, 0.03), catch_up_s=0.0014)), np.random.default_rng(0)
    for tokens, steps in rng.integers(1, (16, 7), (400, 2)).tolist():
        learner.observe(work := BatchShape(1, tokens, 0, steps), true.batch_s(work))
    assert (learner.cost.forward_s(1), learner.cost.catch_up_s) == pytest.approx((0.008, 0.002), rel=0.03)


def test_cheap_prefills_do_not_make_large_rounds_look_cheap():
    worker, prefill, rounds = (
        WorkerState(spec(0, TARGET)),
        BatchShape(2, 200, 0, prefill=True),
        BatchShape(40, 200, 0),
    )
    before = worker.predict(rounds)
    for _ in range(100):
        worker._observe(prefill, before / 2, 0.0)
    assert (worker.predict(prefill), worker.predict(rounds)) == pytest.approx((before / 2, before), rel=0.03)
