"""The part of `nebulasd bench kernels` that times a CPU's products, at the shapes of SmolLM2-1.7B."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.bench.common.report import Row
from nebulasd.bench.common.streaming import reader
from nebulasd.bench.common.timing import in_turns
from nebulasd.bench.micro.kernel_parts import Bench, agree, require
from nebulasd.bench.micro.product_part import FORMS
from nebulasd.kernels.cpu.panels import Panels, to_panels
from nebulasd.kernels.cpu.product import multiply
from nebulasd.kernels.packed import Matrix, dequantize
from nebulasd.model.network.weights import DummyWeights

CPU = torch.device("cpu")
DENSE = {"bfloat16": torch.bfloat16, "float16": torch.float16}
SHAPES = {"gate_up": (16384, 2048), "down": (2048, 8192)}
COLD_BYTES = 2**28  # a matrix is copied until its copies fill this much, so that no cache holds it


def products(bench: Bench) -> Iterator[Row]:
    """PyTorch multiplies the same weights in float32, and also in bfloat16, which rounds the inputs."""
    weights = DummyWeights(CPU)
    for name, shape in ({"small": (64, 256)} if bench.quick else SHAPES).items():
        for form in (*DENSE, *FORMS):
            dtype = DENSE.get(form, torch.bfloat16)
            matrix = weights.matrix(
                f"{name}_proj", shape, quantization=FORMS.get(form), device=CPU, dtype=dtype
            )
            for row in _rows(
                matrix, [5] if bench.quick else [1, 5, 16, 128], 1 if bench.quick else COLD_BYTES
            ):
                yield dict(weights=form, matrix=name) | row


def _rows(matrix: Matrix, sizes: list[int], cold_bytes: int) -> Iterator[Row]:
    dense, panels = dequantize(matrix), to_panels(matrix)

    def copies(size: int) -> range:
        return range(-(-cold_bytes // size))

    ours = [copy.deepcopy(panels) for _ in copies(panels.nbytes)]
    wide = [dense.clone() for _ in copies(dense.nbytes)]
    narrow = [dense.bfloat16() for _ in copies(dense.nbytes // 2)]
    read = reader(len(ours) * panels.nbytes)
    for rows in sizes:
        x = torch.randn(rows, dense.shape[1])
        require(agree(multiply(x, panels), F.linear(x, dense)), f"the CPU's {panels.kind} product")
        seconds = in_turns(
            dict(
                ours=partial(_each, partial(multiply, x), ours),
                read=read,
                wide=partial(_each, partial(F.linear, x), wide),
                narrow=partial(_each, partial(F.linear, x.bfloat16()), narrow),
            )
        )
        us, read_us = (1e6 * seconds[key] / len(ours) for key in ("ours", "read"))
        wide_us, narrow_us = 1e6 * seconds["wide"] / len(wide), 1e6 * seconds["narrow"] / len(narrow)
        yield dict(
            rows=rows,
            us=us,
            read_us=read_us,
            over_read=us / read_us,
            torch_float32_us=wide_us,
            torch_bfloat16_us=narrow_us,
            vs_torch=min(wide_us, narrow_us) / us,
        )


def _each(product: Callable[..., object], matrices: list[Panels] | list[Tensor]) -> None:
    for matrix in matrices:
        product(matrix)
