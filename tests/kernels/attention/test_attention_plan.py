from itertools import pairwise

import numpy as np
import pytest
import torch

from nebulasd.kernels.attention import planner as planning
from nebulasd.ragged import starts


@pytest.fixture(autouse=True)
def plan_for_the_kernel(monkeypatch):
    monkeypatch.setattr(planning, "INTERPRETED", True)


def make_plan(num_computed, counts, group, partitions=33):
    planner = planning.AttentionPlanner(group, 1, 16, torch.float16, torch.device("cpu"), partitions)
    return planner.plan(num_computed, counts, starts(counts), torch.zeros(1, dtype=torch.int32))


@pytest.mark.parametrize("group", [1, 3, 4, 8, 32])
def test_every_token_reads_its_context_once_and_merges_its_own_parts(group):
    rng = np.random.default_rng(group)
    for _ in range(30):
        counts = rng.choice([1, 1, 5, 17, 63, 64, 200], rng.integers(1, 12))
        num_computed = rng.choice([0, 59, 64, 1000, 30000], len(counts))
        plan = make_plan(num_computed, counts, group, partitions=rng.choice([1, 2, 33, 264]))
        read = np.zeros(counts.sum(), int)
        parts = [[] for _ in read]
        for _, partitions, items in plan.work:
            for row, tokens, _, _, begin, end, partial, _ in items[: partitions[-1]].tolist():
                assert (read[row : row + tokens] == begin).all()
                read[row : row + tokens] = end
                if partial >= 0:
                    for token in range(tokens):
                        parts[row + token].append(partial + token)
        assert (read > np.concatenate([n + np.arange(count) for n, count in zip(num_computed, counts)])).all()
        assert (read <= (num_computed + counts).repeat(counts)).all()
        assert parts == [
            [first + stride * i for i in range(n)] for first, stride, n, _ in plan.merges.tolist()
        ]
        taken = [row for token_parts in parts for row in token_parts]
        assert len(set(taken)) == len(taken) and max(taken, default=0) < len(plan.partials)


def test_each_tiling_has_partitions_of_its_own():
    planner = planning.AttentionPlanner(4, 1, 16, torch.float16, torch.device("cpu"), 33)
    short, long = planner.partitions
    planner.partitions[long] = 16
    counts = np.array([5, 300])
    plan = planner.plan(np.array([30000, 30000]), counts, starts(counts), torch.zeros(1, dtype=torch.int32))
    busy = {tiling: int(partitions.diff().count_nonzero()) for tiling, partitions, _ in plan.work}
    assert busy == {short: 33, long: 16}


def test_a_ragged_batch_loads_the_partitions_evenly():
    num_computed = np.array([32000, *[100] * 20, *[3000] * 11])
    [(tiling, partitions, items)] = make_plan(num_computed, np.full(32, 5), group=4).work
    lengths = (items[:, 5] - items[:, 4]).numpy()
    loads = [lengths[first:last].sum() for first, last in pairwise(partitions)]
    assert sum(loads) == (num_computed + 5).sum()
    assert max(loads) <= np.mean(loads) + 3 * tiling.step
