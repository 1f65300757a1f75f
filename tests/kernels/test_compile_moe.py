"""The MoE kernels at Qwen3-30B-A3B's shapes, compiled for each GPU with none present."""

import re
import subprocess

import pytest
import torch
import triton

from nebulasd.kernels import moe
from nebulasd.kernels.packed import BITS, Packed
from tests.kernels.test_compile import GPUS, SHARED_BYTES, compiled  # noqa: F401

EXPERTS, CHOSEN, HIDDEN, WIDTH = 128, 8, 2048, 768
# In 16 bits, each of these numbers of tokens takes a tiling of its own.
SIZES = [("bfloat16", 5), ("bfloat16", 160), ("bfloat16", 2048), ("float16", 5), ("float32", 5)]
COMMON = [(80, "fp8", "bfloat16", 160), (89, "int4", "bfloat16", 5), (90, "dense", "bfloat16", 5)]
CASES = [
    pytest.param(*case, marks=[] if case in COMMON else [pytest.mark.slow])
    for case in ((arch, kind, *size) for arch in GPUS for kind in ("dense", *BITS) for size in SIZES)
]


def empty_matrix(kind, outputs, inputs, dtype):
    """The matrix is never written, so it takes no memory."""
    if kind == "dense":
        return torch.empty(outputs, inputs, dtype=dtype)
    words = torch.empty(outputs, inputs * BITS[kind] // 32, dtype=torch.int32)
    scales = torch.empty(inputs // 128, outputs)
    zeros = torch.empty_like(scales, dtype=torch.int32) if kind == "int4" else None
    return Packed(kind=kind, inputs=inputs, group=128, words=words, scales=scales, zeros=zeros)


@pytest.mark.parametrize(("arch", "kind", "dtype", "tokens"), CASES)
def test_a_sparse_layer_compiles_once_and_spills_nothing(kind, dtype, tokens, compiled, tmp_path):  # noqa: F811
    dtype = getattr(torch, dtype)
    gate_up = empty_matrix(kind, EXPERTS * 2 * WIDTH, HIDDEN, dtype)
    down = empty_matrix(kind, EXPERTS * HIDDEN, WIDTH, dtype)
    for size in tokens, tokens - 4:
        logits, live = torch.empty(size, EXPERTS, dtype=dtype), torch.empty(size, dtype=torch.bool)
        moe.mix(torch.empty(size, HIDDEN, dtype=dtype), moe.route(logits, live, CHOSEN, True), gate_up, down)
        assert len(compiled) == 4
    for kernel in compiled.values():
        (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "cubin"]
        assert re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1] == "0", kernel.name
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name
