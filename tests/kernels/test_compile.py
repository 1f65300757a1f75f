"""The launchers run against a stand-in driver, so Triton compiles exactly what it would on that GPU."""

import re
import subprocess
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from nebulasd.kernels import dispatch, fused
from nebulasd.kernels.accept import accept
from nebulasd.kernels.attention import planner
from nebulasd.kernels.attention.attend import attend
from nebulasd.kernels.attention.mask import CAUSAL, AttentionMask
from nebulasd.kernels.attention.occupancy import Footprint
from nebulasd.kernels.sampling import sample
from nebulasd.kernels.sampling_metadata import METADATA_WIDTH
from nebulasd.kernels.transfer import copy_int32, copy_kv
from nebulasd.model.checkpoint.config import QWEN3_SHAPES, ModelConfig
from nebulasd.ragged import starts

SHARED_BYTES = 101_376  # of an RTX 4090, the least among the supported GPUs
GPUS = {  # an A100, an RTX 4090 and an H100
    80: SimpleNamespace(major=8, multi_processor_count=108, shared_memory_per_multiprocessor=164 * 1024),
    89: SimpleNamespace(major=8, multi_processor_count=128, shared_memory_per_multiprocessor=100 * 1024),
    90: SimpleNamespace(major=9, multi_processor_count=132, shared_memory_per_multiprocessor=228 * 1024),
}
SMOL = SimpleNamespace(hidden=960, mlp=2560, layers=32, heads=15, kv_heads=5, head_dim=64, vocab_size=49152)
# Between them, these use every tiling at its largest.
COMMON = [*((arch, "Qwen/Qwen3-8B", "bfloat16") for arch in GPUS), (89, "Qwen/Qwen3-14B", "float32")]
CASES = [
    pytest.param(*case, marks=[] if case in COMMON else [pytest.mark.slow])
    for case in product(GPUS, [*QWEN3_SHAPES, "SmolLM2-360M"], ("bfloat16", "float16", "float32"))
]


@pytest.fixture(params=GPUS, ids="sm_{}".format)
def arch(request):
    return request.param


@pytest.fixture
def compiled(arch, monkeypatch, tmp_path):
    """Launches compile for one architecture, and add the kernel to this dictionary instead of running."""
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    kernels, launch = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel
        return kernel

    def count_registers(kernel):
        (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "cubin"]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
        kernel.n_regs, kernel.n_spills = map(int, usage.groups())

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(CompiledKernel, "_init_handles", count_registers)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: GPUS[arch])
    monkeypatch.setattr(dispatch, "INTERPRETED", True)
    return kernels


def fit_partitions(config, dtype):
    return planner.fit_partitions(
        config.heads, config.kv_heads, config.head_dim, dtype, torch.device("cuda"), CAUSAL
    )


def launch_all(config, dtype, partitions, counts):
    counts = np.array(counts)
    tokens, heads, kv_heads, dim = int(counts.sum()), config.heads, config.kv_heads, config.head_dim

    def floats(*shape):
        return torch.empty(shape, dtype=dtype)

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    pool = floats(16, config.layers, 2, kv_heads, dim)
    qkv, x = floats(tokens, heads + 2 * kv_heads, dim), floats(tokens, config.hidden)
    norms = floats(heads + kv_heads, dim) if config is not SMOL else None
    plans = planner.AttentionPlanner(heads, kv_heads, dim, dtype, pool.device)
    plans.partitions = partitions
    fused.add_rms_norm(x, x, x[0], 1e-6)
    fused.rope_store(qkv, norms, 1e-6, torch.empty(tokens, dim), ints(tokens), pool[:, 1])
    attend(qkv[:, :heads], pool[:, 1], plans.plan(counts, counts, starts(counts), ints(1)), qkv)
    fused.gate_mul(floats(tokens, 2 * config.mlp))
    masks = ints(tokens, -(-config.vocab_size // 32))
    sample(floats(tokens, config.vocab_size), ints(tokens, METADATA_WIDTH), ints(tokens), None, masks)
    accept(*(ints(tokens) for _ in range(5)))
    for to_host in False, True:
        copy_kv(pool.view(1, 16, -1), pool.view(1, 16, -1), ints(tokens + 1, 3)[1:], to_host=to_host)
        copy_int32(ints(tokens), ints(tokens), to_host=to_host)


@pytest.mark.parametrize(("arch", "name", "dtype"), CASES)
def test_kernels_compile_once_and_fit(name, dtype, compiled):
    config = ModelConfig.load(name, dummy=True) if name in QWEN3_SHAPES else SMOL
    dtype = getattr(torch, dtype)
    partitions = fit_partitions(config, dtype)
    measured = len(compiled)
    for counts in [300, 5], [1], [1] * 16, [5, 17, 1], [256]:
        launch_all(config, dtype, partitions, counts)
        assert len(compiled) == measured + 10  # the attention that runs is the one that was measured
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name


@pytest.mark.parametrize(("arch", "window"), [(90, 0), (89, 1024)])
def test_attention_over_trees_compiles_with_no_spill(window, compiled):
    mask = AttentionMask(window=window)
    assert planner.fit_partitions(32, 8, 128, torch.bfloat16, torch.device("cuda"), mask, trees=True)
    assert all(kernel.metadata.shared <= SHARED_BYTES and not kernel.n_spills for kernel in compiled.values())


@pytest.mark.parametrize("arch", [90])
def test_attention_in_a_window_compiles_and_fits(compiled):
    attention_mask = AttentionMask(causal=False, window=2048)
    assert planner.fit_partitions(32, 8, 128, torch.bfloat16, torch.device("cuda"), attention_mask)
    assert compiled and all(kernel.metadata.shared <= SHARED_BYTES for kernel in compiled.values())


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("window", [1024, pytest.param(0, marks=pytest.mark.slow)])
def test_heads_of_256_compile_with_no_spill(dtype, window, compiled):
    assert (
        len(planner.fit_partitions(8, 4, 256, dtype, torch.device("cuda"), AttentionMask(window=window))) == 2
    )
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SHARED_BYTES and kernel.n_spills == 0


@pytest.mark.parametrize("arch", [90])
def test_the_other_families_fusions_compile(compiled):
    x, qkv = torch.empty(2, 2560, dtype=torch.bfloat16), torch.empty(2, 16, 256, dtype=torch.bfloat16)
    fused.add_rms_norm(x, None, x[0].float(), 1e-6)
    fused.gate_mul(x, gelu=True)
    for rotated in 2, 192:
        pool = qkv.view(4, 2, 4, 256)
        fused.rope_store(qkv, qkv[0].float(), 1e-6, torch.empty(2, rotated), torch.zeros(2).int(), pool)
    assert len(compiled) == 4


def test_the_plan_has_a_partition_for_each_program_that_fits(arch, compiled):
    partitions = fit_partitions(ModelConfig.load("Qwen/Qwen3-8B", dummy=True), torch.bfloat16)
    # Two short programs an SM, which on sm_89 takes smaller tiles, and one long one. There are 8 KV heads.
    expected = {80: {64: 27, 128: 13}, 89: {32: 32, 128: 16}, 90: {64: 33, 128: 16}}
    assert {tiling.rows: count for tiling, count in partitions.items()} == expected[arch]


@pytest.mark.parametrize(
    ("footprint", "programs"),
    [
        (Footprint(shared_bytes=70_016, thread_registers=184, warps=4), 1),
        (Footprint(shared_bytes=50_176, thread_registers=184, warps=4), 2),
        (Footprint(shared_bytes=50_177, thread_registers=184, warps=4), 1),
        (Footprint(shared_bytes=0, thread_registers=168, warps=4), 3),
        (Footprint(shared_bytes=0, thread_registers=169, warps=4), 2),
        (Footprint(shared_bytes=0, thread_registers=129, warps=8), 1),
    ],
)
def test_shared_memory_and_registers_both_limit_an_sm(footprint, programs):
    assert footprint.per_sm(GPUS[89].shared_memory_per_multiprocessor) == programs
