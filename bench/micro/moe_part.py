"""The part of `nebulasd bench kernels` that times one MoE layer of Qwen3-30B-A3B, routing included."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.bench.common.report import Row
from nebulasd.bench.micro.kernel_parts import Bench, agree, require
from nebulasd.bench.micro.matmul_part import FORMS
from nebulasd.kernels.fused import gate_mul
from nebulasd.kernels.moe import mix, mix_reference, route, route_reference
from nebulasd.kernels.packed import Matrix
from nebulasd.kernels.routing import Routing
from nebulasd.model.checkpoint.architectures import Experts
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.weights import DummyWeights

MODEL = ModelConfig.load("Qwen/Qwen3-30B-A3B", dummy=True)
WEIGHTS = {"dense": None, "fp8": FORMS["fp8"], "int4": FORMS["int4"]}


def moe(bench: Bench) -> Iterator[Row]:
    """Time the layer on random tokens, which choose experts uniformly. A CPU runs a small layer."""
    assert MODEL.experts
    full = MODEL.hidden, MODEL.experts
    small = 128, replace(MODEL.experts, count=16, chosen=2, width=128)
    [(hidden, experts)] = bench.sizes(full=[full], quick=[full], cpu=[small])
    sizes = bench.sizes(full=[1, 5, 20, 40, 80, 160, 512, 2048], quick=[5, 160], cpu=[5])
    weights = DummyWeights(bench.device)
    for form, quantization in WEIGHTS.items():
        load = partial(weights.matrix, quantization=quantization, device=bench.device, dtype=bench.dtype)
        gate_up = load("gate_up_proj", (experts.count * 2 * experts.width, hidden))
        down = load("down_proj", (experts.count * hidden, experts.width))
        for tokens in sizes:
            row = _row(bench, experts, bench.randn(tokens, hidden), gate_up, down)
            yield dict(weights=form, tokens=tokens) | row


def _row(bench: Bench, experts: Experts, x: Tensor, gate_up: Matrix, down: Matrix) -> Row:
    router = bench.randn(experts.count, x.shape[1]) / x.shape[1] ** 0.5
    routing = route_reference(F.linear(x, router), None, experts.chosen, experts.normalized)

    def routed() -> Routing:
        return route(F.linear(x, router), None, experts.chosen, experts.normalized)

    def layer() -> Tensor:
        return mix(x, routed(), gate_up, down)

    require(agree(layer(), mix_reference(x, routing, gate_up, down)), "the sparse layer")
    touched, us = int(routing.counts.count_nonzero()), bench.us(layer)
    read = (gate_up.nbytes + down.nbytes) * touched / experts.count
    row: Row = dict(experts_read=touched, us=us, routing_us=bench.us(routed))
    row["bandwidth"] = read / bench.bytes_per_s * 1e6 / us
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        row["cublas_us"] = _batched_us(bench, routing, gate_up, down)
        row["vs_cublas"] = row["cublas_us"] / us
    return row


def _batched_us(bench: Bench, routing: Routing, gate_up: Tensor, down: Tensor) -> float:
    """Time cuBLAS at its best: two batched matmuls over as many experts as were touched, evenly loaded.

    It skips routing, gathering and the final sum, and knows the token counts, which a CUDA graph cannot.
    """
    touched = int(routing.counts.count_nonzero())
    first, second = (
        matrix.unflatten(0, (len(routing.counts), -1))[:touched].mT for matrix in (gate_up, down)
    )
    x = bench.randn(touched, -(-routing.shares.numel() // touched), gate_up.shape[1])

    def matmuls() -> Tensor:
        inner = gate_mul(torch.bmm(x, first).flatten(0, 1))
        return torch.bmm(inner.unflatten(0, x.shape[:2]), second)

    return bench.us(matmuls)
