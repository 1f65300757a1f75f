"""Qwen3.5 and Qwen3-Next on the model layer: recurrence, rollback, the MTP head, a reduced vocabulary."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from nebulasd.model.checkpoint.config import ModelConfig, parse_config
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS
from nebulasd.model.checkpoint.source import Source
from nebulasd.model.drafters.spec import checkpoint_spec
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.step import vocabulary
from tests.model.drafters.test_heads import SMALL, Rig, three_members
from tests.model.driver import (
    CPU,
    LIMITS,
    generate,
    load,
    make_drafter,
    make_pool,
    make_run,
    make_verifier,
    prompts,
    split,
)
from tests.mtp import MtpOracle, wrap
from tests.quantize import quantize_checkpoint
from tests.tiny import EOS, load_reference, make_pair, reference

DENSE, SPARSE, NEXT = FAMILIES = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
each_family = pytest.mark.parametrize(
    "name", [DENSE, *(pytest.param(name, marks=pytest.mark.real_gpu) for name in (SPARSE, NEXT))]
)


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    pairs = {name: make_pair(tmp_path_factory.mktemp(name), name) for name in FAMILIES}
    for target, _ in pairs.values():
        MtpOracle(target).add_to(target)
    return pairs


def logits_of(decoder, tokens):
    verifier, [request] = make_verifier(decoder), prompts(1)
    verifier.verify(make_run((request, 0, tokens, 1)))
    return verifier.runner.logits(torch.arange(len(tokens), device=decoder.device)).cpu()


@each_family
def test_logits_equal_transformers(hybrids, name, device):
    target, text = hybrids[name][0], prompts(70)[0].tokens
    with torch.no_grad():
        theirs = load_reference(target)(torch.tensor([text]), use_cache=False).logits[0]
    torch.testing.assert_close(logits_of(load(target, device), text), theirs, atol=3e-4, rtol=1e-4)
    assert ModelConfig.load(target).parameters == load_reference(target).num_parameters()


@each_family
def test_a_recurrent_draft_and_target_roll_back_at_every_depth(hybrids, name, device):
    target, draft = hybrids[name]
    requests, depths = prompts(1, 2, 3, 20, 37, 9), [1, 2, 4, 7, 13, 16]
    expected = [reference(target, request.tokens, 24) for request in requests]
    verifier = make_verifier(load(target, device))
    assert generate(verifier, requests, 24, make_drafter(draft, device), depths) == expected
    accepted = [count for request in requests for count in request.accepted]
    assert min(accepted) == 0 and max(accepted) > 3  # more than the convolution's history


def test_a_draft_that_is_the_target_is_always_accepted(hybrids):
    """So its own state is right too, which no output would show."""
    target, [request] = hybrids[DENSE][0], prompts(5, temperature=1.0)
    generate(make_verifier(load(target)), [request], 52, make_drafter(target), 16)
    assert request.accepted == [16] * 3


@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_a_cpus_bits_depend_on_no_batch_chunk_or_depth(hybrids, name):
    decoder, (request, other) = load(hybrids[name][0]), prompts(60, 9)
    text, verifier = request.tokens, make_verifier(decoder)

    def run(*parts):
        verifier.verify(make_run(*parts))
        return verifier.runner.hidden[: len(parts[0][2])].clone()

    whole = run((request, 0, text, 1))
    pieces = [run((request, 0, text[:1], 0)), run((request, 1, text[1:35], 0), (other, 0, other.tokens, 1))]
    pieces.append(run((request, 35, [*text[35:45], 1, 2, 3], 13))[:10])  # the last three are rejected
    pieces.append(run((request, 45, [text[45], 7], 2))[:1])
    pieces.append(run((request, 46, text[46:], 14)))
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_the_text_model_loads_from_the_multimodal_wrapper(hybrids, name, tmp_path):
    target, text = hybrids[name][0], prompts(20)[0].tokens
    wrapped = wrap(str(shutil.copytree(target, tmp_path / "wrapped")))
    assert torch.equal(logits_of(load(wrapped), text), logits_of(load(target), text))
    assert ModelConfig.load(wrapped).eos_ids == (EOS,)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("form", "least"), [("int8", 0.98), ("int4", 0.75)])
def test_quantizing_at_load_keeps_the_logits_close(hybrids, name, form, least):
    target, text = hybrids[name][0], prompts(40)[0].tokens
    config = replace(ModelConfig.load(target), load_quantization=LOAD_QUANTIZATIONS[form])
    quantized = logits_of(load_decoder(target, CPU, torch.float32, dummy=False, config=config), text)
    assert least < torch.cosine_similarity(quantized, logits_of(load(target), text)).median() < 0.999999


@pytest.mark.parametrize(
    ("name", "form"), [(DENSE, "fp8"), (DENSE, "awq"), (SPARSE, "gptq4"), (NEXT, "packed4")]
)
def test_a_quantized_checkpoint_runs_as_its_dequantized_weights(hybrids, name, form, tmp_path):
    """As in the published ones, the small projections of the gates stay dense."""

    def chosen(module):
        return module.endswith(("_proj", "_qkv", "_z", "_qkvz"))

    text = prompts(40)[0].tokens
    quantized, dense = quantize_checkpoint(hybrids[name][0], tmp_path, form, chosen)
    torch.testing.assert_close(
        logits_of(load(quantized), text), logits_of(load(dense), text), atol=3e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(linear_conv_kernel_dim=3), "linear_conv_kernel_dim is 3"),
        (dict(linear_num_value_heads=3), "3 value heads over 2 key heads"),
        (dict(layer_types=["linear_attention"] * 3), "no attention layer"),
        (dict(layer_types=["mamba"] * 3), "layer_types has 'mamba'"),
    ],
)
def test_an_unsupported_shape_is_refused_by_name(hybrids, change, message):
    with pytest.raises(ValueError, match=message):
        parse_config(ModelConfig.load(hybrids[DENSE][0]).raw | change, {})


@pytest.mark.parametrize(
    ("size", "billions", "state_mib"), [("0.8B", 0.75, 19.3), ("9B", 8.95, 50.3), ("35B-A3B", 34.66, 62.8)]
)
def test_the_published_shapes(size, billions, state_mib):
    config = ModelConfig.load(f"Qwen/Qwen3.5-{size}", dummy=True)
    assert config.parameters / 1e9 == pytest.approx(billions, abs=0.01)
    assert config.delta.state_bytes() / 2**20 == pytest.approx(state_mib, abs=0.1)


def mtp_rig(folder, device, oracle, vocab_size="full"):
    target = load(folder, device)
    spec = checkpoint_spec(Source(model="mtp"), target.config).with_vocabulary(vocab_size)
    drafter = replace(spec, source=Source(model=folder)).build(target.config)
    drafter.load_weights(device, target.dtype, target)
    return Rig(oracle, (target, spec, drafter), SMALL)


@each_family
def test_the_mtp_head_proposes_as_transformers_layers_would(hybrids, name, device):
    target = hybrids[name][0]
    rig = mtp_rig(target, device, MtpOracle(target))
    futures, requests = generate(make_verifier(load(target)), three_members(), 20), three_members()
    rig.step((requests[2], 0, requests[2].tokens[:20], 0))
    rig.step(*[(each, held, each.tokens[held:], 1) for each, held in zip(requests, [0, 0, 20])])
    rig.round(requests, futures, [5, 0, 2])
    rig.round(requests, futures, [0, 3, 5], depths=[2, 0, 4])
    rig.round(requests, futures, [1, 5, 0])


def test_a_reduced_head_scores_the_first_ids_and_its_own_requests_text(hybrids, device, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_MISS_RATE", 1)
    target, oracle = hybrids[DENSE][0], MtpOracle(hybrids[DENSE][0])
    whole = oracle.propose

    def seen(request):
        """On a GPU, the passes are queued before the host knows the newest token."""
        return {*range(32), EOS, *(request.tokens if device.type == "cpu" else request.tokens[:-1])}

    monkeypatch.setattr(oracle, "propose", lambda request, depth: whole(request, depth, seen(request)))
    rig, requests = mtp_rig(target, device, oracle, 32), prompts(12, 30)
    rig.step(*[(each, 0, each.tokens, 1) for each in requests])
    assert all(whole(each, 5)[0] != whole(each, 5, seen(each))[0] for each in requests)
    assert any(token >= 32 for each in requests for token in whole(each, 5, seen(each))[0])


def test_text_in_another_script_gets_the_whole_vocabulary(hybrids):
    target = hybrids[DENSE][0]
    rig, [request] = mtp_rig(target, CPU, MtpOracle(target), 32), prompts(30)
    rig.step((request, 0, request.tokens, 1))  # most of its ids are past 32, and the oracle is unrestricted


def test_a_draft_model_with_a_reduced_vocabulary(pairs, device):
    target = pairs["qwen3"][0]
    config = ModelConfig.load(target)
    drafter = checkpoint_spec(Source(model=target), config).with_vocabulary(32).build(config)
    drafter.load_weights(device, torch.float32, None)
    drafter.load(make_pool(drafter.decoder), LIMITS)
    [request] = prompts(1)
    request.tokens = [*range(100, 104), *range(32), *range(32)]
    allowed = np.array([*range(32), *range(100, 104), EOS])
    [proposal] = split(drafter.propose(make_run((request, 0, request.tokens, 6), drafting=True)))
    with torch.no_grad():
        logits = load_reference(target)(torch.tensor([request.tokens + proposal[:-1]])).logits[0, -6:]
    assert proposal == allowed[logits[:, allowed].argmax(1)].tolist() != logits.argmax(1).tolist()


@pytest.mark.parametrize(
    ("target", "draft", "size"),
    [
        ("Qwen3.5-9B", "mtp", 32768),
        ("Qwen3.5-9B", "Qwen/Qwen3.5-0.8B", 0),
        ("Qwen3-8B", "AngelSlim/Qwen3-8B_eagle3", 0),
    ],
)
def test_auto_reduces_the_vocabulary_only_where_lm_head_is_most_of_a_step(target, draft, size):
    config = ModelConfig.load(f"Qwen/{target}", dummy=True)
    assert checkpoint_spec(Source(model=draft, dummy=True), config).with_vocabulary("auto").vocab_size == size
