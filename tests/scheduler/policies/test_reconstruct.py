"""Algorithm 1 and its equations."""

import numpy as np
import pytest

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS, BatchShape, Cost
from nebulasd.scheduler.policies.algorithm1 import Bounds, Candidates, reconstruct


def candidates(ready, fetch_s=0.0, tokens=5, now=0.0):
    ready = np.array(ready, float)
    spread = [np.broadcast_to(value, ready.shape) for value in (fetch_s, tokens)]
    return Candidates(ready <= now, ready, *spread, np.arange(len(ready)))


def bounds(**changes):
    return Bounds(now=0.0, available=0.0, rows=32, tokens=2048, interval_s=10, slack_s=2)._replace(**changes)


def plain_algorithm_1(c, b):
    def start(batch):
        return max(b.available, max(c.ready[r] for r in batch), b.now + sum(c.fetch_s[r] for r in batch))

    def rank(r):
        return (not c.finished[r], c.ready[r] if c.finished[r] else start([r]), c.order[r])

    batch = []
    for r in sorted(range(len(c.ready)), key=rank)[: b.rows]:
        due = min(max(c.ready[m] + b.interval_s, start([m])) + b.slack_s for m in [*batch, r])
        if start([*batch, r]) <= due:
            batch.append(r)
    return batch, start(batch)


@pytest.mark.parametrize("seed", range(10))
def test_algorithm_1_equals_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        count = rng.integers(1, 40)
        c = candidates(rng.integers(-8, 20, count), rng.integers(0, 5, count) * rng.integers(0, 2, count))
        c = c._replace(order=rng.permutation(count))
        b = bounds(available=rng.integers(6), rows=rng.integers(1, 20), interval_s=rng.integers(12))
        selection = reconstruct(c, b)
        assert (selection.sequences.tolist(), selection.start) == plain_algorithm_1(c, b)


@pytest.mark.parametrize(
    ("available", "ready", "fetch_s", "start"), [(7, 3, 1, 7), (2, 3, 1, 3), (2, 3, 4, 8)]
)
def test_eq_5_and_6_a_batch_starts_when_worker_inputs_and_all_fetches_are_ready(
    available, ready, fetch_s, start
):
    assert reconstruct(candidates([0, ready], fetch_s), bounds(available=available)).start == start


def test_eq_7_and_8_nobody_waits_past_the_interval_and_the_slack():
    assert reconstruct(candidates([-1, 11, 11.5]), bounds()).sequences.tolist() == [0, 1]


def test_eq_7_an_unavoidable_delay_is_not_counted():
    assert reconstruct(candidates([-50, 31, 33]), bounds(available=30)).sequences.tolist() == [0, 1]


def test_a_long_prompt_takes_what_the_rounds_leave():
    selection = reconstruct(candidates([-9, -1, -1, -5], tokens=[5000, 5, 5, 300]), bounds(tokens=100))
    assert dict(zip(selection.sequences.tolist(), selection.scheduled_tokens.tolist())) == {0: 90, 1: 5, 2: 5}


def test_rounds_cannot_starve_a_prompt():
    selection = reconstruct(candidates([-9] + [-1] * 30, tokens=[5000] + [5] * 30), bounds(tokens=100))
    assert selection.scheduled_tokens[0] == 25 >= MAX_ROUND_TOKENS and selection.scheduled_tokens.sum() == 100


COST = Cost((1, 101), (0.01, 0.02), 1e-6, 1e-4, 1000, 1e6, 2e6)


def test_eq_4_stage_times():
    assert COST.batch_s(BatchShape(10, 201, 1000)) == pytest.approx(0.03 + 0.001)
    assert COST.batch_s(BatchShape(51, 61, 1000, steps=4)) == pytest.approx(4 * (0.015 + 0.001) + 0.001)


def test_eq_9_copy_times():
    assert (COST.fetch_s(50.0), COST.write_s(50.0)) == pytest.approx((0.05, 0.025))
