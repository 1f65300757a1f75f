import random

import numpy as np
import pytest
import torch

from nebulasd.kernels.attention.attend import attend, attend_reference
from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.kernels.attention.planner import AttentionPlanner
from nebulasd.kernels.dispatch import INTERPRETED
from nebulasd.scheduler.layout import BatchLayout
from tests.kernels.attention.test_attention import run


def random_parents(size, seed):
    """Deep and bushy, with paths of at most 16."""
    rng, parents, depths = random.Random(seed), [], {-1: 0}
    for node in range(size):
        parents.append(rng.choice([each for each in depths if depths[each] < 16][-4:]))
        depths[node] = depths[parents[-1]] + 1
    return parents


@pytest.mark.parametrize("window", [0, 5, 70])
def test_a_token_of_a_tree_attends_as_it_would_in_its_own_chain(window, device, dtype, assert_close):
    heads, kv_heads, dim = 4, 2, 32
    num_computed, counts, num_logits = np.array([[57, 250, 3], [65, 9, 4], [65, 7, 0]])
    parents = random_parents(64, 0) + random_parents(6, 1)
    tables = torch.randperm(3 * 20).int().to(device)
    layout = BatchLayout(
        sequences=np.arange(3),
        num_computed=num_computed,
        counts=counts,
        num_logits=num_logits,
        tokens=np.zeros(counts.sum()),
        block_tables=tables.cpu().numpy(),
        table_starts=20 * np.arange(3),
        sampling=np.empty(3),
        draft_parents=parents,
    )
    q, kv = (
        torch.randn(counts.sum(), heads, dim).to(device, dtype),
        torch.randn(960, 2, kv_heads, dim).to(device, dtype),
    )
    planner = AttentionPlanner(
        heads, kv_heads, dim, dtype, device, 3, AttentionMask(window=window), trees=True
    )
    plan = planner.plan(num_computed, counts, layout.table_starts, tables, layout.branches())
    ours = run(attend, q, kv, plan)
    assert_close(ours, run(attend_reference, q, kv, plan))

    is_cpu_kernel = device.type == "cpu" and not INTERPRETED
    for row in range(len(layout.paths)) if is_cpu_kernel else (40, 64, 71):
        path, sequence = layout.logits_tokens[layout.paths[row]], layout.logits_sequences[[row]]
        chain = kv.clone()
        chain[layout.slots[path[0] : path[0] + len(path)]] = kv[layout.slots[path]]
        alone = planner.plan(
            layout.positions[path[-1:]], np.array([1]), layout.table_starts[sequence], tables
        )
        expected = run(attend if is_cpu_kernel else attend_reference, q[path[-1:]], chain, alone)[0]
        assert_close(ours[path[-1]], expected)
        assert torch.equal(ours[path[-1]], expected) or not is_cpu_kernel
