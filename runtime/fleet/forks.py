"""The fork server, from which workers start fast: it has imported torch, but never touches CUDA."""

import os
import threading
import time
from contextlib import suppress
from multiprocessing import forkserver, get_context
from typing import Any

import psutil

from nebulasd.runtime.fleet.fleet import TICK_S


def start_forkserver() -> Any:
    """Set the workers' environment, start the fork server and return its multiprocessing context."""
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # OpenMP spins just long enough to bridge two operators
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # huge pages, for a CPU's weights
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # oneDNN keeps a kernel for every batch size that it has met
    # NUMBA_DISABLE_JIT is meant for the caller's code. Our CPU kernels cannot run as plain Python.
    os.environ.pop("NUMBA_DISABLE_JIT", None)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Drop `expandable_segments`, since CUDA IPC cannot share memory that is allocated that way.
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        kept = [
            part for part in os.environ.pop(name, "").split(",") if part and "expandable_segments" not in part
        ]
        if kept:
            os.environ[name] = ",".join(kept)
    forkserver.set_forkserver_preload(["torch.multiprocessing", "nebulasd.runtime.worker.execution"])
    forkserver.ensure_running()
    return get_context("forkserver")


class ForkWatch:
    """Detects a dead or stopped fork server, without which a node can neither start nor reap workers."""

    def __init__(self, timeout_s: float) -> None:
        self.failure: str | None = None
        self._server = psutil.Process(vars(forkserver._forkserver)["_forkserver_pid"])
        threading.Thread(target=self._watch, args=(timeout_s,), daemon=True).start()

    def _watch(self, timeout_s: float) -> None:
        """Poll the fork server, and kill it if it stays stopped.

        This runs on a thread because starting a worker blocks on the server. The kill ends that wait.
        """
        stopped_s = 0.0
        with suppress(psutil.NoSuchProcess):
            while (status := self._server.status()) != psutil.STATUS_ZOMBIE:
                stopped_s = stopped_s + TICK_S if status == psutil.STATUS_STOPPED else 0
                if stopped_s > timeout_s:
                    self.failure = f"the fork server was stopped for {timeout_s:g} s (--hang-timeout-s)"
                    self._server.kill()
                time.sleep(TICK_S)
        self.failure = self.failure or "the fork server died"
