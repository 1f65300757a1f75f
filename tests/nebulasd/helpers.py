"""A scripted engine, for what real models cannot be made to say, and a server on a thread."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from queue import SimpleQueue

import pytest
from aiohttp import web

from nebulasd import EngineError
from nebulasd.scheduler.messages import Update
from nebulasd.scheduler.records.stats import Stats
from nebulasd.server.app import Limits, Server, Service
from tests.tiny import EOS

CPU_FLAGS = ["--draft-devices", "cpu", "--target-devices", "cpu"]
PATIENCE_S = 60

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hi"}]


class ScriptedClient:
    """Answers requests with `answer` (text or ids), three tokens a round. Else the test sends the updates.

    `answer` may also be a function, which is given each request and returns its answer.
    """

    max_len, max_len_reason = 512, "the model's length"

    def __init__(self, options, on_updates, on_death):
        self.options, self.send, self._on_death = options, on_updates, on_death
        self.answer = self.error = None
        self.cancelled, self.closed = [], False
        self._requests = SimpleQueue()

    def wait_ready(self):
        pass

    def submit(self, requests):
        if self.error or self.closed:
            raise EngineError("no engine")
        for request in requests:
            self._requests.put(request)
            if self.answer is not None:
                answer = self.answer(request) if callable(self.answer) else self.answer
                tokens = list(answer.encode() if isinstance(answer, str) else answer)
                for start in range(0, len(tokens), 3):
                    self.send([Update(request.id, tokens[start : start + 3])])
                self.send([Update(request.id, [EOS], finish="stop")])

    def next_request(self):
        return self._requests.get(timeout=PATIENCE_S)

    def cancel(self, ids):
        self.cancelled += ids

    def die(self):
        self.error = EngineError("the engine process died")
        self._on_death(self.error)

    def stats(self):
        if self.error:
            raise self.error
        return Stats()

    def workers(self):
        return []

    def close(self):
        self.closed = True


@contextmanager
def serving(llm, api_key=None, service=None, **limits):
    """The base URL of a real server for `llm`, whose model is called `tiny`."""
    service = Service(**{"names": ("tiny",), "api_keys": (api_key,) if api_key else ()} | (service or {}))
    loop = asyncio.new_event_loop()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)  # so that a stalled client is felt soon

    async def start():
        runner = Server(llm, service, Limits(**limits)).runner()
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return runner

    runner = loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(PATIENCE_S)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def serve_command(*arguments):
    """The base URL of a `nebulasd serve` on the CPU, and its standard error."""
    command = [sys.executable, "-m", "nebulasd", "serve", *arguments, *CPU_FLAGS, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (line := server.stderr.readline()).startswith("Serving "):
                log += line or pytest.fail(f"the server did not start:\n{log}")
            yield line.split()[-1], server.stderr
            server.send_signal(signal.SIGTERM)
            assert server.wait(PATIENCE_S) == 0 and "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def openai_client(url):
    return pytest.importorskip("openai").OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def prompt_text(request):
    return bytes(id for id in request.prompt if id < 256).decode()


def send(url, path, body=None, headers=None, method=None):
    """A connection that has sent one request. `body` is bytes, or a value to send as JSON."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE_S)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request(method or ("GET" if data is None else "POST"), path, data, headers or {})
    return connection


def fetch(url, path, body=None, headers=None):
    """The status and text of the response."""
    with closing(send(url, path, body, headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def read_until(stream, part):
    """A stream's text, up to the end of the first line that holds `part`."""
    text = ""
    while part not in text:
        text += stream.readline().decode() or pytest.fail(f"the stream ended without {part}: {text}")
    return text


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def answer_to(url, path, body=None):
    status, text = fetch(url, path, body)
    assert status == 200, text
    return strict_json(text)


def refusal_of(url, path, body):
    """The `param` and the message of a 400."""
    status, text = fetch(url, path, body)
    assert status == 400, text
    error = json.loads(text)["error"]
    return error["param"], error["message"]


def events(text):
    """The JSON events of a stream, which must end in [DONE]."""
    *data, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in data]
