import pytest
import torch

from nebulasd.kernels import fused


@pytest.mark.parametrize("width", [96, 1024, 2560])
def test_add_rms_norm(width, device, dtype, assert_close):
    x, residual, weight = torch.randn(3, 3, width).to(device, dtype)
    x[0] = residual[0] = 0
    twin_residual = residual.clone()
    assert_close(
        fused.add_rms_norm(x, residual, weight[0], 1e-6),
        fused.add_rms_norm_twin(x, twin_residual, weight[0], 1e-6),
    )
    assert torch.equal(residual, twin_residual)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(16, 8, 128, True), (15, 5, 24, False)])
def test_rope_store(heads, kv_heads, dim, normed, device, dtype, assert_close):
    qkv = torch.randn(3, heads + 2 * kv_heads, dim).to(device, dtype)
    norms = torch.randn(heads + kv_heads, dim).to(qkv) if normed else None
    rotations = torch.rand(3, dim, device=device)
    slots = torch.tensor([31, 0, 16], dtype=torch.int32, device=device)
    pool = torch.full((32, 3, 2, kv_heads, dim), torch.nan).to(qkv)
    twin_qkv, twin_pool = qkv.clone(), pool.clone()
    fused.rope_store(qkv, norms, 1e-6, rotations, slots, pool[:, 1])
    fused.rope_store_twin(twin_qkv, norms, 1e-6, rotations, slots, twin_pool[:, 1])
    assert_close(qkv, twin_qkv)
    assert_close(pool, twin_pool)


@pytest.mark.parametrize("width", [1023, 1024, 1025])
def test_silu_mul(width, device, dtype, assert_close):
    gate_up = 3 * torch.randn(2, 2 * width).to(device, dtype)
    assert_close(fused.silu_mul(gate_up), fused.silu_mul_twin(gate_up))
