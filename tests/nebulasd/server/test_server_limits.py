"""The server over a scripted engine: refusals, limits, faults, reasoning and tool calls."""

import json
import socket
import threading
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from nebulasd import AsyncLLM
from nebulasd.scheduler.messages import Update
from nebulasd.server import app, sending
from nebulasd.server.calls import encoding
from tests.nebulasd.helpers import (
    CHAT,
    HELLO,
    PATIENCE_S,
    TEXT,
    events,
    fetch,
    openai_client,
    prompt_text,
    send,
    serving,
    strict_json,
)
from tests.runtime.support import wait_until

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture
def url(llm):
    with serving(llm, max_requests=4, max_body_bytes=100_000) as url:
        yield url


@pytest.fixture
def client(url):
    with openai_client(url) as client:
        yield client


@pytest.mark.parametrize(
    "path, body, status, named",
    [
        (TEXT, b'{"prompt": ', 400, "not valid JSON"),
        (TEXT, b"\xff\xfe\xfd", 400, "not valid JSON"),
        (TEXT, b"[" * 50_000, 400, "not valid JSON"),
        (TEXT, [], 400, "the body"),
        (TEXT, {}, 400, "prompt"),
        (TEXT, {"prompt": []}, 400, "prompt"),
        (TEXT, {"prompt": ["a", 1]}, 400, "prompt"),
        (TEXT, {"prompt": [1, 9999]}, 400, "9999"),
        (TEXT, {"prompt": "\ud800"}, 400, "prompt"),
        (TEXT, {"prompt": "x" * 600, "stream": True}, 400, "512"),
        (TEXT, {"prompt": "x" * 100_000}, 413, "100000"),
        (TEXT, {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        (TEXT, {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens"),
        (TEXT, {"prompt": "a", "max_tokens": 5.5}, 400, "max_tokens"),
        (TEXT, {"prompt": "a", "stream": "yes"}, 400, "stream"),
        (TEXT, {"prompt": "a", "n": 10**9}, 400, "n must be"),
        (TEXT, {"prompt": ["a"] * 3, "n": 2}, 400, "limit is 4"),
        (TEXT, {"prompt": "a", "logit_bias": {"cat": 1}}, 400, "logit_bias"),
        (TEXT, {"prompt": "a", "best_of": 2}, 400, "best_of"),
        (TEXT, {"prompt": "a", "guided_regex": "a+"}, 400, "guided_regex"),
        (TEXT, {"prompt": "a", "model": "gpt-4"}, 404, "model 'gpt-4'"),
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, 400, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        (CHAT, {"messages": HELLO, "max_tokens": -1}, 400, "max_tokens"),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 10**9}, 400, "top_logprobs"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "yaml"}}, 400, "response_format"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools[0].function"),
        ("/completions", {}, 404, "POST /v1/completions"),
        (CHAT, None, 405, f"GET {CHAT} is no route"),
    ],
    ids=range(33),
)
def test_a_bad_request_gets_an_error_that_names_the_field(url, path, body, status, named):
    got, text = fetch(url, path, body)
    error = json.loads(text)["error"]
    assert (got, error["type"]) == (status, "invalid_request_error")
    assert named in error["message"]


def test_a_body_of_unstated_size_is_limited_too(url):
    chunked = b"186a1\r\n" + b" " * 100_001 + b"\r\n0\r\n\r\n"
    assert fetch(url, TEXT, chunked, {"Transfer-Encoding": "chunked"})[0] == 413


def test_the_scores_of_echoed_prompts_are_limited(llm):
    with serving(llm) as url:
        status, text = fetch(url, TEXT, {"prompt": ["x" * 500] * 4, "n": 128, "echo": True, "logprobs": 20})
    assert status == 400 and "5376000 scores; the limit is 4194304" in text


def test_what_load_generators_send_is_accepted(url, engine):
    engine.answer = "ok"
    body = {
        "model": "tiny",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
        ],
        "max_completion_tokens": 7,
        "repetition_penalty": 1.0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        **dict.fromkeys(["stop", "n", "seed", "logprobs", "tools", "max_tokens", "response_format"]),
    }
    *_, last, usage = events(fetch(url, CHAT, body)[1])
    assert last["choices"][0]["finish_reason"] == "stop"
    assert usage["choices"] == [] and usage["usage"]["completion_tokens"] == 3
    request = engine.next_request()
    assert (prompt_text(request), request.max_tokens, request.stop_ids) == (
        "user\na\nb\nassistant\n",
        7,
        set(),
    )


def test_whole_floats_are_integers_and_false_asks_for_no_logprobs(url, engine):
    engine.answer = ""
    assert fetch(url, TEXT, {"prompt": "a", "max_tokens": 7.0, "top_k": 4e1, "logprobs": False})[0] == 200
    request = engine.next_request()
    assert (request.max_tokens, request.sampling.top_k, request.logprobs) == (7, 40, None)


def test_only_a_text_completion_has_a_default_length(url, engine):
    engine.answer = ""
    fetch(url, TEXT, {"prompt": "a"})
    fetch(url, CHAT, {"messages": HELLO})
    text, chat = engine.next_request(), engine.next_request()
    assert (text.max_tokens, chat.max_tokens) == (16, 512 - len(chat.prompt))


def test_the_api_key_guards_all_but_health_and_version(llm):
    with serving(llm, api_key="secret") as url:
        for header in ("", "secret", "Bearer wrong", "Bearer sécret"):
            assert fetch(url, "/v1/models", headers={"Authorization": header})[0] == 401
        assert fetch(url, TEXT, {"prompt": "a"})[0] == 401
        assert fetch(url, "/v1/models", headers={"Authorization": "Bearer secret"})[0] == 200
        assert [fetch(url, path)[0] for path in ("/health", "/version", "/metrics")] == [200, 200, 401]
        assert fetch(url, "/metrics", headers={"Authorization": "Bearer secret"})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_until_a_client_disconnects(url, engine, stream):
    with closing(send(url, TEXT, {"prompt": "a", "n": 4, "stream": stream})):
        ids = [engine.next_request().id for _ in range(4)]
        status, text = fetch(url, TEXT, {"prompt": "b"})
        assert (status, json.loads(text)["error"]["type"]) == (429, "rate_limit_error")
    wait_until(lambda: engine.cancelled == ids)
    engine.answer = "ok"
    assert fetch(url, TEXT, {"prompt": "b", "n": 4})[0] == 200


def scored(id, count):
    ids = np.tile(np.arange(65, 86, dtype=np.int32), (count, 1))
    return Update(id, [65] * count, logprob_ids=ids, logprobs=np.full(ids.shape, -np.inf, np.float32))


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(url, engine):
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}
    with closing(send(url, CHAT, body)) as stalled:
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        id = engine.next_request().id
        engine.send([scored(id, 400)])
        response = stalled.getresponse()
        engine.answer = "ok"
        for _ in range(20):
            engine.send([scored(id, 1)])
            assert fetch(url, TEXT, {"prompt": "b"})[0] == 200
        engine.send([Update(id, [258], finish="stop")])
        chunks = [event["choices"][0] for event in events(response.read().decode())]
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == "A" * 420
    assert len(chunks) <= 3  # the server kept tokens, not a backlog of events
    assert chunks[0]["logprobs"]["content"][0]["logprob"] == -9999


def test_a_client_that_never_reads_or_never_sends_is_dropped(llm, engine):
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}
    data = json.dumps(body)
    with serving(llm, client_timeout_s=0.2) as url, socket.socket() as client:
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        # In one piece, so that no pause before the body can run into the timeout.
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        id = engine.next_request().id
        engine.send([scored(id, 480)])
        wait_until(lambda: engine.cancelled == [id])
        assert fetch(url, TEXT, b"{", {"Content-Length": "10"})[0] == 408


def test_a_failed_request_gets_500_or_in_a_stream_an_error_event(url, engine):
    for stream, status, read in (False, 500, json.loads), (True, 200, lambda text: events(text)[-1]):
        with closing(send(url, TEXT, {"prompt": "a", "stream": stream})) as connection:
            engine.send([Update(engine.next_request().id, [], finish="error", error="logits are NaN")])
            response = connection.getresponse()
            assert response.status == status
            assert "logits are NaN" in read(response.read().decode())["error"]["message"]


def test_a_dead_engine_fails_health_streams_and_new_requests(url, engine):
    with closing(send(url, TEXT, {"prompt": "a", "stream": True})) as connection:
        engine.send([Update(engine.next_request().id, [65])])
        response = connection.getresponse()
        engine.die()
        first, failure = events(response.read().decode())
    assert first["choices"][0]["text"] == "A" and "died" in failure["error"]["message"]
    assert fetch(url, "/health")[0] == fetch(url, TEXT, {"prompt": "a"})[0] == 503
    assert "nebulasd:engine_up 0" in fetch(url, "/metrics")[1]


@pytest.mark.parametrize(
    "thinking, answer, reasoning",
    [
        (None, "<think>\nHmm.\n</think>\n\nYes.", "Hmm."),
        (True, "Hmm.\n</think>\n\nYes.", "Hmm."),
        (False, "Yes.", ""),
    ],
)
def test_reasoning_comes_apart_from_content(url, engine, thinking, answer, reasoning):
    engine.answer = answer
    body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": thinking}}
    message = strict_json(fetch(url, CHAT, body)[1])["choices"][0]["message"]
    deltas = [event["choices"][0]["delta"] for event in events(fetch(url, CHAT, body | {"stream": True})[1])]
    for key, text in {"reasoning": reasoning, "reasoning_content": reasoning, "content": "Yes."}.items():
        assert "".join(delta.get(key, "") for delta in deltas) == message.get(key, "") == text


def test_tool_calls_make_a_round_trip_through_the_openai_client(client, engine):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Zürich")]
    engine.answer = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    whole = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS)
    with client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        functions = [call.function for call in choice.message.tool_calls]
        assert [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions] == calls
        assert '"name": "weather"' in prompt_text(engine.next_request())

    message = whole.choices[0].message
    reply = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    last = client.chat.completions.create(
        model="tiny", messages=[*HELLO, message, reply], tools=TOOLS, tool_choice="none"
    )
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == (engine.answer, "stop")
    assert prompt_text(engine.next_request()).startswith('{"city": "Oslo"}{"city": "Zürich"}user')


def test_special_marks_and_stop_strings_reach_a_chat(marked, engines):
    tokenizer, text = marked["special"], "close it with </tool_call> please"
    call = json.dumps({"name": "write_note", "arguments": {"text": text}})
    with AsyncLLM(tokenizer.name, "none") as llm, serving(llm) as url:
        answer = f"<think>a\n\nb</think>\n\nNoted.<tool_call>{call}</tool_call>\n\nMore"
        engines[0].answer = tokenizer.encode(answer, 500)
        (choice,) = strict_json(fetch(url, CHAT, {"messages": HELLO, "tools": TOOLS, "stop": "\n\n"})[1])[
            "choices"
        ]
    message = choice["message"]
    assert (message["reasoning"], message["content"]) == ("a\n\nb", "Noted.")
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"text": text}
    assert choice["finish_reason"] == "tool_calls"


DEEP_CALL = {"function": {"name": "a", "arguments": "[" * 5000 + "]" * 5000}}


@pytest.mark.parametrize(
    "path, body, param, code",
    [
        (TEXT, [], None, None),
        (TEXT, {"prompt": "a", "top_p": 2}, "top_p", None),
        (TEXT, {"prompt": "a", "stop": [""]}, "stop", None),
        (TEXT, {"prompt": "a", "logit_bias": {"9999": 1}}, "logit_bias", None),
        (TEXT, {"prompt": [[1], [9999]]}, "prompt", None),
        (TEXT, {"prompt": ["a", "x" * 600]}, "prompt", "context_length_exceeded"),
        (TEXT, {"prompt": "a", "unheard_of": 1}, "unheard_of", None),
        (TEXT, {"prompt": "a", "model": "other"}, "model", "model_not_found"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 600}]}, "messages", "context_length_exceeded"),
        (CHAT, {"messages": HELLO * 513}, "messages", None),
        (CHAT, {"messages": [{"role": "wizard"}]}, "messages[0].role", None),
        (CHAT, {"messages": HELLO, "tools": [{}]}, "tools[0].type", None),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [DEEP_CALL]}]},
            "messages[0].tool_calls[0].function.arguments",
            None,
        ),
    ],
    ids=range(13),
)
def test_an_error_has_its_field_in_param(url, path, body, param, code):
    status, text = fetch(url, path, body)
    error = json.loads(text)["error"]
    assert (status, error["param"], error["code"]) == (404 if param == "model" else 400, param, code)


def test_refusals_carry_the_headers_that_http_requires(llm):
    with serving(llm, api_key="secret") as url:
        for key, status, name, value in [
            ("", 401, "WWW-Authenticate", "Bearer"),
            ("secret", 405, "Allow", "POST"),
        ]:
            with closing(send(url, CHAT, headers={"Authorization": f"Bearer {key}"})) as connection:
                response = connection.getresponse()
                assert (response.status, response.headers[name]) == (status, value)


def test_replies_have_the_null_fields_of_openais_schema(url, engine):
    engine.answer = "ok"
    (choice,) = strict_json(fetch(url, CHAT, {"messages": HELLO, "logprobs": True})[1])["choices"]
    assert choice["message"]["refusal"] is None and choice["logprobs"]["refusal"] is None
    for path, body in (CHAT, {"messages": HELLO, "stream": True}), (TEXT, {"prompt": "a", "stream": True}):
        assert not any("usage" in event for event in events(fetch(url, path, body)[1]))
        *chunks, last = events(fetch(url, path, body | {"stream_options": {"include_usage": True}})[1])
        assert {chunk["usage"] for chunk in chunks} == {None} and last["usage"]["completion_tokens"] == 3


def test_add_special_tokens_reaches_the_tokenizer(url, llm, engine, monkeypatch):
    engine.answer = ""
    monkeypatch.setattr(llm.tokenizer, "encode", lambda text, limit, add: [256] * add + [97])
    for body, prompt in ({}, [256, 97]), ({"add_special_tokens": False}, [97]):
        fetch(url, TEXT, {"prompt": "a"} | body)
        assert engine.next_request().prompt == prompt


@pytest.mark.parametrize("ending", ["\r", "\n", "\0", "x" * 9000], ids=["CR", "LF", "NUL", "long"])
def test_a_malformed_header_does_not_put_the_key_in_the_log(llm, caplog, ending):
    caplog.set_level("DEBUG")
    with serving(llm, api_key="hunter2") as url, socket.socket() as client:
        client.settimeout(PATIENCE_S)
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        client.sendall(f"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer hunter2{ending}\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)
    assert "not valid HTTP" in caplog.text and "hunter2" not in caplog.text


def test_a_bodys_lists_are_limited_but_not_the_brackets_in_its_text(llm, engine):
    engine.answer = ""
    with serving(llm) as url:
        status, text = fetch(url, TEXT, {"prompt": "a", "metadata": [[]] * 2**18})
        assert status == 400 and "262146 lists and objects; the limit is 262144" in text
        assert fetch(url, TEXT, {"prompt": "a", "user": '"[' * 2**18})[0] == 200


def test_the_scores_of_outputs_are_limited(llm, engine):
    llm.max_model_len = 32_768
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}
    engine.answer = ""
    with serving(llm) as url:
        status, text = fetch(url, CHAT, body | {"max_tokens": 32_000})
        assert status == 400 and "86016000 scores; the limit is 16777216" in text
        assert fetch(url, CHAT, body)[0] == 400
        assert fetch(url, CHAT, body | {"max_tokens": 6000})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_scores_are_encoded_in_blocks_while_the_server_answers_others(url, engine, monkeypatch, path, stream):
    began, go_on, sizes = threading.Event(), threading.Event(), []

    def next_block(parts):
        began.set()
        go_on.wait()
        block = encoding.next_block(parts)
        sizes.append(len(block))
        return block

    monkeypatch.setattr(sending, "next_block", next_block)
    chat, text = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}, {"prompt": "a", "logprobs": 20}
    with closing(send(url, path, (chat if path == CHAT else text) | {"stream": stream})) as connection:
        engine.send([scored(engine.next_request().id, 450)._replace(finish="length")])
        try:
            assert began.wait(PATIENCE_S) and fetch(url, "/health")[0] == 200
        finally:
            go_on.set()
        reply = connection.getresponse().read().decode()
    logprobs = (events(reply)[0] if stream else strict_json(reply))["choices"][0]["logprobs"]
    assert len(logprobs["content" if path == CHAT else "top_logprobs"]) == 450
    assert len(sizes) > 1 and max(sizes) < 2 * encoding.BLOCK_BYTES


def test_a_body_is_dropped_once_it_is_parsed(llm, engine):
    message = {"role": "user", "content": "Hi", "unread": " " * 4_000_000}
    body = json.dumps({"messages": [message]}).encode()
    llm.encode_chat(HELLO)  # the template is compiled once
    with serving(llm) as url:
        tracemalloc.start()
        try:
            with closing(send(url, CHAT, body)):
                engine.next_request()
                kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert kept < 1_000_000 < len(body) < peak


def test_large_bodies_queue_within_a_budget_and_delay_no_smaller_one(llm, engine, monkeypatch):
    parsing, go_on, load = [], threading.Event(), app.load

    def slow_when_large(body):
        if len(body) > 200_000:
            parsing.append(body)
            go_on.wait()
        return load(body)

    def padded(size):
        return {"prompt": "a", "user": " " * size}

    monkeypatch.setattr(app, "load", slow_when_large)
    engine.answer = "ok"
    with serving(llm, max_body_bytes=1_000_000, max_pending_bytes=1_000_000) as url:
        with (
            closing(send(url, TEXT, padded(300_000))) as one,
            closing(send(url, TEXT, padded(300_000))) as two,
        ):
            try:
                wait_until(lambda: parsing)
                assert fetch(url, TEXT, padded(20_000))[0] == 200
                assert fetch(url, TEXT, padded(800_000))[0] == 429
                assert len(parsing) == 1
            finally:
                go_on.set()
            assert one.getresponse().status == two.getresponse().status == 200
        assert fetch(url, TEXT, padded(800_000))[0] == 200
