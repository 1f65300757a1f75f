"""`LLM` on a real engine with tiny models."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from nebulasd import LLM, SamplingParams
from tests.runtime.support import CPU, wait_until
from tests.tiny import EOS, load_reference, make_pair, reference

MAX_LEN = 4608
PROMPT = list(b"Why is the sky blue?")
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
ENDLESS = replace(GREEDY, max_tokens=None)
CROWD = 64  # this many endless requests take minutes, so only cancelling them empties the engine in time


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("long"), "qwen3", max_position_embeddings=MAX_LEN)


@pytest.fixture(scope="module")
def llm(pair):
    with LLM(*pair, depth=4, device_kv_tokens=16384, host_kv_tokens=16384, **CPU) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(pair):
    return reference(pair[0], PROMPT, 40)


def generated_when_idle(llm):
    wait_until(lambda: not (stats := llm.stats()).running + stats.queued)
    return llm.stats().generated


def assert_cancelled(llm, generated_before):
    """The engine made fewer tokens than even one endless request makes if it is left to run."""
    assert generated_when_idle(llm) - generated_before < MAX_LEN - len(PROMPT)


def test_greedy_output_is_the_targets_and_streams_the_same(llm, expected):
    (result,) = llm.generate(bytes(PROMPT).decode(), GREEDY)
    assert (result.token_ids, result.prompt_token_ids, result.finish_reason) == (expected, PROMPT, "length")
    assert 0 < result.stats.accepted < result.stats.drafted
    chunks = list(llm.stream([PROMPT], GREEDY))
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [token for chunk in chunks for token in chunk.token_ids] == expected


def test_max_tokens_and_stop_tokens_cut_at_every_position(llm, expected):
    results = llm.generate([PROMPT] * 20, [replace(GREEDY, max_tokens=count) for count in range(1, 21)])
    assert [result.token_ids for result in results] == [expected[:count] for count in range(1, 21)]
    assert (results[0].stats.rounds, results[0].stats.drafted) == (0, 0)

    results = llm.generate([PROMPT] * 20, [replace(GREEDY, stop_token_ids=[id]) for id in expected[:20]])
    for id, result in zip(expected, results):
        assert (result.token_ids, result.finish_reason) == (expected[: expected.index(id) + 1], "stop")
        assert result.stats.accepted < len(result.token_ids)


def test_stop_strings_cut_at_every_position(llm):
    letters = replace(GREEDY, logit_bias=dict.fromkeys(range(ord("a"), ord("z") + 1), 100))
    text = llm.generate([PROMPT], letters)[0].text
    stops = [text[start : start + 3] for start in range(30)]
    for stop, result in zip(
        stops, llm.generate([PROMPT] * 30, [replace(letters, stop=stop) for stop in stops])
    ):
        cut = text.index(stop)
        assert (result.text, bytes(result.token_ids).decode()) == (text[:cut], text[: cut + 3])
        assert result.finish_reason == "stop" and result.stats.accepted < len(result.token_ids)


def test_a_stop_string_frees_the_request(llm):
    before = generated_when_idle(llm)
    results = llm.generate([PROMPT] * CROWD, replace(ENDLESS, logit_bias={65: 100}, stop="AAA"))
    assert [result.token_ids for result in results] == [[65] * 3] * CROWD
    assert_cancelled(llm, before)


def test_the_end_token_stops_after_min_tokens(llm):
    (result,) = llm.chat(
        [{"role": "user", "content": "Hi"}], SamplingParams(logit_bias={EOS: 100}, min_tokens=6)
    )
    assert (result.token_ids.index(EOS), len(result.token_ids), result.finish_reason) == (6, 7, "stop")
    assert bytes(result.prompt_token_ids[-10:]) == b"assistant\n"


def test_each_seed_and_choice_has_its_own_text_with_or_without_speculation(llm):
    def sample(**changes):
        params = replace(GREEDY, temperature=1, max_tokens=16, frequency_penalty=0.5, **changes)
        return [tuple(result.token_ids) for result in llm.generate([PROMPT], params)]

    choices = sample(seed=7, n=3)
    assert sample(seed=7, n=3, speculate=False) == choices
    assert sample(seed=7) == choices[:1]
    others = [sample(seed=seed)[0] for seed in (0, 8, -7, 2**32 + 7, 2**64 + 7, None, None)]
    assert len({*choices, *others}) == 10


def test_extreme_filters_give_the_greedy_text(llm, expected):
    extremes = [{"temperature": 1e-6, "top_k": 2**31}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1, "top_k": -1}]
    params = [replace(GREEDY, **{"temperature": 1} | extreme) for extreme in extremes]
    assert [result.token_ids for result in llm.generate([PROMPT] * 4, params)] == [expected] * 4


@pytest.mark.parametrize("speculate", [True, False])
def test_logprobs_are_the_targets_even_for_a_cached_prompt(llm, pair, expected, speculate):
    llm.generate([PROMPT], GREEDY)
    (result,) = llm.generate([PROMPT], replace(GREEDY, logprobs=3, prompt_logprobs=3, speculate=speculate))
    tokens = PROMPT + expected
    with torch.no_grad():
        rows = load_reference(pair[0])(torch.tensor([tokens])).logits[0].log_softmax(-1)
    first, *scores = result.prompt_logprobs + result.logprobs
    assert first is None and [score.token_id for score in scores] == tokens[1:]
    for score, row in zip(scores, rows):
        assert score.logprob == pytest.approx(row[score.token_id].item(), abs=1e-3)
        assert list(score.top) == row.topk(3).indices.tolist()
    assert bool(result.stats.drafted) == speculate


def test_a_second_turn_computes_under_five_percent_of_its_history(llm, pair):
    history = [{"role": "user", "content": "".join(f"{number * 7919 % 1000:03} " for number in range(1000))}]
    params = replace(GREEDY, max_tokens=12)
    (first,) = llm.chat(history, params)
    history += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And then?"}]
    before = llm.stats().target.tokens
    (second,) = llm.chat(history, params)
    assert first.stats.cached_tokens == 0 and len(first.prompt_token_ids) > 4000
    assert len(second.prompt_token_ids) - second.stats.cached_tokens < 200
    assert llm.stats().target.tokens - before < 200
    assert second.token_ids == reference(pair[0], second.prompt_token_ids, 12)

    whole = second.prompt_token_ids[:4000]  # every block of this one is cached
    (again,) = llm.generate([whole], replace(params, max_tokens=1))
    assert again.token_ids == reference(pair[0], whole, 1) and 3900 < again.stats.cached_tokens < 4000


@pytest.mark.usefixtures("interruptible")
def test_an_interrupted_call_cancels_its_requests_and_leaves_the_engine_usable(llm, expected):
    before = generated_when_idle(llm)

    def interrupt():
        wait_until(lambda: llm.stats().generated > before)
        signal.pthread_kill(main, signal.SIGINT)

    main = threading.get_ident()
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        llm.generate([PROMPT] * CROWD, ENDLESS)
    assert_cancelled(llm, before)
    assert llm.generate([PROMPT], GREEDY)[0].token_ids == expected


def test_threads_share_an_engine(llm, expected):
    with ThreadPoolExecutor(4) as pool:
        calls = pool.map(lambda count: llm.generate([PROMPT], replace(GREEDY, max_tokens=count)), range(1, 9))
        assert [results[0].token_ids for results in calls] == [expected[:count] for count in range(1, 9)]


def test_resizing_under_load_changes_the_workers_and_not_the_output(llm, expected):
    def targets():
        return [worker for worker in llm.workers() if worker.stage == "target"]

    load = llm.stream([PROMPT] * 2, ENDLESS)
    next(load)
    for count in (2, 1):
        llm.resize(target_workers=count)
        assert [(worker.device, worker.state) for worker in targets()] == [("cpu", "ready")] * count
        assert [result.token_ids for result in llm.generate([PROMPT] * 4, GREEDY)] == [expected] * 4
    load.close()
    with pytest.raises(ValueError, match="target_workers"):
        llm.resize(target_workers=0)
