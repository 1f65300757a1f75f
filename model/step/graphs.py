"""Replays a step as a CUDA graph or, on a CPU, as a tape; and stages the step's inputs and results."""

import gc
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.cpu import tape
from nebulasd.kernels.cpu.copies import LOWERINGS
from nebulasd.kernels.transfer import copy_int32
from nebulasd.model.step.limits import Int32s
from nebulasd.ragged import Ints

MAX_GRAPH = 4096  # tokens; a larger forward takes the GPU longer than its launches take the host
MAX_TAPE = 128  # tokens; the same limit for a CPU's tapes

Call = Callable[[], None]
Record = Callable[[Call], Call]


def buckets(max_size: int) -> list[int]:
    """Return the sizes at which graphs are captured, up to `max_size`.

    They are 1, 2, 4, 8, 16, 24 and 32, then multiples of 16 while a forward is bound by reading its weights.
    From 256 on, each is at most an eighth larger than the one before.
    """
    sizes, size = [], 1
    while size < max_size:
        sizes.append(size)
        size += min(size, 8) if size < 32 else max(16, 1 << (size.bit_length() - 4))
    return [*sizes, max_size]


def recorder(device: torch.device) -> Record | None:
    """Return a function that captures calls as CUDA graphs in one shared memory pool, or None on a CPU."""
    if device.type != "cuda":
        return None
    # Destroying a graph invalidates any capture in progress, so collect the graphs of dropped runners now.
    gc.collect()
    # cuBLAS keeps a workspace for each stream, so workers that run at once must capture on different ones.
    stream = torch.cuda.Stream(device)
    pool = torch.cuda.graph_pool_handle()

    def record(call: Call) -> Call:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            call()  # compiling kernels and setting cuBLAS up cannot be captured
            stream.synchronize()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                call()
            finally:
                graph.capture_end()
        return graph.replay

    return record


class Bucketed:
    """Wraps a function of a batch size that reads and writes only static buffers.

    A size that has been recorded is replayed, and any other size runs eagerly.
    """

    def __init__(self, function: Callable[[int], None], buffers: tape.Buffers | None = None) -> None:
        """With `buffers`, each size is taped at its first call. Tapes are not padded, as a CPU would pay for
        it.
        """
        self._function = function
        self._buffers = buffers
        self._sizes: list[int] = []
        self._replays: dict[int, Call] = {}

    def capture(self, record: Record, max_size: int, write_padding: Callable[[int], None]) -> None:
        """Capture a graph for each bucket. `write_padding(size)` fills the inputs with padding."""
        self._sizes = buckets(min(max_size, MAX_GRAPH))
        for size in reversed(self._sizes):  # the smaller graphs then fit in the largest one's memory
            write_padding(size)
            self._replays[size] = record(partial(self._function, size))

    def tape_ahead(self, max_size: int, write_padding: Callable[[int], None]) -> None:
        """Tape the small sizes now. Otherwise the first batch of each size would be 10 to 20 ms slower."""
        assert self._buffers and max_size <= MAX_TAPE
        for size in range(1, max_size + 1):
            write_padding(size)
            self._replays[size] = tape.record(
                partial(self._function, size), self._buffers, LOWERINGS, run=False
            )

    def padded(self, count: int) -> int:
        index = bisect_left(self._sizes, count)
        return self._sizes[index] if index < len(self._sizes) else count

    def __call__(self, size: int) -> None:
        if size in self._replays:
            self._replays[size]()
        elif self._buffers and size <= MAX_TAPE:
            self._replays[size] = tape.record(partial(self._function, size), self._buffers, LOWERINGS)
        else:
            self._function(size)


class Staging:
    """Moves int32 vectors to and from a device in stream order. Only `wait` blocks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned = device.type == "cuda"
        self._in_flight: list[Tensor] = []  # the allocator cannot see that a kernel still uses these

    def send(self, packed: Int32s, buffer: Tensor) -> None:
        if not self._pinned:
            buffer.numpy()[: len(packed)] = packed
            return
        staged = self._stage(len(packed))
        staged.numpy()[:] = packed
        copy_int32(buffer, staged, to_host=False)

    def receive(self, buffer: Tensor, count: int) -> Int32s:
        """Return the buffer's first `count` values as of this point in the stream. Read them after `wait`."""
        if not self._pinned:
            return buffer.numpy()[:count].copy()
        staged = self._stage(count)
        copy_int32(buffer, staged, to_host=True)
        return staged.numpy()

    def move_rows(self, buffer: Tensor, sources: Ints, destinations: Ints) -> None:
        """Copy rows within a buffer. All the sources are read before any destination is written."""
        moved = np.flatnonzero(sources != destinations)
        if not (len(moved) and buffer.numel()):
            return
        indices = np.array([sources[moved], destinations[moved]], np.int32)
        if self._pinned:
            on_device = torch.empty(indices.shape, dtype=torch.int32, device=self._device)
            self.send(indices.ravel(), on_device.view(-1))
            buffer[on_device[1]] = buffer[on_device[0]]
        else:  # PyTorch would wake OpenMP's threads, which then slow down the next forward
            rows = buffer.view(torch.uint8).view(len(buffer), -1).numpy()
            rows[indices[1]] = rows[indices[0]]

    def wait(self) -> None:
        if self._pinned:
            torch.cuda.current_stream(self._device).synchronize()
        self._in_flight.clear()

    def _stage(self, count: int) -> Tensor:
        self._in_flight.append(torch.empty(count, dtype=torch.int32, pin_memory=True))
        return self._in_flight[-1]
