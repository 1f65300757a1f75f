import numpy as np
import pytest
import torch

from nebulasd.kernels.attention.attend import attend, attend_reference
from nebulasd.kernels.attention.mask import CAUSAL, AttentionMask
from nebulasd.kernels.attention.planner import AttentionPlanner
from nebulasd.ragged import BLOCK, starts

# (num_computed, count) of each sequence
BATCHES = {
    "decode": [(0, 1), (14, 1), (15, 1), (16, 1), (63, 1), (64, 1)],
    "verify": [(13, 5), (60, 17), (0, 16), (127, 2)],
    "split": [(700, 5), (3, 1)],
    "prefill": [(0, 130), (40, 5), (70, 64), (0, 63)],
}
ATTENTION_MASKS = [
    CAUSAL,
    AttentionMask(causal=False),
    AttentionMask(shifted=True),
    AttentionMask(window=37),
    AttentionMask(shifted=True, window=5),
    AttentionMask(causal=False, window=40, slides=False),
]


def make_case(sequences, heads, kv_heads, dim, dtype, device, partitions=None, attention_mask=CAUSAL):
    """Shuffled blocks in the middle layer of a KV pool that holds NaN wherever nothing was written."""
    num_computed, counts = np.array(sequences).T
    blocks = -(-(num_computed + counts) // BLOCK)
    tables = torch.randperm(blocks.sum() + 2)[2:].int()
    kv = torch.full(((len(tables) + 2) * BLOCK, 3, 2, kv_heads, dim), torch.nan, dtype=dtype, device=device)[
        :, 1
    ]
    contexts = []
    for table, end in zip(tables.split(blocks.tolist()), num_computed + counts):
        contexts.append((table[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:end].to(device))
        kv[contexts[-1]] = torch.randn(end, 2, kv_heads, dim).to(kv)
    q = torch.randn(counts.sum(), heads + 2 * kv_heads, dim).to(kv)[:, :heads]
    planner = AttentionPlanner(heads, kv_heads, dim, dtype, device, partitions, attention_mask)
    planner.partials.fill_(torch.nan)
    planner.weights.fill_(torch.nan)
    return q, kv, planner.plan(num_computed, counts, starts(blocks), tables.to(device)), contexts


def run(function, q, kv, plan):
    out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
    function(q, kv, plan, out)
    assert out.isfinite().all()
    return out


@pytest.mark.parametrize("attention_mask", ATTENTION_MASKS)
@pytest.mark.parametrize("batch", BATCHES)
def test_reference_matches_the_definition(batch, attention_mask):
    q, kv, plan, contexts = make_case(
        BATCHES[batch], 6, 2, 16, torch.float32, torch.device("cpu"), attention_mask=attention_mask
    )
    counts = [count for _, count in BATCHES[batch]]
    for queries, out, slots in zip(
        q.split(counts), run(attend_reference, q, kv, plan).split(counts), contexts
    ):
        keys, values = kv[slots].repeat_interleave(3, 2).unbind(1)
        key, query = torch.arange(len(slots)), torch.arange(len(slots))[-len(queries) :, None]
        hidden = (key > query) & attention_mask.causal
        hidden |= (key == 0) & (query > 0) & attention_mask.shifted
        if attention_mask.window:
            hidden |= key <= (query if attention_mask.slides else query.min()) - attention_mask.window
        scores = torch.einsum("qhd,khd->hqk", queries, keys).masked_fill(hidden, -torch.inf) / 4
        torch.testing.assert_close(out, torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))


@pytest.mark.parametrize("batch", BATCHES)
def test_kernel_matches_reference(batch, device, dtype, assert_close):
    shape = (32, 8, 128) if device.type == "cuda" else (3, 1, 16)
    q, kv, plan, _ = make_case(
        BATCHES[batch], *shape, dtype, device, partitions=None if device.type == "cuda" else 3
    )
    assert len(plan.work) == (2 if batch == "prefill" else 1)
    assert_close(run(attend, q, kv, plan), run(attend_reference, q, kv, plan))


@pytest.mark.parametrize("attention_mask", ATTENTION_MASKS[1:])
def test_the_other_attention_masks(attention_mask, device):
    sequences = [(0, 3), (0, 1), (31, 16), (250, 17)]  # the last takes two tiles and several partitions
    q, kv, plan, _ = make_case(
        sequences, 8, 2, 16, torch.float16, device, partitions=4, attention_mask=attention_mask
    )
    assert plan.merges[:, 2].max() > 1
    torch.testing.assert_close(
        run(attend, q, kv, plan), run(attend_reference, q, kv, plan), atol=4e-3, rtol=4e-3
    )


@pytest.mark.parametrize("shape", [(2, 2, 64), (10, 2, 24), (14, 2, 16), (8, 1, 128), (2, 1, 256)], ids=str)
def test_groups_and_head_sizes(shape, device):
    q, kv, plan, _ = make_case([(90, 7), (2, 1)], *shape, torch.float32, device)
    torch.testing.assert_close(
        run(attend, q, kv, plan), run(attend_reference, q, kv, plan), atol=2e-5, rtol=2e-5
    )


@pytest.mark.parametrize("group", [5, 6, 7])
def test_groups_that_do_not_divide_a_tile(group, device):
    """Both tilings, with sequences of several tiles that are split between partitions."""
    q, kv, plan, _ = make_case([(0, 236), (200, 20)], group, 1, 16, torch.float16, device, partitions=3)
    assert len(plan.work) == 2 and plan.merges[:, 2].max() > 1
    torch.testing.assert_close(
        run(attend, q, kv, plan), run(attend_reference, q, kv, plan), atol=4e-3, rtol=4e-3
    )


def test_many_parts_of_which_some_rows_see_nothing(device, dtype, assert_close):
    q, kv, plan, _ = make_case([(1278, 5)], 2, 1, 16, dtype, device, partitions=21)
    assert plan.merges[0, 2] > 8
    assert plan.work[0][2][:, 4].max() == 1280
    assert_close(run(attend, q, kv, plan), run(attend_reference, q, kv, plan))


def test_slots_beyond_32_bit_offsets(device):
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB")
    # On a CPU the untouched pages take no memory.
    kv = torch.empty(2**15 + BLOCK, 2**11, 2, 1, 16, dtype=torch.float16, device=device)[:, 0]
    kv[-BLOCK:] = torch.randn(BLOCK, 2, 1, 16)
    q = torch.randn(1, 2, 16).to(kv)
    tables = torch.tensor([2**11], dtype=torch.int32, device=device)
    plan = AttentionPlanner(2, 1, 16, q.dtype, device).plan(
        np.array([9]), np.array([1]), np.array([0]), tables
    )
    torch.testing.assert_close(
        run(attend, q, kv, plan), run(attend_reference, q, kv, plan), atol=4e-3, rtol=4e-3
    )
