import numpy as np
import pytest
import torch

from nebulasd.kernels.attention.attend import attend, attend_reference
from nebulasd.kernels.attention.planner import AttentionPlanner
from nebulasd.ragged import BLOCK
from tests.kernels.attention.test_attention import ATTENTION_MASKS, BATCHES, make_case, run


@pytest.mark.parametrize("attention_mask", ATTENTION_MASKS)
@pytest.mark.parametrize("batch", BATCHES)
def test_kernel_matches_reference(batch, attention_mask, device, dtype, assert_close):
    q, kv, plan, _ = make_case(BATCHES[batch], 6, 2, 64, dtype, device, attention_mask=attention_mask)
    assert_close(run(attend, q, kv, plan), run(attend_reference, q, kv, plan))


@pytest.mark.parametrize(
    "shape", [(2, 2, 2), (10, 2, 24), (14, 2, 66), (32, 1, 80), (2, 2, 128), (4, 2, 256)], ids=str
)
def test_groups_and_head_sizes(shape, device, dtype, assert_close):
    q, kv, plan, _ = make_case([(90, 7), (2, 1), (0, 33)], *shape, dtype, device)
    assert_close(run(attend, q, kv, plan), run(attend_reference, q, kv, plan))


@pytest.mark.parametrize("chunk", [1, 5, 37])
def test_a_querys_bits_are_the_same_in_any_chunk(chunk, device, dtype, threads):
    q, kv, plan, _ = make_case([(0, 111)], 6, 2, 24, dtype, device)
    whole, planner = run(attend, q, kv, plan), AttentionPlanner(6, 2, 24, dtype, device)
    threads(3)
    for num_computed in range(0, 111, chunk):
        part = q[num_computed : num_computed + chunk]
        chunk_plan = planner.plan(np.array([num_computed]), np.array([len(part)]), np.array([0]), plan.tables)
        assert torch.equal(run(attend, part, kv, chunk_plan), whole[num_computed : num_computed + chunk])


@pytest.mark.parametrize("attention_mask", ATTENTION_MASKS)
def test_threads_that_split_a_context_keep_its_bits(attention_mask, device, dtype, threads, assert_close):
    q, kv, plan, _ = make_case(
        [(2600, 5), (3, 1), (255, 2)], 6, 3, 16, dtype, device, attention_mask=attention_mask
    )
    whole = run(attend, q, kv, plan)
    assert_close(whole, run(attend_reference, q, kv, plan))
    for count in 2, 3, 7:
        threads(count)
        assert torch.equal(run(attend, q, kv, plan), whole)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_kv_of_16_bits_gives_the_bits_of_the_same_values_in_float32(narrow, device, dtype):
    q, kv, plan, _ = make_case([(90, 7), (2, 1), (0, 33)], 6, 2, 24, dtype, device)
    assert torch.equal(run(attend, q, kv.to(narrow), plan), run(attend, q, kv.to(narrow).float(), plan))


def test_nan_at_a_later_position_spoils_no_earlier_query(device, dtype):
    q, kv, plan, [slots] = make_case([(40, 5)], 2, 1, 16, dtype, device)
    sound, out = run(attend, q, kv, plan), torch.empty(q.shape)
    kv[slots[-2]] = torch.nan
    attend(q, kv, plan, out)
    assert torch.equal(out[:3], sound[:3]) and out[3:].isnan().all()


def test_slots_beyond_32_bit_offsets(device, dtype, assert_close):
    kv = torch.empty(2**15 + BLOCK, 2**11, 2, 1, 16)[:, 0]  # the untouched pages take no memory
    kv[-BLOCK:] = torch.randn(BLOCK, 2, 1, 16)
    tables = torch.tensor([2**11], dtype=torch.int32)
    plan = AttentionPlanner(2, 1, 16, dtype, device).plan(np.array([9]), np.array([1]), np.array([0]), tables)
    q = torch.randn(1, 2, 16)
    assert_close(run(attend, q, kv, plan), run(attend_reference, q, kv, plan))
