"""The ways of moving KV that `bench interference` compares, and the DMA process that serves half of them."""

import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch

from nebulasd.ragged import BLOCK, blocks_for
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.layout import StageModel
from nebulasd.runtime.worker.movers import (
    Mover,
    kernel_mover,
    kv_tensor,
    memcpy_mover,
    pin,
    remote_mover,
    serve_copies,
)
from nebulasd.scheduler.messages import Ints

MIB = 1 << 20


class Way(NamedTuple):
    """One way to copy KV. `stream` and `process` are the engine's two movers.

    `thread` issues the same memcpys as `process`, but from a thread of the worker.
    """

    mover: str
    direction: str  # h2d or d2h
    chunk_mib: int | None = None  # the most MiB in flight; None submits the whole copy at once

    @property
    def label(self) -> str:
        return self.mover + (f", {self.chunk_mib} MiB chunks" if self.chunk_mib else "")

    def make(self, pool: torch.Tensor, host: torch.Tensor) -> Mover:
        if self.mover == "stream":
            return kernel_mover(pool, host, self.direction == "d2h")
        return memcpy_mover(pool, host, self.direction == "d2h", self.chunk_mib and self.chunk_mib * MIB)


def all_ways(chunks_mib: Sequence[int]) -> list[Way]:
    kinds = [("stream", None), *((m, chunk) for m in ("thread", "process") for chunk in (None, *chunks_mib))]
    return [Way(mover, direction, chunk) for direction in ("h2d", "d2h") for mover, chunk in kinds]


def scattered(tokens: int, first_block: int, blocks: int) -> Ints:
    """Return (pool slot, host slot, count) segments between shuffled blocks, as in a used KV pool."""
    rng = np.random.default_rng(0)
    used = blocks_for(tokens)
    near, far = first_block + rng.permutation(blocks)[:used], rng.permutation(blocks)[:used]
    counts = np.minimum(BLOCK, tokens - BLOCK * np.arange(used))
    return np.stack([near * BLOCK, far * BLOCK, counts], 1).astype(np.int32).ravel()


def connect(
    ways: Sequence[Way],
    pipes: dict[Way, Connection],
    pool: torch.Tensor,
    arena: Arena | None,
    host: torch.Tensor,
) -> dict[Way, Mover]:
    """Return a mover for each way. `pipes` lead to `dma_main`, and `arena` backs a CPU's KV pool."""
    if pool.is_cuda:
        pin(host)
    first = next(iter(pipes.values()))
    first.send(arena or pool)  # a CUDA tensor travels as an IPC handle
    first.recv_bytes()
    return {way: remote_mover(pipes[way]) if way in pipes else way.make(pool, host) for way in ways}


def dma_main(pipes: dict[Way, Connection], stage: StageModel, store: Arena) -> None:
    """The DMA process: serve each way's copies on its pipe, until the other ends close."""
    torch.set_num_threads(1)
    first = next(iter(pipes.values()))
    host = kv_tensor(store, stage)
    try:
        shared = first.recv()
    except EOFError:
        return
    pool = kv_tensor(shared, stage) if isinstance(shared, Arena) else shared
    if pool.is_cuda:
        torch.cuda.set_device(pool.device)
        pin(host)
    threads = [threading.Thread(target=_serve, args=(p, way.make(pool, host))) for way, p in pipes.items()]
    first.send_bytes(b"")
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if pool.is_cuda:
        torch.cuda.profiler.stop()  # has nsys flush its trace


def _serve(pipe: Connection, move: Mover) -> None:
    try:
        serve_copies(pipe, move)
    except EOFError:
        pass
    finally:
        pipe.close()  # after a failed copy, the other end hears of it rather than waits
