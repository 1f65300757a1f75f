"""Isolation between API keys: what one caller can learn of another, or cost the others."""

import gzip
import json
import zlib
from contextlib import ExitStack, closing

import pytest

from tests.nebulasd.helpers import TEXT, fetch, send, serving

ONE, TWO = ({"Authorization": f"Bearer {key}"} for key in ("one", "two"))


@pytest.fixture
def url(llm):
    with serving(llm, service={"api_keys": ("one", "two")}, max_requests=16, max_body_bytes=10_000) as url:
        yield url


def test_one_key_cannot_fill_the_queue(url, engine):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(closing(send(url, TEXT, {"prompt": "a", "n": 4}, ONE)))
        assert {engine.next_request().account for _ in range(12)} == {0}
        assert fetch(url, TEXT, {"prompt": "a"}, ONE)[0] == 429
        engine.answer = "b"
        assert fetch(url, TEXT, {"prompt": "a", "n": 4}, TWO)[0] == 200
        assert engine.next_request().account == 1


@pytest.mark.parametrize("path", ["/v1/models", "/metrics"])
def test_the_key_may_come_in_any_usual_header(url, path):
    for headers in ONE, {"x-api-key": "one"}, {"api-key": "two"}, {"x-api-key": "a router's"} | TWO:
        assert fetch(url, path, headers=headers)[0] == 200
    assert fetch(url, path, headers={"x-api-key": "three"})[0] == 401


def test_a_body_is_inflated_only_for_a_key_and_only_up_to_the_limit(url, engine, monkeypatch):
    inflaters, make = [], zlib.decompressobj
    monkeypatch.setattr(zlib, "decompressobj", lambda *a, **k: inflaters.append(1) or make(*a, **k))
    engine.answer = "b"
    small, large = (gzip.compress(json.dumps({"prompt": "a" * size}).encode()) for size in (1, 5_000_000))
    zipped = {"Content-Encoding": "gzip"}
    assert fetch(url, TEXT, large, zipped)[0] == 401 and not inflaters
    assert [fetch(url, TEXT, body, zipped | ONE)[0] for body in (small, large, b"no gzip")] == [200, 413, 400]
    assert fetch(url, TEXT, small, {"Content-Encoding": "br"} | ONE)[0] == 415
