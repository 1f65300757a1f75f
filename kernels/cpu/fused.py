# mypy: allow-untyped-defs
"""CPU kernels for `kernels/fused.py` and `gates.py`, the work between matmuls. A program owns one token."""

import math

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.cpu.access import load_up_to, store_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.float_types import FLOAT_ACCESS
from nebulasd.kernels.cpu.functions import exp, sigmoid
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Constant, Floats, Ints
from nebulasd.kernels.cpu.tiles import fma, full, sum_of

STEP = 32  # the same on every CPU, so that every CPU adds a norm's terms in the same order
# An activation is x * sigmoid(x * (a + b * x * x)). These are a and b for SiLU, and for GELU's tanh form.
SILU_GATE = (1.0, 0.0)
GELU_GATE = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@device
def _rms_norm(x, weight, out, width, eps):
    squares = full(1, STEP, 0.0)
    for at in range(0, width, STEP):
        values = load_up_to(x + at, STEP, width - at, 0.0)
        squares = fma(values, values, squares)
    scale = np.float32(1 / math.sqrt(sum_of(squares) / width + eps))
    for at in range(width):
        out[at] = x[at] * scale * weight[at]


@Kernel
def _add_rms_norm(
    token: int,
    x: Floats,  # [tokens, width]
    residual: Floats,  # [tokens, width], updated in place; or null
    weight: Floats,  # [width]
    out: Floats,  # [tokens, width]
    width: int,
    eps: float,
    gain: float,
) -> None:
    x += token * width
    if residual:
        residual += token * width
        for at in range(width):
            residual[at] += np.float32(gain) * x[at]
        x = residual
    _rms_norm(x, weight, out + token * width, width, eps)


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, gain: float = 1.0) -> Tensor:
    out = torch.empty_like(x)
    _add_rms_norm[len(x)](x, residual, weight, out, x.shape[1], eps, gain)
    return out


@Kernel
def _rope_store(
    token: int,
    qkv: Floats,  # [tokens, heads + 2 * kv_heads, dim]; Q and K are updated in place
    norms: Floats,  # [heads + kv_heads, dim], or null
    cos_sin: Floats,  # [tokens, 2 * half]: cosines, then sines
    slots: Ints,  # [tokens]
    kv: Bytes,  # [slots, 2, kv_heads, dim], with slots slot_stride apart
    slot_stride: int,
    heads: int,
    kv_heads: int,
    dim: int,
    half: int,  # half the number of a head's elements that RoPE rotates
    eps: float,
    WRITE: Constant,
) -> None:
    qkv += token * (heads + 2 * kv_heads) * dim
    cosines = cos_sin + token * 2 * half
    for head in range(heads + kv_heads):
        vector = qkv + head * dim
        if norms:
            _rms_norm(vector, norms + head * dim, vector, dim, eps)
        for at in range(0, half, LANES):
            left = half - at
            low, high = (
                load_up_to(vector + at, LANES, left, 0.0),
                load_up_to(vector + half + at, LANES, left, 0.0),
            )
            cos = load_up_to(cosines + at, LANES, left, 0.0)
            sin = load_up_to(cosines + half + at, LANES, left, 0.0)
            store_up_to(vector + at, low * cos - high * sin, left)
            store_up_to(vector + half + at, high * cos + low * sin, left)
    width = 2 * kv_heads * dim
    for at in range(0, width, LANES):
        tile = load_up_to(qkv + heads * dim + at, LANES, width - at, 0.0)
        WRITE(kv, slots[token] * slot_stride + at, tile, width - at)


def rope_store(
    qkv: Tensor, norms: Tensor | None, eps: float, cos_sin: Tensor, slots: Tensor, kv: Tensor
) -> None:
    tokens, total, dim = qkv.shape
    kv_heads = kv.shape[2]
    heads = total - 2 * kv_heads
    half = cos_sin.shape[1] // 2
    write = FLOAT_ACCESS[kv.dtype].write
    _rope_store[tokens](
        qkv, norms, cos_sin, slots, kv[0], kv.stride(0), heads, kv_heads, dim, half, eps, write
    )


@Kernel
def _gate_mul(
    token: int,
    gate_up: Floats,  # [tokens, 2 * width]
    out: Floats,  # [tokens, width]
    width: int,
    linear: float,
    cubic: float,
) -> None:
    gate_up += 2 * token * width
    for at in range(0, width, STEP):
        gate = load_up_to(gate_up + at, STEP, width - at, 0.0)
        up = load_up_to(gate_up + width + at, STEP, width - at, 0.0)
        closing = exp(0.0 - gate * fma(gate * gate, cubic, linear))
        store_up_to(out + token * width + at, gate / (1.0 + closing) * up, width - at)


def gate_mul(gate_up: Tensor, gelu: bool = False) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    coefficients = GELU_GATE if gelu else SILU_GATE
    _gate_mul[tokens](gate_up, out, width, *coefficients)
    return out


@Kernel
def _gated_norm(
    token: int,
    x: Floats,  # [tokens, heads, dim]
    gate: Floats,  # [tokens, heads * dim], with tokens gate_stride apart
    weight: Floats,  # [dim]
    out: Floats,  # [tokens, heads * dim]
    gate_stride: int,
    heads: int,
    dim: int,
    eps: float,
) -> None:
    width = heads * dim
    out += token * width
    for head in range(heads):
        _rms_norm(x + token * width + head * dim, weight, out + head * dim, dim, eps)
    for at in range(0, width, STEP):
        z = load_up_to(gate + token * gate_stride + at, STEP, width - at, 0.0)
        store_up_to(out + at, load_up_to(out + at, STEP, width - at, 0.0) * z * sigmoid(z), width - at)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(tokens, heads * dim)
    _gated_norm[tokens](x, gate[0], weight, out, gate.stride(0), heads, dim, eps)
    return out


@Kernel
def _sigmoid_gate(
    token: int,
    x: Floats,  # [tokens, width]
    gate: Floats,  # [tokens, gates], where gates is width or 1
    addend: Floats,  # [tokens, width], or null
    out: Floats,  # [tokens, width]
    width: int,
    gates: int,
) -> None:
    for at in range(token * width, (token + 1) * width, STEP):
        left = (token + 1) * width - at
        opening = load_up_to(gate + at, STEP, left, 0.0) if gates > 1 else full(1, STEP, gate[token])
        total = load_up_to(x + at, STEP, left, 0.0) * sigmoid(opening)
        if addend:
            total += load_up_to(addend + at, STEP, left, 0.0)
        store_up_to(out + at, total, left)


def sigmoid_gate(x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x)
    _sigmoid_gate[len(x)](x, gate, addend, out, x.shape[1], gate.shape[1])
    return out
