import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from nebulasd.kernels.dispatch import INTERPRETED
from nebulasd.kernels.packed import dequantize, load_tile, tile_arguments
from nebulasd.kernels.quantized import Tiling, multiply, multiply_reference
from tests.quantize import GRIDDED, LAYOUTS, random_packed


@triton.jit
def _widen(
    out, words, scales, zeros, grids,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    rows, first = tl.arange(0, OUTPUTS), tl.program_id(0) * 128
    tile = load_tile(
        words, scales, zeros, grids, rows, first, OUTPUTS, INPUTS, KIND, GROUP, 128, out.dtype.element_ty
    )
    column = first + tl.arange(0, 128)[None, :]
    tl.store(out + rows[:, None] * INPUTS + column, tile, mask=column < INPUTS)


@pytest.fixture
def bfloat16_arithmetic(monkeypatch):
    """The interpreter holds bfloat16 as integers, and would multiply those. This lends it PyTorch's."""
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def tensor(handle):
        values = torch.from_numpy(np.array(handle.data))
        return values.view(torch.bfloat16).float() if handle.dtype.scalar.is_bf16() else values

    def handle(values):
        return TensorHandle(torch.as_tensor(values).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    binary_op, cast = InterpreterBuilder.binary_op, InterpreterBuilder.create_fp_trunc

    def compute(self, left, right, op):
        if not left.dtype.scalar.is_bf16():
            return binary_op(self, left, right, op)
        return handle(op(tensor(left).numpy(), tensor(right).numpy()))

    def narrow(self, source, dtype):
        return handle(tensor(source)) if dtype.scalar.is_bf16() else cast(self, source, dtype)

    monkeypatch.setattr(InterpreterBuilder, "binary_op", compute)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_trunc", narrow)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("kind", "group", "zeros"), LAYOUTS + GRIDDED)
def test_every_code_becomes_its_weight_rounded_once(kind, group, zeros, dtype, device, bfloat16_arithmetic):
    matrix = random_packed(kind, group, zeros, 16, 512 if group > 32 else 160, device)
    out = torch.empty(matrix.shape, dtype=dtype, device=device)
    _widen[(triton.cdiv(matrix.inputs, 128),)](out, **tile_arguments(matrix))
    assert torch.equal(out, dequantize(matrix).to(dtype))


@pytest.mark.parametrize(("kind", "group", "zeros"), LAYOUTS)
def test_a_matmul_is_split_along_its_inputs(kind, group, zeros, device, dtype, assert_close):
    matrix = random_packed(kind, group, zeros, 40, 768 if group > 32 else 608, device)
    x, bias = torch.randn(3, matrix.inputs).to(device, dtype), torch.randn(40).to(device, dtype)
    x[1, 7] = torch.nan
    assert_close(multiply(x, matrix, bias), multiply_reference(x, matrix, bias))


@pytest.mark.parametrize("rows", [0, 1, 16, 17, 33, 65, 129, 257])
def test_rows_on_either_side_of_each_tile(rows, device, dtype, assert_close):
    matrix = random_packed("int4", 32, True, 130 if dtype.itemsize == 2 else 33, 96, device)
    x = torch.randn(rows, 192).to(device, dtype)[:, :96]
    bias = torch.randn(matrix.shape[0]).to(x) if rows % 2 else None
    assert_close(multiply(x, matrix, bias), multiply_reference(x, matrix, bias))


def test_splits_are_summed_in_float32(device):
    matrix = random_packed("int8", 0, False, 16, 256, device)
    matrix.words[:, 32:] = matrix.words[:, :32]
    x = (torch.randn(1, 128) * 1000).to(device, torch.float16)
    x = torch.cat([x, -x], 1)
    matrix.scales.fill_(1)  # so each of the two splits is far past float16's largest value
    assert not multiply(x, matrix, None, Tiling(16, 16, 64, warps=4, stages=2, per_sm=8)).any()


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("rows", [1, 16, 160, 256, 2048])
@pytest.mark.parametrize(
    ("kind", "group", "zeros"), [("int4", 128, True), ("int8", 0, False), ("fp8", 128, False)]
)
def test_a_large_matmul_is_right_and_the_same_in_every_run(kind, group, zeros, rows):
    matrix = random_packed(kind, group, zeros, 4096, 12288, torch.device("cuda"))
    x = torch.randn(rows, 12288, device="cuda", dtype=torch.bfloat16)
    first = multiply(x, matrix, None)
    torch.testing.assert_close(first, multiply_reference(x, matrix, None), atol=3e-2, rtol=3e-2)
    assert all(torch.equal(multiply(x, matrix, None), first) for _ in range(5))
