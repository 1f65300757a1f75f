# mypy: allow-untyped-defs
"""Count the accepted tokens of each proposal: the target accepts while its sample equals the draft token."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import sampling as cpu
from nebulasd.kernels.dispatch import with_twin
from nebulasd.kernels.sampling_metadata import ANY

WINDOW = 32  # more than the deepest proposal
TILE = 32


def accept_reference(sampled: Tensor, proposed: Tensor, out: Tensor) -> None:
    matches = (sampled >= 0) & ((sampled == proposed) | (proposed == ANY))
    accepted = F.pad(matches.int(), (0, WINDOW - 1)).unfold(0, WINDOW, 1).cumprod(1).sum(1)
    last = sampled[torch.arange(len(sampled), device=sampled.device) + accepted]
    out.copy_(torch.where(last >= 0, accepted + 1, -1))


@triton.jit(do_not_specialize=["rows"])
def _accept(sampled, proposed, out, rows, ANY: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr):
    """All pointers are int32 [rows]. A program owns TILE rows, and looks WINDOW rows ahead of each."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    ahead = tl.arange(0, WINDOW)[None, :]
    at = row[:, None] + ahead
    target = tl.load(sampled + at, mask=at < rows, other=-1)
    draft = tl.load(proposed + at, mask=at < rows, other=-1)
    matches = (target >= 0) & ((target == draft) | (draft == ANY))
    accepted = tl.min(tl.where(matches, WINDOW, ahead), 1)
    last = tl.load(sampled + row + accepted, mask=row + accepted < rows, other=-1)
    tl.store(out + row, tl.where(last >= 0, accepted + 1, -1), mask=row < rows)


@with_twin(accept_reference, cpu.accept)
def accept(sampled: Tensor, proposed: Tensor, out: Tensor) -> None:
    """For each row, write how many tokens a sequence that starts at that row gains.

    The count is the accepted draft tokens plus the bonus token, or -1 if the sequence reaches a row whose
    sampling failed. `proposed` holds the draft token for the position that each row samples, and END in each
    sequence's last row.
    """
    _accept[(triton.cdiv(len(sampled), TILE),)](sampled, proposed, out, len(sampled), ANY, WINDOW, TILE)
