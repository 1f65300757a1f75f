"""A decoder that is sharded over ranks gives the unsharded one's logits, on every rank."""

import numpy as np
import pytest
import torch

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.loading import load_decoder
from tests.heads import LAYERS, Oracle
from tests.model.drafters.test_heads import Rig, load_head, three_members
from tests.model.driver import CPU, generate, load, make_drafter, make_verifier, prompts
from tests.model.network.test_decoder import prompt_scores
from tests.model.ranks import on_ranks
from tests.tiny import make_pair, reference


def load_shard(folder, shard, dummy=False):
    return load_decoder(folder, CPU, torch.float32, dummy=dummy, shard=shard)


@pytest.mark.parametrize(
    ("arch", "size", "overrides"),
    [
        ("qwen3", 2, dict(tie_word_embeddings=True, vocab_size=273)),
        ("qwen2", 2, dict()),
        ("qwen3", 4, dict()),  # two ranks share each KV head
        ("phi3", 4, dict()),
        ("llama", 6, dict(intermediate_size=96, attention_bias=True)),
        ("llama", 3, dict(num_key_value_heads=3, intermediate_size=96, attention_bias=True, mlp_bias=True)),
        ("qwen3_moe", 4, dict(num_key_value_heads=4, mlp_only_layers=[0])),
    ],
)
@pytest.mark.parametrize("dummy", [False, True])
def test_every_rank_has_the_whole_decoders_scores(arch, size, overrides, dummy, tmp_path):
    folder = make_pair(tmp_path, arch, **overrides)[0]
    expected = prompt_scores(load_decoder(folder, CPU, torch.float32, dummy=dummy))[1]
    first, *others = on_ranks(size, lambda shard: prompt_scores(load_shard(folder, shard, dummy))[1])
    np.testing.assert_allclose(first, expected, atol=1e-4)
    assert all((scores == first).all() for scores in others)


def test_ranks_verify_a_whole_drafts_proposals(pairs):
    target, draft = pairs["qwen3"]
    expected = [reference(target, sequence.tokens, 12) for sequence in prompts(5, 20)]

    def run(shard):
        verifier = make_verifier(load_shard(target, shard))
        return generate(verifier, prompts(5, 20), 12, make_drafter(draft), depth=3)

    assert on_ranks(2, run) == [expected] * 2


@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark"])
def test_a_draft_head_proposes_alike_on_every_rank(name, tmp_path):
    target = make_pair(tmp_path, "qwen3", num_hidden_layers=LAYERS)[0]
    futures = generate(make_verifier(load(target)), three_members(), 20)
    oracles = Oracle(name, target), Oracle(name, target)
    head = oracles[0].save(tmp_path / "head")

    def run(shard):
        rig = Rig(oracles[shard.rank], load_head(head, load_shard(target, shard)))
        sequences = three_members()
        rig.step(*[(sequence, 0, sequence.tokens, 1) for sequence in sequences])
        rig.round(sequences, futures, [5, 0, 2])

    on_ranks(2, run)


def test_a_rank_holds_its_share_of_the_weights(target):
    config = ModelConfig.load("Qwen/Qwen3-30B-A3B", dummy=True)
    assert config.weight_bytes(2) == 2 * config.parameters
    assert 1 < 4 * config.weight_bytes(2, ranks=4) / config.weight_bytes(2) < 1.002  # norms and routers
    assert config.shard(4).kv_width * 4 == config.kv_width


def test_a_size_that_does_not_divide_is_refused_with_those_that_do():
    config = ModelConfig.load("Qwen/Qwen3-14B", dummy=True)
    with pytest.raises(ValueError, match=r"size 5 neither divides the model's 8 KV heads.* 1, 2, 4, 8$"):
        config.shard(5)
