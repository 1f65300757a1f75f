"""Proposals that are trees change no output, whoever makes them."""

import random

import numpy as np
import pytest

from nebulasd import Proposals, Ragged, SamplingParams, StructuredOutputsParams
from nebulasd.scheduler.messages import Branch, add_branches
from nebulasd.scheduler.plugins import Illegal, legal_proposals
from tests.heads import LAYERS, Oracle
from tests.runtime.fleet.test_faults import disturbed, kill
from tests.runtime.support import TWO_AND_TWO, engine, greedy, on_gpu, prompts, references, tokens
from tests.tiny import make_pair

SCATTER = "tests.runtime.test_trees:Scatter"


class Scatter:
    """Knows some texts, and hides up to `depth` of their next tokens in a random tree of wrong ones."""

    def __init__(self, texts):
        self.texts, self.rng = texts, random.Random(0)

    def propose(self, ids, tokens, depth):
        proposals, parents = [], []
        for text, most in zip(tokens, depth):
            known = next((each for each in self.texts if each[: len(text)] == text.tolist()), [])
            nodes, tip = [], -1
            for token in known[len(text) :][: self.rng.randint(1, most)]:
                for _ in range(self.rng.randint(0, 5)):
                    nodes.append((self.rng.randrange(256), self.rng.randint(-1, len(nodes) - 1)))
                nodes.append((token, tip))
                tip = len(nodes) - 1
            proposals.append([token for token, _ in nodes])
            parents.append([parent for _, parent in nodes])
        return Proposals(Ragged.of(proposals), parents=Ragged.of(parents))


def accepted_branches(results):
    """How many rounds verified a tree, and accepted any of it."""
    return sum(
        bool(round.accepted) and is_tree(round.parents) for result in results for round in result.rounds
    )


def is_tree(parents):
    return list(parents) != list(range(-1, len(parents) - 1))


FEATURES = [
    dict(temperature=0, ignore_eos=True),
    dict(temperature=0.9, top_k=30, top_p=0.9, seed=3, logprobs=2),
    dict(
        temperature=0.7,
        seed=4,
        repetition_penalty=1.3,
        frequency_penalty=0.8,
        min_tokens=9,
        stop_token_ids=[*range(30)],
    ),
    dict(
        temperature=1,
        seed=5,
        structured_outputs=StructuredOutputsParams(regex="([a-f]{2}[0-9]|x){9,}"),
        stop_token_ids=[122],
    ),
]


@pytest.mark.parametrize("options", [{}, on_gpu({})], ids=str)
def test_a_plug_ins_trees_equal_plain_decoding_with_every_feature(pairs, options):
    pair, batch = pairs["qwen3"], prompts([5, 40, 13, 60])
    params = [SamplingParams(max_tokens=60, explain=True, **each) for each in FEATURES]
    with engine(pair, **options | dict(draft="none", depth=0)) as llm:
        plain = llm.generate(batch, params)
    texts = [prompt + result.token_ids for prompt, result in zip(batch, plain)]
    with engine(pair, **options | dict(draft=SCATTER, draft_config=dict(texts=texts), depth=8)) as llm:
        results = llm.generate(batch, params)
        assert tokens(results) == tokens(plain)
        assert [result.finish_reason for result in results] == [result.finish_reason for result in plain]
        assert options or results[1].logprobs == plain[1].logprobs  # on a CPU, even the bits are the same
        assert all(accepted_branches([result]) for result in results)
        for round in results[0].rounds:
            assert list(round.parents[: round.accepted]) == list(range(-1, round.accepted - 1))
        assert results[0].stats.tokens_per_round > 2.5 and len(results[0].stats.drafted_at) <= 8
        longer = texts[0][:50]  # its KV was moved out of trees, and then cached
        [again] = llm.generate([longer], greedy(10))
        assert again.token_ids == texts[0][50:60] and again.stats.cached_tokens == 48


def test_windows_follow_each_nodes_own_path(tmp_path):
    pair, batch = make_pair(tmp_path, "gemma3_text"), prompts([4, 30])
    expected = references(pair, batch, 50)
    texts = [prompt + output for prompt, output in zip(batch, expected)]
    with engine(pair, draft=SCATTER, draft_config=dict(texts=texts), depth=12) as llm:
        assert tokens(llm.generate(batch, greedy(50))) == expected and llm.stats().tokens_per_round > 3


@pytest.mark.parametrize("options", [TWO_AND_TWO | dict(kv="evict", transfer="stream"), on_gpu({})], ids=str)
def test_a_draft_models_branches_are_accepted_through_migrations_and_kills(pairs, options):
    pair, batch = pairs["llama"], prompts([5, 40, 13, 60])
    rates = []
    for tree_size in 3, 9:
        with engine(pair, **options, depth=3, tree_size=tree_size, draft_ahead="off") as llm:
            assert tokens(llm.generate(batch, greedy(60))) == references(pair, batch, 60)
            rates.append(llm.stats().tokens_per_round)
            if tree_size == 9 and "kv" in options:
                assert disturbed(llm, batch, greedy(60), 50, lambda: kill(llm, "target")) == references(
                    pair, batch, 60
                )
    assert rates[1] > 1.1 * rates[0]


@pytest.mark.parametrize("name", ["eagle3", "eagle3-window", "dflash", "dspark"])
def test_a_heads_branches_are_accepted_and_change_no_output(name, tmp_path):
    target = make_pair(tmp_path, "qwen3", num_hidden_layers=LAYERS)[0]
    pair, batch = (target, Oracle(name, target).save(tmp_path / "head")), prompts([9, 30])
    params = SamplingParams(temperature=2, seed=1, max_tokens=80, explain=True, ignore_eos=True)
    with engine(pair, depth=2) as llm:
        chains = llm.generate(batch, params)
    with engine(pair, depth=2, tree_size=6) as llm:
        trees = llm.generate(batch, params)
    assert tokens(trees) == tokens(chains) and accepted_branches(trees)
    assert sum(result.stats.accepted for result in trees) > sum(result.stats.accepted for result in chains)


@pytest.mark.parametrize(("family", "expands"), [("llama", True), ("gemma3_text", False)])
def test_a_number_as_tree_size_expands_branches_unless_the_draft_has_a_window(family, expands, tmp_path):
    pair, batch = make_pair(tmp_path, family), prompts([5, 40])
    params = SamplingParams(temperature=0, max_tokens=60, explain=True, ignore_eos=True)
    with engine(pair, depth=3, tree_size=40, executor="inline") as llm:
        results = llm.generate(batch, params)
    assert tokens(results) == references(pair, batch, 60)
    assert max(len(round.parents) for result in results for round in result.rounds) == (39 if expands else 9)


def test_rounds_with_large_trees_take_turns_instead_of_queueing_as_prefills(tmp_path):
    target = make_pair(tmp_path, "qwen3", num_hidden_layers=LAYERS)[0]
    pair, batch = (target, Oracle("eagle3", target).save(tmp_path / "head")), prompts([5] * 6)
    lengths = [0] * len(batch)
    with engine(pair, depth=3, tree_size=32, max_num_batched_tokens=70, executor="inline") as llm:
        for chunk in llm.stream(batch, greedy(80)):
            lengths[chunk.index] += len(chunk.token_ids)
            if chunk.result:
                break
    assert min(lengths) > 40


@pytest.mark.parametrize("name", ["qwen3_5_text", "verifier"])
def test_a_recurrent_target_and_a_verifier_get_the_likeliest_chain(name, pairs, tmp_path):
    pair = pairs["qwen3"] if name == "verifier" else make_pair(tmp_path, name)
    options = dict(verifier="examples.verifier:Lenient") if name == "verifier" else {}
    [prompt] = prompts([9])
    texts = [prompt + references(pair, [prompt], 30)[0]]
    with engine(pair, draft=SCATTER, draft_config=dict(texts=texts), **options) as llm:
        [result] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=30, explain=True))
    assert result.stats.drafted and not any(is_tree(round.parents) for round in result.rounds)


def legal(tokens, parents, depth=3, **more):
    return legal_proposals(
        Proposals(Ragged.of([tokens]), parents=Ragged.of([parents]), **more), np.array([depth]), 50
    )


def test_a_tree_is_pruned_and_listed_trunk_first():
    confidence = [0.3, 0.6, 0.9, 0.5, 0.9, 0.9, 0.9]
    tree = legal([1, 2, 3, 4, 99, 6, 7], [-1, -1, 0, 1, 0, 4, 3], depth=2, confidence=confidence, kept=[1])
    assert (tree.tokens.values.tolist(), tree.parents.values.tolist()) == ([2, 4, 1, 3], [-1, 0, -1, 2])
    assert tree.kept.tolist() == [0]  # the KV that it wrote was a branch's


def test_leaves_follow_their_own_chain_and_forced_tokens_keep_their_marks():
    chains = Proposals(Ragged.of([[1, 2], [3, 4]]), np.ones(4, np.float32), forced=np.array([1, 2], np.int32))
    trees = add_branches(chains, [[Branch(-1, 8, 0.5), Branch(0, 9, 0.25)], [Branch(0, 7, 0.5)]])
    assert [tokens.tolist() for tokens in trees.tokens.split()] == [[1, 2, 8, 9], [3, 4, 7]]
    assert trees.parents.values.tolist() == [-1, 0, -1, 0, -1, 0, 0]
    assert trees.tokens.values[trees.forced].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("parents", "message"), [([-1], "an entry for each token"), ([-1, 1], "an earlier token")]
)
def test_a_malformed_tree_is_refused(parents, message):
    with pytest.raises(Illegal, match=message):
        legal([1, 2], parents)


@pytest.mark.parametrize("draft", ["examples.token_recycling:TokenRecycling", "suffix"])
def test_trees_from_earlier_text_are_accepted_and_change_no_output(pairs, draft):
    pair, batch = pairs["llama"], prompts([5, 40, 13, 60])
    few = dict.fromkeys(range(4), 100.0)  # a text of four tokens repeats itself in many ways
    bias = few if draft == "suffix" else None
    params = SamplingParams(
        temperature=1, seed=1, max_tokens=150, explain=True, ignore_eos=True, logit_bias=bias
    )
    results = {}
    for tree_size in 16, "chain":
        with engine(pair, draft=draft, tree_size=tree_size, executor="inline") as llm:
            results[tree_size] = llm.generate(batch, params)
    trees, chains = results.values()
    assert tokens(trees) == tokens(chains) and accepted_branches(trees)
    assert not any(is_tree(round.parents) for result in chains for round in result.rounds)
    assert sum(result.stats.rounds for result in trees) < sum(result.stats.rounds for result in chains)
