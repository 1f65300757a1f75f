import os

import pytest
import torch

from tests.tiny import make_pair

# Tests run side by side on tiny models, where threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """For each architecture, the folders of a tiny random (target, draft)."""
    return {arch: make_pair(tmp_path_factory.mktemp(arch), arch) for arch in ("qwen3", "llama")}
