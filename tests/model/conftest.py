import pytest
import torch

from tests.model.driver import load, make_drafter, make_verifier


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The twins, or the Triton kernels inside CUDA graphs."""
    return torch.device(request.param)


@pytest.fixture
def target(pairs):
    return pairs["qwen3"][0]


@pytest.fixture
def verifier(target, device):
    return make_verifier(load(target, device))


@pytest.fixture
def drafter(pairs, device):
    return make_drafter(pairs["qwen3"][1], device)
