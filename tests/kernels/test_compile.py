"""The launchers run against a stand-in driver, so Triton compiles exactly what it would on that GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nebulasd.kernels import dispatch, fused, plan
from nebulasd.kernels.accept import accept
from nebulasd.kernels.attention import attend
from nebulasd.kernels.ragged import starts
from nebulasd.kernels.sampling import RULE_WORDS, pick
from nebulasd.kernels.transfer import copy_kv, copy_words
from nebulasd.model.config import QWEN3_SHAPES, ModelConfig

SHARED_BYTES = 101_376  # of an RTX 4090, the least among the supported GPUs
SMOL = SimpleNamespace(
    hidden=960, mlp=2560, layers=32, heads=15, kv_heads=5, head_dim=64, vocab_size=49152, qk_norm=False
)
# Between them, these use every tiling at its largest.
COMMON = [("Qwen/Qwen3-8B", "bfloat16"), ("Qwen/Qwen3-14B", "float32")]
CASES = [
    pytest.param(name, dtype, marks=[] if (name, dtype) in COMMON else [pytest.mark.slow])
    for name in [*QWEN3_SHAPES, "SmolLM2-360M"]
    for dtype in ("bfloat16", "float16", "float32")
]


@pytest.fixture(params=[80, 89, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Launches compile for one architecture, and add the kernel to this dictionary instead of running."""
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    kernels, launch = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(dispatch, "INTERPRETED", True)
    monkeypatch.setattr(plan, "INTERPRETED", True)
    return kernels


def launch_all(config, dtype, counts):
    counts = np.array(counts)
    tokens, heads, kv_heads, dim = int(counts.sum()), config.heads, config.kv_heads, config.head_dim

    def floats(*shape):
        return torch.empty(shape, dtype=dtype)

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    pool = floats(16, config.layers, 2, kv_heads, dim)
    qkv, x = floats(tokens, heads + 2 * kv_heads, dim), floats(tokens, config.hidden)
    norms = floats(heads + kv_heads, dim) if config.qk_norm else None
    planner = plan.Planner(heads, kv_heads, dim, dtype, pool.device)
    fused.add_rms_norm(x, x, x[0], 1e-6)
    fused.rope_store(qkv, norms, 1e-6, torch.empty(tokens, dim), ints(tokens), pool[:, 1])
    attend(qkv[:, :heads], pool[:, 1], planner.plan(counts, counts, starts(counts), ints(1)), qkv)
    fused.silu_mul(floats(tokens, 2 * config.mlp))
    pick(floats(tokens, config.vocab_size), ints(tokens, RULE_WORDS), ints(tokens))
    accept(ints(tokens), ints(tokens), ints(tokens))
    for to_host in False, True:
        copy_kv(pool.view(1, 16, -1), pool.view(1, 16, -1), ints(tokens + 1, 3)[1:], to_host=to_host)
        copy_words(ints(tokens), ints(tokens), to_host=to_host)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_kernels_compile_once_and_fit(name, dtype, compiled):
    config = ModelConfig.load(name, dummy=True) if name in QWEN3_SHAPES else SMOL
    launch_all(config, getattr(torch, dtype), [300, 5])
    assert len(compiled) == 12
    for counts in [1], [1] * 16, [5, 17, 1], [256]:
        launch_all(config, getattr(torch, dtype), counts)
    assert len(compiled) == 12
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name
