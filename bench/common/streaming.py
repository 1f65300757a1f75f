# mypy: allow-untyped-defs
"""One read of some memory by a CPU's cores: the time that no step over those bytes can beat."""

from collections.abc import Callable
from functools import partial

import torch

from nebulasd.kernels.cpu.access import load
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Ints, prefetch
from nebulasd.kernels.cpu.tiles import full, sum_of

PIECE = 2**16  # words
STEP = 64
LEAD = 384


@Kernel
def _read(piece: int, words: Ints, sums: Ints) -> None:
    """A program owns one PIECE, and leaves its sum."""
    total = full(1, STEP, 0)
    for at in range(piece * PIECE, (piece + 1) * PIECE, STEP):
        prefetch(words + at + LEAD, 4 * STEP)
        total += load(words + at, STEP)
    sums[piece] = sum_of(total)


def reader(size: int) -> Callable[[], None]:
    """Reads this many bytes of its own, rounded up to whole pieces."""
    pieces = -(-size // (4 * PIECE))
    words = torch.ones(pieces, PIECE, dtype=torch.int32)
    return partial(_read[pieces], words, words.new_empty(pieces))
