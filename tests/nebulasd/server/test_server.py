"""A real `nebulasd serve` on tiny models, driven as clients drive it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Literal

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.nebulasd.helpers import (
    CHAT,
    HELLO,
    TEXT,
    answer_to,
    events,
    fetch,
    openai_client,
    send,
    serve_command,
)
from tests.runtime.support import wait_until
from tests.tiny import CHAT_TEMPLATE, load_reference, reference

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, about /v1/completions

TEMPLATE = "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}" + CHAT_TEMPLATE
ENDLESS = {"ignore_eos": True}
LONG = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(pairs):
    target, draft = pairs["llama"]
    flags = ["--draft", draft, "--depth", "4", "--host-kv-tokens", "8192", "--chat-template", TEMPLATE]
    with serve_command(target, *flags, "--served-model-name", "tiny", "small", "--enable-trace") as server:
        yield server


@pytest.fixture(scope="module")
def url(server):
    return server[0]


@pytest.fixture(scope="module")
def client(url):
    with openai_client(url) as client:
        yield client


@pytest.fixture
def Verdict():
    """A schema that bounds its own length, since a random model never ends a string."""
    pytest.importorskip("llguidance")
    pydantic = pytest.importorskip("pydantic")

    class Verdict(pydantic.BaseModel):
        """Gives a verdict."""

        mood: Literal["calm", "cross"]
        stars: int = pydantic.Field(ge=1, le=5)
        again: bool

    return Verdict


def metric(url, name, **labels):
    samples = [
        each
        for family in text_string_to_metric_families(fetch(url, "/metrics")[1])
        for each in family.samples
    ]
    values = [
        each.value
        for each in samples
        if each.name == f"nebulasd:{name}" and labels.items() <= each.labels.items()
    ]
    assert values, f"no metric {name}"
    return sum(values)


def idle(url):
    return metric(url, "num_requests_waiting") == metric(url, "num_requests_running") == 0


def test_the_model_is_listed(client, pairs):
    model, alias = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", pairs["llama"][0], 512)
    assert client.models.retrieve("small").id == alias.id == "small"
    assert client.completions.create(model="small", prompt="a", max_tokens=1).model == "tiny"


def test_a_completion_is_the_targets_text(client, pairs):
    reply = client.completions.create(model="tiny", prompt="Once upon", extra_body={"ignore_eos": True})
    expected = bytes(id for id in reference(pairs["llama"][0], b"Once upon", 16) if id < 256)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (expected.decode(errors="replace"), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (9, 16, 25)
    assert choice.stats["rounds"] > 0 and choice.stats["drafted"] >= choice.stats["accepted"] > 0


def test_streamed_chat_equals_unstreamed_with_split_characters_and_stop_strings(client):
    bias = {str(byte): 100 for byte in "abcdé".encode()}
    call = dict(model="tiny", messages=HELLO, n=16, seed=3, temperature=5, max_tokens=24, stop=["ab", "éa"])
    call |= dict(logit_bias=bias, logprobs=True, top_logprobs=2)
    whole = client.chat.completions.create(**call)
    *chunks, last = client.chat.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    assert {choice.finish_reason for choice in whole.choices} == {"stop", "length"}
    assert any("é" in choice.message.content for choice in whole.choices)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        entries = [entry for part in parts for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        assert {len(entry.top_logprobs) for entry in entries} == {2}
    tokens = sum(len(choice.logprobs.content) for choice in whole.choices)
    assert last.choices == [] and last.usage.completion_tokens == whole.usage.completion_tokens == tokens


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_lm_eval_asks(client, max_tokens):
    prompts = [list(b"a prompt that is longer than one block"), [65]]
    reply = client.completions.create(
        model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens
    )
    assert reply.usage.completion_tokens == 2 * max_tokens
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scores = choice.logprobs
        assert choice.text.startswith(bytes(prompt).decode()) and choice.finish_reason == "length"
        assert scores.text_offset == list(range(len(prompt) + max_tokens))
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        for token, value, top in zip(
            scores.tokens[1:], scores.token_logprobs[1:], scores.top_logprobs[1:], strict=True
        ):
            assert top[token] == value < 0
    assert max_tokens or reply.choices[1].text == "A"


def test_a_streamed_echo_comes_once(url):
    body = {"prompt": "héllo", "echo": True, "logprobs": 0, "ignore_eos": True}
    whole = json.loads(fetch(url, "/v1/completions", body)[1])["choices"][0]
    parts = [
        event["choices"][0] for event in events(fetch(url, "/v1/completions", body | {"stream": True})[1])
    ]
    assert "".join(part["text"] for part in parts) == whole["text"]
    offsets = whole["logprobs"]["text_offset"]
    assert [at for part in parts for at in part["logprobs"]["text_offset"]] == offsets
    assert offsets[:7] == [0, 1, 1, 2, 3, 4, 5]


def test_a_chat_with_no_limit_runs_to_the_models_length(client):
    messages = [{"role": "system", "content": "Be brief. " * 45}, *HELLO]
    call = dict(model="tiny", messages=messages, extra_body={"ignore_eos": True})
    first, second = client.chat.completions.create(**call), client.chat.completions.create(**call)
    assert (first.usage.total_tokens, first.choices[0].finish_reason) == (512, "length")
    assert second.choices[0].message == first.choices[0].message
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= 448


def test_concurrent_streams_are_counted_in_the_metrics(url):
    names = (
        "generation_tokens_total",
        "time_to_first_token_seconds_count",
        "e2e_request_latency_seconds_count",
    )
    wait_until(lambda: idle(url))
    before = [metric(url, name) for name in names]
    with ThreadPoolExecutor(32) as pool:
        replies = list(
            pool.map(lambda _: fetch(url, "/v1/completions", LONG | {"max_tokens": 20}), range(32))
        )
    assert len({"".join(event["choices"][0]["text"] for event in events(text)) for _, text in replies}) == 1
    assert [metric(url, name) - count for name, count in zip(names, before)] == [640, 32, 32]
    accepted = "spec_decode_num_accepted_tokens_per_pos_total"
    assert metric(url, accepted, position="0") > metric(url, accepted, position="3")
    assert metric(url, accepted) == metric(url, "spec_decode_num_accepted_tokens_total")
    assert metric(url, "worker_busy_seconds_total", stage="draft") > 0
    wait_until(lambda: metric(url, "kv_written_bytes_total", stage="target") > 0)


def test_a_client_that_disconnects_frees_its_requests(url):
    before = metric(url, "generation_tokens_total")
    crowd = LONG | {"prompt": ["Once"] * 8, "n": 128}  # minutes of work
    with closing(send(url, "/v1/completions", crowd)) as connection:
        assert connection.getresponse().status == 200
    wait_until(lambda: idle(url))
    assert metric(url, "generation_tokens_total") - before < 0.02 * 8 * 128 * LONG["max_tokens"]


def test_prompt_logprobs_are_the_targets_in_vllms_form(url, pairs):
    body = {"prompt_logprobs": 3, "max_tokens": 1, "return_token_ids": True}
    chat = answer_to(url, CHAT, body | {"messages": HELLO})
    ids = chat["prompt_token_ids"]
    (text,) = answer_to(url, TEXT, body | {"prompt": ids, "echo": True, "logprobs": 1})["choices"]
    assert max(map(len, text["logprobs"]["top_logprobs"][1:])) == 2
    expected = load_reference(pairs["llama"][0])(torch.tensor([ids])).logits[0].log_softmax(-1)
    for first, *rest in (chat["prompt_logprobs"], text["prompt_logprobs"]):
        assert first is None
        for id, scores, row in zip(ids[1:], rest, expected[:-1].tolist(), strict=True):
            best = sorted(range(len(row)), key=row.__getitem__, reverse=True)[:3]
            ranks = {str(id): None} | {str(each): rank for rank, each in enumerate(best, 1)}
            assert {key: score["rank"] for key, score in scores.items()} == ranks
            assert scores[str(id)]["logprob"] == pytest.approx(row[id], abs=1e-3)
    assert chat["prompt_logprobs"][1][str(ord("u"))]["decoded_token"] == "u"


def test_a_reply_the_log_and_the_trace_have_the_same_id(server, client):
    url, log = server
    reply = client.responses.create(model="tiny", input="secret", max_output_tokens=9, extra_body=ENDLESS)
    line = next(line for line in log if reply.id in line)
    assert reply._request_id == reply.id and "output_tokens=9 " in line and "secret" not in line
    trace = answer_to(url, "/trace")["traceEvents"]
    begin, end = [event for event in trace if event["name"] == reply.id]
    batches = [event for event in trace if reply.id in event.get("args", {}).get("requests", "")]
    assert {batch["name"] for batch in batches} == {"draft", "target"}
    assert all(begin["ts"] < batch["ts"] < end["ts"] for batch in batches if batch["name"] == "target")


def test_the_openai_client_parses_what_a_random_model_says(client, Verdict):
    call = dict(model="tiny", temperature=1)
    chat = client.chat.completions.parse(**call, messages=HELLO, response_format=Verdict, n=8, seed=0)
    assert len({choice.message.parsed.model_dump_json() for choice in chat.choices}) > 1
    assert isinstance(client.responses.parse(**call, input="Hi", text_format=Verdict).output_parsed, Verdict)
    with client.responses.stream(**call, input="Hi", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_a_required_call_is_the_same_streamed_and_whole_with_speculation_and_without(client, Verdict):
    tools = [pytest.importorskip("openai").pydantic_function_tool(Verdict)]
    call = dict(model="tiny", messages=HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False)
    with client.chat.completions.stream(**call, extra_body={"speculate": False}) as stream:
        (choice,) = stream.get_final_completion().choices
    (made,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and isinstance(made.function.parsed_arguments, Verdict)
    (whole,) = client.chat.completions.create(**call).choices[0].message.tool_calls
    assert whole.function.arguments == made.function.arguments


@pytest.mark.parametrize("stream", [False, True])
def test_structured_output_that_is_cut_says_length(client, Verdict, stream):
    tools = [pytest.importorskip("openai").pydantic_function_tool(Verdict)]
    named = {"type": "function", "function": {"name": "Verdict"}}
    for how, tokens in ({"response_format": {"type": "json_object"}}, 1), ({"tool_choice": named}, 55):
        reply = client.chat.completions.create(
            model="tiny",
            messages=HELLO,
            tools=tools * ("tool_choice" in how),
            max_tokens=tokens,
            stream=stream,
            **how,
        )
        assert (list(reply)[-1] if stream else reply).choices[0].finish_reason == "length"
    if not stream:
        assert reply.choices[0].message.tool_calls[0].function.arguments.startswith('{"mood')


@pytest.mark.parametrize(
    "outputs, pattern", [({"regex": r"\d{3}"}, r"\d{3}"), ({"choice": ["a", "bc"]}, "a|bc")]
)
def test_vllms_structured_outputs_constrain_both_completion_routes(url, outputs, pattern):
    pytest.importorskip("llguidance")
    (text,) = answer_to(url, TEXT, {"prompt": "a", "structured_outputs": outputs})["choices"]
    (chat,) = answer_to(url, CHAT, {"messages": HELLO, "structured_outputs": outputs})["choices"]
    assert re.fullmatch(pattern, text["text"]) and re.fullmatch(pattern, chat["message"]["content"])


@pytest.mark.parametrize(
    "method, responses", [("json_schema", False), ("function_calling", False), ("json_schema", True)]
)
def test_langchain_gets_structured_output(url, Verdict, monkeypatch, method, responses):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    model = pytest.importorskip("langchain_openai").ChatOpenAI(
        model="tiny", base_url=f"{url}/v1", api_key="none", max_retries=0, use_responses_api=responses
    )
    assert isinstance(model.with_structured_output(Verdict, method=method).invoke("Hi"), Verdict)
