"""Output is the target's own, whatever the workers, the policy and the depth."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from nebulasd import LLM, SamplingParams
from nebulasd.runtime.setup.layout import SMALL_PAIR
from tests.runtime.support import (
    CPU,
    TWO_AND_TWO,
    engine,
    greedy,
    nothing_held,
    on_gpu,
    on_real_gpu,
    prompts,
    references,
    tokens,
    uneven_waves,
    wait_until,
)
from tests.tiny import load_reference, make_pair

# One token; depth + 1 for each depth; either side of a block; and one longer than a forward.
BATCH = prompts([1, 2, 5, 9, 15, 16, 17, 31, 33, 150])
SMALL = dict(max_num_batched_tokens=64, max_target_batch=3, max_draft_batch=5)
EVICT = dict(kv="evict")
SLOW = pytest.mark.slow

CASES = [
    ("qwen3", dict(depth=0, **TWO_AND_TWO)),
    ("qwen3", dict(depth=1, **EVICT, transfer="stream")),
    ("qwen3", dict(depth=4, **TWO_AND_TWO, **EVICT)),
    ("qwen3", dict(depth=8)),
    ("llama", dict(depth=0, **EVICT)),
    ("llama", dict(depth=1, **TWO_AND_TWO, transfer="process")),
    ("llama", dict(depth=4, topology="paired", **TWO_AND_TWO, cohorts=2)),
    ("llama", dict(depth=8, draft_workers=3, target_workers=2)),
    ("llama", dict(depth="auto", topology="colocated")),
    ("qwen3", dict(depth=4, draft="ngram", **TWO_AND_TWO)),
]


def check_greedy(pair, options):
    with engine(pair, **SMALL | options) as llm:
        results = llm.generate(BATCH, greedy(30))
        assert tokens(results) == references(pair, BATCH, 30)
        drafted, accepted = (sum(getattr(r.stats, name) for r in results) for name in ("drafted", "accepted"))
        if options["depth"] != "auto":
            assert 0 < accepted < drafted if options["depth"] else drafted == 0
        wait_until(lambda: nothing_held(llm))


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        *CASES,
        *(on_gpu(*CASES[i]) for i in (0, 1, 2, 6)),
        on_gpu(*CASES[3], draft_quantization="int8"),
        *(on_real_gpu(*CASES[i]) for i in (4, 5, 7)),
        pytest.param(
            "qwen3", dict(depth=4, target_devices="cuda:0", device_kv_tokens=4096), marks=pytest.mark.gpu
        ),
        pytest.param(
            "qwen3", dict(depth=4, draft_devices="cuda:0", device_kv_tokens=4096), marks=pytest.mark.gpu
        ),
    ],
    ids=str,
)
def test_greedy_output_is_that_of_transformers(pairs, arch, options):
    check_greedy(pairs[arch], dict(host_kv_tokens=8192) | options)


@pytest.mark.parametrize("options", [{}, pytest.param(TWO_AND_TWO | EVICT, marks=SLOW), on_gpu({})], ids=str)
def test_drafting_ahead_changes_no_output(pairs, options):
    pair = pairs["qwen3"]
    sampled = dict(temperature=0.8, seed=1, max_tokens=60, ignore_eos=True)
    with engine(pair, depth=2, draft_ahead="on", **SMALL | options) as llm:
        alone = [llm.generate([prompt], greedy(30))[0] for prompt in BATCH[::3]]
        assert tokens(alone) == references(pair, BATCH[::3], 30)
        assert tokens(llm.generate(BATCH, greedy(30))) == references(pair, BATCH, 30)
        ahead, plain = (
            llm.generate(BATCH[:1], SamplingParams(**sampled, speculate=s)) for s in (True, False)
        )
        assert tokens(ahead) == tokens(plain)
        wait_until(lambda: nothing_held(llm))
        assert llm.stats().drafts_saved > 0


@SLOW
@pytest.mark.parametrize("arch", ["qwen3", "llama"])
@pytest.mark.parametrize("depth", [0, 1, 4, 8])
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kv", ["retain", "evict"])
def test_greedy_output_over_the_whole_grid(pairs, arch, depth, workers, kv):
    check_greedy(pairs[arch], dict(depth=depth, draft_workers=workers, target_workers=workers, kv=kv))


@pytest.fixture(scope="module")
def smollm2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL_PAIR[1])
    model = AutoModelForCausalLM.from_pretrained(SMALL_PAIR[1], dtype=torch.float32)
    texts = ["The capital of France is", "def fibonacci(n):", "Why is the sky blue?"]
    inputs = [tokenizer(text, return_tensors="pt") for text in texts]
    outputs = [model.generate(**ids, do_sample=False, max_new_tokens=20)[0] for ids in inputs]
    return texts, [output[ids.input_ids.shape[1] :].tolist() for ids, output in zip(inputs, outputs)]


@SLOW
@pytest.mark.download
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kv", ["retain", "evict"])
def test_real_models_match_transformers(smollm2, workers, kv):
    texts, expected = smollm2
    sizes = dict(draft_workers=workers, target_workers=workers, device_kv_tokens=512)
    with LLM(target=SMALL_PAIR[1], draft=SMALL_PAIR[0], depth=4, kv=kv, **sizes, **CPU) as llm:
        results = llm.generate(texts, SamplingParams(temperature=0, max_tokens=20))
    assert tokens(results) == expected
    assert sum(result.stats.accepted for result in results) > 10


@pytest.mark.parametrize("options", [TWO_AND_TWO, on_real_gpu(TWO_AND_TWO), on_gpu(EVICT)], ids=str)
def test_sampling_is_the_targets_at_any_depth_and_in_any_company(pairs, options):
    pair = pairs["qwen3"]
    filters = [{}, dict(top_k=5), dict(top_p=0.8), dict(min_p=0.1), dict(temperature=0)] * 2
    common = dict(temperature=0.9, max_tokens=24, ignore_eos=True)
    params = [common | extra | dict(seed=seed) for seed, extra in enumerate(filters)]
    with engine(pair, **options) as llm:
        together = llm.generate(BATCH, [SamplingParams(**p) for p in params])
        plain = llm.generate(BATCH, [SamplingParams(**p, speculate=False) for p in params])
        alone = [llm.generate([prompt], SamplingParams(**p))[0] for prompt, p in zip(BATCH[:4], params)]
        draws = [
            SamplingParams(temperature=1, top_k=4, max_tokens=3, ignore_eos=True, seed=s) for s in range(1500)
        ]
        sampled = llm.generate([BATCH[2]] * len(draws), draws)
    assert tokens(together) == tokens(plain) and tokens(alone) == tokens(together[:4])
    assert all(r.stats.drafted == 0 for r in plain) and sum(r.stats.accepted for r in together) > 20

    # The second token is the one that a draft proposes. Its joint law with the first must be the target's.
    def top(ids):
        with torch.no_grad():
            logits, choices = load_reference(pair[0])(torch.tensor([ids])).logits[0, -1].double().topk(4)
        return zip(choices.tolist(), logits.softmax(0).tolist())

    law = {(a, b): p * q for a, p in top(BATCH[2]) for b, q in top([*BATCH[2], a])}
    seen = Counter(tuple(result.token_ids[:2]) for result in sampled)
    assert 0 < sum(result.stats.accepted for result in sampled) < len(sampled)
    assert seen.keys() <= law.keys()
    assert chisquare([seen[key] for key in law], [p * len(sampled) for p in law.values()]).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        EVICT,
        dict(kv="retain"),
        on_real_gpu(dict(kv="evict", transfer="process")),
        on_gpu(dict(kv="evict", transfer="stream")),
        on_gpu(dict(kv="retain", transfer="process")),
        on_real_gpu(dict(kv="retain", transfer="stream")),
    ],
    ids=str,
)
def test_kv_survives_migration(pairs, options):
    """With the target as its own draft, any wrong draft KV shows as a rejection."""
    pair, evict = (pairs["llama"][0],) * 2, options["kv"] == "evict"

    def moved_and_mixed(stats):
        stages = stats.draft, stats.target
        moved = all(stage.migrations > 10 * evict and stage.fetched_bytes for stage in stages)
        return moved and stats.target.mixed_batches and (stats.draft.mixed_batches or not evict)

    with engine(pair, **TWO_AND_TWO, max_target_batch=4, max_draft_batch=5, **options) as llm:
        results = uneven_waves(llm, pair, moved_and_mixed)
        wait_until(lambda: nothing_held(llm))
        stats = llm.stats()
    assert stats.accepted == stats.drafted > 400
    assert any(result.stats.migrations for result in results)
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, their size, float32
    positions = sum(len(result.prompt_token_ids) + len(result.token_ids) - 1 for result in results)
    for stage in (stats.draft, stats.target):
        assert 0.8 * positions <= stage.written_bytes / token_bytes <= positions  # no position twice
        assert (stage.fetched_bytes > 3 * stage.written_bytes) == evict


def test_lengths_at_the_limits_of_both_models(pairs, tmp_path):
    target = pairs["qwen3"][0]
    short_draft = make_pair(tmp_path, "qwen3", max_position_embeddings=24)[1]
    batch = prompts([4, 20, 30, 43, 46, 47])
    with engine((target, short_draft), device_kv_tokens=48) as llm:
        results = llm.generate(batch, greedy(1000))
        with pytest.raises(ValueError, match=r"60.*48|48.*60"):
            llm.generate(prompts([60]), greedy(1))
    assert tokens(results) == [references((target,), [prompt], 48 - len(prompt))[0] for prompt in batch]
    assert {result.finish_reason for result in results} == {"length"}
    assert results[0].stats.drafted > 0 and results[2].stats.drafted == 0


@SLOW
@pytest.mark.own_forks  # the interpreter is chosen when a kernel is imported
def test_an_engine_on_the_triton_kernels(pairs, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    batch = prompts([3, 18])
    sizes = dict(max_draft_batch=2, max_target_batch=2, max_num_batched_tokens=32, device_kv_tokens=64)
    with engine(pairs["qwen3"], depth=2, kv="evict", transfer="stream", hang_timeout_s=60, **sizes) as llm:
        results = llm.generate(batch, greedy(6))
        assert llm.stats().target.fetched_bytes > 0
    assert tokens(results) == references(pairs["qwen3"], batch, 6)
