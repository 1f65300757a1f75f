"""The server beyond OpenAI's API, over a scripted engine: vLLM's fields, origins, the log, the trace."""

import argparse
import logging
import os
import re
import shlex
import sys
from contextlib import closing

import numpy as np
import pytest

from nebulasd.cli import main
from nebulasd.scheduler.messages import Update
from nebulasd.scheduler.records.stats import Record
from nebulasd.server import serve, tracing
from nebulasd.server.apis import tokenizing
from nebulasd.server.visits import logging_requests, request_log
from nebulasd.text.template import ChatTemplate
from tests.nebulasd.helpers import (
    CHAT,
    HELLO,
    TEXT,
    answer_to,
    events,
    fetch,
    prompt_text,
    refusal_of,
    send,
    serving,
    strict_json,
)
from tests.runtime.support import wait_until
from tests.tiny import CHAT_TEMPLATE, EOS


def test_tokenize_gives_what_generation_gets_and_detokenize_undoes_it(scripted):
    url, engine = scripted
    engine.answer = ""
    tools = [{"type": "function", "function": {"name": "weather"}}]
    chat = {"messages": HELLO, "tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    for path, body in (TEXT, {"prompt": "é <|im_end|>"}), (CHAT, chat):
        answer_to(url, path, body)
        ids = engine.next_request().prompt
        expected = {"count": len(ids), "max_model_len": 512, "tokens": ids, "token_strs": None}
        assert answer_to(url, "/tokenize", body | {"model": "tiny"}) == expected
    spelled = answer_to(url, "/tokenize", {"prompt": "é <|im_end|>", "return_token_strs": True})
    assert spelled["token_strs"] == ["Ã", "©", "Ġ", "<|im_end|>"]
    assert answer_to(url, "/detokenize", {"tokens": spelled["tokens"]}) == {"prompt": "é <|im_end|>"}
    assert [answer_to(url, "/tokenize", {"prompt": "x" * size})["count"] for size in (0, 9000)] == [0, 9000]
    assert re.fullmatch(r"\d+\.\d+.*|unknown", answer_to(url, "/version")["version"])


def test_refusals_name_their_field(scripted, monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_TOKENS", 1000)
    for path, body, field in [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "x" * 1001}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
        ("/detokenize", {"tokens": [1] * 1001}, "tokens"),
        (TEXT, {"prompt": "a", "prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (TEXT, {"prompt": "a", "prompt_logprobs": -1}, "prompt_logprobs"),
        (TEXT, {"prompt": ["x" * 500] * 4, "n": 128, "prompt_logprobs": 20}, "prompt_logprobs"),
        (TEXT, {"prompt": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (TEXT, {"prompt": "a", "truncate_prompt_tokens": -1, "max_tokens": 512}, "max_tokens"),
        (TEXT, {"prompt": "x" * 600, "truncate_prompt_tokens": 10**9}, "prompt"),
        (TEXT, {"prompt": "a", "truncation_side": "middle"}, "truncation_side"),
        (CHAT, {"messages": HELLO, "reasoning_effort": 3}, "reasoning_effort"),
    ]:
        assert refusal_of(scripted[0], path, body)[0] == field


@pytest.mark.parametrize("path, body", [(TEXT, {"prompt": "Hi"}), (CHAT, {"messages": HELLO})])
def test_token_ids_come_whole_and_in_a_stream(scripted, path, body):
    url, engine = scripted
    body = body | {"return_token_ids": True, "stop": "!"}
    with closing(send(url, path, body | {"stream": True})) as connection:
        request = engine.next_request()
        engine.send([Update(request.id, [65])])
        stream = connection.getresponse()
        engine.send([Update(request.id, [66, 33, EOS], finish="stop")])
        chunks = events(stream.read().decode())
    engine.answer = "AB!"
    for parts in chunks, [answer_to(url, path, body)]:
        choices = [part["choices"][0] for part in parts]
        first, *rest = parts if path == CHAT else choices
        assert first["prompt_token_ids"] == request.prompt and "prompt_token_ids" not in str(rest)
        assert [id for choice in choices for id in choice["token_ids"]] == [65, 66, 33]
        assert choices[-1]["stop_reason"] == "!"


def test_a_prompt_is_truncated_from_either_side(scripted):
    url, engine = scripted
    engine.answer = ""
    long = "abc" + "x" * 20_000 + "def"
    chat = {"messages": [{"role": "user", "content": long}]}
    for path, body, expected in [
        (TEXT, {"prompt": long, "truncate_prompt_tokens": 4}, "xdef"),
        (TEXT, {"prompt": long, "truncate_prompt_tokens": 4, "truncation_side": "right"}, "abcx"),
        (TEXT, {"prompt": [list(b"abc")], "truncate_prompt_tokens": 2}, "bc"),
        (TEXT, {"prompt": "abc", "truncate_prompt_tokens": 9}, "abc"),
        (TEXT, {"prompt": long, "truncate_prompt_tokens": -1, "max_tokens": 509}, "def"),
        (CHAT, chat | {"truncate_prompt_tokens": 16}, "def\nassistant\n"),
    ]:
        answer_to(url, path, body)
        assert prompt_text(engine.next_request()) == expected
    reply = answer_to(url, TEXT, {"prompt": long, "truncate_prompt_tokens": 3, "echo": True})
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("def", 3)


def test_a_chat_gets_the_bos_token_only_when_it_asks(llm, engine):
    engine.answer = ""
    llm.tokenizer.beginning = [256]
    with serving(llm) as url:
        for body, first in ({}, 257), ({"add_special_tokens": True}, 256):
            answer_to(url, CHAT, {"messages": HELLO} | body)
            assert engine.next_request().prompt[0] == first


def test_the_effort_and_the_servers_own_variables_reach_a_template_that_has_them(llm, engine, monkeypatch):
    engine.answer = ""

    def use_template(source):
        monkeypatch.setattr(llm.tokenizer._hf, "chat_template", source)
        monkeypatch.setattr(llm.tokenizer, "template", ChatTemplate("tiny", llm.tokenizer._hf))

    def ending(**body):
        answer_to(url, CHAT, {"messages": HELLO, **body})
        return prompt_text(engine.next_request()).partition("assistant\n")[2]

    with serving(llm, service={"template_kwargs": {"enable_thinking": False}}) as url:
        closed = "<think>\n\n</think>\n\n"
        assert ending() == ending(reasoning_effort="none") == closed
        assert ending(reasoning_effort="low") == "<think>\n"
        assert ending(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == closed
        use_template(CHAT_TEMPLATE + "{{ reasoning_effort }}")
        assert ending(reasoning_effort="high") == "high"
        use_template(CHAT_TEMPLATE)
        assert ending(reasoning_effort="none") == ending(reasoning_effort="low") == ""
        use_template(CHAT_TEMPLATE + "<think>{# it always reasons, up to </think> #}")
        assert refusal_of(url, CHAT, {"messages": HELLO, "reasoning_effort": "none"})[0] == "reasoning_effort"


def parsed(line):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return parser.parse_intermixed_args(line)


def test_the_flags_take_vllms_spellings():
    for origins in ['["https://A.example/", "http://b:3000"]'], ["https://a.example:443", "http://b:3000"]:
        args = parsed(["some/model", "--allowed-origins", *origins, "--api-key", "one", "two"])
        service = serve._service(args)
        assert service.origins == ("https://a.example", "http://b:3000") and service.api_keys == (
            "one",
            "two",
        )
        assert (
            serve.options_with_model(args).target == "some/model"
            and args.enable_log_requests
            and not service.trace
        )
    for flag in "--disable-log-requests", "--no-enable-log-requests", "--disable-uvicorn-access-log":
        assert not parsed([flag]).enable_log_requests


@pytest.mark.parametrize(
    "flags, named",
    [
        (["--allowed-origins", "example.com"], "'example.com'"),
        (["--allowed-origins", "https://example.com/chat"], "an origin is"),
        (["--allowed-origins", "[*]"], "not valid JSON"),
        (["--default-chat-template-kwargs", "[]"], "must be an object"),
        (["one/model", "--target", "other/model"], "two models"),
    ],
)
def test_a_bad_flag_is_reported_before_any_model_loads(engines, capsys, flags, named):
    assert main(["serve", *flags]) == 2 and not engines and named in capsys.readouterr().err


def exchange(url, method, headers, body=None):
    with closing(send(url, TEXT, body, headers, method)) as connection:
        response = connection.getresponse()
        return response.status, response.headers


@pytest.mark.parametrize("origins", [(), ("https://a.example",), ("*",)])
def test_only_allowed_origins_may_read_replies(llm, engine, origins):
    engine.answer = "ok"
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-a"}
    with serving(llm, service={"origins": origins, "api_keys": ("one", "two")}) as url:
        for origin in "https://a.example", "https://a.example.evil.test":
            allowed = "*" if "*" in origins else origin if origin in origins else None
            status, headers = exchange(url, "OPTIONS", {"Origin": origin} | asks)
            assert (status, headers["Access-Control-Allow-Origin"]) == (204 if allowed else 403, allowed)
            assert headers["Access-Control-Allow-Headers"] == (allowed and "authorization, x-a")
            for key, stream, expected in ("one", False, 200), ("two", True, 200), ("three", False, 401):
                sent = {"Origin": origin, "Authorization": f"Bearer {key}"}
                status, headers = exchange(url, "POST", sent, {"prompt": "a", "stream": stream})
                assert (status, headers["Access-Control-Allow-Origin"]) == (expected, allowed)
                assert headers["Vary"] == ("Origin" if origins else None)


def test_each_request_leaves_one_line_with_none_of_its_text(scripted, caplog):
    url, engine = scripted
    caplog.set_level("INFO", request_log.name)
    with closing(send(url, TEXT, {"prompt": "secret"})):
        engine.next_request()
    wait_until(lambda: caplog.messages)
    engine.answer = "secret"
    id = answer_to(url, TEXT, {"prompt": "secret", "n": 2})["id"]
    wait_until(lambda: len(caplog.messages) == 2)
    for path, body in (
        ("/health", None),
        (TEXT, {"prompt": "a", "temperature": "secret"}),
        ("/secret", None),
        ("/v1/models/secret", None),
    ):
        fetch(url, path, body)
    assert "secret" not in caplog.text
    left, done, *refused = [
        dict(word.split("=", 1) for word in shlex.split(line)) for line in caplog.messages
    ]
    assert (left["status"], left["finish"]) == ("499", "abort")
    expected = {"id": id, "route": TEXT, "status": "200", "prompt_tokens": "6", "output_tokens": "14"}
    assert expected.items() <= done.items() and float(done["first_token_s"]) <= float(done["total_s"])
    assert [line["status"] for line in refused] == ["400", "404", "404"]
    assert refused[0]["reason"].startswith("temperature must be")
    assert 'outputs_total{finish_reason="abort"} 1.0' in fetch(url, "/metrics")[1]


def test_a_log_that_nobody_reads_drops_lines_and_says_how_many(monkeypatch):
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "w") as writer:
        monkeypatch.setattr(sys, "stderr", writer)
        with logging_requests():
            for _ in range(1000):
                request_log.info("%s", "x" * 200)
            written = reader.read(2**20).count(b"\n")
            request_log.info("%s", "last")
        assert reader.read(2**20).decode().endswith(f"last dropped_lines={1000 - written}\n")
    assert not request_log.isEnabledFor(logging.INFO)


def test_the_trace_is_off_by_default_behind_the_key_and_bounded(llm, engine, monkeypatch):
    with serving(llm) as url:
        status, text = fetch(url, "/trace")
        assert status == 404 and "--enable-trace" in text
    monkeypatch.setattr(tracing, "MAX_SEQUENCES", 10)
    monkeypatch.setattr(tracing, "MAX_CHOICES", 2)
    batch = Record(0, 1, 0, prepared=0.0, requests=np.arange(3), compute=(1.0, 2.0))
    engine.keep_records = lambda count: None
    engine.records = lambda latest: [batch] * 100
    engine.answer = ""
    with serving(llm, api_key="secret", service={"trace": True}) as url:
        assert fetch(url, "/trace")[0] == 401
        key = {"Authorization": "Bearer secret"}
        ids = [exchange(url, "POST", key, {"prompt": "a"})[1]["X-Request-Id"] for _ in range(3)]
        trace = strict_json(fetch(url, "/trace", headers=key)[1])["traceEvents"]
    assert [event["args"]["requests"].split() for event in trace if event["name"] == "target"] == [
        ids[1:]
    ] * 3
