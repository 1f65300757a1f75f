# mypy: allow-untyped-defs
"""The short causal convolution before the gated delta rule. It also keeps the records of `plan.py`."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.cpu import recurrent as cpu
from nebulasd.kernels.dispatch import with_twin
from nebulasd.kernels.recurrent import plan as columns
from nebulasd.kernels.recurrent.plan import HISTORY, LayerState

CHANNEL_TILE = 128
STEP_TILE = 8


def convolve_reference(qkv: Tensor, gates: Tensor, weight: Tensor, state: LayerState) -> None:
    channels = weight.shape[1]
    for row in state.plan.tolist():
        slot, has_state, first_token, first_step, replayed, steps, folded = row[: columns.FOLDED + 1]
        if not steps:
            continue
        new = slice(first_token, first_token + steps - replayed)
        inputs = torch.cat([state.inputs[slot, : HISTORY + replayed], torch.cat([qkv[new], gates[new]], 1)])
        if not has_state:
            inputs[:HISTORY] = 0
        mixed = (inputs[:, :channels].unfold(0, HISTORY + 1, 1) * weight.T).sum(2)
        state.steps[first_step : first_step + steps] = torch.cat(
            [F.silu(mixed), inputs[HISTORY:, channels:]], 1
        )
        state.inputs[slot, : HISTORY + steps - folded] = inputs[folded:]
        for after, destination in zip(
            row[columns.SNAPSHOT_STEPS : columns.SNAPSHOT_SLOTS], row[columns.SNAPSHOT_SLOTS :]
        ):
            if after:
                state.inputs[destination, :HISTORY] = inputs[after : after + HISTORY]


@triton.jit
def _inputs_at(step, kept, new, kept_stride, new_stride, replayed, steps, oldest, live):
    """Load the inputs of some steps: from the slot below `replayed`, and from the batch after that."""
    step = step[:, None]
    is_kept = (step < replayed) & (step >= oldest)
    is_new = (step >= replayed) & (step < steps)
    old = tl.load(kept + step * kept_stride, mask=live & is_kept, other=0.0)
    return old + tl.load(new + (step - replayed) * new_stride, mask=live & is_new, other=0.0).to(tl.float32)


@triton.jit
def _convolve(
    qkv,  # [tokens, CHANNELS], with tokens QKV_STRIDE apart
    gates,  # [tokens, GATES]
    weight,  # float32 [4, CHANNELS]
    inputs,  # float32 [slots, 3 + records, CHANNELS + GATES], with the strides SLOT_STRIDE and ROW_STRIDE
    plan,  # [sequences, PLAN_WIDTH]
    out,  # float32 [steps, CHANNELS + GATES]
    QKV_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATES: tl.constexpr,
    TILE: tl.constexpr,
    STEP_TILE: tl.constexpr,
):
    """A program owns one tile of channels of one sequence. The last tiles pass the gates through."""
    row = plan + tl.program_id(0) * columns.PLAN_WIDTH
    steps = tl.load(row + columns.STEPS)
    if steps > 0:
        replayed = tl.load(row + columns.REPLAYED)
        oldest = -3 * tl.load(row + columns.HAS_STATE)  # the inputs before this step are 0
        first_token = tl.load(row + columns.FIRST_TOKEN).to(tl.int64)
        gate_tile = tl.program_id(1) - tl.cdiv(CHANNELS, TILE)
        is_gate = gate_tile >= 0
        if is_gate:
            first = CHANNELS + gate_tile * TILE
            source = gates + first_token * GATES + gate_tile * TILE
        else:
            first = tl.program_id(1) * TILE
            source = qkv + first_token * QKV_STRIDE + first
        stride = tl.where(is_gate, GATES, QKV_STRIDE)
        channel = first + tl.arange(0, TILE)[None, :]
        live = channel < tl.where(is_gate, CHANNELS + GATES, CHANNELS)
        new = source + tl.arange(0, TILE)[None, :]
        history = inputs + tl.load(row + columns.SLOT).to(tl.int64) * SLOT_STRIDE + channel
        kept = history + 3 * ROW_STRIDE
        out += tl.load(row + columns.FIRST_STEP).to(tl.int64) * (CHANNELS + GATES)
        offsets = tl.arange(0, STEP_TILE)

        for start in range(0, steps, STEP_TILE):
            step = start + offsets
            mixed = tl.zeros([STEP_TILE, TILE], tl.float32)
            for tap in tl.static_range(4):
                x = _inputs_at(step + tap - 3, kept, new, ROW_STRIDE, stride, replayed, steps, oldest, live)
                mixed += x * tl.load(weight + tap * CHANNELS + channel, mask=channel < CHANNELS, other=0.0)
            result = tl.where(is_gate, x, mixed * tl.sigmoid(mixed))
            tl.store(
                out + step[:, None] * (CHANNELS + GATES) + channel,
                result,
                mask=live & (step < steps)[:, None],
            )

        for snapshot in range(columns.MAX_SNAPSHOTS):
            after = tl.load(row + columns.SNAPSHOT_STEPS + snapshot)
            if after > 0:
                last = _inputs_at(
                    after - 3 + offsets, kept, new, ROW_STRIDE, stride, replayed, steps, oldest, live
                )
                copy = inputs + tl.load(row + columns.SNAPSHOT_SLOTS + snapshot).to(tl.int64) * SLOT_STRIDE
                tl.store(
                    copy + offsets[:, None] * ROW_STRIDE + channel, last, mask=live & (offsets < 3)[:, None]
                )

        # The slot's rows move towards the front, so each is overwritten only after it has been read.
        folded = tl.load(row + columns.FOLDED)
        for start in range(folded - 3, steps, STEP_TILE):
            step = start + offsets
            moved = _inputs_at(step, kept, new, ROW_STRIDE, stride, replayed, steps, oldest, live)
            tl.debug_barrier()
            tl.store(kept + (step - folded)[:, None] * ROW_STRIDE, moved, mask=live & (step < steps)[:, None])


@with_twin(convolve_reference, cpu.convolve)
def convolve(qkv: Tensor, gates: Tensor, weight: Tensor, state: LayerState) -> None:
    """Fill `state.steps` with each step's convolved q, k and v, and its gates, and update `state.inputs`.

    c_t = SiLU(w_0 x_{t-3} + w_1 x_{t-2} + w_2 x_{t-1} + w_3 x_t), for each channel. `qkv` is
    [tokens, channels], `gates` is [tokens, 2 * value heads], and `weight` is float32 [4, channels].
    """
    channels = weight.shape[1]
    tiles = triton.cdiv(channels, CHANNEL_TILE) + triton.cdiv(gates.shape[1], CHANNEL_TILE)
    _convolve[(len(state.plan), tiles)](
        qkv, gates, weight, state.inputs, state.plan, state.steps,
        qkv.stride(0), *state.inputs.stride()[:2], channels, gates.shape[1], CHANNEL_TILE, STEP_TILE,
    )  # fmt: skip
