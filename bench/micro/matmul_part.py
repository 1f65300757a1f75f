"""The part of `nebulasd bench kernels` that times the quantized matmuls of one layer of Qwen3-8B."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from nebulasd.bench.common.report import Row
from nebulasd.bench.micro.kernel_parts import MODELS, Bench, agree, require
from nebulasd.kernels.packed import Packed, dequantize
from nebulasd.kernels.quantized import Tiling, choose_tiling, multiply, tilings_for
from nebulasd.model.checkpoint.quantization import INT8_DRAFT, Quantization
from nebulasd.model.network.weights import DummyWeights

FORMS = {  # as Qwen publishes them, and as a draft is quantized at load
    "int4": Quantization(storage="awq", bits=4, symmetric=False, group=128),
    "fp8": Quantization(storage="plain", bits=8, floating=True, group=128, block=128),
    "int8": INT8_DRAFT,
}
PER_SM = (1, 2, 4)


def matmuls(bench: Bench) -> Iterator[Row]:
    config = MODELS["8B"]
    heads, kv_heads = config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer = [
        ("qkv", heads + 2 * kv_heads, config.hidden),
        ("o", config.hidden, heads),
        ("gate_up", 2 * config.mlp, config.hidden),
        ("down", config.hidden, config.mlp),
    ]
    shapes = bench.sizes(full=layer, quick=layer[:1], cpu=[("small", 64, 256)])
    sizes = bench.sizes(full=[1, 5, 16, 32, 64, 128, 256], quick=[5, 128], cpu=[5])
    load = partial(DummyWeights(bench.device).matrix, device=bench.device, dtype=bench.dtype)
    for (name, outputs, inputs), form in itertools.product(shapes, FORMS):
        matrix = load(f"{name}_proj", (outputs, inputs), quantization=FORMS[form])
        assert isinstance(matrix, Packed)
        dense = dequantize(matrix).to(bench.dtype)
        for rows in sizes:
            row = _row(bench, bench.randn(rows, inputs), matrix, dense)
            yield dict(weights=form, matrix=name, rows=rows) | row


def _row(bench: Bench, x: Tensor, matrix: Packed, dense: Tensor) -> Row:
    times = {}
    for tiling in _candidates(x):
        matmul = partial(multiply, x, matrix, None, tiling)
        require(agree(matmul(), F.linear(x, dense)), f"the {matrix.kind} matmul with {tiling}")
        times[tiling] = bench.us(matmul)
    us, cublas_us = times[choose_tiling(x)], bench.us(partial(F.linear, x, dense))
    best = min(times, key=times.__getitem__)
    return dict(
        us=us,
        bandwidth=matrix.nbytes / bench.bytes_per_s * 1e6 / us,
        cublas_us=cublas_us,
        vs_cublas=cublas_us / us,
        best_us=times[best],
        best_tiling=" ".join(map(str, best)),
    )


def _candidates(x: Tensor) -> list[Tiling]:
    """Return the engine's tiling and those with half to twice its rows, each with several split-K sizes."""
    chosen = choose_tiling(x)
    near = [tiling for tiling in tilings_for(x) if chosen.rows / 2 <= tiling.rows <= chosen.rows * 2]
    return [*dict.fromkeys([chosen, *(each._replace(per_sm=count) for each in near for count in PER_SM)])]
