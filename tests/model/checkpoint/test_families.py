"""The families beyond Llama's and Qwen's layers, each against transformers on a tiny random checkpoint."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nebulasd.model.checkpoint.config import ModelConfig, parse_config
from nebulasd.model.network.loading import load_decoder
from tests.model.driver import generate, load, make_drafter, make_run, make_verifier, prompts
from tests.model.ranks import on_ranks
from tests.runtime.support import TWO_AND_TWO, engine, greedy, tokens
from tests.runtime.support import prompts as random_ids
from tests.tiny import load_reference, make_pair

WINDOWED = {
    "mistral": dict(sliding_window=9),
    "qwen2": dict(sliding_window=9, use_sliding_window=True, max_window_layers=1),
}
FAMILIES = ["smollm3", "gemma3_text", "phi3", "granite", *WINDOWED]


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {
        name: make_pair(tmp_path_factory.mktemp(name), name, **WINDOWED.get(name, {})) for name in FAMILIES
    }


@torch.no_grad()
def logits_of(folder, text):
    return load_reference(folder)(torch.tensor([text]), use_cache=False).logits[0]


def continued(folder, prompt, count):
    """Generate with no KV cache, so that each token sees the RoPE and windows of the whole sequence."""
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits_of(folder, text)[-1].argmax()))
    return text[len(prompt) :]


def every(on_the_standin):
    marks = {name: [] if name in on_the_standin else [pytest.mark.real_gpu] for name in FAMILIES}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in FAMILIES])


@every(on_the_standin=["gemma3_text"])
def test_logits_and_speculation_match_past_the_window(families, name, device):
    target, draft = families[name]
    verifier, (sequence, *sequences) = make_verifier(load(target, device)), prompts(39, 3, 20)
    verifier.verify(make_run((sequence, 0, sequence.tokens, 1)))
    ours = verifier.runner.logits(torch.arange(39, device=device)).cpu()
    torch.testing.assert_close(ours, logits_of(target, sequence.tokens), atol=2e-4, rtol=1e-4)
    expected = [continued(target, sequence.tokens, 16) for sequence in sequences]
    assert generate(verifier, sequences, 16, make_drafter(draft, device), depth=4) == expected
    assert sum(sum(sequence.accepted) for sequence in sequences) > 4
    assert ModelConfig.load(target).parameters == load_reference(target).num_parameters()


@pytest.mark.parametrize("name", FAMILIES[:4])
def test_two_ranks_match(families, name):
    target = families[name][0]

    def run(shard):
        decoder = load_decoder(target, torch.device("cpu"), torch.float32, dummy=False, shard=shard)
        return generate(make_verifier(decoder), prompts(25), 10)

    assert on_ranks(2, run) == [[continued(target, prompts(25)[0].tokens, 10)]] * 2


@pytest.mark.parametrize(
    "name", ["phi3", *(pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES if n != "phi3")]
)
def test_an_engine_matches_through_migrations_and_longropes_switch(families, name):
    """The switch is at 40 tokens. All prompts share a prefix, whose KV differs before and after it."""
    (text,) = random_ids([50])
    batch = [text[:length] for length in (33, 39, 40, 41, 50, 17)]
    expected = [continued(families[name][0], prompt, 20) for prompt in batch]
    with engine(families[name], **TWO_AND_TWO, kv="evict", transfer="stream") as llm:
        for _ in range(2):
            results = llm.generate(batch, greedy(20))
            assert tokens(results) == expected
        assert all(result.stats.cached_tokens for result in results) and llm.stats().accepted > 20


def test_the_text_model_loads_from_beside_a_vision_tower(families, tmp_path):
    target = Path(families["gemma3_text"][0])
    tensors = {
        f"language_model.{key}": value for key, value in load_file(target / "model.safetensors").items()
    }
    save_file(tensors | {"vision_tower.patch.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    inner = json.loads((target / "config.json").read_text()) | dict(architectures=None)
    outer = dict(model_type="gemma3", architectures=["Gemma3ForConditionalGeneration"], text_config=inner)
    (tmp_path / "config.json").write_text(json.dumps(outer | dict(eos_token_id=[1, 106])))
    expected = continued(str(target), prompts(12)[0].tokens, 6)
    assert generate(make_verifier(load(str(tmp_path))), prompts(12), 6) == [expected]
    config = ModelConfig.load(
        str(tmp_path), overrides=dict(text_config=dict(sliding_window=5), rope_theta=99.0)
    )
    assert config.eos_ids == (1, 106) and config.specs[0].window == 5
    assert [rope["rope_theta"] for rope in config.ropes] == [99, 1e4] and config.ropes[0]["factor"] == 8


def test_gemma_3_4b_takes_most_of_its_shape_from_the_defaults():
    raw = dict(model_type="gemma3_text", hidden_size=2560, intermediate_size=10240, num_hidden_layers=34)
    config = parse_config(
        raw | dict(sliding_window=1024, rope_scaling=dict(rope_type="linear", factor=8)), {}
    )
    assert config.parameters == 3_880_263_168  # as its makers count its text model
    assert [index for index, spec in enumerate(config.specs) if not spec.window] == [5, 11, 17, 23, 29]


def test_all_that_is_wrong_with_a_checkpoint_is_said_at_once(families, tmp_path):
    target = Path(families["granite"][0])
    tensors = load_file(target / "model.safetensors")
    tensors = {key.replace("down_proj", "w2"): value for key, value in tensors.items()}
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((target / "config.json").read_bytes())
    with pytest.raises(ValueError, match="does not fit") as refusal:
        load(str(tmp_path))
    missing, misshapen, surplus = str(refusal.value).split("\n  ")[1:]
    assert (
        missing == "it lacks the tensor model.layers.N.mlp.down_proj.weight, of shape [64, 128], for N = 0, 1"
    )
    assert (
        "model.norm.weight has shape [3]" in misshapen and "has the tensor model.layers.N.mlp.w2" in surplus
    )
