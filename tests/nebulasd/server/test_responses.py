"""`/v1/responses` over a scripted engine. Every reply and event has to fit the `openai` package's types."""

import asyncio
import json
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pytest

from nebulasd import AsyncLLM
from nebulasd.scheduler.messages import Update
from nebulasd.server.apis.responses_protocol import read_response
from tests.nebulasd.helpers import (
    CHAT,
    RESPONSES,
    answer_to,
    fetch,
    openai_client,
    prompt_text,
    read_until,
    refusal_of,
    send,
    serve_command,
    serving,
    strict_json,
)

types = pytest.importorskip("openai.types.responses")
EVENT = pytest.importorskip("pydantic").TypeAdapter(types.ResponseStreamEvent)

WEATHER = {"name": "weather", "description": "Tells it", "parameters": {"type": "object"}}
ASK = {"input": "Hi", "tools": [{"type": "function", **WEATHER}]}
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
EVERYTHING = f"<think>\nHmm.\n</think>\n\nLooking.\n{OSLO}\n{OSLO.replace('Oslo', 'Zürich')}"


def typed_events(text):
    *blocks, rest = text.split("\n\n")
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(EVENT.validate_python(strict_json(data.removeprefix("data: ")), strict=True))
        assert name == f"event: {events[-1].type}"
    assert not rest and [event.sequence_number for event in events] == list(range(len(events)))
    return events


def said(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_reasoning_text_and_calls_become_items(scripted):
    url, engine = scripted
    engine.answer = EVERYTHING
    body = ASK | {"instructions": "Be brief.", "metadata": {"a": "b"}, "store": False, "temperature": 0.5}
    response = types.Response.model_validate(answer_to(url, RESPONSES, body), strict=True)
    assert said(response) == [
        ("reasoning", "Hmm."),
        ("message", "Looking."),
        ("function_call", '{"city": "Oslo"}'),
        ("function_call", '{"city": "Zürich"}'),
    ]
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert len({item.call_id for item in response.output[2:]}) == 2
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0.5)
    usage = response.usage
    assert usage.input_tokens == len(engine.next_request().prompt)
    assert usage.output_tokens == len(EVERYTHING.encode()) + 1
    assert usage.output_tokens_details.reasoning_tokens == len("<think>\nHmm.\n</think>")


def test_reasoning_tokens_are_counted_where_the_marks_are_tokens(marked, engines):
    with AsyncLLM(marked["added"].name, "none") as llm, serving(llm) as url:
        engines[0].answer = llm.tokenizer.encode("<think>abc</think>Yes", 100)
        usage = answer_to(url, RESPONSES, {"input": "Hi"})["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": 5}


def test_a_stream_builds_the_same_items_event_by_event(scripted):
    url, engine = scripted
    with closing(send(url, RESPONSES, ASK | {"stream": True})) as connection:
        id = engine.next_request().id
        cut = EVERYTHING.index("lo")
        engine.send([Update(id, list(EVERYTHING[:cut].encode()))])
        stream, text = connection.getresponse(), ""
        while "Os" not in text:  # the first half of the arguments comes before the second is made
            text += stream.readline().decode()
        engine.send([Update(id, [*EVERYTHING[cut:].encode(), 258], finish="stop")])
        events = typed_events(text + stream.read().decode())

    def text_item(kind):
        part = ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *part, "output_item.done"]

    call = [
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
    ]
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]
    items = [*text_item("reasoning_text"), *text_item("output_text"), *call, *call]
    assert kinds == ["created", "in_progress", *items, "completed"]
    first, final = events[0].response, events[-1].response
    assert (first.status, first.output, first.usage, first.id) == ("in_progress", [], None, final.id)
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, (item, (_, text)) in enumerate(zip(final.output, said(final))):
        item_events = [event for event in events if getattr(event, "item_id", None) == item.id]
        assert {event.output_index for event in item_events} == {index}
        assert "".join(getattr(event, "delta", "") for event in item_events) == text
    engine.answer = EVERYTHING
    with openai_client(url) as client:
        assert said(client.responses.create(model="tiny", **ASK)) == said(final)
        with client.responses.stream(model="tiny", **ASK) as stream:
            assert said(stream.get_final_response()) == said(final)


def test_a_second_turn_gets_the_prompt_that_a_chat_gets(scripted):
    url, engine = scripted
    engine.answer = EVERYTHING
    output = answer_to(url, RESPONSES, ASK)["output"]
    message = answer_to(
        url,
        CHAT,
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [{"type": "function", "function": WEATHER}],
        },
    )["choices"][0]["message"]
    assert engine.next_request().prompt == engine.next_request().prompt

    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"} for call in output[2:]
    ]
    body = {"instructions": "Be brief.", "input": [question, *output, *results]}
    answer_to(url, RESPONSES, body)
    replies = [{"role": "tool", "tool_call_id": "any", "content": "rain"}] * 2
    before = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    answer_to(url, CHAT, {"messages": [*before, message, *replies]})
    assert engine.next_request().prompt == engine.next_request().prompt
    assert read_response(body).chat.messages[2]["reasoning"] == "Hmm."


@pytest.mark.parametrize(
    "finish, status, detail",
    [
        ("length", "incomplete", "max_output_tokens"),
        ("error", "failed", "the request failed: logits are NaN"),
    ],
)
def test_a_stream_that_is_cut_or_fails_says_so(scripted, finish, status, detail):
    url, engine = scripted
    with closing(send(url, RESPONSES, {"input": "Hi", "stream": True, "max_output_tokens": 2})) as connection:
        request = engine.next_request()
        engine.send([Update(request.id, [65])])
        stream = connection.getresponse()
        begun = read_until(stream, '"delta"')
        engine.send([Update(request.id, [], finish=finish, error="logits are NaN")])
        last = typed_events(begun + stream.read().decode())[-1]
    response = last.response
    assert (request.max_tokens, last.type, response.status) == (2, f"response.{status}", status)
    assert (response.output_text, response.output[0].status) == ("A", "incomplete")
    assert (response.error.message if response.error else response.incomplete_details.reason) == detail


def test_an_empty_answer_is_still_a_message(scripted):
    url, engine = scripted
    engine.answer = ""
    events = typed_events(fetch(url, RESPONSES, {"input": "Hi", "stream": True})[1])
    assert said(events[-1].response) == [("message", "")]


def test_the_effort_reaches_the_template(scripted):
    url, engine = scripted
    engine.answer = ""
    answer_to(url, RESPONSES, {"input": "Hi", "reasoning": {"effort": "none", "summary": "auto"}})
    assert prompt_text(engine.next_request()).endswith("</think>\n\n")


def test_a_refusal_names_the_field_that_was_sent(scripted):
    image = {"role": "user", "content": [{"type": "input_image"}]}
    cases = [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "keeps nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "keeps nothing"),
        ({"background": True}, "background", "keeps nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "keeps nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "keeps nothing"),
        ({"input": None}, "input", "must be"),
        ({"input": "x" * 600}, "input", "512"),
        ({"input": [{"role": "user", "content": ""}] * 513}, "input", "input has 513 entries"),
        ({"input": [image]}, "input[0].content[0].type", "only text"),
        ({"input": [{"type": "mesage"}]}, "input[0].type", "custom_tool_call"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": ""}]}, "input[0].call_id", "string"),
        ({"tools": [{"type": "functon"}]}, "tools[0].type", "functon"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].name", "string"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "tool_choice.name", "not among"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "object"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort", "'high'"),
        ({"max_output_tokens": -1}, "max_output_tokens", "at least 0"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"temprature": 0}, "temprature", "not a supported"),
        ({"metadata": {"a": "b" * 2**20}}, "metadata", "1048576"),
        ({"n": 2}, "n", "one output"),
        ({"messages": [{}]}, "messages", "not a supported"),
    ]
    for body, field, cause in cases:
        param, message = refusal_of(scripted[0], RESPONSES, ASK | body)
        assert param == field and cause in message


TEMPLATE = str(Path(__file__).parents[3] / "examples" / "smollm2_tools.jinja")


def steps_of(result):
    items = result.to_input_list()
    return [
        (item["name"], json.loads(item["arguments"])) for item in items if item.get("type") == "function_call"
    ]


STEPS = [("find_city", {"person": "Maria"}), ("get_weather", {"city": "Lisbon"})]


@pytest.fixture
def example():
    pytest.importorskip("llguidance")
    pytest.importorskip("agents")
    return pytest.importorskip("examples.agent")


def test_the_agents_sdk_runs_the_example(tool_model, engines, example):
    def answer(request):
        returned = prompt_text(request).split("The function returned: ")[1:]
        if len(returned) == 2:
            return returned[1].partition("\n")[0]
        name, arguments = STEPS[len(returned)]
        return f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}])}</tool_call>"

    with AsyncLLM(tool_model, "none", chat_template=TEMPLATE) as llm, serving(llm) as url:
        llm.max_model_len = 4096
        engines[0].answer = answer
        result = asyncio.run(example.ask(f"{url}/v1"))
    assert steps_of(result) == STEPS and result.final_output == "sunny, 24 degrees"


@pytest.mark.slow
@pytest.mark.download
def test_the_agents_sdk_runs_the_example_on_a_real_model(example):
    models = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "--draft", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    with serve_command(*models, "--chat-template", TEMPLATE, "--max-model-len", "1024") as (url, _):
        result = asyncio.run(example.ask(f"{url}/v1"))
    assert steps_of(result) == STEPS and "24" in result.final_output
