"""The part of `nebulasd bench kernels` that times the kernels of one recurrent layer of Qwen3.5-9B."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from nebulasd.bench.common.report import Row
from nebulasd.bench.micro.kernel_parts import Bench, agree, require
from nebulasd.kernels.gates import gated_norm, gated_norm_reference
from nebulasd.kernels.recurrent import plan as columns
from nebulasd.kernels.recurrent.convolution import convolve, convolve_reference
from nebulasd.kernels.recurrent.delta_rule import delta_rule, delta_rule_reference
from nebulasd.kernels.recurrent.plan import HISTORY, LayerState
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.recurrent import DeltaNet
from nebulasd.scheduler.messages import MAX_DEPTH

MODEL = ModelConfig.load("Qwen/Qwen3.5-9B", dummy=True)
Timed = tuple[Callable[[], object], int]  # a call, and the bytes that it must read and write


def recurrent(bench: Bench) -> Iterator[Row]:
    """Time the kernels in a prefill, and in rounds that follow a fully accepted proposal.

    Those rounds are the worst case, since they replay the most records.
    """
    assert MODEL.delta
    shapes = bench.sizes(
        full=[*product([1, 32, 128], [1, 2, 3, 4]), (1, 2048)], quick=[(32, 1), (32, 4)], cpu=[(2, 1), (2, 4)]
    )
    for batch, tokens in shapes:
        state = _state(bench, MODEL.delta, batch, tokens)
        for name, check in dict(convolve=_convolve, delta_rule=_delta_rule, gated_norm=_gated_norm).items():
            call, moved = check(bench, MODEL.delta, state, batch * tokens)
            us = bench.us(call)
            share = moved / bench.bytes_per_s * 1e6 / us
            yield dict(kernel=name, batch=batch, tokens=tokens, us=us, bandwidth=share)


def _state(bench: Bench, delta: DeltaNet, batch: int, tokens: int) -> LayerState:
    drafted = tokens - 1 if tokens <= MAX_DEPTH + 1 else 0  # a prefill leaves no records
    steps, sequences = drafted + tokens, torch.arange(batch)
    plan = torch.zeros(batch, columns.PLAN_WIDTH, dtype=torch.int32)
    plan[:, columns.SLOT] = sequences
    plan[:, columns.HAS_STATE] = 1
    plan[:, columns.FIRST_TOKEN] = sequences * tokens
    plan[:, columns.FIRST_STEP] = sequences * steps
    plan[:, columns.REPLAYED] = drafted
    plan[:, columns.STEPS] = steps
    plan[:, columns.FOLDED] = steps - drafted
    return LayerState(
        matrices=bench.randn(batch, delta.value_heads, delta.key_dim, delta.value_dim).float(),
        inputs=bench.randn(batch, HISTORY + drafted, delta.input_width).float(),
        plan=plan.to(bench.device),
        steps=bench.randn(batch * steps, delta.input_width).float(),
    )


def _copy(state: LayerState) -> LayerState:
    return LayerState(*map(Tensor.clone, state))


def _convolve(bench: Bench, delta: DeltaNet, state: LayerState, tokens: int) -> Timed:
    qkv, gates = bench.randn(tokens, delta.channels), bench.randn(tokens, 2 * delta.value_heads)
    weight = bench.randn(HISTORY + 1, delta.channels).float() / 2
    reference = _copy(state)
    convolve(qkv, gates, weight, state)
    convolve_reference(qkv, gates, weight, reference)
    require(agree(state.steps, reference.steps) and agree(state.inputs, reference.inputs), "convolve")
    moved = qkv.nbytes + gates.nbytes + weight.nbytes + 2 * state.inputs.nbytes + state.steps.nbytes
    return partial(convolve, qkv, gates, weight, state), moved


def _delta_rule(bench: Bench, delta: DeltaNet, state: LayerState, tokens: int) -> Timed:
    """Check the delta rule. Return a call of it, and the bytes of one read and one write of the state."""
    decay = torch.rand(2, delta.value_heads, device=bench.device)
    out, expected = (bench.randn(tokens, delta.value_heads, delta.value_dim) for _ in range(2))
    reference = _copy(state)
    delta_rule(out, decay, state)
    delta_rule_reference(expected, decay, reference)
    agreed = agree(out, expected) and agree(state.matrices.flatten(2), reference.matrices.flatten(2))
    require(agreed, "delta_rule")
    return partial(delta_rule, out, decay, state), 2 * state.matrices.nbytes


def _gated_norm(bench: Bench, delta: DeltaNet, state: LayerState, tokens: int) -> Timed:
    x, gate = bench.randn(tokens, delta.value_heads, delta.value_dim), bench.randn(tokens, delta.values)
    arguments = x, gate, bench.randn(delta.value_dim).float(), 1e-6
    require(agree(gated_norm(*arguments), gated_norm_reference(*arguments)), "gated_norm")
    return partial(gated_norm, *arguments), 3 * x.nbytes
