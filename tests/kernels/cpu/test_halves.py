import pytest
import torch

from nebulasd.kernels.cpu.float_types import FLOAT_ACCESS
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Constant

NARROW = [torch.bfloat16, torch.float16]


@Kernel
def _convert(_: int, source: Bytes, out: Bytes, count: int, READ: Constant, WRITE: Constant) -> None:
    for at in range(0, count, LANES):
        WRITE(out, at, READ(source, at, count - at), count - at)


def convert(x, dtype):
    out = torch.empty(len(x), dtype=dtype)
    _convert[1](x, out, len(x), FLOAT_ACCESS[x.dtype].read, FLOAT_ACCESS[dtype].write)
    return out


def every(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_is_widened_exactly(dtype):
    torch.testing.assert_close(
        convert(every(dtype), torch.float32), every(dtype).float(), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_values_and_the_points_between_them_round_to_even(dtype):
    values = every(dtype).float()
    middles = values[:-1] / 2 + values[1:] / 2
    x = torch.cat([values, middles, middles * (1 + 2**-20), middles * (1 - 2**-20)])
    expected = x.clamp(-65504, 65504) if dtype == torch.float16 else x
    torch.testing.assert_close(convert(x, dtype), expected.to(dtype), atol=0, rtol=0, equal_nan=True)
