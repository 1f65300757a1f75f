"""Each architecture as target and as draft."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from nebulasd.model.network import layers
from nebulasd.model.step import graphs
from tests.model.driver import CPU, generate, load, make_drafter, make_run, make_verifier, prompts
from tests.tiny import VOCAB, make_pair, reference


def speculate(target, draft, device):
    """Returns the tokens that were accepted."""
    sequences = prompts(5, 20, 2)
    expected = [reference(target, sequence.tokens, 12) for sequence in sequences]
    verifier = make_verifier(load(target, device))
    drafter = make_drafter(draft, device, vocab=verifier.runner.vocab)
    assert generate(verifier, sequences, 12, drafter, depth=4) == expected
    return sum(sum(sequence.accepted) for sequence in sequences)


@pytest.mark.parametrize(
    "arch", ["qwen3_moe", *(pytest.param(arch, marks=pytest.mark.real_gpu) for arch in ("qwen2", "mistral"))]
)
def test_speculation_matches_transformers(arch, device, tmp_path):
    assert speculate(*make_pair(tmp_path, arch), device) > 6


def test_models_with_different_vocabulary_sizes_draft_for_each_other(tmp_path):
    """As in Qwen2.5. The model with the larger vocabulary may sample an id that the other lacks."""
    narrow, wide = make_pair(tmp_path, "qwen2")
    model = AutoModelForCausalLM.from_pretrained(wide)
    model.resize_token_embeddings(VOCAB + 32, mean_resizing=False)
    with torch.no_grad():
        for table in model.lm_head.weight, model.model.embed_tokens.weight:
            table[VOCAB:] = 1.1 * table[:32]
    model.save_pretrained(wide := str(tmp_path / "wide"))
    assert any(max(reference(wide, sequence.tokens, 12)) >= VOCAB for sequence in prompts(5, 20, 2))
    assert speculate(narrow, wide, CPU) > 0 and speculate(wide, narrow, CPU) > 0


def test_padding_visits_no_expert(tmp_path, monkeypatch):
    routings, route = [], layers.route
    monkeypatch.setattr(layers, "route", lambda *args: routings.append(route(*args)) or routings[-1])
    monkeypatch.setattr(graphs, "recorder", lambda device: lambda call: call)
    verifier, [sequence] = make_verifier(load(make_pair(tmp_path, "qwen3_moe")[0])), prompts(5)
    verifier.verify(make_run((sequence, 0, sequence.tokens, 1)))
    assert [(len(routing.shares), routing.counts.sum()) for routing in routings] == [(8, 5 * 3)] * 2
