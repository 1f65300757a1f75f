"""Each family's way to set reasoning apart, and the budget for it."""

import pytest
import torch

from nebulasd import AsyncLLM, SamplingParams
from nebulasd.model.step.grammar import Matcher
from tests.nebulasd.helpers import CHAT, HELLO, answer_to, events, fetch, prompt_text, serving
from tests.runtime.support import engine as real_engine
from tests.tiny import CHAT_TEMPLATE, load_reference, reference

MESSAGES = "/v1/messages"
FAMILIES = {  # what the template asks for, and what the model writes
    "think": ("<think></think>", "<think>\nWhy\n</think>\n\nSo"),
    "magistral": ("[THINK][/THINK]", "[THINK]Why[/THINK]So"),
    "granite 3.2": (
        "Here is my thought process:",
        "Here's my thought process:\nWhy\n\nHere is my response:\nSo",
    ),
    "granite 3.3": ("<think></think><response></response>", "<think>Why</think><response>So</response>"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_marks_reach_neither_the_reasoning_nor_the_answer(family, tool_model, engines):
    asked, written = FAMILIES[family]
    template = "{% if thinking %}Use " + asked + "{% endif %}" + CHAT_TEMPLATE
    with AsyncLLM(tool_model, "none", chat_template=template) as llm, serving(llm) as url:
        engines[0].answer = written
        thinking = {"type": "enabled", "budget_tokens": 200}
        reply = answer_to(url, MESSAGES, dict(messages=HELLO, max_tokens=300, thinking=thinking))
        assert [block[block["type"]] for block in reply["content"]] == ["Why", "So"]
        assert prompt_text(engines[0].next_request()).startswith("Use ")
        stream = events(fetch(url, CHAT, dict(messages=HELLO, stream=True))[1])
        deltas = [event["choices"][0]["delta"] for event in stream]
        joined = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")]
        assert joined == ["Why", "So"]


def test_budget_tokens_ends_the_reasoning(scripted):
    url, engine = scripted
    engine.answer = lambda request: "So" if "</think>" in prompt_text(request) else "0123456789" * 3
    thinking = {"type": "enabled", "budget_tokens": 7}
    reply = answer_to(url, MESSAGES, dict(messages=HELLO, max_tokens=100, thinking=thinking))
    assert [block[block["type"]] for block in reply["content"]] == ["0123456", "So"]
    assert engine.cancelled == [engine.next_request().id] and reply["stop_reason"] == "end_turn"


def test_after_the_budget_the_target_goes_on_from_the_closing_mark(tool_model, pairs):
    with real_engine((tool_model, pairs["qwen3"][1])) as llm:
        prompt = llm.encode_chat(HELLO, chat_template_kwargs={"enable_thinking": True})
        params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, thinking_token_budget=5)
        [result] = llm.generate([prompt], params)
    ids = result.token_ids
    end = bytes(id % 256 for id in ids).index(b"</think>") + len("</think>")
    assert len(ids) == 30 and ids[:5] == reference(tool_model, prompt, 5) and end <= 5 + len("\n</think>")
    assert ids[-10:] == reference(tool_model, [*prompt, *ids[:-10]], 10)


def test_penalties_count_the_reasoning_before_the_budget(tool_model, pairs):
    bias = {65: 100, 66: 90}
    params = SamplingParams(
        temperature=0, max_tokens=30, logit_bias=bias, frequency_penalty=2, thinking_token_budget=8
    )
    with real_engine((tool_model, pairs["qwen3"][1]), executor="inline") as llm:
        prompt = llm.encode_chat(HELLO, chat_template_kwargs={"enable_thinking": True})
        ids = llm.generate([prompt], params)[0].token_ids
    logits = load_reference(tool_model)(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 :]
    for at in range(20, 30):
        assert ids[at] == max(bias, key=lambda id: logits[at, id] + bias[id] - 2 * ids[:at].count(id))


def test_the_answer_after_a_budget_needs_only_the_rest_of_min_tokens(scripted):
    pytest.importorskip("llguidance")
    url, engine = scripted
    engine.answer = lambda request: "So" if "</think>" in prompt_text(request) else "0123456789" * 3
    body = dict(messages=HELLO, chat_template_kwargs={"enable_thinking": True}, thinking_token_budget=7)
    body |= dict(structured_outputs={"regex": "So.*"}, stop_token_ids=[65], min_tokens=40, max_tokens=99)
    answer_to(url, CHAT, body)
    first, second = engine.next_request(), engine.next_request()
    used = len(second.prompt) - len(first.prompt)
    assert [Matcher(each.grammar).min_tokens for each in (first, second)] == [40, 40 - used]


@pytest.mark.parametrize("closing", ["Here is my response:", "Here's my response:"])
def test_every_spelling_of_the_closing_mark_ends_the_reasoning(closing, tool_model, engines):
    pytest.importorskip("llguidance")
    template = "{# Here is my thought process: Here is my response: #}" + CHAT_TEMPLATE
    reasoning = f"Here's my thought process:Why {closing}"
    with AsyncLLM(tool_model, "none", chat_template=template) as llm, serving(llm) as url:
        engines[0].answer = reasoning + "yes"
        answer_to(url, CHAT, dict(messages=HELLO, structured_outputs={"choice": ["yes"]}))
        usage = answer_to(url, "/v1/responses", dict(input="Hi"))["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(reasoning)
    grammar = engines[0].next_request().grammar
    for answer in "yes", "no":
        matcher = Matcher(grammar)
        matcher.extend([*(reasoning + answer).encode()])
        assert matcher.ready == (answer == "yes")


def test_a_forced_call_that_is_cut_leaves_nothing_in_the_content(scripted, monkeypatch):
    pytest.importorskip("llguidance")
    url, engine = scripted
    written = '<tool_call>\n{"name": "sky", "arguments": {}}\n</tool_call>'
    send = engine.send

    def cut_short(updates):
        send([each._replace(tokens=[], finish="length") if each.finish else each for each in updates])

    monkeypatch.setattr(engine, "send", cut_short)
    tools = [{"type": "function", "function": {"name": "sky"}}]
    for length in range(1, len(written)):
        engine.answer = written[:length]
        [choice] = answer_to(url, CHAT, dict(messages=HELLO, tools=tools, tool_choice="required"))["choices"]
        assert not choice["message"]["content"], written[:length]
