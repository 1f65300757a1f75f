"""The grammars that the server makes of formats and tools, and what it says of those that it cannot make."""

import json
import threading
from contextlib import closing

import pytest

from nebulasd import AsyncLLM
from nebulasd.scheduler.messages import Update
from tests.nebulasd.helpers import (
    CHAT,
    HELLO,
    PATIENCE_S,
    RESPONSES,
    TEXT,
    answer_to,
    events,
    fetch,
    read_until,
    refusal_of,
    send,
    serving,
)

pytest.importorskip("llguidance")

CITY = {"properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": False}
NUMBER = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}


def tool(name, parameters=None, strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def block(*calls):
    return f"<tool_call>\n{calls[0] if len(calls) == 1 else '[' + ', '.join(calls) + ']'}\n</tool_call>"


TOOLS = [tool("sky", CITY, strict=True), tool("sun", CITY), tool("now", strict=True)]
SKY, WRONG, LOOSE, NOW = call("sky", city="Oslo"), call("sky", town=1), call("sun", town=1), call("now")
NAMED = {"type": "function", "function": {"name": "sky"}}
ONLY_SKY = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
CASES = [  # what is asked, and the replies that it allows and forbids
    (
        {},
        [
            "",
            "a <b>\n",
            f"So {block(SKY)}\n{block(LOOSE)} then",
            block(SKY, NOW),
            block(),
            f"<think>a</think>{block(SKY)}",
        ],
        [
            block(WRONG),
            f"So {block(SKY)} and {block(WRONG)}",
            block(call("moon")),
            block(call("now", a=1)),
            "a<tool_call>",
        ],
    ),
    ({"parallel_tool_calls": False}, ["a", f"So {block(SKY)}"], [block(SKY) * 2, block(SKY, SKY)]),
    (
        {"tool_choice": "required"},
        [block(SKY), f"{block(SKY)}\n{block(NOW)}", f"<think>a</think>\n\n{block(NOW)}"],
        ["", "a", block(), block(LOOSE), f"{block(SKY)} then"],
    ),
    ({"tool_choice": NAMED}, [block(SKY)], ["a", block(NOW), block(SKY) * 2]),
    ({"tool_choice": ONLY_SKY}, ["a", block(SKY)], [block(NOW)]),
    ({"response_format": NUMBER}, ["12", block(SKY), "<think>a</think>12"], ["a", "", block(WRONG), block()]),
    ({"response_format": NUMBER, "tools": TOOLS[1:2]}, ["12", block(LOOSE)], ["a"]),
    ({"response_format": NUMBER, "tool_choice": "none"}, ["12"], [block(SKY)]),
    ({"response_format": {"type": "json_object"}, "tools": None}, ['{"a": [1]}'], ["[1]"]),
    (
        {"response_format": {"type": "json_object", "schema": CITY}, "tools": None},
        ['{"city": "a"}'],
        ["{}", "1"],
    ),
    ({"response_format": {"type": "json_schema", "schema": CITY}, "tools": None}, ['{"city": "a"}'], ["{}"]),
    (  # a schema that cannot be compiled is not enforced, unless the tool is strict
        {"tools": [tool("sun", {"properties": {"a": {"not": {}}}})], "tool_choice": "required"},
        [block(LOOSE)],
        ["a"],
    ),
]


@pytest.mark.parametrize("marks", ["letters", "added", "special"])
def test_the_grammar_allows_what_was_asked_and_no_more(tool_model, marked, engines, marks):
    from nebulasd.model.step.grammar import compiled

    def allows(text):
        matcher, ids = compiled(grammar).deep_copy(), llm.tokenizer.encode(text, 1000)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    with (
        AsyncLLM(tool_model if marks == "letters" else marked[marks].name, "none") as llm,
        serving(llm) as url,
    ):
        llm.max_model_len = 4096
        engines[0].answer = ""
        for asked, good, bad in CASES:
            answer_to(url, CHAT, {"messages": HELLO, "tools": TOOLS} | asked)
            grammar = engines[0].next_request().grammar
            assert [text for text in good + bad if allows(text)] == good, asked
        answer_to(url, CHAT, {"messages": HELLO, "tools": TOOLS[1:2]})
        assert not engines[0].next_request().grammar


def test_a_bad_schema_is_refused_under_the_name_that_it_was_sent_by(tool_model, engines):
    bad = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
    huge = {"description": "x" * 2**18}

    def as_format(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}

    schema_field, flat = (
        "response_format.json_schema.schema",
        {"type": "function", "name": "a", "strict": True},
    )
    cases = [
        (CHAT, as_format(bad), schema_field, "other.json"),
        (CHAT, as_format(bad) | {"tools": TOOLS}, schema_field, "other.json"),
        (TEXT, as_format(huge), schema_field, "262144"),
        (CHAT, as_format(None), schema_field, "object"),
        (CHAT, {"structured_outputs": {"json": bad}}, "structured_outputs", "other.json"),
        (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs", ""),
        (CHAT, {"structured_outputs": {"regex": "a"}, "tools": TOOLS}, "structured_outputs", "only be json"),
        (
            CHAT,
            {"structured_outputs": {"regex": "a"}, "response_format": NUMBER},
            "structured_outputs",
            "together",
        ),
        (
            CHAT,
            {"tools": [*TOOLS, tool("a", bad, True), TOOLS[0]]},
            "tools[3].function.parameters",
            "other.json",
        ),
        (
            CHAT,
            {"tools": [tool("a", {"type": "array"}, True)]},
            "tools[0].function.parameters.type",
            "object",
        ),
        (CHAT, {"tools": TOOLS[1:], "tool_choice": NAMED}, "tool_choice.function.name", "not among"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": bad}}},
            "text.format.schema",
            "other.json",
        ),
        (RESPONSES, {"tools": [flat | {"parameters": bad}]}, "tools[0].parameters", "other.json"),
    ]
    inputs = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "a"}, RESPONSES: {"input": "a"}}
    with AsyncLLM(tool_model, "none") as llm, serving(llm) as url:
        llm.max_model_len = 4096
        for path, body, field, cause in cases:
            param, message = refusal_of(url, path, inputs[path] | body)
            assert param == field and message.startswith(field) and cause in message, message
            assert "structured_outputs" not in message or field == "structured_outputs"


@pytest.mark.parametrize("padding", [0, 200_000])
def test_a_schema_that_is_being_compiled_delays_nobody(tool_model, engines, monkeypatch, padding):
    compiling, go_on = threading.Event(), threading.Event()

    def grammar(params, chat):
        if params.structured_outputs and params.structured_outputs.regex == "slow":
            compiling.set()
            go_on.wait()
        return ""

    def body(regex, padding):
        return {"prompt": "a", "user": " " * padding, "structured_outputs": {"regex": regex}}

    with AsyncLLM(tool_model, "none") as llm, serving(llm) as url:
        monkeypatch.setattr(llm, "_grammar", grammar)
        engines[0].answer = "ok"
        with closing(send(url, TEXT, body("slow", padding))) as slow:
            try:
                assert compiling.wait(PATIENCE_S)
                for other in body(None, 0), body(None, 20_000), body(None, 200_000), body("quick", 0):
                    assert fetch(url, TEXT, other)[0] == 200
            finally:
                go_on.set()
            assert slow.getresponse().status == 200


def test_arguments_are_streamed_as_they_are_made(scripted):
    url, engine = scripted
    text = block(SKY, call("sun", city="Bern"))
    with closing(send(url, CHAT, {"messages": HELLO, "tools": TOOLS[1:2], "stream": True})) as connection:
        id, cut = engine.next_request().id, text.index("lo")
        engine.send([Update(id, list(text[:cut].encode()))])
        stream = connection.getresponse()
        begun = read_until(stream, "tool_calls")
        engine.send([Update(id, [*text[cut:].encode(), 258], finish="stop")])
        first, second = [
            event["choices"][0]["delta"]["tool_calls"] for event in events(begun + stream.read().decode())
        ]
    assert [(each["index"], each["function"]) for each in first + second] == [
        (0, {"name": "sky", "arguments": '{"city": "Os'}),
        (0, {"arguments": 'lo"}'}),
        (1, {"name": "sun", "arguments": '{"city": "Bern"}'}),
    ]
