import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    """With these two, a launcher runs the CPU's kernel, so the tests of a Triton kernel can serve for it."""
    torch.manual_seed(0)
    return torch.device("cpu")


@pytest.fixture
def dtype():
    return torch.float32


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)
