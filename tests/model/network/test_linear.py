from dataclasses import replace

import pytest
import torch

from nebulasd.kernels.packed import dequantize
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import INT8_DRAFT, ROUNDINGS
from nebulasd.model.network.decoder import load_decoder
from nebulasd.model.network.linear import make_linear, narrowest
from nebulasd.model.network.rounding import round_matrix
from tests.model.driver import CPU
from tests.model.network.test_decoder import edited_copy, prompt_scores, reference_scores
from tests.model.ranks import on_ranks
from tests.quantize import random_packed
from tests.tiny import make_pair


@pytest.fixture
def weight():
    """bfloat16 values, in rows whose sizes span more than all of float16's range."""
    torch.manual_seed(0)
    return (torch.randn(300, 384) * torch.logspace(-12, 8, 300)[:, None]).bfloat16().float()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2.0**-40, torch.bfloat16),
        (1 + 2**-10, torch.float16),
        (1 + 2**-12, torch.float32),
        (torch.nan, torch.float32),
    ],
)
def test_a_matrix_is_narrowed_only_if_its_last_weight_survives_too(value, dtype):
    weight = torch.ones(300, 8)
    weight[-1, -1] = value
    assert narrowest(weight).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_packed_product_takes_and_gives_the_models_dtype(dtype):
    torch.manual_seed(0)
    matrix, x, bias = (
        random_packed("int4", 32, True, 70, 96),
        torch.randn(3, 96).to(dtype),
        torch.randn(70).to(dtype),
    )
    expected = (x.float() @ dequantize(matrix).T + bias).to(dtype)
    torch.testing.assert_close(make_linear(matrix, dtype, bias)(x), expected)


@pytest.mark.parametrize("rounding", [INT8_DRAFT, ROUNDINGS["int8"]])
def test_8_bits_are_off_by_half_a_step_at_most(weight, rounding):
    weight[5] = 0
    groups = weight.unflatten(1, (-1, rounding.group or 384))
    errors = dequantize(round_matrix(weight.bfloat16(), rounding)).view_as(groups) - groups
    assert (errors.abs() <= 0.5001 * groups.abs().amax(2, keepdim=True) / 127).all()


def test_4_bits_keep_each_groups_largest_weight_and_miss_none_by_more_than_a_step(weight):
    weight[5], weight[6], weight[7], weight[8] = 0, weight[6].abs(), -weight[7].abs(), -3
    groups = weight.unflatten(1, (-1, 64))
    errors = (dequantize(round_matrix(weight, ROUNDINGS["int4"])).view_as(groups) - groups).abs()
    steps = (groups.amax(2, keepdim=True).clamp(min=0) - groups.amin(2, keepdim=True).clamp(max=0)) / 15
    assert (errors <= 1.07 * steps).all() and (errors / steps).nanmean() < 0.26
    lopsided = (groups.amax(2) != -groups.amin(2))[..., None]
    assert (errors.gather(2, groups.abs().argmax(2, keepdim=True)) <= 1e-5 * steps)[lopsided].all()


def load_rounded(folder, name, device=CPU, **shard):
    config = replace(ModelConfig.load(folder), rounding=ROUNDINGS[name])
    return load_decoder(folder, device, torch.float32, dummy=False, config=config, **shard)


@pytest.mark.parametrize(("arch", "name", "tied"), [("llama", "int4", True), ("qwen3_moe", "int8", False)])
def test_a_rounded_model_is_transformers_on_the_rounded_weights_on_any_ranks(
    arch, name, tied, device, tmp_path
):
    folder = make_pair(tmp_path, arch, tie_word_embeddings=tied)[0]

    def rounded(tensors):
        head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
        products = {key: tensor for key, tensor in tensors.items() if key.endswith("_proj.weight")}
        tensors |= {key: dequantize(round_matrix(own, ROUNDINGS[name])) for key, own in products.items()}
        return tensors | {"lm_head.weight": dequantize(round_matrix(head, ROUNDINGS["int8"]))}

    tokens, scores = prompt_scores(load_rounded(folder, name, device))
    expected = reference_scores(
        edited_copy(folder, tmp_path / "m", rounded, tie_word_embeddings=False), tokens
    )
    torch.testing.assert_close(torch.from_numpy(scores), expected, atol=2e-4, rtol=0)
    assert (expected - reference_scores(folder, tokens)).abs().max() > 1e-2
    if device == CPU:  # 96 inputs are cut through a group
        for own in on_ranks(2, lambda shard: prompt_scores(load_rounded(folder, name, shard=shard))[1]):
            torch.testing.assert_close(torch.from_numpy(own), expected, atol=2e-4, rtol=0)
