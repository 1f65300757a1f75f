# mypy: allow-untyped-defs
"""CPU kernels for `kernels/vocabulary.py`."""

import math

from torch import Tensor

from nebulasd.kernels.cpu.access import load_up_to
from nebulasd.kernels.cpu.float_types import FLOAT_ACCESS
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Constant, Floats, Ints
from nebulasd.kernels.cpu.tiles import fma, full, sum_of

PROGRAMS = 4  # for each row


@Kernel
def _score_ids(
    program: int,
    x: Floats,  # [rows, hidden]
    lm_head: Bytes,  # [vocabulary, hidden]
    ids: Ints,
    spans: Ints,  # [rows, 2]
    logits: Floats,  # [rows, vocab]
    hidden: int,
    vocab: int,
    READ: Constant,
) -> None:
    row, part = divmod(program, PROGRAMS)
    for index in range(spans[2 * row] + part, spans[2 * row + 1], PROGRAMS):
        sums = full(1, LANES, 0.0)
        for at in range(0, hidden, LANES):
            state = load_up_to(x + row * hidden + at, LANES, hidden - at, 0.0)
            sums = fma(READ(lm_head, ids[index] * hidden + at, hidden - at), state, sums)
        logits[row * vocab + ids[index]] = sum_of(sums)


def score_ids(x: Tensor, lm_head: Tensor, ids: Tensor, spans: Tensor, logits: Tensor) -> None:
    read = FLOAT_ACCESS[lm_head.dtype].read
    _score_ids[len(x) * PROGRAMS](x, lm_head, ids, spans, logits, x.shape[1], logits.shape[1], read)


@Kernel
def _widen(row: int, logits: Floats, out: Floats, width: int, vocab: int) -> None:
    for at in range(width):
        out[row * vocab + at] = logits[row * width + at]
    for at in range(width, vocab):
        out[row * vocab + at] = -math.inf


def widen(logits: Tensor, vocab: int) -> Tensor:
    out = logits.new_empty(len(logits), vocab)
    _widen[len(logits)](logits, out, logits.shape[1], vocab)
    return out
