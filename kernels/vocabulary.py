# mypy: allow-untyped-defs
"""A drafter's logits over a reduced vocabulary: the first ids, and the others in each request's text."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import vocabulary as cpu
from nebulasd.kernels.dispatch import with_twin

PROGRAMS = 32  # for each row
TILE_IDS, TILE_HIDDEN = 8, 256


def score_ids_reference(x: Tensor, lm_head: Tensor, ids: Tensor, spans: Tensor, logits: Tensor) -> None:
    for row, (first, end) in enumerate(spans.tolist()):
        chosen = ids[first:end].long()
        logits[row, chosen] = (lm_head[chosen].float() @ x[row].float()).type_as(logits)


@triton.jit
def _score_ids(
    x,  # [rows, HIDDEN]
    lm_head,  # [vocabulary, HIDDEN]
    ids,
    spans,  # [rows, 2]
    logits,  # [rows, VOCAB]
    HIDDEN: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE_IDS: tl.constexpr,
    TILE_HIDDEN: tl.constexpr,
):
    """The programs of one row take tiles of its ids in turn."""
    row = tl.program_id(0).to(tl.int64)
    first, end = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
    for start in range(first + tl.program_id(1) * TILE_IDS, end, tl.num_programs(1) * TILE_IDS):
        live = start + tl.arange(0, TILE_IDS) < end
        id = tl.load(ids + start + tl.arange(0, TILE_IDS), mask=live, other=0).to(tl.int64)
        sums = tl.zeros([TILE_IDS, TILE_HIDDEN], tl.float32)
        for at in range(0, HIDDEN, TILE_HIDDEN):
            column = at + tl.arange(0, TILE_HIDDEN)[None, :]
            weights = tl.load(lm_head + id[:, None] * HIDDEN + column, mask=column < HIDDEN, other=0.0)
            state = tl.load(x + row * HIDDEN + column, mask=column < HIDDEN, other=0.0)
            sums += weights.to(tl.float32) * state.to(tl.float32)
        tl.store(logits + row * VOCAB + id, tl.sum(sums, 1).to(logits.dtype.element_ty), mask=live)


@with_twin(score_ids_reference, cpu.score_ids)
def score_ids(x: Tensor, lm_head: Tensor, ids: Tensor, spans: Tensor, logits: Tensor) -> None:
    """Set `logits[row, id]` to `x[row] @ lm_head[id]`, for each id in the row's span of `ids`."""
    _score_ids[(len(x), PROGRAMS)](
        x, lm_head, ids, spans, logits, x.shape[1], logits.shape[1], TILE_IDS, TILE_HIDDEN
    )


def widen_reference(logits: Tensor, vocab: int) -> Tensor:
    return torch.nn.functional.pad(logits, (0, vocab - logits.shape[1]), value=-torch.inf)


@triton.jit
def _widen(logits, out, WIDTH: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """`logits` is [rows, WIDTH], and `out` is [rows, VOCAB]. A program owns one tile of one row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(logits + row * WIDTH + column, mask=column < WIDTH, other=float("-inf"))
    tl.store(out + row * VOCAB + column, values, mask=column < VOCAB)


@with_twin(widen_reference, cpu.widen)
def widen(logits: Tensor, vocab: int) -> Tensor:
    """Return the logits of the first ids, followed by -inf for the rest of the vocabulary."""
    out = logits.new_empty(len(logits), vocab)
    _widen[(len(logits), triton.cdiv(vocab, 4096))](logits, out, logits.shape[1], vocab, 4096)
    return out
