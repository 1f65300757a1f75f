# mypy: allow-untyped-defs
"""CPU kernels for `kernels/recurrent/`. Every step does the same arithmetic in the same order, so a request's
bits depend on no batch, chunk or depth.
"""

import math

import numpy as np
from torch import Tensor

from nebulasd.kernels.cpu.access import load, load_up_to, store, store_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.functions import exp, log, sigmoid
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Floats, Ints, scratch
from nebulasd.kernels.cpu.tiles import fma, full, sum_of
from nebulasd.kernels.recurrent.plan import (
    FIRST_STEP,
    FIRST_TOKEN,
    FOLDED,
    HAS_STATE,
    HISTORY,
    MAX_SNAPSHOTS,
    PLAN_WIDTH,
    REPLAYED,
    SLOT,
    SNAPSHOT_SLOTS,
    SNAPSHOT_STEPS,
    STEPS,
    LayerState,
)

LENGTH_EPS = 1e-6  # added to the squared length of q and k
MAX_KEY_DIM = 256
CHANNELS = 1024  # of one program of the convolution: a page of each token's inputs
STRIP = 4 * LANES  # columns of a state at a time. With 128 rows they fit the first cache
SUM_WIDTH = 32  # the same on every CPU, so that every CPU adds a length's terms in the same order


@device
def _copy(source, destination, count):
    for at in range(0, count, STRIP):
        store_up_to(destination + at, load_up_to(source + at, STRIP, count - at, 0.0), count - at)


@Kernel
def _convolve(
    program: int,
    qkv: Floats,  # [tokens, channels], with tokens qkv_stride apart
    gates: Floats,  # [tokens, num_gates]
    weight: Floats,  # [4, channels]
    inputs: Floats,  # [slots, HISTORY + records, channels + num_gates], with slot_stride and row_stride
    plan: Ints,
    out: Floats,  # [steps, channels + num_gates]
    qkv_stride: int,
    slot_stride: int,
    row_stride: int,
    channels: int,
    num_gates: int,
) -> None:
    """A program owns up to CHANNELS channels of one sequence. The last has the gates, which pass through."""
    tiles = (channels + CHANNELS - 1) // CHANNELS
    sequence, tile = divmod(program, tiles + 1)
    row = plan + sequence * PLAN_WIDTH
    steps, replayed, folded = row[STEPS], row[REPLAYED], row[FOLDED]
    if steps == 0:
        return
    first, count, new, stride = channels, num_gates, gates, num_gates
    if tile < tiles:
        first = tile * CHANNELS
        count, new, stride = min(CHANNELS, channels - first), qkv + first, qkv_stride
    new += (row[FIRST_TOKEN] - replayed) * stride
    kept = inputs + row[SLOT] * slot_stride + HISTORY * row_stride + first
    if not row[HAS_STATE]:
        for step in range(-HISTORY, 0):
            for at in range(count):
                kept[step * row_stride + at] = 0

    def inputs_at(step):
        return kept + step * row_stride if step < replayed else new + step * stride

    for step in range(steps):
        result = out + (row[FIRST_STEP] + step) * (channels + num_gates) + first
        if tile == tiles:
            _copy(inputs_at(step), result, count)
            continue
        for at in range(0, count, STRIP):
            mixed = full(1, STRIP, 0.0)
            for tap in range(HISTORY + 1):
                x = load_up_to(inputs_at(step + tap - HISTORY) + at, STRIP, count - at, 0.0)
                mixed = fma(
                    x, load_up_to(weight + tap * channels + first + at, STRIP, count - at, 0.0), mixed
                )
            store_up_to(result + at, mixed * sigmoid(mixed), count - at)

    for snapshot in range(MAX_SNAPSHOTS):
        after = row[SNAPSHOT_STEPS + snapshot]
        copy = inputs + row[SNAPSHOT_SLOTS + snapshot] * slot_stride + first
        for back in range(HISTORY if after else 0):
            _copy(inputs_at(after - HISTORY + back), copy + back * row_stride, count)
    for step in range(folded - HISTORY, steps):
        _copy(inputs_at(step), kept + (step - folded) * row_stride, count)


def convolve(qkv: Tensor, gates: Tensor, weight: Tensor, state: LayerState) -> None:
    channels = weight.shape[1]
    assert gates.shape[1] <= CHANNELS
    _convolve[len(state.plan) * (-(-channels // CHANNELS) + 1)](
        qkv[0], gates, weight, state.inputs[0, 0], state.plan, state.steps,
        qkv.stride(0), *state.inputs.stride()[:2], channels, gates.shape[1],
    )  # fmt: skip


@device
def _inverse_length(x, dim):
    squares = full(1, SUM_WIDTH, 0.0)
    for at in range(0, dim, SUM_WIDTH):
        values = load_up_to(x + at, SUM_WIDTH, dim - at, 0.0)
        squares = fma(values, values, squares)
    return np.float32(1 / math.sqrt(sum_of(squares) + LENGTH_EPS))


@device
def _save(strip, destination, key_dim, value_dim, count):
    for key in range(key_dim):
        store_up_to(destination + key * value_dim, load(strip + key * STRIP, STRIP), count)


@Kernel
def _delta_rule(
    program: int,
    out: Floats,  # [tokens, heads, value_dim]
    decay: Floats,  # [2, heads]
    matrices: Floats,  # [slots, heads, key_dim, value_dim], with slots slot_stride apart
    plan: Ints,
    inputs: Floats,  # [steps, 2 * keys + heads * (value_dim + 2)]
    slot_stride: int,
    heads: int,
    keys: int,
    key_dim: int,
    value_dim: int,
) -> None:
    """A program owns one head of one sequence. It runs all steps on one strip of columns at a time."""
    sequence, head = divmod(program, heads)
    row = plan + sequence * PLAN_WIDTH
    width = 2 * keys + heads * (value_dim + 2)
    key_at = head // (heads * key_dim // keys) * key_dim
    strip = scratch(MAX_KEY_DIM, STRIP, np.float32)
    for column in range(0, value_dim if row[STEPS] else 0, STRIP):
        count = value_dim - column
        cells = matrices + head * key_dim * value_dim + column
        slot = cells + row[SLOT] * slot_stride
        for key in range(key_dim):
            store(strip + key * STRIP, load_up_to(slot + key * value_dim, STRIP, count * row[HAS_STATE], 0.0))

        for step in range(row[STEPS]):
            x = inputs + (row[FIRST_STEP] + step) * width
            q, k = x + key_at, x + keys + key_at
            k_scale = _inverse_length(k, key_dim)
            a = x[width - heads + head] + decay[heads + head]
            softplus = log(1.0 + exp(full(1, 1, -abs(a)))) + max(a, np.float32(0))
            keep = exp(softplus * -decay[head])
            recalled = full(1, STRIP, 0.0)
            for key in range(key_dim):
                recalled = fma(k[key], load(strip + key * STRIP, STRIP), recalled)
            v = load_up_to(x + 2 * keys + head * value_dim + column, STRIP, count, 0.0)
            beta = sigmoid(full(1, 1, x[width - 2 * heads + head]))
            update = (v - recalled * (keep * k_scale)) * (beta * k_scale)
            result = full(1, STRIP, 0.0)
            for key in range(key_dim):
                cell = fma(k[key], update, load(strip + key * STRIP, STRIP) * keep)
                store(strip + key * STRIP, cell)
                result = fma(q[key], cell, result)

            if step >= row[REPLAYED]:
                token = row[FIRST_TOKEN] + step - row[REPLAYED]
                scale = np.float32(_inverse_length(q, key_dim) / math.sqrt(key_dim))
                store_up_to(out + (token * heads + head) * value_dim + column, result * scale, count)
            if step + 1 == row[FOLDED]:
                _save(strip, slot, key_dim, value_dim, count)
            for snapshot in range(MAX_SNAPSHOTS):
                if step + 1 == row[SNAPSHOT_STEPS + snapshot]:
                    _save(
                        strip, cells + row[SNAPSHOT_SLOTS + snapshot] * slot_stride, key_dim, value_dim, count
                    )


def delta_rule(out: Tensor, decay: Tensor, state: LayerState) -> None:
    _, heads, key_dim, value_dim = state.matrices.shape
    assert key_dim <= MAX_KEY_DIM
    keys = (state.steps.shape[1] - heads * (value_dim + 2)) // 2
    _delta_rule[len(state.plan) * heads](
        out, decay, state.matrices[0], state.plan, state.steps, state.matrices.stride(0),
        heads, keys, key_dim, value_dim,
    )  # fmt: skip
