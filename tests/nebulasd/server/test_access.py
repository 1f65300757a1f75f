"""Keys and salts share nothing, and no foreign page can use a server that has no key."""

import json

import pytest

from nebulasd import AsyncLLM
from tests.nebulasd.helpers import TEXT, fetch, serving
from tests.runtime.support import CPU

PROMPT = list(b"The number that only the first key knows is ")


@pytest.mark.parametrize("proposers", [dict(draft="suffix"), dict(lookup="suffix")], ids=str)
def test_a_tenants_replies_do_not_depend_on_who_came_first(pairs, proposers):
    def ask(key, salt=None):
        body = dict(prompt=PROMPT, max_tokens=40, temperature=0, ignore_eos=True, cache_salt=salt)
        reply = json.loads(fetch(url, TEXT, body, {"Authorization": f"Bearer {key}"})[1])
        return reply["choices"], reply["usage"]

    target, draft = pairs["qwen3"]
    options = dict(draft=draft, dtype="float32", depth=4, **CPU) | proposers
    with AsyncLLM(target, **options) as llm, serving(llm, service={"api_keys": ("a", "b")}) as url:
        first, again = ask("a"), ask("a")
        assert again[0][0]["stats"]["rounds"] < first[0][0]["stats"]["rounds"]
        assert again[1]["prompt_tokens_details"]["cached_tokens"] == 32
        for tenant in ("b",), ("a", "salt"), ("b", "salt"):
            assert (ask(*tenant), ask(*tenant)) == (first, again)


def test_tenants_do_not_share_a_grammar(scripted):
    url, engine = scripted
    engine.answer = "a"
    for salt in "a", "b", "a":
        fetch(url, TEXT, dict(prompt="a", structured_outputs=dict(regex="a"), cache_salt=salt))
    first, other, same = (engine.next_request().grammar for _ in range(3))
    assert first == same != other


PAGES = [  # the headers, and the service that lets them in, beside one with a key or with any origin
    ({}, {}),
    ({"Host": "LocalHost:8000", "Origin": "http://localhost:8000"}, {}),
    ({"Host": "[::1]:8000"}, {}),
    ({"Origin": "https://page.example"}, {"origins": ("https://page.example",)}),
    ({"Origin": "http://localhost:3000"}, {"origins": ("http://localhost:3000",)}),
    ({"Origin": "null"}, {"origins": ("*",)}),
    ({"Host": "localhost.example"}, {"hosts": ("*",)}),
    ({"Host": "mine.example:80"}, {"hosts": ("mine.example",)}),
    ({"Host": "page.example", "Origin": "http://page.example"}, {"origins": ("http://page.example",)}),
]


def test_a_server_with_no_key_refuses_foreign_pages_and_names(tool_model, engines):
    def status(headers, **service):
        with serving(llm, service=service) as url:
            return fetch(url, TEXT, dict(prompt="a"), {"Content-Type": "text/plain"} | headers)[0]

    with AsyncLLM(tool_model, "none") as llm:
        engines[0].answer = "a"
        for headers, service in PAGES:
            assert (status(headers), status(headers, **service)) == (403 if service else 200, 200), headers
            assert status(headers | {"Authorization": "Bearer k"}, api_keys=("k",)) == 200
        assert status(PAGES[-1][0], hosts=("*",)) == 403
