import numpy as np
import pytest
import torch

from nebulasd.kernels.cpu.dot_matmul import CHUNK, ROWS, dot_matmul
from nebulasd.kernels.cpu.dots import HAS_BFLOAT16_DOT
from nebulasd.kernels.cpu.matrices import look_up
from nebulasd.kernels.cpu.word_panels import PANEL, to_word_panels
from nebulasd.kernels.packed import dequantize, pack, stack
from tests.quantize import GRIDDED, LAYOUTS, int8_rows, random_packed

INTEGERS = [layout for layout in (*LAYOUTS, *GRIDDED) if layout[0] != "fp8"]
needs_bfloat16_dot = pytest.mark.skipif(not HAS_BFLOAT16_DOT, reason="this CPU has no fast bfloat16 dot")
FORMS = [*INTEGERS, pytest.param("bfloat16", marks=needs_bfloat16_dot)]


def random_matrix(form, outputs):
    """The matrix's inputs are no multiple of a group, where the form allows that."""
    if form == "bfloat16":
        return torch.randn(outputs, 301).bfloat16()
    return random_packed(*form, outputs, 512 if form[1] > 32 else 160 if form[1] else 301)


def quantized_rows(x, panels):
    if panels.bits == 16:
        return x.bfloat16().float()
    return int8_rows(x, panels.group if panels.bits == 4 else min(panels.group, 32))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("outputs", [1, PANEL, 2 * PANEL + 1])
def test_each_row_is_its_quantized_inputs_times_the_weights(form, outputs):
    matrix, bias = random_matrix(form, outputs), torch.randn(outputs)
    x = torch.randn(2 * ROWS + 1, matrix.shape[1]) * torch.logspace(-3, 6, 2 * ROWS + 1)[:, None]
    x[2], x[3, 7], x[4] = x[2].abs(), 1e4, 0
    panels, weight = to_word_panels(matrix), dequantize(matrix).double()
    sizes = x.double().norm(dim=1, keepdim=True) * weight.square().mean().sqrt() + 1
    expected = quantized_rows(x, panels).double() @ weight.T + bias
    torch.testing.assert_close(dot_matmul(x, panels, bias) / sizes, expected / sizes, atol=1e-5, rtol=0)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_row_alone(form, value):
    panels = to_word_panels(random_matrix(form, 5))
    x = torch.randn(3, panels.inputs)
    sound = dot_matmul(x, panels)
    x[1, -1] = value
    out = dot_matmul(x, panels)
    assert torch.equal(out[::2], sound[::2]) and not out[1].isfinite().any()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("highest", [False, True])
def test_the_largest_sums_do_not_saturate(bits, sign, highest):
    codes = torch.full((3, 256), 2**bits - 1 if highest else 0, dtype=torch.uint8)
    grids = torch.full((3, 8), 17) if bits == 4 else None
    panels = to_word_panels(pack(f"int{bits}", codes, torch.ones(3, 2), None, 128, grids=grids))
    for rows in 1, 3 * ROWS:
        out = dot_matmul(torch.full((rows, 256), 127.0 * sign), panels)
        assert (out == 256 * 127 * sign * (127 if highest else -128)).all()


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_rows_bits_depend_on_no_other_row_and_on_no_thread_count(form, threads):
    panels = to_word_panels(random_matrix(form, 3 * PANEL))
    x = torch.randn(2 * CHUNK + 1, panels.inputs)
    alone = torch.cat([dot_matmul(row[None], panels) for row in x])
    threads(3)
    for rows in [*range(3 * ROWS + 2), CHUNK, CHUNK + 1, len(x)]:
        assert torch.equal(dot_matmul(x[:rows], panels), alone[:rows])


@pytest.mark.parametrize("form", [GRIDDED[0], ("int8", 256, True)], ids=str)
def test_each_job_takes_its_own_matrix_and_rows(form):
    matrices = [random_matrix(form, PANEL + 3) for _ in range(3)]
    x = torch.randn(CHUNK + 9, matrices[0].inputs)
    jobs = torch.tensor([[2, 0, 2], [0, 2, CHUNK + 7], [3, CHUNK + 9, 0]], dtype=torch.int32)
    out = dot_matmul(x, to_word_panels(stack(matrices), 3), None, jobs)
    assert torch.equal(out[:2], dot_matmul(x[:2], to_word_panels(matrices[2])))
    assert torch.equal(out[2:], dot_matmul(x[2:], to_word_panels(matrices[0])))


@pytest.mark.parametrize("form", [("int4", 128, "grids"), ("int8", 128, False)], ids=str)
def test_every_instruction_set_gives_the_bits_of_the_formula(form):
    """`test_compiler.py` runs this for each of them. The formula's float32 steps are emulated in float64."""
    matrix, span = random_matrix(form, 2 * PANEL), 128 if form[0] == "int4" else 32
    x = torch.randn(3 * ROWS, 512)
    spans = x.unflatten(1, (-1, span))
    peaks = spans.abs().amax(2, keepdim=True)
    inputs = (spans * (torch.full_like(peaks, 127) / peaks)).round().double()
    scales = matrix.scales.double()
    weights = (dequantize(matrix) / scales.T.repeat_interleave(128, 1)).round().unflatten(1, (-1, span))
    terms = torch.einsum("rsi,osi->sro", inputs, weights) * (peaks / 127).double().transpose(0, 1)
    expected = torch.zeros(len(x), 2 * PANEL)
    for group, scale in zip(terms.split(128 // span), scales):
        scaled = torch.zeros_like(expected)
        for term in group:
            scaled = (term + scaled).float()
        expected = (scaled * scale + expected).float()
    for rows in ROWS, len(x):
        np.testing.assert_array_equal(dot_matmul(x[:rows], to_word_panels(matrix)), expected[:rows])


@pytest.mark.parametrize("group", [0, 16, 128])
def test_rows_of_an_8_bit_matrix_can_be_looked_up(group):
    matrix = random_matrix(("int8", group, False), PANEL + 5)
    ids = torch.randint(PANEL + 5, (40,), dtype=torch.int32)
    assert torch.equal(look_up(to_word_panels(matrix), ids), dequantize(matrix)[ids])
