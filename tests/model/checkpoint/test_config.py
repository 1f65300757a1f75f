import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from nebulasd.model.checkpoint.config import ModelConfig, parse_config
from nebulasd.model.checkpoint.hub import fetch
from nebulasd.model.checkpoint.shapes import QWEN3_SHAPES
from nebulasd.model.network.rope import cos_sin_cache
from tests.quantize import FORMATS
from tests.tiny import EOS, load_reference

ROOT = Path(__file__).parents[3]
MOE = dict(model_type="qwen3_moe", architectures=None)


def edited(target, folder, **changes):
    config = json.loads(Path(target, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="gemma2", architectures=["Gemma2ForCausalLM"]), "Gemma2ForCausalLM"),
        (dict(model_type="jamba", architectures=["JambaForCausalLM"]), "Jamba.*recurrent layers"),
        (dict(model_type="gpt_oss", architectures=None), "gpt-oss needs"),
        (dict(model_type="gemma3_text", architectures=None, final_logit_softcapping=30), "softcapping"),
        (dict(architectures=["Qwen3ForSequenceClassification"]), "Qwen3ForSequenceClassification"),
        (dict(quantization_config={"quant_method": "bitsandbytes"}), "bitsandbytes"),
        (MOE | dict(quantization_config=FORMATS["gptq-desc-act"]), "experts .* desc_act"),
        (dict(model_type="mixtral", architectures=None), "mixtral is not supported.*Qwen3MoeForCausalLM"),
        (dict(model_type="mistral", architectures=None), "layer_types is a Ministral"),
        (dict(layer_types=["full_attention", "linear_attention"]), "linear_attention"),
        (dict(layer_types=["full_attention", "sliding_attention"]), "sliding_window must be"),
        (MOE | dict(num_experts=1000), "num_experts must be .* to 512"),
        (MOE | dict(num_experts=4, num_experts_per_tok=5), "num_experts_per_tok must be .* to 4"),
        (MOE | dict(mlp_only_layers=["0"]), "mlp_only_layers"),
        (dict(rope_scaling={"type": "longrope"}), "longrope"),
        (dict(rope_parameters={"rope_type": "llama3", "factor": 8}), "low_freq_factor"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(hidden_act="gelu"), "gelu"),
        (dict(head_dim=512), "head_dim 512"),
        (dict(num_key_value_heads=3), "3 KV heads"),
        (dict(hidden_size="64"), "hidden_size"),
        (dict(vocab_size=None), "vocab_size"),
        (dict(rope_scaling=7), "damaged"),
        (dict(eos_token_id="end"), "eos_token_id"),
        (dict(max_position_embeddings=10**12), "max_position_embeddings must be .* to 16777216"),
        (dict(num_hidden_layers=10**6), "num_hidden_layers"),
        (dict(rms_norm_eps=10**400), "rms_norm_eps"),
        (dict(attention_bias="false"), "attention_bias must be true or false"),
        (dict(rope_scaling=dict(type="yarn", factor=4, rope_theta=1)), "rope_theta"),
        (dict(rope_scaling=dict(type="yarn", factor=4, beta_fast=-1)), "beta_fast"),
        (dict(rope_scaling=dict(type="yarn", factor=4, attention_factor=float("nan"))), "attention_factor"),
        (dict(rope_scaling=dict(type="yarn", factor=1e6)), "512000000 positions"),
        (dict(rope_scaling=dict(type="llama3", factor=8, low_freq_factor=4, high_freq_factor=1)), "above"),
        (dict(architectures=["LlamaForCausalLMEagle3"]), "draft head .EAGLE.*name a small model"),
        (dict(draft_vocab_size=32), "draft head"),
        (dict(model_type=None, speculators_model_type="eagle3"), "draft head"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(changes, message, target, tmp_path):
    with pytest.raises(ValueError, match=message):
        ModelConfig.load(edited(target, tmp_path, **changes))


YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128)
LINEAR = dict(rope_type="linear", factor=2.0)


@pytest.mark.parametrize(
    "saved",
    [
        dict(rope_parameters=LINEAR | dict(rope_theta=1e6)),
        dict(rope_parameters=None, rope_scaling=LINEAR, rope_theta=1e6),
    ],
    ids=["new", "old"],
)
@pytest.mark.parametrize(
    "overrides, meant",
    [
        (dict(rope_scaling=YARN), YARN | dict(rope_theta=1e6)),
        (dict(rope_parameters=YARN), YARN | dict(rope_theta=1e6)),
        (dict(rope_theta=500.0), LINEAR | dict(rope_theta=500.0)),
        (dict(rope_scaling=YARN, rope_theta=500.0), YARN | dict(rope_theta=500.0)),
        (dict(rope_scaling=None), dict(rope_type="default", rope_theta=1e6)),
    ],
    ids=range(5),
)
def test_an_override_of_rope_changes_only_what_it_names(saved, overrides, meant, target, tmp_path):
    from transformers import AutoConfig
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    config = ModelConfig.load(edited(target, tmp_path, **saved), overrides=overrides)
    ours = cos_sin_cache(config.ropes[0], config.max_len)
    rotate = Qwen3RotaryEmbedding(AutoConfig.from_pretrained(edited(target, tmp_path, rope_parameters=meant)))
    cos, sin = rotate(torch.zeros(1), torch.arange(len(ours))[None])
    torch.testing.assert_close(ours, torch.cat([cos[0, :, :16], sin[0, :, :16]], 1), atol=1e-4, rtol=0)


def test_an_override_may_use_a_settings_other_name(target, tmp_path):
    folder = edited(target, tmp_path, **MOE, num_local_experts=16, dtype="float32")
    config = ModelConfig.load(folder, overrides=dict(num_experts=8, torch_dtype="float16"))
    assert (config.expert_count, config.dtype) == (8, "float16")


def test_a_scaling_added_to_the_file_by_hand_keeps_the_base(target, tmp_path):
    folder = edited(target, tmp_path, rope_parameters=dict(rope_theta=1e6), rope_scaling=YARN)
    assert ModelConfig.load(folder).ropes[0]["rope_theta"] == 1e6


def test_an_eagle_head_that_calls_itself_a_model_is_refused(target, tmp_path):
    (named := tmp_path / "EAGLE-tiny").mkdir()
    with pytest.raises(ValueError, match="draft head"):
        fetch(edited(target, named), weights=True)
    save_file({"fc.weight": np.zeros((64, 128), np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="draft head"):
        ModelConfig.load(edited(target, tmp_path))


@pytest.mark.parametrize(
    "files, given, message",
    [
        (["adapter_config.json"], "", "adapter such as LoRA.*merge it"),
        (["adapter_config.json", "config.json"], "", "adapter such as LoRA"),
        (["q4.gguf"], "q4.gguf", "GGUF format.*name the safetensors model"),
        (["q4.gguf"], "", "GGUF format"),
        (["q4.gguf", "config.json"], "", "GGUF format"),
        (["model.safetensors"], "model.safetensors", "is a file; name the model's folder"),
    ],
)
def test_what_is_given_in_place_of_a_model_is_named(files, given, message, tmp_path):
    for file in files:
        (tmp_path / file).write_text("{}")
    with pytest.raises(ValueError, match=message):
        fetch(str(tmp_path / given), weights=True)


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"model_type": ', b"\xff\xff\xff"])
def test_a_missing_or_damaged_config_is_named(content, tmp_path):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"config\.json"):
        ModelConfig.load(str(tmp_path))


def test_end_tokens_come_from_both_files(target, tmp_path):
    folder = edited(target, tmp_path)
    assert ModelConfig.load(folder).generation == {}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 0, -1, 99999], "top_k": 20}')
    config = ModelConfig.load(folder)
    assert config.eos_ids == (7, 0, EOS) and config.generation["top_k"] == 20


def test_sizes(pairs):
    for target, _ in pairs.values():
        assert ModelConfig.load(target).parameters == load_reference(target).num_parameters()
    small, large = (ModelConfig.load(f"Qwen/Qwen3-{size}", dummy=True) for size in ("0.6B", "8B"))
    assert (2 * small.kv_width, 2 * large.kv_width) == (112 * 1024, 144 * 1024)
    assert (round(small.parameters / 1e9, 1), round(large.parameters / 1e9, 1)) == (0.6, 8.2)
    sparse = ModelConfig.load("Qwen/Qwen3-30B-A3B", dummy=True)
    assert round(sparse.parameters / 1e9, 1) == 30.5 and sparse.tensor_parallel_sizes == (1, 2, 4, 8, 16, 32)


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        (dict(model_type="mistral"), 4096),
        (dict(model_type="mistral", sliding_window=None), None),
        (dict(model_type="mistral", sliding_window=10**5), None),
        (dict(model_type="qwen2", sliding_window=64), None),
        (dict(model_type="qwen2", sliding_window=64, use_sliding_window=True, max_window_layers=27), 64),
        (dict(model_type="qwen2", sliding_window=64, use_sliding_window=True, max_window_layers=28), None),
        (dict(model_type="qwen3_moe", sliding_window=64, use_sliding_window=True), 64),
        (dict(sliding_window=64, use_sliding_window=True, layer_types=["sliding_attention"] * 28), 64),
    ],
)
def test_a_sliding_window_is_read_and_caps_no_context(changes, window):
    config = parse_config(QWEN3_SHAPES["Qwen/Qwen3-0.6B"] | changes, {})
    assert (config.max_len, config.specs[-1].window) == (40960, window or 0)


def test_imports_from_the_repository_root():
    """transformers imports a package named `kernels`, which ours must not shadow."""
    script = """
import sys
import nebulasd.model.checkpoint.config
assert "torch" not in sys.modules
import nebulasd.model.drafters.autoregressive, nebulasd.model.step.verify
assert "transformers" not in sys.modules
from transformers import Qwen3ForCausalLM
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
