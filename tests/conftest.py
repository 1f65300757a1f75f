import gc
import os
import sys

import pytest
import torch

from tests import forks
from tests.standin import settings
from tests.tiny import make_pair

# Tests run side by side on tiny models, where threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Hundreds of throwaway models would litter the user's weight cache.
os.environ["NEBULASD_CACHE_GB"] = "0"


def pytest_configure():
    if settings.active() or not torch.cuda.is_available():  # a real GPU gets workers as users do
        forks.start()


@pytest.fixture(autouse=True)
def own_forks(request, monkeypatch):
    if request.node.get_closest_marker("own_forks"):
        monkeypatch.setattr(sys, "path", [path for path in sys.path if path != str(forks.SITE)])


def pytest_collection_modifyitems(items):
    unmet = {}
    if not torch.cuda.is_available():
        unmet["gpu"] = "needs a CUDA device"
    if settings.active():
        unmet["real_gpu"] = "the stand-in for CUDA cannot run it"
    else:
        unmet["standin"] = "runs in `make gpu-standin`"
    for item in items:
        for marker, reason in unmet.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """For each architecture, the folders of a tiny random (target, draft)."""
    made = {arch: make_pair(tmp_path_factory.mktemp(arch), arch) for arch in ("qwen3", "llama")}
    gc.freeze()  # each capture starts with a collection, which would otherwise walk all of transformers
    yield made
    gc.unfreeze()
