"""The quantized matmuls at a shape of Qwen3-8B, compiled for each GPU, and what makes them quick."""

import re
import subprocess

import pytest
import torch
import triton

from nebulasd.kernels import quantized
from nebulasd.kernels.attention.occupancy import Footprint
from nebulasd.kernels.packed import BITS, Packed
from tests.kernels.test_compile import GPUS, arch, compiled  # noqa: F401

SIZE = 4096
FORMS = {"int4": (128, True), "int8": (0, False), "fp8": (128, False)}  # a group, and whether it has zeros
FORMS["int4-grids"] = (128, False)
COMMON = [("int4-grids", "bfloat16", 1), ("int4", "bfloat16", 1), ("fp8", "bfloat16", 256)]
CASES = [
    pytest.param(kind, dtype, rows, marks=[] if (kind, dtype, rows) in COMMON else [pytest.mark.slow])
    for kind in FORMS
    for dtype, sizes in dict(bfloat16=(1, 32, 64, 128, 256), float16=(1,), float32=(1,)).items()
    for rows in sizes
]


def empty_matrix(form):
    (group, has_zeros), (kind, _, gridded) = FORMS[form], form.partition("-")
    grids = torch.empty(SIZE // 32, SIZE, dtype=torch.int32) if gridded else None
    scales = torch.empty(SIZE // (group or SIZE), SIZE)
    words = torch.empty(SIZE, SIZE * BITS[kind] // 32, dtype=torch.int32)
    zeros = scales.int() if has_zeros else None
    return Packed(kind=kind, inputs=SIZE, group=group, words=words, scales=scales, zeros=zeros, grids=grids)


def main_loop(ptx):
    loops = re.findall(r"^(\$L__BB\w+):(.*?)bra(?:\.uni)?\s+\1;", ptx, re.MULTILINE | re.DOTALL)
    return max((body for _, body in loops), key=len)


@pytest.mark.parametrize(("kind", "dtype", "rows"), CASES)
def test_a_matmul_widens_in_registers(kind, dtype, rows, arch, compiled, monkeypatch, tmp_path):  # noqa: F811
    gpu = GPUS[arch]
    monkeypatch.setattr(quantized, "_gpu", lambda device: gpu)
    x, matrix = torch.empty(rows, SIZE, dtype=getattr(torch, dtype)), empty_matrix(kind)
    for size in rows, max(rows - 3, 2):
        quantized.multiply(x.new_empty(size, SIZE), matrix, None)
    [kernel] = [kernel for kernel in compiled.values() if kernel.name == "_multiply"]
    assert len(compiled) <= 2

    (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "cubin"]
    assert re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1] == "0"
    resident = Footprint.of(kernel).per_sm(gpu.shared_memory_per_multiprocessor)
    assert resident >= (1 if arch == 89 else quantized.choose_tiling(x).per_sm)
    loop = main_loop(kernel.asm["ptx"])
    if dtype == "float32":
        assert ".tf32" not in loop
    else:  # every load is prefetched, and nothing is written back to shared memory
        assert ("wgmma" if arch == 90 else "mma.sync") in loop and "cp.async" in loop
        assert not re.search(r"ld\.global|st\.shared|stmatrix", loop)
