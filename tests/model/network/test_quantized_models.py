"""A quantized checkpoint runs as transformers runs its dequantized weights: whole, sparse and sharded."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nebulasd.kernels.packed import Packed
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import INT8_DRAFT
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.network.weights import Checkpoint
from tests.model.driver import CPU, generate, load, make_drafter, make_verifier, prompts, without_cpu_kernels
from tests.model.network.test_decoder import prompt_scores, reference_scores
from tests.model.ranks import on_ranks
from tests.quantize import FORMATS, quantize_checkpoint
from tests.tiny import make_pair, reference

REORDERED = ["gptq-desc-act", "packed4-actorder"]


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """A dense layer with biases, then a sparse one."""
    settings = dict(mlp_only_layers=[0], attention_bias=True, num_experts=4, moe_intermediate_size=96)
    return make_pair(tmp_path_factory.mktemp("sparse"), "qwen3_moe", **settings)[0]


def assert_scores_match(decoder, dense):
    tokens, scores = prompt_scores(decoder)
    np.testing.assert_allclose(scores, reference_scores(dense, tokens), atol=2e-4)


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_matches_transformers(form, sparse, target, tmp_path):
    folder, dense = quantize_checkpoint(target if form in REORDERED else sparse, tmp_path, form)
    assert_scores_match(load(folder), dense)


@pytest.mark.parametrize("form", ["awq", "fp8", "gptq8", "packed4-zeros"])
def test_shards_may_split_groups_and_blocks(form, sparse, tmp_path):
    folder, dense = quantize_checkpoint(sparse, tmp_path, form, lambda name: name.endswith(("_proj", "head")))
    scores = on_ranks(
        2, lambda shard: prompt_scores(load_decoder(folder, CPU, torch.float32, dummy=False, shard=shard))
    )
    for tokens, rank_scores in scores:
        np.testing.assert_allclose(rank_scores, reference_scores(dense, tokens), atol=2e-4)


def test_the_tensors_decide_which_modules_are_quantized(target, tmp_path):
    folder, dense = quantize_checkpoint(
        target, tmp_path, "gptq4", lambda name: name.endswith(("k_proj", "up_proj"))
    )
    assert_scores_match(load(folder), dense)


def test_two_formats_draft_and_verify_in_graphs(sparse, device, tmp_path):
    target, dense = quantize_checkpoint(sparse, tmp_path, "fp8")
    draft = quantize_checkpoint(sparse, tmp_path, "awq")[0]
    sequences = prompts(5, 20, 2)
    expected = [reference(dense, sequence.tokens, 10) for sequence in sequences]
    verifier, drafter = make_verifier(load(target, device)), make_drafter(draft, device)
    assert generate(verifier, sequences, 10, drafter, depth=3) == expected
    assert any(any(sequence.accepted) for sequence in sequences)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("form", ["awq", "float-channel"])
def test_weight_bytes_are_those_that_a_rank_reads(form, ranks, sparse, tmp_path, monkeypatch):
    folder, read = quantize_checkpoint(sparse, tmp_path, form)[0], []
    without_cpu_kernels(monkeypatch)
    matrix, fill = Checkpoint.matrix, Checkpoint.fill

    def counted_matrix(*args, **kwargs):
        if isinstance(result := matrix(*args, **kwargs), Packed):
            read.append(result.nbytes)
        return result

    def counted_fill(weights, key, out, *cut):
        read.append(out.nbytes)
        fill(weights, key, out, *cut)

    monkeypatch.setattr(Checkpoint, "matrix", counted_matrix)
    monkeypatch.setattr(Checkpoint, "fill", counted_fill)
    on_ranks(
        ranks, lambda shard: shard.rank or load_decoder(folder, CPU, torch.bfloat16, dummy=False, shard=shard)
    )
    assert sum(read) == ModelConfig.load(folder).weight_bytes(2, ranks)


def test_four_bits_free_ten_gigabytes_of_qwen3_8b():
    awq = dict(quantization_config=dict(quant_method="awq", bits=4, group_size=128))
    dense, packed = (ModelConfig.load("Qwen/Qwen3-8B", dummy=True, overrides=each) for each in ({}, awq))
    assert round((dense.weight_bytes(2) - packed.weight_bytes(2)) / 1e9) == 10
    assert (
        packed.weight_bytes(2)
        < replace(dense, load_quantization=INT8_DRAFT).weight_bytes(2)
        < 0.55 * dense.weight_bytes(2)
    )


def test_a_wrong_tensor_is_refused_before_any_is_read(sparse, tmp_path, monkeypatch):
    folder, key = (
        quantize_checkpoint(sparse, tmp_path, "awq")[0],
        "model.layers.1.mlp.experts.3.down_proj.scales",
    )
    tensors = load_file(Path(folder, "model.safetensors"))
    save_file(tensors | {key: tensors[key][:1].clone()}, Path(folder, "model.safetensors"))
    for method in "fill", "matrix":
        monkeypatch.delattr(Checkpoint, method)
    with pytest.raises(ValueError, match=f"{key} has shape"):
        load(folder)


def test_sizes_that_the_quantization_cannot_take_are_refused(target):
    config = ModelConfig.load(target, overrides=dict(quantization_config=FORMATS["gptq-desc-act"]))
    with pytest.raises(ValueError, match=r"size 2 does not suit the weights: desc_act.* are 1$"):
        config.shard(2)
    config = ModelConfig.load(target, overrides=dict(quantization_config=FORMATS["awq"]))
    assert config.tensor_parallel_sizes == (1, 2, 4) and replace(config, mlp=48).tensor_parallel_sizes == (1,)
