# mypy: allow-untyped-defs
"""Attention of a ragged batch over a paged KV pool: decode, verification and prefill.

A work item is one tile of queries over one range of its context. A partition is the list of items that one
program computes (plan.py). If a context is split over several items, `_merge` combines their results.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.kernels.attention.occupancy import Footprint
from nebulasd.kernels.attention.plan import (
    ANCESTORS,
    BRANCH,
    ITEM,
    LAG,
    MERGE,
    TREE_START,
    AttentionPlan,
    Tiling,
)
from nebulasd.kernels.cpu import attention as cpu
from nebulasd.kernels.dispatch import with_twin
from nebulasd.ragged import BLOCK

MERGE_PARTS = 8


def _tree_mask(plan: AttentionPlan, rows: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lags of one sequence's queries, and [queries, keys]: false for a key on another branch."""
    branches = (
        keys.new_zeros(rows.stop - rows.start, BRANCH)
        if plan.branches is None
        else plan.branches[rows].long()
    )
    ancestors = branches[:, ANCESTORS] & 0xFFFFFFFF | branches[:, ANCESTORS + 1] << 32
    offsets = keys - branches[:, TREE_START, None]
    is_ancestor = (ancestors[:, None] >> offsets.clamp(0, 63) & 1).bool()
    return branches[:, LAG], is_ancestor | (offsets < 0) | (branches[:, LAG, None] == 0)


def attend_reference(
    q: Tensor, kv: Tensor, plan: AttentionPlan, out: Tensor, scale: float | None = None
) -> None:
    """Compute `attend` in float32, with one dense masked softmax for each sequence."""
    scale = scale or q.shape[2] ** -0.5
    mask = plan.attention_mask
    for num_computed, count, table_start, first_row in plan.sequences.tolist():
        if count == 0:
            continue  # padding
        rows = slice(first_row, first_row + count)
        end = num_computed + count
        # Slots before the first query's window are not read, since they may hold NaN.
        begin = max(mask.oldest(num_computed, num_computed), 0)
        key_positions = torch.arange(begin, end, device=q.device)
        query_positions = torch.arange(num_computed, end, device=q.device)[:, None]

        lags, on_path = _tree_mask(plan, rows, key_positions)
        key_lags = torch.cat([lags.new_zeros(num_computed - begin), lags])
        visible = on_path & (
            key_positions - key_lags >= mask.oldest(num_computed, query_positions - lags[:, None])
        )
        if mask.causal:
            visible = visible & (key_positions <= query_positions)
        if mask.shifted:
            visible = visible & ((key_positions > 0) | (query_positions == 0))

        blocks = plan.tables[table_start + key_positions // BLOCK].long()
        keys, values = kv[blocks * BLOCK + key_positions % BLOCK].float().unbind(1)
        queries = q[rows].float().unflatten(1, (kv.shape[2], -1))  # [count, KV heads, group, dim]
        scores = torch.einsum("qhgd,khd->hgqk", queries, keys).mul_(scale).masked_fill_(~visible, -math.inf)
        out[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)


@triton.jit
def _attend(
    q,  # [tokens, HEADS, DIM], with tokens q_stride apart
    kv,  # [slots, 2, HEADS // GROUP, DIM], with slots slot_stride apart
    out,  # [tokens, HEADS, DIM]
    tables,  # flat block ids
    partitions,  # [partitions + 1]: each partition's first item
    items,  # [items, ITEM]
    partials,  # float32 [rows, HEADS, DIM]
    weights,  # float32 [rows, HEADS]: log2 of the softmax denominator of each partial result
    branches,  # [tokens, 4], or None
    scale,  # of the scores, times log2(e)
    q_stride,
    slot_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ITEM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    TILE_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    SHIFTED: tl.constexpr,  # position 0 is seen only by itself
    WINDOWED: tl.constexpr,
    SLIDES: tl.constexpr,  # 1 if the window moves with each query, 0 if all share the first one's
):
    """Attention with an online softmax. A program owns one KV head of one partition's work items.

    A tile's rows are (query token, query head of the KV head's group).
    """
    kv_head = tl.program_id(0)
    partition = tl.program_id(1)
    token = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dim = tl.arange(0, TILE_DIM)[None, :]
    for index in range(tl.load(partitions + partition), tl.load(partitions + partition + 1)):
        item = items + index * ITEM
        row = tl.load(item).to(tl.int64) + token
        live = token < tl.load(item + 1)
        position = tl.load(item + 2) + token
        table = tables + tl.load(item + 3)
        begin = tl.load(item + 4)
        end = tl.load(item + 5)
        partial_row = tl.load(item + 6)
        if WINDOWED:
            oldest = tl.load(item + 7) + token * SLIDES
        if branches is not None:
            lags = tl.load(branches + row * 4 + 3, mask=live, other=0)
            has_branches = tl.max(lags) > 0
            if WINDOWED:
                oldest -= lags
        cells = live[:, None] & (dim < DIM)
        queries = tl.load(q + (row * q_stride + head * DIM)[:, None] + dim, mask=cells, other=0.0)

        # Finite, because a row may see nothing of this part of the context.
        top = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, TILE_DIM], tl.float32)
        for start in range(begin, end, STEP):
            at = start + tl.arange(0, STEP)
            block = tl.load(table + at // BLOCK, mask=at < end, other=0).to(tl.int64)
            cached = kv + ((block * BLOCK + at % BLOCK) * slot_stride + kv_head * DIM)[:, None] + dim
            written = (at < end)[:, None] & (dim < DIM)
            keys = tl.load(cached, mask=written, other=0.0)
            values = tl.load(cached + HEADS // GROUP * DIM, mask=written, other=0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            # `end` is a whole step or lies past every live row's position, so causality covers it.
            seen = at[None, :] <= position[:, None] if CAUSAL else at[None, :] < end
            if SHIFTED:
                seen &= (at[None, :] > 0) | (position[:, None] == 0)
            if branches is not None:  # noqa: SIM102 (the outer test is made at compile time)
                if has_branches:
                    tree = branches + row * 4
                    offset = at[None, :] - tl.load(tree, mask=live, other=0)[:, None]
                    low = tl.load(tree + 1, mask=live, other=0)[:, None]
                    high = tl.load(tree + 2, mask=live, other=0)[:, None]
                    is_ancestor = (tl.where(offset < 32, low, high) >> (offset & 31)) & 1
                    lag = tl.load(tree + 3, mask=live, other=0)[:, None]
                    seen &= (is_ancestor != 0) | (offset < 0) | (lag == 0)
                    if WINDOWED:  # an ancestor's position, too, is its index less its lag
                        key_row = tl.load(item).to(tl.int64) + at - tl.load(item + 2)
                        tree_start = tl.max(tl.load(tree, mask=live, other=0))
                        key_lag = tl.load(
                            branches + key_row * 4 + 3, mask=(at >= tree_start) & (at < end), other=0
                        )
                        seen &= (at - key_lag)[None, :] >= oldest[:, None]
            if WINDOWED:
                seen &= at[None, :] >= oldest[:, None]
            scores = tl.where(seen, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            shares = tl.exp2(scores - new_top[:, None])
            decay = tl.exp2(top - new_top)
            total = total * decay + tl.sum(shares, 1)
            mixed = tl.dot(shares.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
            top = new_top

        total = tl.where(total == 0, 1.0, total)
        mixed = mixed * (1 / total)[:, None]
        if partial_row < 0:
            tl.store(out + ((row * HEADS + head) * DIM)[:, None] + dim, mixed.to(queries.dtype), mask=cells)
        else:
            cell = (partial_row + token) * HEADS + head
            tl.store(partials + (cell * DIM)[:, None] + dim, mixed, mask=cells)
            tl.store(weights + cell, top + tl.log2(total), mask=live)


@triton.jit
def _merge(
    out,  # [tokens, HEADS, DIM]
    merges,  # [tokens, MERGE]
    partials,  # float32 [rows, HEADS, DIM]
    weights,  # float32 [rows, HEADS]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MERGE: tl.constexpr,
    PARTS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """Merge the partial results of split contexts.

    A program owns a few heads of one token, and does nothing if the token's context was not split.
    """
    token = tl.program_id(0).to(tl.int64)
    first = tl.load(merges + token * MERGE)
    stride = tl.load(merges + token * MERGE + 1)
    parts = tl.load(merges + token * MERGE + 2)
    if parts > 0:
        head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
        dim = tl.arange(0, TILE_DIM)
        top = tl.full([TILE_HEADS], -1e30, tl.float32)
        total = tl.zeros([TILE_HEADS], tl.float32)
        mixed = tl.zeros([TILE_HEADS, TILE_DIM], tl.float32)
        for start in range(0, parts, PARTS):
            part = start + tl.arange(0, PARTS)[:, None]
            cell = (first + part * stride) * HEADS + head[None, :]
            live = (part < parts) & (head < HEADS)[None, :]
            weight = tl.load(weights + cell, mask=live, other=-1e30)
            at = cell[:, :, None] * DIM + dim[None, None, :]
            values = tl.load(partials + at, mask=live[:, :, None] & (dim < DIM)[None, None, :], other=0.0)
            new_top = tl.maximum(top, tl.max(weight, 0))
            shares = tl.exp2(weight - new_top[None, :])
            decay = tl.exp2(top - new_top)
            total = total * decay + tl.sum(shares, 0)
            mixed = mixed * decay[:, None] + tl.sum(values * shares[:, :, None], 0)
            top = new_top
        tl.store(
            out + (token * HEADS + head[:, None]) * DIM + dim[None, :],
            (mixed / total[:, None]).to(out.dtype.element_ty),
            mask=(head < HEADS)[:, None] & (dim < DIM)[None, :],
        )


def _tile_dim(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def _constants(
    heads: int, kv_heads: int, dim: int, tiling: Tiling, attention_mask: AttentionMask
) -> dict[str, Any]:
    return dict(
        HEADS=heads, GROUP=heads // kv_heads, DIM=dim, BLOCK=BLOCK, ITEM=ITEM, TILE_DIM=_tile_dim(dim),
        ROWS=tiling.rows, STEP=tiling.step, num_warps=tiling.warps, num_stages=tiling.stages,
        CAUSAL=attention_mask.causal, SHIFTED=attention_mask.shifted,
        WINDOWED=attention_mask.window > 0, SLIDES=int(attention_mask.slides),
    )  # fmt: skip


def attend_footprint(
    heads: int,
    kv_heads: int,
    dim: int,
    dtype: torch.dtype,
    tiling: Tiling,
    attention_mask: AttentionMask,
    trees: bool = False,
) -> Footprint:
    """Compile the kernel that `attend` launches with this tiling, and return what it takes of an SM.

    The strides here are dummies, since only their alignment affects the compiled code.
    """
    pointers = [dtype] * 3 + [torch.int32] * 3 + [torch.float32] * 2
    strides = (heads + 2 * kv_heads) * dim, 2 * kv_heads * dim
    constants = _constants(heads, kv_heads, dim, tiling, attention_mask)
    return Footprint.of(
        _attend.warmup(*pointers, torch.int32 if trees else None, 1.0, *strides, grid=(1,), **constants)
    )


@with_twin(attend_reference, cpu.attend)
def attend(q: Tensor, kv: Tensor, plan: AttentionPlan, out: Tensor, scale: float | None = None) -> None:
    """Write to `out` the attention of `q` [tokens, heads, dim] over `kv` [slots, 2, KV heads, dim].

    The batch's new K and V must already be in `kv`. Rows of `out` that belong to no sequence are left alone.
    The scores' `scale` is by default 1 / sqrt(dim).
    """
    tokens, heads, dim = q.shape
    kv_heads = kv.shape[2]
    scale = math.log2(math.e) * (scale or dim**-0.5)
    for tiling, partitions, items in plan.work:
        _attend[(kv_heads, len(partitions) - 1)](
            q, kv, out, plan.tables, partitions, items, plan.partials, plan.weights, plan.branches, scale,
            q.stride(0), kv.stride(0), **_constants(heads, kv_heads, dim, tiling, plan.attention_mask),
        )  # fmt: skip
    tile_heads = 4
    _merge[(tokens, triton.cdiv(heads, tile_heads))](
        out, plan.merges, plan.partials, plan.weights,
        heads, dim, MERGE, MERGE_PARTS, tile_heads, _tile_dim(dim),
    )  # fmt: skip
