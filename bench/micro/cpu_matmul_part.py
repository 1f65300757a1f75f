"""The part of `nebulasd bench kernels` that times a CPU's matmuls, at the shapes of SmolLM2-1.7B."""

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
from nebulasd.bench.micro.matmul_part import FORMS
from nebulasd.kernels.cpu.dots import HAS_BFLOAT16_DOT
from nebulasd.kernels.cpu.matrices import CpuMatrix, matmul
from nebulasd.kernels.cpu.panels import to_panels
from nebulasd.kernels.cpu.word_panels import to_word_panels
from nebulasd.kernels.packed import Matrix, dequantize
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS
from nebulasd.model.network.quantize import quantize_matrix
from nebulasd.model.network.weights import DummyWeights

CPU = torch.device("cpu")
DENSE = {"bfloat16": torch.bfloat16, "float16": torch.float16}
SHAPES = {"gate_up": (16384, 2048), "down": (2048, 8192)}
COLD_BYTES = 2**28  # a matrix is copied until its copies fill this much, so that no cache holds it


def matmuls(bench: Bench) -> Iterator[Row]:
    """Time our matmuls beside PyTorch on the same weights, in float32 and in the less exact bfloat16."""
    sizes, cold_bytes = ([5], 1) if bench.quick else ([1, 5, 16, 128], COLD_BYTES)
    for name, shape in ({"small": (64, 256)} if bench.quick else SHAPES).items():
        for form, activations, matrix in _matrices(name, shape):
            panels = to_panels(matrix) if activations == "float32" else to_word_panels(matrix)
            for row in _rows(form, matrix, panels, sizes, cold_bytes):
                yield dict(weights=form, activations=activations, matrix=name) | row


def _matrices(name: str, shape: tuple[int, int]) -> Iterator[tuple[str, str, Matrix]]:
    """Yield the weights' format, the activations' dtype, and a random matrix in that format."""
    make = partial(DummyWeights(CPU).matrix, f"{name}_proj", shape, device=CPU)
    for form in (*DENSE, *FORMS):
        yield form, "float32", make(quantization=FORMS.get(form), dtype=DENSE.get(form))
    dense = make(quantization=None, dtype=torch.bfloat16)
    assert isinstance(dense, Tensor)
    if HAS_BFLOAT16_DOT:
        yield "bfloat16", "bfloat16", dense
    for form, quantization in LOAD_QUANTIZATIONS.items():
        yield form, "int8", quantize_matrix(dense, quantization)


def _rows(form: str, matrix: Matrix, panels: CpuMatrix, sizes: list[int], cold_bytes: int) -> Iterator[Row]:
    dense = dequantize(matrix)

    def copies(size: int) -> range:
        return range(-(-cold_bytes // size))

    ours = [copy.deepcopy(panels) for _ in copies(panels.nbytes)]
    wide = [dense.clone() for _ in copies(dense.nbytes)]
    narrow = [dense.bfloat16() for _ in copies(dense.nbytes // 2)]
    read = reader(len(ours) * panels.nbytes)
    for rows in sizes:
        x = torch.randn(rows, dense.shape[1])
        require(agree(matmul(x, panels), F.linear(x, dense)), f"the CPU's {form} matmul")
        seconds = in_turns(
            dict(
                ours=partial(_each, partial(matmul, x), ours),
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


def _each(multiply: Callable[..., object], matrices: list[CpuMatrix] | list[Tensor]) -> None:
    for matrix in matrices:
        multiply(matrix)
