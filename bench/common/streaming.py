# mypy: allow-untyped-defs
"""A kernel that only reads memory, on all of a CPU's cores. No step over as many bytes can be faster."""

from collections.abc import Callable
from functools import partial

import torch

from nebulasd.kernels.cpu.access import load
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.panels import STREAMS
from nebulasd.kernels.cpu.pointers import Ints
from nebulasd.kernels.cpu.tiles import full, sum_of

PIECE = 2**16  # int32 elements
STEP = 32


@Kernel
def _read(piece: int, data: Ints, stream_stride: int, sums: Ints) -> None:
    """Each program sums one PIECE of every stream into `sums`. Prefetching would slow it down."""
    total = full(1, STEP, 0)
    for at in range(piece * PIECE, (piece + 1) * PIECE, STEP):
        for stream in range(STREAMS):
            total += load(data + stream * stream_stride + at, STEP)
    sums[piece] = sum_of(total)


def reader(size: int) -> Callable[[], None]:
    """Allocate `size` bytes, rounded up to whole pieces, and return a function that reads them once."""
    pieces = -(-size // (4 * STREAMS * PIECE))
    data = torch.ones(STREAMS, pieces, PIECE, dtype=torch.int32)
    return partial(_read[pieces], data, data.stride(0), data.new_empty(pieces))
