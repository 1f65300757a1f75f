"""Quantization at load: the search, the calibration, and the model that they make."""

import os
import platform
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nebulasd.kernels.cpu import host
from nebulasd.kernels.packed import dequantize
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS
from nebulasd.model.network import calibration
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.network.quantize import quantize_matrix
from nebulasd.model.network.weights import Checkpoint
from tests.model.driver import (
    CPU,
    generate,
    make_drafter,
    make_run,
    make_verifier,
    prompts,
    without_cpu_kernels,
)
from tests.model.network.test_decoder import edited_copy, prompt_scores, reference_scores
from tests.model.ranks import on_ranks
from tests.quantize import int8_rows, quantize_checkpoint
from tests.tiny import load_reference, make_pair


@pytest.fixture
def weight():
    """bfloat16 values, in rows whose sizes span more than all of float16's range, and some odd rows."""
    torch.manual_seed(0)
    weight = torch.randn(300, 384) * torch.logspace(-12, 8, 300)[:, None]
    weight[5], weight[6], weight[7], weight[8] = 0, weight[6].abs(), -weight[7].abs(), -3
    return weight.bfloat16().float()


def relative_errors(weight, quantized):
    return (quantized - weight) / weight.square().mean(1, keepdim=True).sqrt().clamp(min=1e-15)


@pytest.mark.parametrize("inputs", [384, 48, 301])
def test_8_bits_are_off_by_half_a_step_at_most(weight, inputs):
    weight = weight[:, :inputs]
    errors = dequantize(quantize_matrix(weight.bfloat16(), LOAD_QUANTIZATIONS["int8"])) - weight
    assert (errors.abs() <= 0.5 * weight.abs().amax(1, keepdim=True) / 119).all()


def test_4_bits_lose_less_than_a_grid_from_the_least_to_the_greatest_weight(weight):
    groups = weight.unflatten(1, (-1, 32))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-30)
    naive = (((groups - low) / step).round() * step + low).flatten(1)
    matrix = quantize_matrix(weight, LOAD_QUANTIZATIONS["int4"])
    ours = relative_errors(weight, dequantize(matrix))
    assert (
        ours.square().mean() < 0.97 * relative_errors(weight, naive).square().mean()
        and ours.abs().max() < 0.5
    )
    assert ((matrix.grids >> 8) + 15 * (matrix.grids & 255) < 256).all()


@pytest.mark.parametrize("name", LOAD_QUANTIZATIONS)
def test_the_weights_of_an_important_input_lose_least(weight, name):
    importance = torch.full((384,), 1e-4)
    importance[3::128] = 1
    errors = relative_errors(
        weight, dequantize(quantize_matrix(weight, LOAD_QUANTIZATIONS[name], importance))
    ).square()
    assert errors[:, 3::128].mean() < 0.1 * errors.mean()


@pytest.mark.parametrize("name", LOAD_QUANTIZATIONS)
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_ranks_parts_make_up_the_whole_matrix(weight, name, ranks):
    cuts = [slice(first, first + 384 // ranks) for first in range(0, 384, 384 // ranks)]
    parts = [dequantize(quantize_matrix(weight, LOAD_QUANTIZATIONS[name], None, cut)) for cut in cuts]
    assert torch.equal(torch.cat(parts, 1), dequantize(quantize_matrix(weight, LOAD_QUANTIZATIONS[name])))


@pytest.mark.parametrize("name", LOAD_QUANTIZATIONS)
def test_a_nan_is_not_quantized_away(weight, name):
    weight[9, 200] = torch.nan
    assert dequantize(quantize_matrix(weight, LOAD_QUANTIZATIONS[name])).isnan().any(
        1
    ).nonzero().tolist() == [[9]]


def importance_of(folder):
    return calibration.measure_importance(ModelConfig.load(folder), Checkpoint(folder), lambda: None)


def test_importance_is_the_mean_square_of_the_inputs_that_transformers_sees(target):
    model, squares = load_reference(target), {}
    modules = {
        module: name for name, module in model.named_modules() if name.endswith(("q_proj", "down_proj"))
    }
    hooks = [
        module.register_forward_pre_hook(
            lambda module, x: squares.update({modules[module]: x[0][0].square().sum(0)})
        )
        for module in modules
    ]
    config = ModelConfig.load(target)
    with torch.no_grad():
        model(torch.tensor([calibration._token_ids(target, config.vocab_size)[: config.max_len]]))
    for hook in hooks:
        hook.remove()
    found = importance_of(target)
    for name, values in squares.items():
        damped = values + 0.01 * values.quantile(0.5)
        torch.testing.assert_close(found[name], damped / damped.max(), rtol=2e-3, atol=0)


def load_quantized(folder, name, device=CPU, dtype=torch.float32, **shard):
    config = replace(ModelConfig.load(folder), load_quantization=LOAD_QUANTIZATIONS[name])
    return load_decoder(folder, device, dtype, dummy=False, config=config, **shard)


def dequantized_copy(folder, name, place):
    """Write the checkpoint that transformers needs to run the same weights."""
    found = importance_of(folder)

    def importance(key):
        module = key.removesuffix(".weight")
        if ".experts." in module:
            return None if "down" in module else found[module.partition(".experts.")[0] + ".gate"]
        return found[
            module.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")
        ]

    def edit(tensors):
        tied = "lm_head.weight" not in tensors
        head = tensors["model.embed_tokens.weight" if tied else "lm_head.weight"]
        head = dequantize(quantize_matrix(head, LOAD_QUANTIZATIONS["int8"], found["lm_head"]))
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors[key] = dequantize(
                quantize_matrix(tensors[key], LOAD_QUANTIZATIONS[name], importance(key))
            )
        return tensors | {"model.embed_tokens.weight" if tied else "lm_head.weight": head}

    return edited_copy(folder, place, edit)


@pytest.mark.parametrize(("arch", "name", "tied"), [("llama", "int4", True), ("qwen3_moe", "int8", False)])
def test_a_model_is_transformers_on_the_quantized_weights_on_any_ranks(
    arch, name, tied, device, tmp_path, monkeypatch
):
    """With float activations, as on a GPU. On a CPU, that takes the PyTorch reference of the GPU's matmul."""
    folder = make_pair(tmp_path, arch, tie_word_embeddings=tied)[0]
    copy = dequantized_copy(folder, name, tmp_path / "copy")
    found = importance_of(folder)
    without_cpu_kernels(monkeypatch)
    monkeypatch.setattr("nebulasd.model.network.loading.measure_importance", lambda *_: found)
    tokens, scores = prompt_scores(load_quantized(folder, name, device))
    expected = reference_scores(copy, tokens)
    torch.testing.assert_close(torch.from_numpy(scores), expected, atol=2e-4, rtol=0)
    assert (expected - reference_scores(folder, tokens)).abs().max() > 1e-2
    if device == CPU:  # sharding 96 inputs splits a group
        for rank_scores in on_ranks(
            2, lambda shard: prompt_scores(load_quantized(folder, name, shard=shard))[1]
        ):
            torch.testing.assert_close(torch.from_numpy(rank_scores), expected, atol=2e-4, rtol=0)


def assert_matches_with_int8_activations(decoder, dense, span_of):
    """A last bit may tip an activation to the next integer, which changes the rest of that prompt."""
    sequences = prompts(*[4] * 12, score_from=1)
    verifier = make_verifier(decoder)
    ours = [
        verifier.verify(make_run((sequence, 0, sequence.tokens[:-1], 0))).scores for sequence in sequences
    ]

    def matches():
        expected = [reference_scores(dense, sequence.tokens) for sequence in sequences]
        return sum(np.allclose(*pair, atol=2e-5, rtol=0) for pair in zip(ours, expected))

    assert matches() == 0
    with ExitStack() as hooks:
        for name, module in load_reference(str(dense)).named_modules():
            if isinstance(module, torch.nn.Linear) and (span := span_of(name, module.in_features)):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, x, span=span: int8_rows(x[0], span))
                )
        assert matches() >= 9


@pytest.mark.parametrize("name", LOAD_QUANTIZATIONS)
def test_a_cpu_also_quantizes_the_activations(name, tmp_path):
    folder = make_pair(tmp_path, "llama", tie_word_embeddings=True)[0]

    def span_of(module, inputs):
        group = LOAD_QUANTIZATIONS[name].stored_group(inputs)
        return group if name == "int4" and module != "lm_head" else min(group, 32)

    copy = dequantized_copy(folder, name, tmp_path / "copy")
    assert_matches_with_int8_activations(load_quantized(folder, name), copy, span_of)


def test_a_quantized_checkpoint_keeps_its_weights_under_int8_activations(target, tmp_path):
    folder, dense = quantize_checkpoint(target, tmp_path, "awq")
    config = replace(ModelConfig.load(folder), asks_int8_activations=True)
    decoder = load_decoder(folder, CPU, torch.float32, dummy=False, config=config)
    group = config.quantization.stored_group
    assert_matches_with_int8_activations(
        decoder, dense, lambda name, inputs: name != "lm_head" and group(inputs)
    )


@pytest.mark.parametrize("arch", ["qwen3", "qwen3_moe"])
def test_speculation_changes_no_token_of_a_quantized_model(arch, tmp_path):
    target, draft = make_pair(tmp_path, arch)
    decoder = load_quantized(target, "int4", dtype=torch.float16)
    plain = [generate(make_verifier(decoder), [sequence], 24)[0] for sequence in prompts(5, 70, 2)]
    assert generate(make_verifier(decoder), prompts(5, 70, 2), 24, make_drafter(draft, CPU), depth=4) == plain


@pytest.mark.skipif(
    platform.machine() != "x86_64" or host.LANES != 16, reason="it compares AVX-512 with AVX2"
)
def test_another_cpu_with_other_threads_finds_the_same_weights(tmp_path):
    folder = make_pair(tmp_path, "qwen3_moe")[0]
    script = f"from {__name__} import *; dequantized_copy(sys.argv[1], 'int4', Path(sys.argv[2]))"
    other = dict(
        NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c", ATEN_CPU_CAPABILITY="avx2"
    )
    command = [sys.executable, "-c", script, folder, tmp_path / "theirs"]
    subprocess.run(
        command, env=os.environ | other | dict(OMP_NUM_THREADS="3"), cwd=Path(__file__).parents[3], check=True
    )
    dequantized_copy(folder, "int4", tmp_path / "ours")
    assert len({(tmp_path / side / "model.safetensors").read_bytes() for side in ("ours", "theirs")}) == 1
