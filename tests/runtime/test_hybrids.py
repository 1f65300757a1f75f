"""Engines whose models have recurrent layers: snapshots, prefix reuse, migrations and deaths."""

import shutil

import pytest

from nebulasd import LLM, SamplingParams
from tests.mtp import MtpOracle, wrap
from tests.runtime.fleet.test_faults import disturbed, kill
from tests.runtime.support import (
    CPU,
    TWO_AND_TWO,
    engine,
    greedy,
    on_gpu,
    prompts,
    references,
    tokens,
    uneven_waves,
)
from tests.tiny import EOS, make_pair


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target, draft = make_pair(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    return MtpOracle(target).add_to(target), draft


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(draft="mtp", depth=3, max_num_batched_tokens=32),
        dict(depth="auto", transfer="process", max_target_batch=2, max_draft_batch=2),
        on_gpu(dict(draft="mtp", depth=2, draft_vocab_size=64)),
    ],
    ids=str,
)
def test_prompts_a_b_a_reuse_their_prefix_and_equal_transformers(pair, options):
    a, b, *others = prompts([100, 75, 3, 40, 33, 17, 48])
    with engine(pair, **options) as llm:
        results = [llm.generate([prompt], greedy(20))[0] for prompt in (a, b, a)]
        assert tokens(results) == references(pair, [a, b, a], 20)
        assert [result.stats.cached_tokens for result in results] == [0, 0, 96]
        batch = [a[:90] + b[:9], *others, b]
        assert tokens(llm.generate(batch, greedy(20))) == references(pair, batch, 20)


def test_a_chat_reuses_its_system_prompt_and_its_last_turn_but_not_an_edited_one(pair):
    system, first, second, other = ([*text, EOS] for text in prompts([130, 30, 25, 20]))
    with engine(pair) as llm:

        def ask(prompt):
            [result] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=70))
            assert result.token_ids == references(pair, [prompt], 70)[0][: len(result.token_ids)]
            return result.token_ids, result.stats.cached_tokens

        answer, cached = ask(system + first + [1, 2, 3])
        assert cached == 0 and len(answer) == 70
        assert ask(system + other + [1, 2, 3])[1] == 128
        assert ask(system + first + [1, 2, 4] + second)[1] == 160  # the template rewrote the answer
        assert ask(system + first + [1, 2, 3] + answer + second)[1] == 208  # it did not
        edited = system + first[:5] + [9] + first[6:] + [1, 2, 3] + answer + second
        assert ask(edited)[1] == 128


@pytest.mark.parametrize("draft", [None, "mtp"])
def test_sampled_output_equals_plain_decoding(pair, draft):
    batch = prompts([5, 50, 90])
    params = [SamplingParams(temperature=0.8, top_k=20, seed=seed, max_tokens=40) for seed in range(3)]
    with engine(pair, draft="none", depth=0) as llm:
        plain = tokens(llm.generate(batch, params))
    with engine(pair, draft=draft or pair[1], depth=6, max_num_batched_tokens=40) as llm:
        assert tokens(llm.generate(batch, params)) == plain
        assert 0 < llm.stats().drafted > llm.stats().accepted


def test_two_targets_with_migrations_and_killed_workers(pair):
    with engine(pair, **TWO_AND_TWO, max_target_batch=4) as llm:
        uneven_waves(llm, pair, lambda stats: stats.target.migrations)
        batch = prompts([60, 90, 20, 45], seed=99)
        outputs = disturbed(llm, batch, greedy(150), 200, lambda: kill(llm, "target"))
        assert outputs == references(pair, batch, 150) and llm.stats().lost_workers == 2


def test_a_preempted_request_resumes_from_a_snapshot(pair):
    batch = prompts([70, 70, 70])
    with engine(pair, draft="mtp", device_kv_tokens=448, host_kv_tokens=4096) as llm:
        assert tokens(llm.generate(batch, greedy(200))) == references(pair, batch, 200)
        assert llm.stats().preemptions


def test_the_checkpoints_own_head_is_the_default_draft_if_it_is_there(pair, tmp_path, capfd):
    wrapped = wrap(str(shutil.copytree(pair[0], tmp_path / "wrapped")))
    [prompt] = prompts([9])
    with LLM(wrapped, **CPU, depth=2) as llm:
        assert tokens(llm.generate([prompt], greedy(9))) == references(pair, [prompt], 9)
        assert llm.options.draft == "mtp" and llm.stats().drafted_from["draft"]
    with LLM(pair[1], **CPU, speculative_config=dict(method="mtp")) as llm:
        assert llm.options.draft == "suffix" and "has no MTP head" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(kv="evict"), "kv evict is not supported"),
        (dict(tensor_parallel_size=2), "tensor_parallel_size 2 is not supported"),
    ],
)
def test_what_cannot_move_or_shard_a_state_is_refused_by_name(pair, options, message):
    with pytest.raises(ValueError, match=message):
        engine(pair, **options)


def test_mtp_is_refused_for_a_family_that_has_no_such_head(pairs):
    with pytest.raises(ValueError, match="draft mtp needs a Qwen3"):
        engine(pairs["llama"], draft="mtp")
