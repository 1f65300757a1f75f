import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    """On a CPU in float32, a launcher runs the CPU kernel, so the Triton kernels' tests cover it too."""
    torch.manual_seed(0)
    return torch.device("cpu")


@pytest.fixture
def dtype():
    return torch.float32


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)
