# mypy: allow-untyped-defs
"""Acceptance: from a sequence's anchor, follow the draft tokens that equal the target's samples.

A proposal is a tree, of which a chain is the simplest case.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import sampling as cpu
from nebulasd.kernels.dispatch import with_twin
from nebulasd.kernels.sampling_metadata import ANY

WINDOW = 64  # the most draft tokens of one sequence
LEVELS = 16  # the most on one path
TILE = 8


def accept_reference(
    sampled: Tensor, proposed: Tensor, to_parent: Tensor, emitted: Tensor, last: Tensor
) -> None:
    samples, tokens, distances = sampled.tolist(), proposed.tolist(), to_parent.tolist()
    results = []
    for first in range(len(samples)):
        path = [first]
        for row in range(first + 1, min(first + WINDOW + 1, len(samples))):
            sample = samples[path[-1]]
            if row - distances[row] == path[-1] and sample >= 0 and tokens[row] in (sample, ANY):
                path.append(row)
        results.append((len(path) if samples[path[-1]] >= 0 else -1, path[-1]))
    emitted[:], last[:] = torch.tensor(results).T


@triton.jit(do_not_specialize=["rows"])
def _accept(
    sampled, proposed, to_parent, emitted, last, rows,
    ANY: tl.constexpr, WINDOW: tl.constexpr, LEVELS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """All pointers are int32 [rows]. A program owns TILE rows, and looks at the WINDOW rows after each."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    child = row[:, None] + 1 + tl.arange(0, WINDOW)[None, :]
    parent = child - tl.load(to_parent + child, mask=child < rows, other=0)
    parent_sample = tl.load(sampled + parent, mask=child < rows, other=-1)
    draft_token = tl.load(proposed + child, mask=child < rows, other=-1)
    matches = (parent_sample >= 0) & ((parent_sample == draft_token) | (draft_token == ANY))
    node = row
    count = tl.full([TILE], 1, tl.int32)
    for _ in range(LEVELS):
        following = tl.min(tl.where(matches & (parent == node[:, None]), child, rows), 1)
        count += (following < rows).to(tl.int32)
        node = tl.where(following < rows, following, node)
    bonus = tl.load(sampled + node, mask=row < rows, other=-1)
    tl.store(emitted + row, tl.where(bonus >= 0, count, -1), mask=row < rows)
    tl.store(last + row, node, mask=row < rows)


@with_twin(accept_reference, cpu.accept)
def accept(sampled: Tensor, proposed: Tensor, to_parent: Tensor, emitted: Tensor, last: Tensor) -> None:
    """For each logits row, write the result of a sequence whose anchor is that row.

    `proposed` is the draft token that the row ran, and `to_parent` is how many rows before it its parent is.
    An anchor's row has END and 0. `emitted` gets the number of new tokens, or -1 if the bonus token's sample
    failed. `last` gets the row from which the bonus token was sampled.
    """
    grid = (triton.cdiv(len(sampled), TILE),)
    _accept[grid](sampled, proposed, to_parent, emitted, last, len(sampled), ANY, WINDOW, LEVELS, TILE)
