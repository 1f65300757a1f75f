# mypy: allow-untyped-defs
"""Fused kernels for the work between a layer's matmuls: RMSNorm, RoPE and the gated activation."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import fused as cpu
from nebulasd.kernels.dispatch import with_twin

GATE_TILE = 1024


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of `x` in float32."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def add_rms_norm_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, gain: float = 1.0
) -> Tensor:
    total = x if residual is None else residual.copy_(residual.float().add(x, alpha=gain))
    return _rms_norm(total, weight, eps).type_as(x)


@triton.jit
def _add_rms_norm(
    x,  # [tokens, WIDTH]
    residual,  # [tokens, WIDTH], updated in place; or None
    weight,  # [WIDTH]
    out,  # [tokens, WIDTH]
    eps,
    gain,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program owns one token. The sum stays in registers, which saves reading it back."""
    column = tl.arange(0, TILE)
    live = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, mask=live).to(tl.float32)
    total = tl.load(x + at, mask=live, other=0.0).to(tl.float32)
    if residual is not None:
        total = total * gain + tl.load(residual + at, mask=live, other=0.0).to(tl.float32)
        rounded = total.to(residual.dtype.element_ty)
        tl.store(residual + at, rounded, mask=live)
        total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale
    tl.store(out + at, normed.to(out.dtype.element_ty), mask=live)


@with_twin(add_rms_norm_reference, cpu.add_rms_norm)
def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, gain: float = 1.0) -> Tensor:
    """Add `gain * x` to `residual` in place, and return the RMSNorm of the sum; with no residual, of `x`."""
    out = torch.empty_like(x)
    tile = triton.next_power_of_2(x.shape[1])
    _add_rms_norm[(len(x),)](
        x, residual, weight, out, eps, gain, x.shape[1], tile, num_warps=8 if tile > 2048 else 4
    )
    return out


def rope_store_reference(
    qkv: Tensor, norms: Tensor | None, eps: float, cos_sin: Tensor, slots: Tensor, kv: Tensor
) -> None:
    kv_heads = kv.shape[2]
    qk = qkv[:, :-kv_heads]
    rotated = qk.float() if norms is None else _rms_norm(qk, norms, eps)
    low, high = rotated[:, :, : cos_sin.shape[1]].chunk(2, -1)
    cos, sin = cos_sin.unsqueeze(1).chunk(2, -1)
    low_sin = low * sin
    low.mul_(cos).addcmul_(high, sin, value=-1)
    torch.addcmul(low_sin, high, cos, out=high)
    if rotated is not qk:
        qk.copy_(rotated)
    kv[slots] = qkv[:, -2 * kv_heads :].view(-1, *kv.shape[1:])


@triton.jit
def _rope_store(
    qkv,  # [tokens, HEADS + 2 * KV_HEADS, 2 * HALF]; Q and K are updated in place
    norms,  # [HEADS + KV_HEADS, 2 * HALF], or None
    cos_sin,  # float32 [tokens, 2 * PAIRS]: cosines, then sines
    slots,  # [tokens]
    kv,  # [slots, 2, KV_HEADS, 2 * HALF], with slots SLOT_STRIDE apart
    eps,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
):
    """A program owns a few heads of one token. One pass over Q, K and V replaces three.

    RoPE rotates a head's first 2 * PAIRS elements. The others are paired up too, and rotated by an angle of
    0.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dim = tl.arange(0, TILE_HALF)[None, :]
    live = (head < HEADS + 2 * KV_HEADS) & (dim < HALF)
    rotates = head < HEADS + KV_HEADS
    at = head * 2 * HALF + dim
    apart = HALF
    if PAIRS < HALF:
        at += tl.where(dim < PAIRS, 0, PAIRS)
        apart = tl.where(dim < PAIRS, PAIRS, HALF - PAIRS)
    row = qkv + token * (HEADS + 2 * KV_HEADS) * 2 * HALF + at
    raw_low = tl.load(row, mask=live, other=0.0)
    raw_high = tl.load(row + apart, mask=live, other=0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low = low * scale * tl.load(norms + at, mask=live & rotates, other=0.0).to(tl.float32)
        high = high * scale * tl.load(norms + at + apart, mask=live & rotates, other=0.0).to(tl.float32)
    cos = tl.load(cos_sin + token * 2 * PAIRS + dim, mask=dim < PAIRS, other=1.0)
    sin = tl.load(cos_sin + token * 2 * PAIRS + PAIRS + dim, mask=dim < PAIRS, other=0.0)
    new_low = tl.where(rotates, (low * cos - high * sin).to(raw_low.dtype), raw_low)
    new_high = tl.where(rotates, (high * cos + low * sin).to(raw_low.dtype), raw_high)
    # Where the tile is smaller than the program, several warps hold one element: all must have read it.
    tl.debug_barrier()
    tl.store(row, new_low, mask=live & rotates)
    tl.store(row + apart, new_high, mask=live & rotates)
    cached = kv + tl.load(slots + token).to(tl.int64) * SLOT_STRIDE + (at - HEADS * 2 * HALF)
    tl.store(cached, new_low, mask=live & (head >= HEADS))
    tl.store(cached + apart, new_high, mask=live & (head >= HEADS))


@with_twin(rope_store_reference, cpu.rope_store)
def rope_store(
    qkv: Tensor, norms: Tensor | None, eps: float, cos_sin: Tensor, slots: Tensor, kv: Tensor
) -> None:
    """Norm and rotate the Q and K heads of `qkv` in place, and store K and V in `kv` at `slots`."""
    tokens, total, dim = qkv.shape
    kv_heads = kv.shape[2]
    tile_heads = 16
    _rope_store[(tokens, triton.cdiv(total, tile_heads))](
        qkv, norms, cos_sin, slots, kv, eps,
        kv.stride(0), total - 2 * kv_heads, kv_heads, dim // 2, cos_sin.shape[1] // 2,
        tile_heads, triton.next_power_of_2(dim // 2),
    )  # fmt: skip


def gate_mul_reference(gate_up: Tensor, gelu: bool = False) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)).mul_(up)


@triton.jit
def _gate_mul(
    gate_up,  # [tokens, 2 * WIDTH]
    out,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
):
    """A program owns one tile of one token. It saves writing and reading the activation's result."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = column < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + column, mask=live, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, mask=live, other=0.0).to(tl.float32)
    opening = tl.sigmoid(gate * (LINEAR + CUBIC * gate * gate) if CUBIC != 0 else gate)
    tl.store(out + token * WIDTH + column, (gate * opening * up).to(out.dtype.element_ty), mask=live)


@with_twin(gate_mul_reference, cpu.gate_mul)
def gate_mul(gate_up: Tensor, gelu: bool = False) -> Tensor:
    """Return `activation(gate) * up`, where each row is gate then up. The activation is SiLU or tanh GELU."""
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    coefficients = cpu.GELU_GATE if gelu else cpu.SILU_GATE
    _gate_mul[(tokens, triton.cdiv(width, GATE_TILE))](gate_up, out, width, GATE_TILE, *coefficients)
    return out
