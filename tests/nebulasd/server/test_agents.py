"""Requests of the shapes that coding agents, routers and SDKs send, to a template that knows no tools."""

import json
from contextlib import closing

import pytest

from nebulasd import AsyncLLM
from nebulasd.scheduler.messages import Update
from tests.nebulasd.helpers import (
    CHAT,
    HELLO,
    RESPONSES,
    answer_to,
    fetch,
    prompt_text,
    read_until,
    send,
    serving,
)
from tests.nebulasd.text.test_folding import TEMPLATES

MESSAGES = "/v1/messages"
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
ASKS = {
    CHAT: dict(messages=HELLO, max_tokens=50),
    RESPONSES: dict(input="Hi", max_output_tokens=50),
    MESSAGES: dict(messages=HELLO, max_tokens=50),
}


@pytest.fixture
def llm(tool_model, engines):
    with AsyncLLM(tool_model, "none", chat_template=TEMPLATES["strict alternation"]) as llm:
        llm.max_model_len = 8192
        yield llm


@pytest.fixture
def url(llm):
    with serving(llm, keep_alive_s=0.01) as url:
        yield url


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def text(phrase, kind="text"):
    return {"type": kind, "text": phrase}


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_as_codex_makes_it(url, engine, stream):
    def output_of(items):
        body = dict(instructions="Be exact.", input=items, tools=tools, stream=stream) | extras
        status, reply = fetch(url, RESPONSES, body)
        assert status == 200, reply
        if stream:
            return json.loads(reply.rpartition("data: ")[2])["response"]["output"]
        return json.loads(reply)["output"]

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "tools": [dict(type="function", name="open", parameters=PATH)],
        },
        {"type": "custom", "name": "patch", "description": "Edits files", "format": grammar},
        {"type": "web_search", "external_web_access": False},
    ]
    extras = dict(store=False, include=["reasoning.encrypted_content"], prompt_cache_key="a", newer_field=1)
    extras |= dict(reasoning={"effort": "medium", "summary": "auto"}, text={"verbosity": "low"})
    turns = ("developer", "You may write in /src."), ("user", "The folder is /src."), ("user", "Fix it.")
    items = [dict(type="message", role=role, content=[text(phrase, "input_text")]) for role, phrase in turns]

    engine.answer = call("files__open", path="a.py") + call("patch", input='-a\n+"b"')
    opened, patched = output_of(items)
    assert [opened[key] for key in ("type", "namespace", "name")] == ["function_call", "files", "open"]
    assert [patched[key] for key in ("type", "name", "input")] == ["custom_tool_call", "patch", '-a\n+"b"']
    first = prompt_text(engine.next_request())
    assert (
        all(phrase in first for _, phrase in turns) and "start: /.+/" in first and "web_search" not in first
    )

    picture = [text("It holds a.", "input_text"), {"type": "input_image", "image_url": "data:,"}]
    results = [
        dict(type="function_call_output", call_id=opened["call_id"], output=picture),
        dict(type="custom_tool_call_output", call_id=patched["call_id"], output="Patched."),
    ]
    engine.answer = "Done."
    assert output_of([*items, opened, patched, *results])[0]["content"][0]["text"] == "Done."
    second = prompt_text(engine.next_request())
    assert second.startswith(first) and call("files__open", path="a.py") in second
    assert all(phrase in second for phrase in ("It holds a.", "[image not shown", "Patched."))


def test_a_round_as_claude_code_makes_it(url, engine):
    def ask(messages, billing):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={billing};"), text("Be exact.")]
        tools = [dict(name="Read", input_schema=PATH), dict(type="web_search_20250305", name="web_search")]
        extras = dict(thinking={"type": "adaptive"}, context_management={"edits": []}, output_config={})
        body = dict(system=system, messages=messages, tools=tools, max_tokens=500) | extras
        return answer_to(url, f"{MESSAGES}?beta=true", body), prompt_text(engine.next_request())

    notes = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "My notes."}}
    messages = [
        {"role": "user", "content": [notes]},
        {"role": "user", "content": "Look at a.png."},
        {"role": "system", "content": "The folder is /src."},
    ]
    engine.answer = call("Read", path="a.png")
    reply, first = ask(messages, "1a")
    [used] = reply["content"]
    assert (reply["stop_reason"], used["name"], used["input"]) == ("tool_use", "Read", {"path": "a.png"})
    assert all(phrase in first for phrase in ("Be exact.", "My notes.", "Look at", "/src"))

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    blocks = [image, {"type": "tool_reference", "tool_name": "Edit"}]
    result = {"type": "tool_result", "tool_use_id": used["id"], "content": blocks}
    messages += [
        {"role": "assistant", "content": "I will look."},
        {"role": "assistant", "content": [used]},
        {"role": "user", "content": [result, text("Go on.")]},
    ]
    engine.answer = "Done."
    reply, second = ask(messages, "2b")
    assert reply["content"] == [text("Done.")] and second.startswith(first)
    assert all(phrase in second for phrase in ("I will look.", "[image not shown", "Edit", "Go on."))


def test_a_billing_line_costs_no_prefix_however_a_router_passes_it_on(url, engine):
    engine.answer, line = "", "x-anthropic-billing-header: cc_version=2.1; cch=9f;"
    for system in "Be exact.", f"{line}\nBe exact.", [text(line), text("Be exact.")]:
        answer_to(url, MESSAGES, ASKS[MESSAGES] | dict(system=system))
        answer_to(url, CHAT, dict(messages=[{"role": "system", "content": system}, *HELLO]))
    answer_to(url, RESPONSES, dict(instructions=f"{line} Be exact.", input="Hi"))
    assert len({tuple(engine.next_request().prompt) for _ in range(7)}) == 1


@pytest.mark.parametrize("route", ASKS)
def test_a_stream_sends_keep_alives_before_its_first_token(url, engine, route):
    with closing(send(url, route, ASKS[route] | dict(stream=True))) as connection:
        stream = connection.getresponse()
        for _ in range(3):
            read_until(
                stream, {CHAT: ": keep-alive", RESPONSES: "response.in_progress", MESSAGES: "ping"}[route]
            )
        engine.send([Update(engine.next_request().id, [*b"Late", 258], finish="stop")])
        assert "Late" in stream.read().decode()


@pytest.mark.parametrize("route", ASKS)
def test_no_tokens_may_be_asked_for(url, engine, route):
    engine.answer = "a"
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    usage = answer_to(url, route, ASKS[route] | {limit: 0})["usage"]
    assert usage["completion_tokens" if route == CHAT else "output_tokens"] == 0


def test_anthropics_client_lists_the_models(url):
    with pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="none") as client:
        [model] = client.models.list()
    assert (model.id, model.type, model.display_name) == ("tiny", "model", "tiny") and model.created_at.year
