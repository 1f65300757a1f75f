import pytest
import torch

from nebulasd.kernels import fused


@pytest.mark.parametrize(("width", "gain"), [(96, 0.25), (1024, 1.0), (2560, 1.0)])
def test_add_rms_norm(width, gain, device, dtype, assert_close):
    x, residual, weight = torch.randn(3, 3, width).to(device, dtype)
    x[0] = residual[0] = 0
    twin_residual = residual.clone()
    assert_close(
        fused.add_rms_norm(x, residual, weight[0], 1e-6, gain),
        fused.add_rms_norm_reference(x, twin_residual, weight[0], 1e-6, gain),
    )
    assert torch.equal(residual, twin_residual)
    alone = x, None, weight[0].float(), 1e-6
    assert_close(fused.add_rms_norm(*alone), fused.add_rms_norm_reference(*alone))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "normed"),
    [(16, 8, 128, 128, True), (15, 5, 24, 24, False), (3, 1, 40, 30, True), (2, 2, 256, 2, False)],
)
def test_rope_store(heads, kv_heads, dim, rotated, normed, device, dtype, assert_close):
    qkv = torch.randn(3, heads + 2 * kv_heads, dim).to(device, dtype)
    norms = torch.randn(heads + kv_heads, dim).to(qkv) if normed else None
    cos_sin = torch.rand(3, rotated, device=device)
    slots = torch.tensor([31, 0, 16], dtype=torch.int32, device=device)
    pool = torch.full((32, 3, 2, kv_heads, dim), torch.nan).to(qkv)
    twin_qkv, reference_pool = qkv.clone(), pool.clone()
    fused.rope_store(qkv, norms, 1e-6, cos_sin, slots, pool[:, 1])
    fused.rope_store_reference(twin_qkv, norms, 1e-6, cos_sin, slots, reference_pool[:, 1])
    assert_close(qkv, twin_qkv)
    assert_close(pool, reference_pool)


@pytest.mark.parametrize(("width", "gelu"), [(1023, False), (1024, False), (1025, False), (1025, True)])
def test_gate_mul(width, gelu, device, dtype, assert_close):
    gate_up = 3 * torch.randn(2, 2 * width).to(device, dtype)
    assert_close(fused.gate_mul(gate_up, gelu), fused.gate_mul_reference(gate_up, gelu))
