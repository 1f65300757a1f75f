"""The two ways to move KV between a device's KV pool and a host store. Neither has a staging buffer."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch

from nebulasd.kernels.transfer import copy_kv
from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.links import Child, Link
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.fleet.stores import Store
from nebulasd.runtime.setup.layout import Setup, StageModel
from nebulasd.runtime.worker.ranges import annotate
from nebulasd.scheduler.messages import Ints

CHUNK_BYTES = 32 << 20  # of host-to-device copies in flight (appendix E.5)

# A mover copies segments in one direction, and returns once they have landed. Only one thread calls it.
Mover = Callable[[Ints], None]

_registered: dict[int, int] = {}  # the pinned blocks at each address
_registering = threading.Lock()


def kv_tensor(arena: Arena, stage: StageModel) -> torch.Tensor:
    return torch.frombuffer(arena.bytes, dtype=getattr(torch, stage.dtype)).view(-1, BLOCK, stage.kv_width)


def pin(host: torch.Tensor, may_shrink: bool = False) -> torch.Tensor:
    """Register a host store with CUDA, once per process, so that GPUs address it directly.

    Returns the blocks that are pinned. They are one range, since a copy may not span two.
    """
    portable_and_mapped = 3
    with _registering:
        blocks = len(host)
        while host.data_ptr() not in _registered:
            size = host[:blocks].nbytes
            error = int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), size, portable_and_mapped))
            if not error:
                _registered[host.data_ptr()] = blocks
                if blocks < len(host):
                    print(
                        f"nebulasd: warning: a host store of {host.nbytes:,} bytes could not be pinned, "
                        f"so it has {size:,}",
                        file=sys.stderr,
                    )
                break
            with suppress(RuntimeError):  # CUDA keeps the error for the next launch to raise, once
                torch.zeros(1, device="cuda").add_(1)
            if not may_shrink or blocks == 1:
                raise ValueError(
                    f"cannot pin a host store of {size:,} bytes (CUDA error {error}); lower --host-kv-tokens"
                )
            blocks //= 2
        return host[: _registered[host.data_ptr()]]


def unpin(host: torch.Tensor) -> None:
    """Undo `pin`, if it was called, in a process that outlives the store. Its address may be used again."""
    with _registering:
        if _registered.pop(host.data_ptr(), None):
            torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


class SideStream:
    """A separate CUDA stream on a GPU. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Send the work issued inside the block to this stream, and wait for it on leaving."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield
            event = torch.cuda.Event(blocking=True)  # sleeps, where waiting on a stream would spin
            event.record()
            event.synchronize()


def kernel_mover(pool: torch.Tensor, host: torch.Tensor, to_host: bool) -> Mover:
    """`--transfer stream`: one gather or scatter launch."""
    stream = SideStream(pool.device)

    def move(segments: Ints) -> None:
        with stream.awaited():
            copy_kv(pool, host, torch.tensor(segments.reshape(-1, 3), device=pool.device), to_host=to_host)

    return move


def copy_plan(segments: Ints, window: int) -> list[list[tuple[int, int, int]]]:
    """Merge adjacent segments into (device slot, host slot, tokens) copies.

    The copies are returned in groups of at most `window` tokens.
    """
    groups: list[list[tuple[int, int, int]]] = []
    room = 0
    for device, host, count in segments.reshape(-1, 3).tolist():
        if count > room:
            groups.append([])
            room = window
        room -= count
        copies = groups[-1]
        if copies and (copies[-1][0] + copies[-1][2], copies[-1][1] + copies[-1][2]) == (device, host):
            device, host, before = copies.pop()
            count += before
        copies.append((device, host, count))
    return groups


def memcpy_mover(pool: torch.Tensor, host: torch.Tensor, to_host: bool, chunk_bytes: int | None) -> Mover:
    """Copy-engine transfers only, with at most `chunk_bytes` in flight."""
    stream, slots, host_slots = SideStream(pool.device), pool.flatten(0, 1), host.flatten(0, 1)
    window = max(BLOCK, chunk_bytes // slots[0].nbytes) if chunk_bytes else 1 << 62

    def move(segments: Ints) -> None:
        for copies in copy_plan(segments, window):
            with stream.awaited():
                for device, stored, count in copies:
                    on_device = slots[device : device + count]
                    on_host = host_slots[stored : stored + count]
                    if to_host:
                        on_host.copy_(on_device, non_blocking=True)
                    else:
                        on_device.copy_(on_host, non_blocking=True)

    return move


def remote_mover(pipe: Connection) -> Mover:
    """`--transfer process`: the DMA process at the other end of `pipe` makes the copies."""

    def move(segments: Ints) -> None:
        pipe.send_bytes(segments.tobytes())
        pipe.recv_bytes()

    return move


def serve_copies(pipe: Connection, move: Mover) -> None:
    while True:
        segments = np.frombuffer(pipe.recv_bytes(), np.int32)
        with annotate("copy"):
            move(segments)
        pipe.send_bytes(b"")


def connect(
    link: Link, stage: StageModel, pool: torch.Tensor, arena: Arena | None, stage_blocks: int
) -> tuple[tuple[Mover, ...], int]:
    """Return a worker's (fetch, export) movers and the size in blocks of its host store, if it has one.

    `arena` is the memory of a CPU's KV pool, which a DMA process has to map. `stage_blocks` counts the blocks
    of all the stage's KV pools on this device.
    """
    if link.store is None:
        return (), 0
    if link.dma:
        blocks = link.store.wanted(stage_blocks)
        link.dma[0].send((arena or pool, blocks))  # a CUDA tensor travels as an IPC handle
        return (remote_mover(link.dma[0]), remote_mover(link.dma[1])), link.dma[0].recv()
    return kernel_movers(link.store, link.rank, stage, pool, stage_blocks)


def kernel_movers(
    store: Store, rank: int, stage: StageModel, pool: torch.Tensor, stage_blocks: int
) -> tuple[tuple[Mover, ...], int]:
    """Return the (fetch, export) movers of a worker that makes its own copies, and its host store's size."""
    host = _map_store(store, rank, stage, store.wanted(stage_blocks), pool)
    fetch, export = kernel_mover(pool, host, False), kernel_mover(pool, host, True)
    export(np.zeros(3, np.int32))  # no tokens: this only compiles the kernel
    return (fetch, export), len(host)


def _map_store(store: Store, rank: int, stage: StageModel, blocks: int, pool: torch.Tensor) -> torch.Tensor:
    host = kv_tensor(store.parts[rank], stage)[:blocks]
    return pin(host, may_shrink=not store.settled) if pool.is_cuda else host


def dma_main(control: Connection, status: Arena, row: int, setup: Setup, links: Sequence[Link]) -> None:
    """The DMA process of appendix E.4. Here `links` hold its ends of the pipes."""
    child = Child(control, status, row)

    def attach(link: Link) -> None:
        torch.set_num_threads(1)
        stage = setup.stages[link.role.stage]
        shared, blocks = link.dma[0].recv()
        pool = kv_tensor(shared, stage) if isinstance(shared, Arena) else shared
        if pool.is_cuda:
            torch.cuda.set_device(pool.device)
        assert link.store is not None
        host = _map_store(link.store, link.rank, stage, blocks, pool)
        link.dma[0].send(len(host))
        child.spawn(partial(serve_copies, link.dma[1], memcpy_mover(pool, host, True, None)))
        serve_copies(link.dma[0], memcpy_mover(pool, host, False, CHUNK_BYTES))

    for link in links:
        child.spawn(partial(attach, link))
    threading.Event().wait()
