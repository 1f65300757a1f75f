"""Published drafters in real engines.

Sampled requests share their noise with the drafter, so even a random one is accepted now and then. Each
request's counts of drafted and accepted tokens must be those that the oracle's proposals give.
"""

import os
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from nebulasd import SamplingParams
from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import DRAFT, TARGET
from tests.heads import FORMATS, LAYERS, Oracle, make_pard, pard_proposal, random_tensors, save_head
from tests.model.driver import Request, generate, load, make_verifier
from tests.runtime.support import (
    GPU,
    TWO_AND_TWO,
    disturbed,
    engine,
    greedy,
    on_gpu,
    prompts,
    references,
    setup_of,
    tokens,
)
from tests.tiny import make_pair, reference

DEPTH, LENGTH = 3, 24


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("deep"), "qwen3", num_hidden_layers=LAYERS)


def drafter(name, deep, folder):
    """The target's and the drafter's folder, and the oracle."""
    if name == "pard":
        return (deep[0], make_pard(deep[1], folder)), lambda member, depth, end: pard_proposal(
            deep[1], member, depth
        )
    oracle = Oracle(name, deep[0])
    return (deep[0], oracle.save(folder)), oracle.propose


def expected(target, propose, prompt, seed):
    """The output, and how many of its tokens the oracle's proposals supply."""
    sampling = dict(temperature=2, seed=seed)
    [output] = generate(make_verifier(load(target)), [Request(prompt, 0, sampling)], LENGTH)
    done, accepted, end = 1, 0, -(-(len(prompt) + LENGTH) // BLOCK) * BLOCK  # of its longest block table
    while depth := max(0, min(DEPTH, LENGTH - done - 1)):
        proposal = propose(Request(prompt + output[:done], 0, sampling), depth, end)[0]
        agreed = [ours == theirs for ours, theirs in zip(proposal, output[done:])] + [False]
        done, accepted = done + agreed.index(False) + 1, accepted + agreed.index(False)
    return output, accepted


REAL_GPU = [pytest.mark.gpu, pytest.mark.real_gpu]  # the stand-in passes these too, but slowly
EVICT = TWO_AND_TWO | dict(kv="evict", transfer="stream")


@pytest.mark.parametrize(
    "name, options",
    [
        ("pard", EVICT),
        ("eagle3", EVICT),
        pytest.param("dflash", dict(topology="colocated"), marks=pytest.mark.slow),
        ("dspark", dict(topology="paired")),
        pytest.param("dspark", EVICT | dict(tensor_parallel_size=2), marks=pytest.mark.slow),
        pytest.param("eagle3", dict(topology="colocated", tensor_parallel_size=2), marks=pytest.mark.slow),
        pytest.param("pard", dict(topology="paired", tensor_parallel_size=2), marks=pytest.mark.slow),
        on_gpu("dflash", {}),
        *[pytest.param(name, EVICT | GPU, marks=REAL_GPU) for name in ("pard", "eagle3", "dspark")],
    ],
)
def test_the_engine_accepts_what_the_oracle_would_propose(name, options, deep, tmp_path):
    """The second wave finds its prefixes cached, and the long prompt goes in chunks."""
    pair, propose = drafter(name, deep, tmp_path)
    first = prompts([70, 33, 5])
    options = options | dict(depth=DEPTH, lookup="none", draft_ahead="off", max_num_batched_tokens=48)
    with engine(pair, **options) as llm:
        for batch in first, [[*prompt[:32], 1] for prompt in first[:2]]:
            sampled = partial(SamplingParams, temperature=2, max_tokens=LENGTH, ignore_eos=True)
            results = llm.generate(batch, [sampled(seed=seed) for seed in range(len(batch))])
            wanted = [expected(deep[0], propose, prompt, seed) for seed, prompt in enumerate(batch)]
            assert [(result.token_ids, result.stats.accepted) for result in results] == wanted
            assert sum(result.stats.accepted for result in results) >= 5
        assert any(result.stats.cached_tokens for result in results)
        assert llm.stats().target.fetched_bytes or "kv" not in options
        assert any(worker.stage == "draft" for worker in llm.workers()) == (name == "pard")


@pytest.mark.parametrize("name", ["dflash", pytest.param("eagle3", marks=pytest.mark.slow)])
def test_a_head_outlasts_preemption_a_death_and_a_resize(name, deep, tmp_path):
    pair, batch = drafter(name, deep, tmp_path)[0], prompts([5, 12, 7, 9])
    with engine(pair, **TWO_AND_TWO, device_kv_tokens=192, host_kv_tokens=64) as llm:
        kill = partial(os.kill, llm.workers()[0].pids[0], signal.SIGKILL)
        assert disturbed(llm, batch, greedy(130), 20, kill) == references(pair, batch, 130)
        assert llm.stats().preemptions and llm.stats().lost_workers and llm.stats().drafted
        llm.resize(draft_workers=3, target_workers=1)
        assert tokens(llm.generate(batch[:1], greedy(130))) == references(pair, batch[:1], 130)
        assert {worker.stage for worker in llm.workers()} == {"target"}


def test_a_head_takes_no_devices_and_at_depth_0_no_memory():
    pair = "Qwen/Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16"
    setup = setup_of(pair, topology="paired", draft_devices="cuda:9")
    assert [setup.placement.offered(stage, 2) for stage in (DRAFT, TARGET)] == [
        [],
        ["cuda:0", "cuda:1"],
    ]
    assert setup.stages[TARGET].token_bytes == (144 + 20) * 1024
    idle = setup_of(pair, depth=0)
    assert idle.stages[TARGET].token_bytes == 144 * 1024
    assert setup.weight_bytes(TARGET, "cuda:0") - idle.weight_bytes(TARGET, "cuda:0") == pytest.approx(
        2.18e9, 0.01
    )


def test_a_wrong_head_is_refused_before_any_worker_starts(deep, tmp_path):
    tensors = random_tensors(FORMATS["dflash"]) | {"extra.weight": torch.ones(1)}
    folder = save_head(tmp_path, FORMATS["dflash"].config, tensors)
    with pytest.raises(ValueError, match=r"has the tensor extra\.weight"):
        setup_of((deep[0], folder), load_format="auto")
    with pytest.raises(ValueError, match="draft head"):
        setup_of((folder, "none"))
    with pytest.raises(ValueError, match="hidden size of 4096, and this one has 2560"):
        setup_of(("Qwen/Qwen3-4B", "AngelSlim/Qwen3-8B_eagle3"))


def fitting_loss(oracle, text, features, step):
    """The cross-entropy of the head's predictions along one of the target's answers."""
    if not oracle.format.block:  # the first pass at every position, whose output must do as the next state
        states = oracle.first_states(features[:-1].unflatten(1, (len(oracle.format.taps), -1)))
        normed, outputs = oracle.eagle_outputs(states[:-1], text[1:-1])
        logits = oracle.linear(normed, "lm_head")
        return F.cross_entropy(logits, torch.tensor(text[2:])) + F.mse_loss(outputs, states[1:])
    anchor = 4 + step % (len(text) - 11)
    states = oracle.block_states(features[:anchor], text[anchor])
    logits = torch.stack([oracle.logits(h, token) for h, token in zip(states, text[anchor:])])
    return F.cross_entropy(logits, torch.tensor(text[anchor + 1 : anchor + 8]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3-deepspec", "dspark"])
def test_fitting_a_head_to_its_targets_answers_raises_its_acceptance(name, deep, tmp_path):
    """A random target has no rules to learn, so the head learns the very answers that it then drafts."""
    oracle, batch = Oracle(name, deep[0]), prompts([4] * 4)
    answers = [reference(deep[0], prompt, 40) for prompt in batch]

    def acceptance(folder):
        with engine((deep[0], oracle.save(tmp_path / folder)), depth=DEPTH, lookup="none") as llm:
            assert tokens(llm.generate(batch, greedy(40))) == answers
            return llm.stats().accepted / llm.stats().drafted

    before = acceptance("random")
    texts = [prompt + answer for prompt, answer in zip(batch, answers)]
    features = [oracle.features(text) for text in texts]
    optimizer = torch.optim.Adam([tensor.requires_grad_() for tensor in oracle.tensors.values()], 3e-3)
    for step in range(330):
        optimizer.zero_grad()
        sum(fitting_loss(oracle, *each, 7 * step) for each in zip(texts, features)).backward()
        optimizer.step()
    after = acceptance("fitted")
    print(f"{name}: {before:.1%} of drafted tokens accepted before, {after:.1%} after")
    assert before < 0.05 and after > 0.6
