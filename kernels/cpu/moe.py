# mypy: allow-untyped-defs
"""CPU kernels for `kernels/moe.py`. Each expert's rows are gathered, so its weights are read once."""

import math

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.cpu.access import load_up_to, store_up_to
from nebulasd.kernels.cpu.float_matmul import JOB
from nebulasd.kernels.cpu.functions import exp
from nebulasd.kernels.cpu.fused import gate_mul
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.matrices import CpuMatrix, matmul
from nebulasd.kernels.cpu.pointers import Bytes, Floats, Ints
from nebulasd.kernels.cpu.tiles import full, sum_of
from nebulasd.kernels.routing import Routing, new_routing

STEP = 16  # the same on every CPU, so that every CPU adds a softmax's terms in the same order


@Kernel
def _route(
    _: int,
    logits: Floats,  # [tokens, experts]
    live: Bytes,  # bool [tokens], or null
    counts: Ints,  # as in `Routing`
    pairs: Ints,
    shares: Floats,
    odds: Floats,  # [experts] of scratch
    tokens: int,
    experts: int,
    chosen: int,
    normalized: int,
) -> None:
    """The one program appends each token's pairs to the lists of its experts."""
    for expert in range(experts):
        counts[expert] = 0
    for token in range(tokens):
        scores, token_shares = logits + token * experts, shares + token * chosen
        if live and not live[token]:
            for place in range(chosen):
                token_shares[place] = 0
            continue
        top = scores[0]
        for expert in range(experts):
            top = max(top, scores[expert])
        sums = full(1, STEP, 0.0)
        for at in range(0, experts, STEP):
            numerators = exp(load_up_to(scores + at, STEP, experts - at, -math.inf) - top)
            store_up_to(odds + at, numerators, experts - at)
            sums += numerators
        total, taken = sum_of(sums), np.float32(0)
        for place in range(chosen):
            best = 0
            for expert in range(experts):  # a row of NaN still goes to different experts
                if odds[expert] > odds[best] or odds[best] < 0:
                    best = expert
            token_shares[place] = odds[best] / total
            taken += token_shares[place]
            odds[best] = -1
            pairs[best * tokens + counts[best]] = token * chosen + place
            counts[best] += 1
        for place in range(chosen * normalized):
            token_shares[place] /= taken


def route(logits: Tensor, live: Tensor | None, chosen: int, normalized: bool) -> Routing:
    tokens, experts = logits.shape
    routing = new_routing(logits, chosen)
    _route[1](logits, live, *routing, logits.new_empty(experts), tokens, experts, chosen, normalized)
    return routing


@Kernel
def _gather(
    job: int,
    x: Floats,  # [tokens, hidden]
    counts: Ints,  # as in `Routing`
    pairs: Ints,
    gathered: Floats,  # [tokens * chosen, hidden]: each pair's token, expert by expert
    rows: Ints,  # [tokens * chosen]: each pair's row there
    jobs: Ints,  # [any, JOB]
    tokens: int,
    experts: int,
    chosen: int,
    hidden: int,
) -> None:
    """Program j gathers the rows of the j-th expert in use, and writes its job. Spare jobs get no rows."""
    expert = first = passed = 0
    while expert < experts and (passed < job or not counts[expert]):
        passed += counts[expert] > 0
        first += counts[expert]
        expert += 1
    count = counts[expert] if expert < experts else 0
    fields = jobs + job * JOB
    fields[0], fields[1], fields[2] = expert, first, count
    for entry in range(count):
        pair = pairs[expert * tokens + entry]
        rows[pair] = first + entry
        for at in range(hidden):
            gathered[(first + entry) * hidden + at] = x[pair // chosen * hidden + at]


@Kernel
def _combine(
    token: int,
    outputs: Floats,  # as `gathered`
    rows: Ints,
    shares: Floats,  # as in `Routing`
    out: Floats,  # [tokens, hidden]
    chosen: int,
    hidden: int,
) -> None:
    """A program owns one token, and adds its experts from the best down. Padding has no rows."""
    out += token * hidden
    for at in range(hidden):
        out[at] = 0
    for pair in range(token * chosen, (token + 1) * chosen):
        share = shares[pair]
        if share != 0:
            output = outputs + rows[pair] * hidden
            for at in range(hidden):
                out[at] += share * output[at]


def mix(x: Tensor, routing: Routing, gate_up: CpuMatrix, down: CpuMatrix) -> Tensor:
    """Compute `mix` of `kernels/moe.py`. `gate_up` and `down` each hold one matrix per expert."""
    tokens, hidden = x.shape
    experts = len(routing.counts)
    chosen = routing.shares.shape[1]
    gathered, out = x.new_empty(tokens * chosen, hidden), torch.empty_like(x)
    rows = x.new_empty(tokens * chosen, dtype=torch.int32)
    jobs = rows.new_empty(min(experts, tokens * chosen), JOB)
    _gather[len(jobs)](
        x, routing.counts, routing.pairs, gathered, rows, jobs, tokens, experts, chosen, hidden
    )
    outputs = matmul(gate_mul(matmul(gathered, gate_up, None, jobs)), down, None, jobs)
    _combine[tokens](outputs, rows, routing.shares, out, chosen, hidden)
    return out
