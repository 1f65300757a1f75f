import os
import subprocess
import sys

import pytest
import torch

from nebulasd.model import linear
from nebulasd.model.linear import Float16Linear, Float32Linear, make_linear

pytestmark = pytest.mark.skipif(not linear.FBGEMM, reason="PyTorch has these products only on x86")


@pytest.fixture
def weight():
    """bfloat16 values, in rows whose sizes span more than all of float16's range."""
    torch.manual_seed(0)
    return (torch.randn(300, 200) * torch.logspace(-20, 8, 300)[:, None]).bfloat16().float()


@pytest.mark.parametrize("panel", [None, 64])
@pytest.mark.parametrize("rows", [1, 6, 7, 15, 200])
def test_float16_weights_lose_no_bit(monkeypatch, weight, panel, rows):
    monkeypatch.setattr(linear, "_panel_width", lambda: panel)
    weight[5] = 0
    product = make_linear(weight.clone())
    assert isinstance(product, Float16Linear)
    assert torch.equal(product(torch.eye(200)[:rows]), weight.T[:rows])
    assert torch.equal(product(torch.eye(200)[:rows] * (1 + 2**-12)), weight.T[:rows] * (1 + 2**-12))


@pytest.mark.parametrize("value", [1 + 2**-12, 1.5 * 2**-40, float("inf"), float("nan")])
def test_a_tensor_with_one_weight_that_would_not_survive_stays_in_float32(value):
    weight = torch.ones(300, 8)
    weight[-1, -1] = value
    assert isinstance(make_linear(weight), Float32Linear)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("sizes", [[1], [1000, 1, 0.01, 0]])
def test_each_row_is_right_whatever_the_size_of_the_others(int8, sizes):
    torch.manual_seed(0)
    weight, bias = torch.randn(64, 256).bfloat16().float(), torch.randn(64) / 10
    x = torch.randn(len(sizes), 256) * torch.tensor(sizes)[:, None]
    expected = x @ weight.T + bias
    error = (make_linear(weight, bias, int8=int8)(x) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < (0.03 if int8 else 1e-6) and (error.max() > 1e-4) == int8


def test_nan_in_an_int8_input_spoils_only_its_row():
    product = make_linear(torch.ones(8, 8), int8=True)
    assert product(torch.full((1, 8), torch.nan)).isnan().all()
    x = torch.ones(2, 8)
    x[0] = torch.nan
    torch.testing.assert_close(product(x)[1], torch.full((8,), 8.0), rtol=0.02, atol=0)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the rest ran under AVX2")
def test_the_same_under_avx2():
    held = dict(FBGEMM_ENABLE_INSTRUCTIONS="AVX2", ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2")
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | held, check=True)
