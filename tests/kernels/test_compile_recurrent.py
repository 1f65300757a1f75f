# ruff: noqa: F401, F811
import pytest
import torch

from nebulasd.kernels import gates, vocabulary
from nebulasd.kernels.recurrent.convolution import convolve
from nebulasd.kernels.recurrent.delta_rule import delta_rule
from nebulasd.kernels.recurrent.plan import PLAN_WIDTH, LayerState
from tests.kernels.test_compile import SHARED_BYTES, arch, compiled


@pytest.mark.parametrize("heads", [32, pytest.param(48, marks=pytest.mark.slow)])
def test_qwen3_5s_kernels_compile_once_with_no_spill(heads, compiled):
    channels, hidden, vocab = (32 + heads) * 128, 4096, 248320

    def floats(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    for tokens in 1, 16, 21:
        width = channels + 2 * heads
        memory = torch.empty(2, heads, 128, 128), torch.empty(2, 8, width)
        state = LayerState(*memory, ints(tokens, PLAN_WIDTH), torch.empty(tokens, width))
        qkv, z = floats(tokens, channels + heads * 128).split([channels, heads * 128], 1)
        out, x = floats(tokens, heads, 128), floats(tokens, hidden)
        convolve(qkv, floats(tokens, 2 * heads), torch.empty(4, channels), state)
        delta_rule(out, torch.empty(2, heads), state)
        gates.gated_norm(out, z, torch.empty(128), 1e-6)
        gates.sigmoid_gate(x, x)
        gates.sigmoid_gate(x, floats(tokens, 1), x)
        logits = vocabulary.widen(floats(tokens, 32768), vocab)
        vocabulary.score_ids(x, floats(1, hidden), ints(8), ints(tokens, 2), logits)
    assert len(compiled) == 7
    for kernel in compiled.values():
        kernel._init_handles()
        assert kernel.metadata.shared <= SHARED_BYTES and kernel.n_spills == 0, kernel.name
