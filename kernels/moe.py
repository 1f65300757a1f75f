# mypy: allow-untyped-defs
"""Mixture-of-experts kernels: routing, two grouped matmuls, and the weighted sum.

No launch grid depends on the routing, so a sparse layer can run in a CUDA graph. `routing.py` defines a
"pair".
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import moe as cpu
from nebulasd.kernels.dispatch import with_twin
from nebulasd.kernels.fused import gate_mul_reference
from nebulasd.kernels.packed import Matrix, dequantize, load_tile, tile_arguments
from nebulasd.kernels.routing import Routing, new_routing

COMBINE_TILE = 512


class Tiling(NamedTuple):
    pairs: int
    outputs: int  # the matmul's rows, since Hopper's wgmma takes 64 rows but as few as 8 columns
    inputs: int  # per iteration
    warps: int
    stages: int


# Tilings by bytes per element. A launch takes the first whose tile holds twice an expert's mean number of
# pairs, or else the last.
TILINGS = {
    2: [Tiling(16, 64, 128, 4, 3), Tiling(32, 64, 128, 4, 3), Tiling(64, 128, 64, 8, 4)],
    4: [Tiling(16, 64, 64, 8, 1)],
}


def route_reference(logits: Tensor, live: Tensor | None, chosen: int, normalized: bool) -> Routing:
    ranked = logits.softmax(1, dtype=torch.float32).sort(descending=True, stable=True)
    shares, experts = (column[:, :chosen].contiguous() for column in ranked)
    if normalized:
        shares /= shares.sum(1, keepdim=True)
    numbers = torch.arange(shares.numel(), dtype=torch.int32, device=logits.device).view_as(shares)
    if live is not None:
        shares.masked_fill_(~live[:, None], 0)
        numbers.masked_fill_(~live[:, None], -1)
    pairs = numbers.new_full(logits.shape[::-1], -1).scatter_(0, experts.T, numbers.T)
    return Routing((pairs >= 0).sum(1, dtype=torch.int32), pairs.sort(descending=True).values, shares)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits,  # [tokens, EXPERTS]
    live,  # bool [tokens], or None
    counts,  # as in `Routing`; they start at 0
    pairs,
    shares,
    tokens,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
):
    """A program owns one token, and adds its pairs to the lists of its experts. That saves a sort."""
    token = tl.program_id(0)
    expert = tl.arange(0, TILE_EXPERTS)
    row = logits + token.to(tl.int64) * EXPERTS
    scores = tl.load(row + expert, mask=expert < EXPERTS, other=float("-inf")).to(tl.float32)
    odds = tl.exp(scores - tl.max(scores))
    probabilities = odds / tl.sum(odds)

    # A row of NaN still goes to experts that exist, and its shares stay NaN.
    left = tl.where(expert < EXPERTS, tl.where(probabilities >= 0, probabilities, 0.0), -1.0)
    place = tl.full([TILE_EXPERTS], -1, tl.int32)
    for index in tl.static_range(CHOSEN):
        best = expert == tl.argmax(left, 0)
        place = tl.where(best, index, place)
        left = tl.where(best, -1.0, left)
    if NORMALIZED:
        probabilities /= tl.sum(tl.where(place >= 0, probabilities, 0.0))

    visits = place >= (0 if live is None else tl.where(tl.load(live + token) != 0, 0, CHOSEN))
    pair = token * CHOSEN + place
    tl.store(shares + pair, tl.where(visits, probabilities, 0.0), mask=place >= 0)
    entry = tl.atomic_add(counts + expert, 1, mask=visits, sem="relaxed")
    tl.store(pairs + expert.to(tl.int64) * tokens + entry, pair, mask=visits)


@with_twin(route_reference, cpu.route)
def route(logits: Tensor, live: Tensor | None, chosen: int, normalized: bool) -> Routing:
    """Route each `live` token to its top `chosen` experts. Ties go to the expert with the lower index."""
    tokens, experts = logits.shape
    routing = new_routing(logits, chosen)
    routing.counts.zero_()
    _route[(tokens,)](
        logits, live, *routing, tokens, experts, chosen, normalized, _tile_experts(experts), num_warps=1
    )
    return routing


def _tile_experts(experts: int) -> int:
    return max(32, triton.next_power_of_2(experts))


def mix_each(expert: Callable[[int, Tensor], Tensor], x: Tensor, routing: Routing) -> Tensor:
    """Compute `mix` by calling `expert(index, rows)` for each expert in use. This syncs with the host."""
    counts, lists, shares = routing
    pairs = lists[torch.arange(len(x), device=x.device) < counts[:, None]].long()
    touched = {index: count for index, count in enumerate(counts.tolist()) if count}
    inputs = x.index_select(0, pairs // shares.shape[1]).split(list(touched.values()))
    outputs = x.new_zeros(shares.numel(), x.shape[1])
    if touched:
        outputs.index_copy_(0, pairs, torch.cat(list(map(expert, touched, inputs))))
    return (outputs.unflatten(0, shares.shape) * shares[:, :, None]).sum(1).type_as(x)


def mix_reference(x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix) -> Tensor:
    def multiply(matrix: Matrix, index: int, rows: Tensor) -> Tensor:
        outputs = matrix.shape[0] // len(routing.counts)
        return F.linear(rows.float(), dequantize(matrix, slice(index * outputs, (index + 1) * outputs)))

    def expert(index: int, rows: Tensor) -> Tensor:
        return multiply(down, index, gate_mul_reference(multiply(gate_up, index, rows)).type_as(x)).type_as(x)

    return mix_each(expert, x, routing)


@triton.jit
def _find_tile(counts, tile, EXPERTS: tl.constexpr, TILE_EXPERTS: tl.constexpr, PAIRS: tl.constexpr):
    """Return the expert that `tile` belongs to, and the tile's first entry in that expert's list.

    The tiles of all experts' lists are numbered end to end. Past the last tile, the expert is EXPERTS.
    """
    expert = tl.arange(0, TILE_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + expert, mask=expert < EXPERTS, other=0), PAIRS)
    before = (tl.cumsum(tiles) <= tile) & (expert < EXPERTS)
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * PAIRS


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x,  # [tokens, INPUTS] if GATED, or else [all pairs, INPUTS]
    out,  # [all pairs, an expert's outputs]; half as wide if GATED
    counts,  # as in `Routing`
    pairs,
    tokens,
    words,  # the experts' matrices one below the other, as `load_tile` takes them
    scales,
    zeros,
    grids,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
):
    """Grouped matmul. A program owns a tile of outputs for a tile of one expert's pairs.

    A pair's result does not depend on its place in the tile. If GATED, half of the tile is gate and half is
    up, so only `silu(gate) * up` is written to memory.
    """
    WIDTH: tl.constexpr = OUTPUTS // EXPERTS // (1 + GATED)
    COLUMNS: tl.constexpr = TILE_OUTPUTS // (1 + GATED)
    DTYPE: tl.constexpr = x.dtype.element_ty
    expert, first = _find_tile(counts, tl.program_id(1), EXPERTS, TILE_EXPERTS, TILE_PAIRS)
    if expert < EXPERTS:
        entry = first + tl.arange(0, TILE_PAIRS)
        live = entry < tl.load(counts + expert)
        pair = tl.load(pairs + expert.to(tl.int64) * tokens + entry, mask=live, other=0).to(tl.int64)
        sources = x + (pair // CHOSEN if GATED else pair)[:, None] * INPUTS
        output = tl.arange(0, TILE_OUTPUTS)
        expert_row = (tl.program_id(0) * COLUMNS + output % COLUMNS) % WIDTH  # past the end, any row will do
        rows = expert * (OUTPUTS // EXPERTS) + output // COLUMNS * WIDTH + expert_row

        total = tl.zeros([TILE_OUTPUTS, TILE_PAIRS], tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            at = start + tl.arange(0, TILE_INPUTS)[None, :]
            inputs = tl.load(sources + at, mask=live[:, None] & (at < INPUTS), other=0.0)
            weights = load_tile(
                words, scales, zeros, grids, rows, start, OUTPUTS, INPUTS, KIND, GROUP, TILE_INPUTS, DTYPE
            )
            total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")

        if GATED:
            gate, up = tl.split(tl.permute(tl.reshape(total, (2, COLUMNS, TILE_PAIRS)), (2, 1, 0)))
            result = gate * tl.sigmoid(gate) * up
        else:
            result = tl.trans(total)
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(
            out + pair[:, None] * WIDTH + column, result.to(DTYPE), mask=live[:, None] & (column < WIDTH)
        )


@triton.jit
def _combine(
    outputs,  # [tokens * CHOSEN, WIDTH]; the rows of padding were never written
    shares,  # as in `Routing`
    out,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program owns one tile of one token. It adds in a fixed order, which atomics would not."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        share = tl.load(shares + pair)
        output = tl.load(outputs + pair * WIDTH + column, mask=column < WIDTH).to(tl.float32)
        total += tl.where(share == 0, 0.0, share * output)
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), mask=column < WIDTH)


def _grouped_matmul(x: Tensor, routing: Routing, matrix: Matrix, *, gated: bool) -> Tensor:
    experts = len(routing.counts)
    tokens, chosen = routing.shares.shape
    pairs = tokens * chosen
    outputs = matrix.shape[0] // experts
    tilings = TILINGS[x.itemsize]
    tiling = next((each for each in tilings if each.pairs * experts >= 2 * pairs), tilings[-1])
    # An upper bound for any routing: each expert in use pads its last tile by at most tiling.pairs - 1.
    most_tiles = (pairs + min(experts, pairs) * (tiling.pairs - 1)) // tiling.pairs
    out = x.new_empty(pairs, outputs // 2 if gated else outputs)
    _multiply[(triton.cdiv(outputs, tiling.outputs), most_tiles)](
        x, out, routing.counts, routing.pairs, tokens, **tile_arguments(matrix),
        GATED=gated, EXPERTS=experts, CHOSEN=chosen, TILE_EXPERTS=_tile_experts(experts),
        TILE_PAIRS=tiling.pairs, TILE_OUTPUTS=tiling.outputs, TILE_INPUTS=tiling.inputs,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


@with_twin(mix_reference)
def mix(x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix) -> Tensor:
    """Return the sum of each token's expert outputs, weighted by `routing.shares`. Padding rows get 0.

    `gate_up` is [experts * 2 * width, hidden], each expert's gate above its up. `down` is
    [experts * hidden, width].
    """
    tokens, hidden = x.shape
    inner = _grouped_matmul(x, routing, gate_up, gated=True)
    outputs = _grouped_matmul(inner, routing, down, gated=False)
    out = torch.empty_like(x)
    _combine[(tokens, triton.cdiv(hidden, COMBINE_TILE))](
        outputs, routing.shares, out, hidden, routing.shares.shape[1], COMBINE_TILE
    )
    return out
