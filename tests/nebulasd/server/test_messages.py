"""Anthropic's Messages API, through its own client."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from nebulasd import AsyncLLM
from nebulasd.scheduler.messages import Update
from tests.nebulasd.helpers import CHAT, HELLO, RESPONSES, answer_to, fetch, prompt_text, serving

anthropic = pytest.importorskip("anthropic")

PATH = "/v1/messages"
ASK = dict(model="tiny", max_tokens=99, messages=HELLO)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "sky", "input_schema": CITY}]
CALL = '<tool_call>{"name": "sky", "arguments": {"city": "Oslo"}}</tool_call>'
THINKING = {"type": "enabled", "budget_tokens": 1024}


def client(url, key="none"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages


def streamed(api, **body):
    with api.stream(**body) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("send", [streamed, lambda api, **body: api.create(**body)])
def test_a_whole_tool_round_with_thinking(scripted, send):
    url, engine = scripted
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    system = [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    body = ASK | dict(tools=TOOLS, thinking=THINKING, system=system)
    engine.answer = f"Hm.</think>Wait.{CALL}{CALL}"
    first = send(client(url), **body)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("sky", {"city": "Oslo"})] * 2
    prompt = engine.next_request().prompt
    counted = client(url).count_tokens(**{key: value for key, value in body.items() if key != "max_tokens"})
    assert first.usage.input_tokens == counted.input_tokens == len(prompt)
    assert first.usage.output_tokens == len(engine.answer) + 1

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "clear"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "down", "is_error": True},
        {"type": "text", "text": "So?"},
    ]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    engine.answer = "</think>Clear."
    last = send(client(url), **body | dict(messages=history))
    assert ([block.text for block in last.content], last.stop_reason) == (["Clear."], "end_turn")
    seen = prompt_text(engine.next_request())
    assert seen.count("Oslo") == 2 and "tool\nclear\ntool\nError: down\nuser\nSo?" in seen
    assert "system\nBe brief.\n" in seen


def test_stops_prefill_and_forced_forms(scripted):
    url, engine = scripted
    engine.answer = "one END two"
    reply = client(url).create(**ASK, stop_sequences=["END"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one ", "stop_sequence", "END")
    assert prompt_text(engine.next_request()).endswith("</think>\n\n")  # it thinks only when asked to
    client(url).create(**ASK | dict(messages=[*HELLO, {"role": "assistant", "content": "Well,"}]))
    assert prompt_text(engine.next_request()).endswith("assistant\nWell,")
    client(url).create(**ASK, output_config={"format": {"type": "json_schema", "schema": CITY}})
    client(url).create(**ASK, tools=TOOLS, tool_choice={"type": "tool", "name": "sky"})
    assert "city" in engine.next_request().grammar and "sky" in engine.next_request().grammar


def test_a_limit_and_a_failure_in_a_stream(scripted):
    url, engine = scripted

    def finish(**ending):
        with ThreadPoolExecutor(1) as thread:
            opening = thread.submit(client(url).stream(**ASK).__enter__)
            engine.send([Update(id := engine.next_request().id, [65], cached_tokens=16)])
            stream = opening.result()
        engine.send([Update(id, [], **ending)])
        return stream.get_final_message()

    reply = finish(finish="length")
    assert (reply.stop_reason, reply.usage.cache_read_input_tokens) == ("max_tokens", 16)
    with pytest.raises(anthropic.APIStatusError, match="it broke") as failure:
        finish(finish="error", error="it broke")
    assert (failure.value.status_code, failure.value.body["error"]["type"]) == (200, "api_error")


@pytest.mark.parametrize(
    "changes, status, phrase",
    [
        (dict(max_tokens=None), 400, "max_tokens"),
        (dict(messages=[]), 400, "messages is empty"),
        (
            dict(messages=[{"role": "user", "content": [{"type": "image"}]}]),
            400,
            "content[0].type is 'image'",
        ),
        (dict(messages=[{"role": "user", "content": [{"type": []}]}]), 400, "content[0].type"),
        (dict(messages=[{"role": "user", "content": "a" * 600}]), 400, "prompt is too long"),
        (dict(tools=[{"name": "sky"}]), 400, "tools[0].input_schema"),
        (dict(tools=TOOLS, tool_choice={"type": "tool", "name": "sea"}), 400, "tool_choice.name"),
        (dict(thinking={"type": "on"}), 400, "thinking.type"),
        (dict(mcp_servers=[{}]), 400, "mcp_servers"),
        (dict(n=2), 400, "n is supported only as 1"),
        (dict(model="other"), 404, "'other' is not served"),
    ],
)
def test_errors_have_anthropics_shape(scripted, changes, status, phrase):
    code, text = fetch(scripted[0], PATH, ASK | changes)
    kind = {400: "invalid_request_error", 404: "not_found_error"}[status]
    body = json.loads(text)
    assert (code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert phrase in body["error"]["message"]


def test_a_key_is_one_tenant_in_either_header_and_limits_hold(tool_model, engines):
    service = dict(api_keys=("a", "b"))
    with AsyncLLM(tool_model, "none") as llm, serving(llm, service=service, max_body_bytes=999) as url:
        engines[0].answer = "Hi"
        for key in "ab":
            client(url, key).create(**ASK)
        for path in PATH, CHAT:
            assert fetch(url, path, ASK, {"Authorization": "Bearer a"})[0] == 200
        first, other, *same = (engines[0].next_request().tenant for _ in range(4))
        assert same == [first] * 2 and other != first
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
            client(url, "c").count_tokens(model="tiny", messages=HELLO)
        with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
            client(url, "a").create(**ASK, system="a" * 999)


def test_every_api_names_a_verifier(tool_model, engines):
    name = "examples.verifier:Lenient"
    with AsyncLLM(tool_model, "none", verifier=name) as llm, serving(llm) as url:
        engines[0].answer = "Hi"
        choice = answer_to(url, CHAT, ASK | dict(explain=True))["choices"][0]
        replies = choice, answer_to(url, PATH, ASK), answer_to(url, RESPONSES, dict(input="Hi"))
        assert [reply["verifier"] for reply in replies] == [name] * 3
        assert choice["rounds"][0]["token_ids"] == [*b"Hi"]
