import pytest
import torch

from nebulasd.kernels.cpu.float_matmul import ROWS, multiply
from nebulasd.kernels.cpu.panels import PANEL, to_panels
from nebulasd.kernels.packed import dequantize
from tests.quantize import LAYOUTS, random_packed

DENSE = [torch.float32, torch.bfloat16, torch.float16]
FORMS = [*DENSE, *LAYOUTS, ("int4", 512, True)]


def random_matrix(form, outputs):
    """The matrix's inputs are no multiple of a run, nor of the streams, where the form allows that."""
    if form in DENSE:
        return torch.randn(outputs, 301).to(form)
    return random_packed(*form, outputs, 1024 if form[1] > 32 else 160 if form[1] else 301)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("outputs", [1, PANEL, 2 * PANEL + 1])
def test_each_row_is_that_of_float32_whatever_the_size_of_the_others(form, outputs):
    matrix, bias = random_matrix(form, outputs), torch.randn(outputs)
    x = torch.randn(2 * ROWS + 1, matrix.shape[1]) * torch.logspace(0, 6, 2 * ROWS + 1)[:, None]
    x[1, 5] = torch.nan
    x[2] = x[2].abs()  # sums that do not cancel a zero point
    weight = dequantize(matrix).double()
    sizes = x.double().norm(dim=1, keepdim=True) * weight.square().mean().sqrt()
    out = multiply(x, to_panels(matrix), bias)
    torch.testing.assert_close(
        out / sizes, (x.double() @ weight.T + bias) / sizes, atol=1e-5, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_code_becomes_its_weight(form):
    matrix = random_matrix(form, PANEL + 3)
    assert torch.equal(multiply(torch.eye(matrix.shape[1]), to_panels(matrix)), dequantize(matrix).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_weight_keeps_its_value(dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 16).nan_to_num(0, 0, 0)
    assert torch.equal(multiply(torch.eye(16), to_panels(weight)), weight.float().T)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_rows_bits_depend_on_no_other_row_and_on_no_thread_count(form, threads):
    matrix = random_matrix(form, 3 * PANEL)
    x, panels = torch.randn(3 * ROWS + 1, matrix.shape[1]), to_panels(matrix)
    alone = torch.cat([multiply(row[None], panels) for row in x])
    threads(3)
    for rows in range(len(x) + 1):
        assert torch.equal(multiply(x[:rows], panels), alone[:rows])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_panels_hold_little_more_than_the_bits(layout):
    matrix = random_packed(*layout, 2 * PANEL, 512)
    assert matrix.words.nbytes < to_panels(matrix).nbytes < 1.05 * matrix.nbytes
