"""A wrong drafter changes no output, so each proposal is compared with an oracle's."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nebulasd.kernels.attention.attend import attend
from nebulasd.kernels.attention.mask import AttentionMask
from nebulasd.kernels.attention.planner import AttentionPlanner
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.source import Source
from nebulasd.model.drafters.heads.formats import load_head_config
from nebulasd.model.drafters.heads.queued import cut_plan
from nebulasd.model.drafters.spec import checkpoint_spec
from nebulasd.model.drafters.steps import tapped_step
from nebulasd.model.step.verify import Verifier
from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import Ragged
from tests import heads
from tests.heads import FORMATS, LAYERS, Oracle, make_pard, pard_proposal, random_tensors, save_head
from tests.model.driver import (
    LIMITS,
    TABLES,
    Request,
    generate,
    load,
    load_drafter,
    make_pool,
    make_run,
    make_verifier,
    prompts,
    split,
)
from tests.tiny import VOCAB, make_pair, reference

SMALL = replace(LIMITS, rows=4, tokens=48, depth=5)
MAIN = ["eagle3", "dflash", "dspark"]


def names(every, on_the_standin):
    """The stand-in for CUDA is slow, and would learn nothing from the others."""
    marked = [
        pytest.param(name, marks=[pytest.mark.real_gpu] * (name not in on_the_standin)) for name in every
    ]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("deep"), "qwen3", num_hidden_layers=LAYERS)[0]


def load_head(folder, target, vocabulary="full"):
    spec = checkpoint_spec(Source(model=folder), target.config).with_vocabulary(vocabulary)
    drafter = spec.build(target.config)
    drafter.load_weights(target.device, target.dtype, target)
    return target, spec, drafter


class Rig:
    """A target with a head, on a pool of NaN. Every step's proposals must be the oracle's."""

    def __init__(self, oracle, head, limits=SMALL):
        self.oracle, self.limits, (target, spec, drafter) = oracle, limits, head
        shape = TABLES.size + 1, BLOCK, target.config.kv_width + spec.kv_width
        self.pool = torch.full(shape, torch.nan, dtype=target.dtype, device=target.device)
        verifier = Verifier(target, self.pool, limits, taps=spec.taps)
        self.run = tapped_step(verifier, drafter, self.pool[:, :, -spec.kv_width :], limits)
        self.reach = spec.reach(limits)

    def step(self, *parts, depths=5):
        run = make_run(*parts, reach=self.reach)
        run = replace(run, depth=(run.picks > 0) * np.full(len(parts), depths, np.int32))
        verified, proposals, _ = self.run(run)
        confidences = Ragged(proposals.tokens.counts, proposals.confidence).split()
        for index, (sequence, *_) in enumerate(parts):
            sequence.tokens += split(verified)[index]
            tokens, confidence = self.oracle.propose(sequence, run.depth[index])
            assert split(proposals)[index] == tokens
            np.testing.assert_allclose(confidences[index], confidence, rtol=2e-3)
        return verified.tokens.counts.tolist()

    def round(self, sequences, futures, accepted, depths=5):
        """Verify each sequence's true future, spoiled after `accepted` tokens."""
        parts = []
        for sequence, future, count in zip(sequences, futures, accepted):
            proposal = future[len(sequence.output) :][:5]
            proposal[count:] = [(token + 1) % VOCAB for token in proposal[count:]]
            parts.append((sequence, len(sequence.tokens) - 1, sequence.tokens[-1:] + proposal, 6))
        assert self.step(*parts, depths=depths) == [count + 1 for count in accepted]


def make_rig(name, target, device, folder, limits=SMALL):
    oracle = Oracle(name, target)
    return Rig(oracle, load_head(oracle.save(folder), load(target, device)), limits)


def three_members():
    sequences = prompts(1, 14, 27)
    sequences[1].sampling = dict(temperature=0.8, seed=7)
    return sequences


@names(FORMATS, ["eagle3", "dspark"])
def test_every_format_proposes_as_its_formulas_say(name, deep, device, tmp_path):
    rig = make_rig(name, deep, device, tmp_path, replace(SMALL, graphs=name in MAIN))
    futures, sequences = generate(make_verifier(load(deep)), three_members(), 20), three_members()
    rig.step(*[(sequence, 0, sequence.tokens, 1) for sequence in sequences])
    rig.round(sequences, futures, [5, 0, 2])
    rig.round(sequences, futures, [0, 3, 5], depths=[2, 0, 4])
    rig.round(sequences, futures, [1, 5, 0])


@names(MAIN, ["dflash"])
def test_the_pool_is_all_that_a_head_needs_after_chunks_a_migration_or_a_prefix_hit(
    name, deep, device, tmp_path
):
    rig, [sequence] = make_rig(name, deep, device, tmp_path), prompts(70)
    future = reference(deep, sequence.tokens, 20)
    rig.step((sequence, 0, sequence.tokens[:40], 0))
    rig.step((sequence, 40, sequence.tokens[40:], 1), depths=0)
    rig.round([sequence], [future], [3])

    def move(to, held):
        """Only these positions survive, in the blocks of another row."""
        kept = rig.pool[TABLES[sequence.row, :8]].flatten(0, 1)
        kept[held:] = torch.nan
        rig.pool.fill_(torch.nan)
        rig.pool[TABLES[to.row, :8]] = kept.view(8, BLOCK, -1)
        return to

    migrated = Request(sequence.tokens[:70], row=1)
    migrated.tokens += sequence.output
    sequence = move(migrated, len(sequence.tokens) - 1)
    rig.round([sequence], [future], [2])
    other = move(Request([*sequence.tokens[:32], (sequence.tokens[32] + 1) % VOCAB], row=2), 32)
    rig.step((other, 32, other.tokens[32:], 1))


@names(MAIN, ["eagle3"])
def test_a_head_stays_inside_the_block_table_and_a_nan_spoils_one_sequence(name, deep, device, tmp_path):
    proposed = 2 if name == "dflash" else 3  # three positions are left, and its anchor proposes nothing
    rig, (cramped, broken, roomy) = make_rig(name, deep, device, tmp_path), prompts(13, 3, 1)
    rig.pool[TABLES[broken.row, 0], 0] = torch.nan
    parts = (cramped, 0, cramped.tokens, 1), (broken, 2, broken.tokens[2:], 1), (roomy, 0, roomy.tokens, 1)
    run = make_run(*parts, then=5)
    run = replace(run, tables=Ragged.of([TABLES[0, :1], TABLES[1, :2], TABLES[2, :2]]))
    verified, proposals, seconds = rig.run(run)
    assert verified.tokens.counts.tolist() == [1, -1, 1] and seconds > 0
    assert proposals.tokens.counts.tolist() == [proposed, 0, 5]
    assert rig.pool[TABLES[0, 1:]].isnan().all()
    cramped.tokens += split(verified)[0]
    roomy.tokens += verified.tokens.values[1:].tolist()
    assert split(proposals)[2] == rig.oracle.propose(roomy, 5)[0]
    assert split(proposals)[0] == rig.oracle.propose(cramped, proposed, end=BLOCK)[0]


@names(MAIN, [])
def test_a_long_context_in_16_bits_starts_with_a_likely_token(name, deep, device, tmp_path):
    oracle, [sequence] = Oracle(name, deep), prompts(250)
    head = load_head(oracle.save(tmp_path), load(deep, device, torch.bfloat16))
    rig = Rig(oracle, head, replace(LIMITS, graphs=False))
    run = make_run((sequence, 0, sequence.tokens + [0] * 16, 17), then=1, reach=rig.reach)
    verified, proposals, _ = rig.run(run)
    sequence.tokens += split(verified)[0]
    assert proposals.confidence[0] == pytest.approx(oracle.propose(sequence, 1)[1][0], rel=0.25)


@pytest.mark.parametrize("vocabulary", ["full", VOCAB - 1])
@names(["dflash"], ["dflash"])
def test_a_head_keeps_its_range_under_a_float16_target(name, vocabulary, deep, device, tmp_path):
    oracle, [sequence] = Oracle(name, deep), prompts(9)
    oracle.tensors["fc.weight"] *= 1e6  # a norm follows
    rig = Rig(oracle, load_head(oracle.save(tmp_path), load(deep, device, torch.float16), vocabulary))
    verified, proposals, _ = rig.run(make_run((sequence, 0, sequence.tokens, 1), then=1, reach=rig.reach))
    sequence.tokens += split(verified)[0]
    assert proposals.confidence[0] == pytest.approx(oracle.propose(sequence, 1)[1][0], rel=0.25)


@pytest.mark.parametrize(
    "attention_mask, width",
    [(AttentionMask(shifted=True), 1), (AttentionMask(causal=False), 20), (AttentionMask(window=50), 20)],
)
def test_a_plan_that_is_cut_attends_as_one_made_for_the_shorter_contexts(attention_mask, width, device):
    """The cut empties whole parts of a context, and nothing past it has been written."""
    torch.manual_seed(0)
    planner = AttentionPlanner(
        4, 1, 16, torch.float32, device, partitions=5, attention_mask=attention_mask, slack=170
    )
    planned, ends = np.array([250, 30, 140]), np.array([100, 30 + width, 127])
    counts, table_starts = np.full(3, width), np.array([0, 20, 40])
    tables = torch.arange(60, dtype=torch.int32, device=device)
    q, kv = torch.randn(3 * width, 4, 16, device=device), torch.randn(60 * BLOCK, 2, 1, 16, device=device)
    for start, end in zip(table_starts * BLOCK, ends):
        kv[start + end : start + 20 * BLOCK] = torch.nan
    cut, fresh = (planner.plan(held, counts, table_starts, tables) for held in (planned, ends - width))
    cut_plan(cut, *torch.tensor(np.array([ends - width, ends]), dtype=torch.int32, device=device), width)
    outs = torch.zeros(2, *q.shape, device=device)
    for plan, out in zip((cut, fresh), outs):
        attend(q, kv, plan, out)
    torch.testing.assert_close(outs[0], outs[1])


def test_the_dense_block_is_that_of_transformers(deep):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, "MuseGlimmerAssistantModel"):
        pytest.skip("this transformers has no DFlash")
    oracle, [sequence] = Oracle("dflash", deep), prompts(20)
    config = transformers.MuseGlimmerAssistantConfig(
        **{key: value for key, value in heads.LAYER.items() if key != "rope_theta"},
        num_hidden_layers=2,
        layer_types=["full_attention"] * 2,
        rope_parameters=dict(rope_type="default", rope_theta=heads.THETA),
        target_layer_ids=[1, 3, 5],
    )
    model = transformers.MuseGlimmerAssistantModel(config).eval()
    renamed = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    model.load_state_dict({renamed.get(key, key): tensor for key, tensor in oracle.tensors.items()})
    features, block = oracle.features(sequence.tokens), oracle.embed([7] + [heads.MASK] * 15)
    with torch.no_grad():
        theirs = model(noise_embeds=block[None], context_hidden_states=features[None]).last_hidden_state[0]
        torch.testing.assert_close(oracle.block_states(features, 7), theirs, atol=1e-4, rtol=1e-4)


def test_pard_proposes_as_transformers_does_from_masks(pairs, device, tmp_path):
    draft = pairs["qwen3"][1]
    drafter, sequences = load_drafter(make_pard(draft, tmp_path), device), three_members()
    pool, held = make_pool(drafter.decoder), [0, 0, 0]
    drafter.load(pool, replace(SMALL, tokens=42))  # the mask tokens come on top
    for depths in [6, 6, 6], [1, 0, 4], [3, 5, 2]:
        parts = [(m, n, m.tokens[n:], depth) for m, n, depth in zip(sequences, held, depths)]
        proposals = drafter.propose(make_run(*parts, drafting=True))
        confidences = Ragged(proposals.tokens.counts, proposals.confidence).split()
        assert not proposals.kept.any()
        for sequence, depth, proposal, reported in zip(sequences, depths, split(proposals), confidences):
            tokens, confidence = pard_proposal(draft, sequence, depth) if depth else ([], [])
            assert proposal == tokens
            np.testing.assert_allclose(reported, confidence, rtol=2e-3)
            held[sequence.row] = len(sequence.tokens)
            sequence.tokens += [*proposal[:2], 9]


@pytest.mark.parametrize(
    "changes, message", [(dict(spd_type="pard2"), "spd_type 'pard2'"), (dict(pard_token=None), "pard_token")]
)
def test_other_kinds_of_pard_are_refused(changes, message, pairs, tmp_path):
    config = Path(make_pard(pairs["qwen3"][1], tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        ModelConfig.load(str(tmp_path))


def test_a_pickled_head_loads_but_runs_no_code(deep, tmp_path):
    oracle, [sequence] = Oracle("eagle3", deep), prompts(9)
    (tmp_path / "config.json").write_text(json.dumps(oracle.format.config))
    with pytest.raises(ValueError, match=r"no model\.safetensors and no pytorch_model\.bin"):
        load_head(str(tmp_path), load(deep))
    torch.save(oracle.tensors, tmp_path / "pytorch_model.bin")
    Rig(oracle, load_head(str(tmp_path), load(deep))).step((sequence, 0, sequence.tokens, 1))
    torch.save(oracle.tensors | dict(extra=sequence), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        load_head(str(tmp_path), load(deep))


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("eagle3", dict(hidden_size=128), "made for a target with a hidden size of 128, and this one has 64"),
        ("eagle3", dict(target_hidden_size=32), "a hidden size of 32"),
        ("eagle3", dict(vocab_size=300), "a vocabulary of 300"),
        ("eagle3", dict(num_hidden_layers=2), "num_hidden_layers is 2"),
        ("eagle3", dict(draft_vocab_size=300), "draft_vocab_size"),
        ("dspark", dict(num_target_layers=36), "with 36 layers, and this one has 7"),
        ("dspark", dict(target_layer_ids=[1, 6]), r"layers \[2, 7\], and this target has 0 to 6"),
        ("dspark", dict(target_layer_ids=None), "lacks target_layer_ids"),
        ("dspark", dict(target_layer_ids="1"), "target_layer_ids"),
        ("dspark", dict(markov_head_type="gated"), "markov_head_type is 'gated'"),
        ("dspark", dict(mask_token_id=VOCAB), "mask_token_id"),
        ("dspark", dict(block_size=1000), "block_size"),
        ("dflash", dict(is_neox_style=False), "is_neox_style"),
        ("dflash", dict(logit_scale=0.5), "logit_scale"),
        ("dflash", dict(dflash_config=dict(attention_value_scale=0.7)), "attention_value_scale"),
        ("dflash", dict(dflash_config=dict(projector_type="domino")), "projector_type"),
        ("dflash", dict(dflash_config=dict(new_trick=2)), "new_trick"),
        ("dflash", dict(dflash_config=dict(use_swa=True)), "sliding_window"),
        ("dflash", dict(dflash_config=dict(output_multiplier=0.5)), "output_multiplier"),
        ("dflash", dict(dflash_config=dict(conv_kernel_size=4)), "conv_kernel_size"),
        ("dflash", dict(dflash_config=[1]), "damaged"),
        ("dflash-speculators", dict(transformer_layer_config=None), "transformer_layer_config"),
        ("dflash-speculators", dict(speculators_model_type="mtp"), "speculators_model_type 'mtp'"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(name, changes, message, deep, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FORMATS[name].config | changes))
    with pytest.raises(ValueError, match=f"{tmp_path}: .*{message}"):
        load_head_config(str(tmp_path), ModelConfig.load(deep))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"gate.weight": torch.ones(2)}, "has the tensor gate.weight"),
        ({"d2t": None}, "lacks the tensor d2t"),
        ({"fc.weight": torch.ones(64, 128)}, r"fc.weight has shape \[64, 128\].*\[64, 192\]"),
        ({"d2t": torch.full((200,), 100)}, "d2t does not lead to 200 different ids"),
    ],
)
def test_wrong_tensors_are_refused_by_name(changes, message, deep, tmp_path):
    tensors = random_tensors(FORMATS["eagle3"]) | changes
    save_head(tmp_path, FORMATS["eagle3"].config, {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(ValueError, match=message):
        load_head(str(tmp_path), load(deep))


@pytest.mark.parametrize(
    "name, kib, taps",
    [
        ("AngelSlim/Qwen3-8B_eagle3", 12, (2, 18, 33)),
        ("z-lab/Qwen3-8B-DFlash-b16", 20, (2, 10, 18, 26, 34)),
        ("deepseek-ai/dspark_qwen3_8b_block7", 20, (2, 10, 18, 26, 34)),
    ],
)
def test_published_shapes_need_no_files(name, kib, taps):
    head = load_head_config(name, ModelConfig.load("Qwen/Qwen3-8B", dummy=True), dummy=True)
    assert (2 * head.kv_width, head.taps) == (kib * 1024, taps)
