# mypy: allow-untyped-defs
"""The gated delta rule (arXiv 2412.06464), one step after another with the state in registers.

For each value head, with its state S [key dim, value dim], and q and k scaled to length 1:

    S <- exp(-rate * softplus(a + bias)) * S
    u  = sigmoid(b) * (v - S^T k)
    S <- S + k u^T
    o  = S^T q / sqrt(key dim)
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import recurrent as cpu
from nebulasd.kernels.dispatch import with_twin
from nebulasd.kernels.recurrent import plan as columns
from nebulasd.kernels.recurrent.plan import LayerState

COLUMN_TILE = 32  # of 128 key dimensions, these take 32 registers in each of 128 threads


def delta_rule_reference(out: Tensor, decay: Tensor, state: LayerState) -> None:
    _, heads, key_dim, value_dim = state.matrices.shape
    keys = (state.steps.shape[1] - heads * (value_dim + 2)) // 2
    rate, bias = decay

    def unit(x: Tensor) -> Tensor:
        x = x.view(-1, key_dim, 1).repeat_interleave(heads * key_dim // keys, 0)
        return x * (x.square().sum(1, keepdim=True) + cpu.LENGTH_EPS).rsqrt()

    for row in state.plan.tolist():
        slot, has_state, first_token, first_step, replayed, steps, folded = row[: columns.FOLDED + 1]
        saves = [
            (folded, slot),
            *zip(row[columns.SNAPSHOT_STEPS : columns.SNAPSHOT_SLOTS], row[columns.SNAPSHOT_SLOTS :]),
        ]
        matrix = state.matrices[slot] if has_state else torch.zeros_like(state.matrices[0])
        for step in range(steps):
            q, k, v, b, a = state.steps[first_step + step].split(
                [keys, keys, heads * value_dim, heads, heads]
            )
            matrix = matrix * (-rate * F.softplus(a + bias)).exp()[:, None, None]
            update = b.sigmoid()[:, None] * (v.view(heads, -1) - (matrix * unit(k)).sum(1))
            matrix = matrix + unit(k) * update[:, None]
            if step >= replayed:
                out[first_token + step - replayed] = (matrix * unit(q)).sum(1) * key_dim**-0.5
            for after, destination in saves:
                if after == step + 1:
                    state.matrices[destination] = matrix


@triton.jit
def _delta_rule(
    out,  # [tokens, HEADS, VALUE_DIM]
    decay,  # float32 [2, HEADS]: the rates, then the biases
    matrices,  # float32 [slots, HEADS, KEY_DIM, VALUE_DIM], with slots SLOT_STRIDE apart
    plan,  # [sequences, PLAN_WIDTH]
    inputs,  # float32 [steps, 2 * KEYS + HEADS * (VALUE_DIM + 2)]: q, k, v, b and a
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LENGTH_EPS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program owns a few columns of one head's state for one sequence, since columns evolve apart.

    It reads them once and writes them once, however many steps there are.
    """
    row = plan + tl.program_id(2) * columns.PLAN_WIDTH
    steps = tl.load(row + columns.STEPS)
    if steps > 0:
        width: tl.constexpr = 2 * KEYS + HEADS * (VALUE_DIM + 2)
        head = tl.program_id(1)
        key = tl.arange(0, TILE_KEYS)
        column = tl.program_id(0) * TILE + tl.arange(0, TILE)
        live = (key < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
        cells = matrices + (head * KEY_DIM + key[:, None]) * VALUE_DIM + column[None, :]
        slot = tl.load(row + columns.SLOT).to(tl.int64)
        has_state = (key < KEY_DIM * tl.load(row + columns.HAS_STATE))[:, None]
        matrix = tl.load(cells + slot * SLOT_STRIDE, mask=live & has_state, other=0.0)

        replayed, folded = tl.load(row + columns.REPLAYED), tl.load(row + columns.FOLDED)
        snapshot_steps = tl.load(row + columns.SNAPSHOT_STEPS + tl.arange(0, columns.MAX_SNAPSHOTS))
        snapshot_slots = tl.load(row + columns.SNAPSHOT_SLOTS + tl.arange(0, columns.MAX_SNAPSHOTS))
        rate, bias = tl.load(decay + head), tl.load(decay + HEADS + head)
        key_at = head // (HEADS * KEY_DIM // KEYS) * KEY_DIM + key
        inputs += tl.load(row + columns.FIRST_STEP).to(tl.int64) * width
        out += ((tl.load(row + columns.FIRST_TOKEN) - replayed).to(tl.int64) * HEADS + head) * VALUE_DIM

        for step in range(steps):
            q = tl.load(inputs + key_at, mask=key < KEY_DIM, other=0.0)
            k = tl.load(inputs + KEYS + key_at, mask=key < KEY_DIM, other=0.0)
            v = tl.load(inputs + 2 * KEYS + head * VALUE_DIM + column, mask=column < VALUE_DIM, other=0.0)
            b = tl.load(inputs + width - 2 * HEADS + head)
            a = tl.load(inputs + width - HEADS + head) + bias
            k *= tl.rsqrt(tl.sum(k * k) + LENGTH_EPS)
            matrix *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
            update = tl.sigmoid(b) * (v - tl.sum(matrix * k[:, None], 0))
            matrix += k[:, None] * update[None, :]
            if step >= replayed:
                result = tl.sum(matrix * q[:, None], 0) * tl.rsqrt((tl.sum(q * q) + LENGTH_EPS) * KEY_DIM)
                tl.store(out + column, result.to(out.dtype.element_ty), mask=column < VALUE_DIM)
            if step + 1 == folded:
                tl.store(cells + slot * SLOT_STRIDE, matrix, mask=live)
            copy = tl.max(tl.where(snapshot_steps == step + 1, snapshot_slots, -1))
            if copy >= 0:
                tl.store(cells + copy.to(tl.int64) * SLOT_STRIDE, matrix, mask=live)
            inputs += width
            out += HEADS * VALUE_DIM


@with_twin(delta_rule_reference, cpu.delta_rule)
def delta_rule(out: Tensor, decay: Tensor, state: LayerState) -> None:
    """Run the steps that `convolve` left, and write each new token's result to `out` [tokens, heads, dim].

    `decay` is float32 [2, heads]: each head's rate exp(A_log), then its dt_bias. Padding is left alone.
    """
    _, heads, key_dim, value_dim = state.matrices.shape
    keys = (state.steps.shape[1] - heads * (value_dim + 2)) // 2
    _delta_rule[(triton.cdiv(value_dim, COLUMN_TILE), heads, len(state.plan))](
        out, decay, state.matrices, state.plan, state.steps, state.matrices.stride(0),
        heads, keys, key_dim, value_dim, cpu.LENGTH_EPS, triton.next_power_of_2(key_dim), COLUMN_TILE,
    )  # fmt: skip
