"""The Triton kernels' test cases, run on the CPU kernels."""

# ruff: noqa: F401
import pytest
import torch

from nebulasd.kernels import fused, moe
from nebulasd.kernels.cpu import team
from nebulasd.kernels.cpu.access import load_up_to, store_up_to
from nebulasd.kernels.cpu.functions import exp, log
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.moe import mix
from nebulasd.kernels.cpu.panels import to_panels
from nebulasd.kernels.cpu.pointers import Floats
from nebulasd.kernels.sampling import sample, sample_reference
from tests.kernels.attention.test_trees import test_a_token_of_a_tree_attends_as_it_would_in_its_own_chain
from tests.kernels.test_fused import test_add_rms_norm, test_gate_mul, test_rope_store
from tests.kernels.test_moe import dense_experts, test_routing
from tests.kernels.test_recurrent import (
    test_a_reduced_vocabulary,
    test_convolution_and_delta_rule,
    test_gated_norm,
    test_sigmoid_gate,
)
from tests.kernels.test_sampling import (
    SETTINGS,
    metadata_for,
    run,
    test_a_mask_comes_before_the_filters,
    test_accept,
    test_confidence_is_the_share_of_the_winning_score,
    test_filters_cut_at_the_exact_token,
    test_sample_matches_reference,
    test_ties_and_broken_rows,
)
from tests.quantize import random_packed


def test_float32_goes_to_the_kernel_and_16_bits_to_the_reference(monkeypatch):
    launches, run_launches = [], team.run
    monkeypatch.setattr(team, "run", lambda words: launches.append(run_launches(words)))
    fused.gate_mul(torch.ones(1, 2, dtype=torch.bfloat16))
    assert not launches
    fused.gate_mul(torch.ones(1, 2))
    assert len(launches) == 1


@Kernel
def _exp_and_log(program: int, x: Floats, exps: Floats, logs: Floats, count: int) -> None:
    at = program * 8
    store_up_to(exps + at, exp(load_up_to(x + at, 8, count - at, 1.0)), count - at)
    store_up_to(logs + at, log(load_up_to(x + at, 8, count - at, 1.0)), count - at)


def exp_and_log(x):
    out = torch.full((2, len(x) + 8), 7.0)
    _exp_and_log[-(-len(x) // 8)](x, *out, len(x))
    assert (out[:, len(x) :] == 7).all()
    return out[:, : len(x)].double()


def test_exp_and_log_are_within_two_units_of_the_last_place():
    x = torch.linspace(-87, 88, 100_003)
    torch.testing.assert_close(exp_and_log(x)[0], x.double().exp(), rtol=2 * 2**-23, atol=0)
    x = torch.cat([torch.logspace(-37, 38, 100_003), torch.linspace(0.5, 2, 100_000)])
    torch.testing.assert_close(exp_and_log(x)[1], x.double().log(), rtol=2 * 2**-23, atol=0)
    ends = exp_and_log(torch.tensor([0, -88, -torch.inf, torch.nan]))[0]
    assert ends[:3].tolist() == [1, 0, 0] and ends[3].isnan()


def test_many_seeds_sample_as_the_reference_does():
    logits, metadata = 3 * torch.randn(20 * len(SETTINGS), 1000), metadata_for(20 * SETTINGS)
    assert run(sample, logits, metadata) == run(sample_reference, logits, metadata)


@pytest.mark.parametrize("tokens", [1, 23])
@pytest.mark.parametrize("packed", [False, True])
def test_mixing(tokens, packed, assert_close):
    x, logits = torch.randn(tokens, 96), torch.randn(tokens, 5)
    logits[:, 3], logits[:, 1] = 3, -9
    matrices = dense_experts(5, 96, 48, x)
    if packed:
        matrices = [random_packed("int4", 16, True, *matrix.shape) for matrix in matrices]
    routing = moe.route(logits, None, 2, True)
    ours = mix(x, routing, *(to_panels(matrix, 5) for matrix in matrices))
    assert_close(ours, moe.mix_reference(x, routing, *matrices))


def test_an_experts_row_depends_on_no_other():
    x, logits = torch.randn(20, 32), torch.randn(20, 4)
    matrices = [to_panels(matrix, 4) for matrix in dense_experts(4, 32, 16, x)]
    whole = mix(x, moe.route(logits, None, 2, True), *matrices)
    x, logits = x.flip(0), logits.flip(0)
    x[[0, 19]] = logits[[0, 19]] = torch.nan
    out = mix(x, moe.route(logits, torch.arange(20) < 18, 2, True), *matrices)
    assert out[0].isnan().all() and not out[18:].any()
    assert torch.equal(out[1:18], whole.flip(0)[1:18])
