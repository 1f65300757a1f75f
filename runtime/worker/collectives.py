"""Communication between the tensor-parallel ranks of a target: collectives, and agreement at start-up.

Gloo carries the values that ranks agree on, and CPU tensors. Each GPU has one NCCL communicator, which one
thread uses at a time, because operations of two communicators that overlap on a GPU can deadlock. The
communicator is never destroyed, since that waits for every graph that has captured it; the process just ends.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nebulasd.model.network.shard import WHOLE, Shard
from nebulasd.runtime.fleet.links import COMPUTE, Link

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",  # and no plug-in with listeners of its own; GPUs meet by P2P or shared memory
    "NCCL_RAS_ENABLE": "0",  # it listens on a fixed port
    # The node's supervisor detects hangs, since torch's watchdog cannot see into a graph's replay.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # a wait on the host cannot be captured
}
NEVER = timedelta(days=20)  # its milliseconds fit 32 bits


class Alone:
    """The interface of `Ranks` for a worker on one device, which has no other rank to agree with."""

    shard = WHOLE

    def least(self, value: int) -> int:
        return value

    def slowest(self, seconds: float) -> float:
        return seconds

    @contextmanager
    def in_step(self) -> Iterator[None]:
        yield


ALONE = Alone()


class Ranks(Alone):
    def __init__(self, link: Link, size: int, device: torch.device, status: np.ndarray) -> None:
        """Returns once all ranks have connected. `status` is this process's row of the status table."""
        assert link.rendezvous is not None
        self.shard = Shard(link.rank, size, self._all_reduce, self._all_gather)
        self._status = status
        os.environ.update(ENVIRONMENT)
        os.environ.pop("NCCL_COMM_ID", None)  # it names an address and a port
        store = dist.FileStore(f"/proc/self/fd/{link.rendezvous.number}")
        store.set_timeout(NEVER)
        status[COMPUTE] = time.monotonic()
        dist.init_process_group("gloo", store=store, rank=link.rank, world_size=size, timeout=NEVER)
        self._group = self._connect_gpus() if device.type == "cuda" else None
        self._all_reduce(torch.zeros(1, device=device)).item()  # NCCL connects now, before memory is counted
        status[COMPUTE] = 0

    def _connect_gpus(self) -> dist.ProcessGroup:
        if not dist.is_nccl_available():
            raise ValueError(
                f"tensor_parallel_size needs NCCL on GPUs, and torch {torch.__version__} has none"
            )
        kinds = [""] * self.shard.size
        dist.all_gather_object(kinds, torch.cuda.get_device_name())
        if len(set(kinds)) > 1:  # they might choose different kernels, and capture different graphs
            raise ValueError(
                f"tensor_parallel_size needs GPUs of one kind, not {' and '.join(dict.fromkeys(kinds))}; "
                "change --target-devices"
            )
        return dist.new_group(backend="nccl", timeout=NEVER)

    def least(self, value: int) -> int:
        return int(self._agree(value, dist.ReduceOp.MIN))

    def slowest(self, seconds: float) -> float:
        return self._agree(seconds, dist.ReduceOp.MAX)

    def _agree(self, value: float, how: dist.ReduceOp.RedOpType) -> float:
        agreed = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(agreed, how)
        self._progress()
        return agreed.item()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Wrap start-up work that runs collectives.

        On entry, a rank waits for the others however long they take to load. Inside, the node treats a long
        time without a collective as a hang.
        """
        self.least(0)
        self._status[COMPUTE] = time.monotonic()
        yield
        self._status[COMPUTE] = 0

    def _progress(self) -> None:
        if self._status[COMPUTE]:
            self._status[COMPUTE] = time.monotonic()

    def _all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._group)
        self._progress()
        return x

    def _all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.shard.size, *x.shape)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name
        gather(gathered.flatten(), x.flatten(), group=self._group)
        return gathered
