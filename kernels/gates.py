# mypy: allow-untyped-defs
"""Fused kernels for the output gates of Qwen3.5's layers."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import fused as cpu
from nebulasd.kernels.dispatch import with_twin

TILE = 1024
HEAD_TILE = 8


def gated_norm_reference(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return (normed.flatten(1) * F.silu(gate.float())).type_as(x)


@triton.jit
def _gated_norm(
    x,  # [tokens, HEADS, DIM]
    gate,  # [tokens, HEADS * DIM], with tokens GATE_STRIDE apart
    weight,  # [DIM]
    out,  # [tokens, HEADS * DIM]
    eps,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """A program owns a few heads of one token. It saves writing and reading the norm's result."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dim = tl.arange(0, TILE_DIM)[None, :]
    live = (head < HEADS) & (dim < DIM)
    at = head * DIM + dim
    values = tl.load(x + token * HEADS * DIM + at, mask=live, other=0.0).to(tl.float32)
    z = tl.load(gate + token * GATE_STRIDE + at, mask=live, other=0.0).to(tl.float32)
    scale = tl.load(weight + dim, mask=dim < DIM).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * scale
    tl.store(out + token * HEADS * DIM + at, (normed * z * tl.sigmoid(z)).to(out.dtype.element_ty), mask=live)


@with_twin(gated_norm_reference, cpu.gated_norm)
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of each head of `x` [tokens, heads, dim], times SiLU(gate) [tokens, heads * dim]."""
    tokens, heads, dim = x.shape
    out = x.new_empty(tokens, heads * dim)
    _gated_norm[(tokens, triton.cdiv(heads, HEAD_TILE))](
        x, gate, weight, out, eps, gate.stride(0), heads, dim, HEAD_TILE, triton.next_power_of_2(dim)
    )
    return out


def sigmoid_gate_reference(x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
    gated = x.float() * gate.float().sigmoid()
    return (gated if addend is None else gated + addend).type_as(x)


@triton.jit
def _sigmoid_gate(
    x,  # [tokens, WIDTH]
    gate,  # [tokens, GATES], where GATES is WIDTH or 1
    addend,  # [tokens, WIDTH], or None
    out,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program owns one tile of one token."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = column < WIDTH
    at = token * WIDTH + column
    opening = tl.load(gate + token * GATES + column * (GATES > 1), mask=live, other=0.0).to(tl.float32)
    total = tl.load(x + at, mask=live, other=0.0).to(tl.float32) * tl.sigmoid(opening)
    if addend is not None:
        total += tl.load(addend + at, mask=live, other=0.0).to(tl.float32)
    tl.store(out + at, total.to(out.dtype.element_ty), mask=live)


@with_twin(sigmoid_gate_reference, cpu.sigmoid_gate)
def sigmoid_gate(x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
    """Return `x * sigmoid(gate) + addend`. `gate` has one value for each element, or one for each token."""
    out = torch.empty_like(x)
    tokens, width = x.shape
    _sigmoid_gate[(tokens, triton.cdiv(width, TILE))](x, gate, addend, out, width, gate.shape[1], TILE)
    return out
