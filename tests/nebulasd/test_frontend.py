"""`LLM` and `AsyncLLM` over a scripted engine."""

import asyncio
import gc
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest

from nebulasd import LLM, AsyncLLM, EngineError, SamplingParams
from nebulasd.scheduler.messages import Update
from tests.nebulasd.helpers import PATIENCE_S
from tests.tiny import EOS, VOCAB


@pytest.fixture
def llm(tool_model, engines):
    with LLM(tool_model, "none") as llm:
        yield llm


@pytest.fixture
def background():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


def test_an_unknown_keyword_is_refused_before_an_engine_starts(engines):
    with pytest.raises(ValueError, match="draft_worker; did you mean draft_workers"):
        LLM(draft_worker=2)
    assert not engines


@pytest.mark.parametrize(
    "prompts, params, message",
    [
        (["ok", ""], None, r"empty \(at index 1\)"),
        ([[]], None, "empty"),
        ([[1, VOCAB]], None, f"from 0 to {VOCAB - 1}, not {VOCAB}"),
        ([[-1]], None, "not -1"),
        ([[1, 2.0]], None, "not 2.0"),
        ([[1] * 512], None, "512 tokens.*fit in 512.*the model's length"),
        ("x" * 600, None, "600 tokens.*512"),
        ("\ud800", None, "surrogate"),
        ([None], None, "not None"),
        (b"bytes", None, "prompts must be"),
        (["a", "b"], [SamplingParams()], "2 prompts but 1"),
        ("a", {"max_tokens": 1}, "SamplingParams"),
    ],
    ids=range(12),
)
def test_bad_arguments_are_refused_before_any_work(llm, engine, prompts, params, message):
    engine.answer = "fine"
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)
    assert llm.generate("next")[0].text == "fine"
    assert engine.next_request().prompt == list(b"next")


def test_prompts_come_in_any_usual_form(llm, engine):
    engine.answer = ""
    for prompts in (
        "ab",
        ["ab"],
        [97, 98],
        [(97, 98)],
        np.array([[97, 98]]),
        [[np.int32(97), 98]],
        iter(["ab"]),
    ):
        assert [result.prompt_token_ids for result in llm.generate(prompts)] == [[97, 98]]
    assert llm.generate([]) == []


def test_requests_carry_the_models_defaults_and_limits(llm, engine):
    engine.answer = ""
    given = SamplingParams(max_tokens=2**63, ignore_eos=True, stop_token_ids=[5], speculate=False)
    llm.generate(["ab", "ab"], [SamplingParams(), given])
    plain, special = engine.next_request(), engine.next_request()
    assert (plain.stop_ids, plain.max_tokens, plain.sampling.temperature) == ({256, 258}, 510, 0.6)
    assert (special.stop_ids, special.max_tokens, special.speculate) == ({5}, 510, False)


def test_results_are_in_order_and_a_failed_request_fails_alone(llm, engine, background, caplog):
    call = background(llm.generate, ["a", "b"], SamplingParams(n=2))
    ids = [engine.next_request().id for _ in range(4)]
    engine.send([Update(ids[3], [], finish="error", error="logits are NaN")])
    for place in (2, 0, 1):
        engine.send([Update(ids[place], [48 + place], finish="length")])
    results = call.result()
    assert [(r.prompt_token_ids, r.text) for r in results] == [
        ([97], "0"),
        ([97], "1"),
        ([98], "2"),
        ([98], ""),
    ]
    assert (results[3].finish_reason, results[3].error) == ("error", "logits are NaN")
    assert "index 3 failed: logits are NaN" in caplog.text


def test_a_stop_string_cancels_the_request_and_later_updates_are_dropped(llm, engine):
    engine.answer = "one. two. three."
    assert llm.generate("a", SamplingParams(stop="."))[0].text == "one"
    assert engine.cancelled == [engine.next_request().id]


@pytest.mark.parametrize("how", ["death", "close"])
def test_a_call_in_progress_raises_when_the_engine_goes(llm, engine, background, how):
    call = background(llm.generate, "a")
    engine.next_request()
    engine.die() if how == "death" else llm.close()
    with pytest.raises(EngineError, match="died" if how == "death" else "closed"):
        call.result()


def test_a_forgotten_engine_is_closed_when_collected(tool_model, engines):
    llm = LLM(tool_model, "none")
    engines[0].answer = "a"
    llm.generate("a")
    del llm
    gc.collect()
    assert engines[0].closed


def test_without_a_tokenizer_token_ids_still_work(tool_model, tmp_path, engines):
    shutil.copy(f"{tool_model}/config.json", tmp_path)
    with LLM(tmp_path, "none", load_format="dummy") as llm:
        engines[0].answer = "ab"
        (result,) = llm.generate([[1, 2]])
        assert (result.text, result.token_ids) == ("", [97, 98, 258])
        with pytest.raises(ValueError, match="needs a tokenizer"):
            llm.generate("text")
        with pytest.raises(ValueError, match="stop needs a tokenizer"):
            llm.generate([[1, 2]], SamplingParams(stop="b"))


def test_cancelling_a_task_cancels_only_its_requests_on_any_event_loop(tool_model, engines):
    async def main(llm, engine):
        tasks, ids = [], []
        for prompt in "ab":
            tasks.append(asyncio.create_task(llm.generate(prompt)))
            ids.append((await asyncio.to_thread(engine.next_request)).id)
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        assert engine.cancelled.pop() == ids[0] and not engine.cancelled
        engine.send([Update(id, [120], finish="length") for id in ids])
        assert (await tasks[1])[0].text == "x"

    with AsyncLLM(tool_model, "none") as llm:
        for _ in range(2):
            asyncio.run(main(llm, engines[0]))


def test_the_tokenizers_end_token_stops_an_output_too(tool_model, tmp_path, engines):
    folder = shutil.copytree(tool_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 256}))
    (folder / "generation_config.json").write_text('{"eos_token_id": 256}')
    with LLM(folder, "none") as llm:
        engines[0].answer = ""
        llm.generate("a")
    assert engines[0].next_request().stop_ids == {256, EOS}


def test_in_a_chat_stop_strings_apply_to_the_answer(llm, engine):
    engine.answer = "<think>a\n\nb</think>\n\nYes.\n\nNo."
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(stop="\n\n")
    streamed = "".join(chunk.text for chunk in llm.stream(llm.encode_chat(messages), params))
    assert llm.chat(messages, params)[0].text == streamed == "<think>a\n\nb</think>\n\nYes."
    assert llm.generate("raw", params)[0].text == "<think>a"


def called_with(arguments):
    call = {"type": "function", "function": {"name": "clock", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize("arguments", ["", " ", "null", None, "{}", {}])
def test_an_earlier_call_without_arguments_has_an_empty_object(llm, arguments):
    assert llm.encode_chat(called_with(arguments))[:3] == [*b"{}", 257]


@pytest.mark.parametrize("depth", [500, 5000])
def test_deep_nesting_is_refused_by_name(llm, depth):
    nest = reduce(lambda inner, _: [inner], range(depth), [])
    for name, messages, template in [
        ("arguments", called_with("[" * depth + "]" * depth), {}),
        ("messages", called_with(nest), {}),
        ("tools", called_with(""), {"tools": nest}),
        ("chat_template_kwargs", called_with(""), {"chat_template_kwargs": {"a": nest}}),
    ]:
        with pytest.raises(ValueError, match=f"{name}.* is nested too deeply"):
            llm.encode_chat(messages, **template)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_leaves_the_engine_alone(llm, engine, tool_model):
    engine.answer = "abcdef"
    begun = llm.stream("a")
    next(begun)
    with AsyncLLM(tool_model, "none") as other:
        if (child := os.fork()) == 0:
            refused = 0
            try:
                signal.alarm(PATIENCE_S)
                engine.answer = None
                for call in (
                    begun.__next__,
                    lambda: llm.generate("a"),
                    lambda: asyncio.run(other.generate("a")),
                ):
                    with pytest.raises(EngineError, match="forked child"):
                        call()
                    refused += 1
                llm.close()
            finally:
                os._exit(refused + engine.closed)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert "".join(chunk.text for chunk in begun) == "def"
