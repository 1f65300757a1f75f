"""A real `nebulasd serve` on tiny models, driven as clients drive it."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.nebulasd.helpers import CPU_FLAGS, PATIENCE_S, events, fetch, send
from tests.runtime.support import wait_until
from tests.tiny import reference

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, about /v1/completions

HELLO = [{"role": "user", "content": "Hi"}]
LONG = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def url(pairs):
    target, draft = pairs["llama"]
    command = [sys.executable, "-m", "nebulasd", "serve", "--target", target, "--draft", draft, *CPU_FLAGS]
    command += ["--depth", "4", "--host-kv-tokens", "8192", "--port", "0", "--served-model-name", "tiny"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (line := server.stderr.readline()).startswith("Serving tiny at http://127.0.0.1:"):
                log += line or pytest.fail(f"the server did not start:\n{log}")
            yield line.split()[-1]
            server.send_signal(signal.SIGTERM)
            assert server.wait(PATIENCE_S) == 0 and "Traceback" not in server.stderr.read()
        finally:
            server.kill()


@pytest.fixture(scope="module")
def client(url):
    with pytest.importorskip("openai").OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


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
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", pairs["llama"][0], 512)
    assert client.models.retrieve("tiny").id == "tiny"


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
