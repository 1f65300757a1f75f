import pytest
import torch

from nebulasd.kernels.dispatch import INTERPRETED

# The stand-in for CUDA would compare each reference with itself.
GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])


@pytest.fixture(params=["cpu" if INTERPRETED else GPU])
def device(request):
    """Where Triton runs: a GPU, or the CPU in the process that `test_interpreter.py` starts."""
    torch.manual_seed(0)
    return torch.device(request.param)


# The interpreter has no bfloat16 arithmetic.
@pytest.fixture(params=["float32", "float16"] + ([] if INTERPRETED else ["bfloat16"]))
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def assert_close(dtype):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]

    def check(ours, reference):
        torch.testing.assert_close(ours, reference, atol=tolerance, rtol=tolerance, equal_nan=True)

    return check
