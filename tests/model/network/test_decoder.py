import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.loading import load_decoder
from tests.model.driver import CPU, generate, load, make_run, make_verifier, prompts
from tests.tiny import load_reference, make_pair, reference

LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = dict(factor=4.0, original_max_position_embeddings=128)


def prompt_scores(decoder):
    [sequence] = prompts(100, score_from=1)
    scores = make_verifier(decoder).verify(make_run((sequence, 0, sequence.tokens[:-1], 0))).scores
    return sequence.tokens, scores


def reference_scores(folder, tokens):
    with torch.no_grad():
        logprobs = load_reference(str(folder))(torch.tensor([tokens])).logits[0].log_softmax(1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


def assert_matches_transformers(folder):
    tokens, scores = prompt_scores(load(str(folder)))
    np.testing.assert_allclose(scores, reference_scores(folder, tokens), atol=2e-4)


@pytest.mark.parametrize(
    ("arch", "overrides"),
    [
        ("qwen3", dict(tie_word_embeddings=True)),
        ("qwen3", dict(num_attention_heads=10, attention_bias=True)),
        ("llama", dict(num_key_value_heads=6, attention_bias=True, mlp_bias=True, rms_norm_eps=0.01)),
        ("qwen2", dict(tie_word_embeddings=True, attention_bias=True)),  # which Qwen2 ignores
        ("mistral", dict(sliding_window=None)),
        ("qwen3_moe", dict()),
        ("qwen3_moe", dict(norm_topk_prob=False, attention_bias=True, num_experts_per_tok=12)),
        ("qwen3_moe", dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])),
    ],
)
def test_variants_match_transformers(arch, overrides, tmp_path):
    folder = make_pair(tmp_path, arch, **overrides)[0]
    assert_matches_transformers(folder)
    assert ModelConfig.load(folder).parameters == load_reference(folder).num_parameters()


def test_a_context_past_the_sliding_window_matches_transformers(tmp_path):
    folder = make_pair(tmp_path, "mistral", sliding_window=40)[0]
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    "rope",
    [
        dict(),
        dict(rope_theta=500, rope_scaling=None),
        dict(rope_theta=500, rope_scaling=dict(rope_type="default")),
        dict(rope_parameters=dict(rope_type="default", rope_theta=500)),
        dict(rope_theta=500, rope_scaling=dict(type="linear", factor=2.0)),
        dict(rope_theta=500, rope_scaling=dict(rope_type="llama3", **LLAMA3)),
        dict(rope_parameters=dict(rope_type="llama3", rope_theta=500, **LLAMA3)),
        dict(rope_theta=500, rope_scaling=dict(type="yarn", **YARN)),
        dict(rope_scaling=dict(type="yarn", attention_factor=1.3, beta_fast=8, truncate=False, **YARN)),
        dict(rope_scaling=dict(type="yarn", mscale=2.0, mscale_all_dim=0.5, **YARN)),
        dict(original_max_position_embeddings=32, rope_scaling=dict(type="yarn", factor=4.0)),
        dict(original_max_position_embeddings=32, rope_scaling=dict(type="yarn", **YARN)),
        dict(original_max_position_embeddings=32, rope_scaling=dict(rope_type="llama3", **LLAMA3)),
        dict(rope_scaling=dict(type="yarn", **YARN | dict(factor=None))),
    ],
)
def test_rope_spellings_and_scalings_match_transformers(rope, pairs, tmp_path):
    folder = shutil.copytree(pairs["llama"][0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | rope))
    assert_matches_transformers(folder)


def edited_copy(folder, destination, edit, **config):
    shutil.copytree(folder, destination)
    save_file(edit(load_file(Path(folder, "model.safetensors"))), destination / "model.safetensors")
    config = json.loads(Path(folder, "config.json").read_text()) | config
    (destination / "config.json").write_text(json.dumps(config))
    return destination


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_stays_in_16_bits_and_matches_float32(target, tmp_path, dtype):
    folder = edited_copy(target, tmp_path / "m", lambda tensors: {k: t.to(dtype) for k, t in tensors.items()})
    decoder = load(str(folder))
    matmuls = [
        decoder.output,
        *(p for x in decoder.layers for p in (x.mixer.qkv, x.mixer.out, x.mlp.gate_up, x.mlp.down)),
    ]
    assert {matmul.keywords["matrix"].codes.dtype for matmul in matmuls} == {dtype}
    assert decoder.embedding.dtype == dtype
    assert_matches_transformers(folder)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("missing", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_every_mix_of_tying_and_a_stored_embedding_or_lm_head(target, tmp_path, tied, missing):
    def without(tensors):
        return {key: tensor for key, tensor in tensors.items() if key != missing}

    folder = edited_copy(target, tmp_path / "m", without, tie_word_embeddings=tied)
    if missing and not tied:  # transformers would initialize the missing one at random
        with pytest.raises(ValueError, match=missing):
            load(str(folder))
    else:
        assert_matches_transformers(folder)


def test_sharded_weights(target, tmp_path):
    load_reference(target).save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches_transformers(tmp_path)
    shards[1].unlink()
    with pytest.raises(ValueError, match=shards[1].name):
        load(str(tmp_path))


def test_bad_weights_are_named(target, tmp_path):
    shutil.copy(Path(target, "config.json"), tmp_path)
    file, key = tmp_path / "model.safetensors", "model.layers.1.self_attn.k_proj.weight"
    tensors = load_file(Path(target, file.name))
    weight = tensors.pop(key)
    for replacement in {}, {key: weight[:1]}, {key: weight.to(torch.int8)}:
        save_file(tensors | replacement, file)
        with pytest.raises(ValueError, match=key):
            load(str(tmp_path))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="safetensors is damaged"):
        load(str(tmp_path))


def test_dummy_weights_need_no_file_and_ignore_the_global_seed(target, tmp_path):
    shutil.copy(Path(target, "config.json"), tmp_path)
    first, second = (
        prompt_scores(load_decoder(str(tmp_path), CPU, torch.float16, dummy=True))[1] for _ in "12"
    )
    assert np.isfinite(first).all() and first.std() > 0 and (first == second).all()


@pytest.mark.download
def test_smollm2_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sequences = prompts(5, 20)
    expected = [reference(name, sequence.tokens, 6) for sequence in sequences]
    assert generate(make_verifier(load(name)), sequences, 6) == expected
    load_reference.cache_clear()
