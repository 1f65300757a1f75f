"""Qwen3.5's kernels against their references. `cpu/test_references.py` runs these on the CPU's."""

import pytest
import torch

from nebulasd.kernels import gates, vocabulary
from nebulasd.kernels.recurrent import plan as columns
from nebulasd.kernels.recurrent.convolution import convolve, convolve_reference
from nebulasd.kernels.recurrent.delta_rule import delta_rule, delta_rule_reference
from nebulasd.kernels.recurrent.plan import HISTORY, LayerState

# Each is (has a state, replayed, new tokens, folded, the steps of its snapshots).
SEQUENCES = [
    (0, 0, 19, 19, [2, 16]),
    (1, 0, 1, 1, []),
    (1, 9, 10, 10, [10]),
    (1, 3, 1, 0, []),
    (0, 1, 2, 1, []),
]
SLOTS, RECORDS = 9, 12


def make_plan(sequences, padding=1):
    plan = torch.zeros(len(sequences) + padding, columns.PLAN_WIDTH, dtype=torch.int32)
    tokens = steps = 0
    spare = iter(range(len(sequences), SLOTS))
    for slot, (has_state, replayed, count, folded, snapshots) in enumerate(sequences):
        plan[slot, :7] = torch.tensor([slot, has_state, tokens, steps, replayed, replayed + count, folded])
        for index, after in enumerate(snapshots):
            plan[slot, columns.SNAPSHOT_STEPS + index] = after
            plan[slot, columns.SNAPSHOT_SLOTS + index] = next(spare)
        tokens += count
        steps += replayed + count
    return plan, tokens, steps


@pytest.mark.parametrize(("key_heads", "heads", "key_dim", "value_dim"), [(1, 2, 128, 128), (3, 3, 24, 40)])
def test_convolution_and_delta_rule(key_heads, heads, key_dim, value_dim, device, dtype, assert_close):
    plan, tokens, steps = make_plan(SEQUENCES)
    channels = 2 * key_heads * key_dim + heads * value_dim
    qkv = torch.randn(tokens + 1, channels + 8).to(device, dtype)[:, :channels]
    layer_gates = 3 * torch.randn(tokens + 1, 2 * heads).to(device, dtype)
    weight = torch.randn(4, channels, device=device) / 2
    decay = torch.rand(2, heads, device=device)
    matrices = torch.randn(SLOTS, 2, heads, key_dim, value_dim, device=device)
    inputs = torch.randn(SLOTS, HISTORY + RECORDS, 2, channels + 2 * heads, device=device)
    matrices[[0, 4]] = inputs[[0, 4], :HISTORY] = torch.nan  # a slot holds anything at the start of a text

    def run(convolve, delta_rule):
        memory = matrices.clone(), inputs.clone()
        scratch = torch.zeros(steps, channels + 2 * heads, device=device)
        state = LayerState(memory[0][:, 1], memory[1][:, :, 1], plan.to(device), scratch)
        out = qkv.new_zeros(tokens + 1, heads, value_dim)
        convolve(qkv, layer_gates, weight, state)
        delta_rule(out, decay, state)
        return out, scratch, *memory

    ours, reference = run(convolve, delta_rule), run(convolve_reference, delta_rule_reference)
    assert ours[0].isfinite().all() and ours[0][:-1].any(2).all()
    assert_close(ours[0], reference[0])
    torch.testing.assert_close(ours[1:], reference[1:], atol=2e-5, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize(("heads", "dim"), [(16, 128), (9, 40)])
def test_gated_norm(heads, dim, device, dtype, assert_close):
    x = torch.randn(3, heads, dim).to(device, dtype)
    gate = 3 * torch.randn(3, 8 + heads * dim).to(device, dtype)[:, 8:]
    arguments = x, gate, torch.randn(dim, device=device), 1e-6
    assert_close(gates.gated_norm(*arguments), gates.gated_norm_reference(*arguments))


@pytest.mark.parametrize("width", [1023, 1025])
def test_sigmoid_gate(width, device, dtype, assert_close):
    x, gate, addend = 2 * torch.randn(3, 2, width).to(device, dtype)
    for arguments in (x, gate), (x, gate[:, :1].contiguous(), addend):
        assert_close(gates.sigmoid_gate(*arguments), gates.sigmoid_gate_reference(*arguments))


@pytest.mark.parametrize("hidden", [256, 300])
def test_a_reduced_vocabulary(hidden, device, dtype, assert_close):
    x, first = torch.randn(3, hidden).to(device, dtype), torch.randn(3, 100).to(device, dtype)
    lm_head = (torch.randn(5000, hidden) / 16).to(device, torch.float16)
    ids = (100 + torch.randperm(4900)[:300]).int().to(device)
    spans = torch.tensor([[0, 3], [3, 3], [3, 300]], dtype=torch.int32, device=device)
    ours, reference = vocabulary.widen(first, 5000), vocabulary.widen_reference(first, 5000)
    vocabulary.score_ids(x, lm_head, ids, spans, ours)
    vocabulary.score_ids_reference(x, lm_head, ids, spans, reference)
    assert ours.isfinite().sum(1).tolist() == [103, 100, 397]
    assert_close(ours, reference)
