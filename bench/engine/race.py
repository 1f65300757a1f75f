"""The benchmarks' HTTP client, and the race in which OpenAI-compatible servers take turns on one load."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp

from nebulasd.bench.engine.turns import Measurement, service, started, take_turns
from nebulasd.bench.engine.workloads import RequestSet
from nebulasd.results import RequestStats
from nebulasd.runtime.setup.flags import to_flags
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.records import speculation
from nebulasd.scheduler.records.metrics import Timing

# A server sends nothing while it prefills, which takes minutes for a wave of long prompts on a small CPU.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=1800)
WARM_UP_TOKENS = 16

Body = dict[str, Any]  # the JSON body of a request to /v1/completions
R = TypeVar("R")


class Reply(NamedTuple):
    text: str
    timing: Timing
    stats: list[RequestStats]  # empty unless the server is ours


@dataclass(frozen=True)
class Server:
    name: str
    url: str  # ends with /v1
    model: str


def parse_peers(flags: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """Parse each `--peer NAME=URL`, and return the address of each API, ending in /v1."""
    peers: dict[str, str] = {}
    for flag in flags:
        name, _, url = (part.strip() for part in flag.partition("="))
        address = urlsplit(url)
        if not name or address.scheme not in ("http", "https") or not address.netloc:
            raise ValueError(f"--peer takes NAME=URL, as in vllm=http://127.0.0.1:8001, not {flag!r}")
        if name in peers or name in taken:
            raise ValueError(f"--peer: another system is already named {name!r}")
        peers[name] = re.sub(r"(/v1(/completions)?)?/*$", "/v1", url, count=1)
    return peers


def race(
    ours: Mapping[str, Options], peers: Mapping[str, str], loads: Sequence[RequestSet]
) -> dict[str, list[Measurement]]:
    """Run each load on all the servers, which take turns. Return each server's measurement of each load."""
    # The peers are contacted first, so that a wrong address fails before any model loads.
    theirs = {name: asyncio.run(_find_model(name, url)) for name, url in peers.items()}
    with started(ours, _our_server) as urls:
        servers = {name: asyncio.run(_find_model(name, url)) for name, url in urls.items()} | theirs
        warm_up = replace(loads[0], prompts=[loads[0].prompts[0][:WARM_UP_TOKENS]])
        for server in servers.values():
            _serve(warm_up, server, slice(1))
        runs = [
            take_turns(servers, len(load.prompts), load.concurrency, partial(_serve, load)) for load in loads
        ]
    return {name: [_measure(waves[name]) for waves in runs] for name in servers}


def _serve(load: RequestSet, server: Server, wave: slice) -> tuple[list[Reply], float]:
    bodies = [
        dict(
            model=server.model,
            prompt=prompt,
            max_tokens=length,
            temperature=0,
            ignore_eos=not load.stop_ids,
            cache_prompt=False,  # ik_llama.cpp has no flag that turns its prompt cache off
        )
        for prompt, length in zip(load.prompts[wave], load.lengths[wave])
    ]
    return stream_all(server.name, server.url, bodies, _read_events, TIMEOUT)


def _measure(waves: Sequence[tuple[list[Reply], float]]) -> Measurement:
    """Combine a server's waves on one load. Only the time of its own turns counts."""
    replies = [reply for wave, _ in waves for reply in wave]
    timings = [reply.timing for reply in replies]
    counts = speculation.total(stats for reply in replies for stats in reply.stats)
    figures = service(timings, sum(seconds for _, seconds in waves)) | speculation.figures(counts)
    return Measurement(figures, [reply.text for reply in replies], timings)


@contextmanager
def _our_server(name: str, options: Options) -> Iterator[str]:
    """Run `nebulasd serve` on a free port, and yield the address of its API."""
    command = [sys.executable, "-m", "nebulasd", "serve", "--port", "0", *to_flags(options)]
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_API_KEY")}
    process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
    assert process.stderr is not None
    try:
        for line in process.stderr:
            if address := re.match(r"Serving .* at (\S+)$", line):
                threading.Thread(target=_relay, args=(process.stderr,), daemon=True).start()
                yield f"{address[1]}/v1"
                return
            sys.stderr.write(line)
        error = ValueError if process.wait() == 2 else RuntimeError
        raise error(f"our server for {name} did not start; its message is above")
    finally:
        process.terminate()
        process.wait()


def _relay(log: IO[str]) -> None:
    with log:
        sys.stderr.writelines(line for line in log if not line.startswith("Draining"))


async def _find_model(name: str, url: str) -> Server:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10), raise_for_status=True) as session,
            session.get(f"{url}/models") as response,
        ):
            return Server(name, url, (await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"--peer {name}: {url}/models lists no model: {error!r}") from None


def stream_all(
    name: str,
    url: str,
    bodies: Sequence[Body],
    read: Callable[[aiohttp.ClientResponse, Body, float], Awaitable[R]],
    timeout: aiohttp.ClientTimeout,
) -> tuple[list[R], float]:
    """Stream all the completions at once. Return what `read` made of each, and the seconds taken.

    `read` gets the response, the request's body, and the time at which the request was sent.
    """

    async def one(session: aiohttp.ClientSession, body: Body) -> R:
        streamed = body | dict(stream=True, stream_options=dict(include_usage=True))
        sent = time.monotonic()
        async with session.post(f"{url}/completions", json=streamed) as response:
            if response.status != 200:
                raise ValueError(f"status {response.status}: {(await response.text())[:500]}")
            return await read(response, body, sent)

    async def all_at_once() -> tuple[list[R], float]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
            began = time.monotonic()
            results = await asyncio.gather(*(one(session, body) for body in bodies))
            return results, time.monotonic() - began

    try:
        return asyncio.run(all_at_once())
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise RuntimeError(f"{name} failed a request: {error!r}") from None


async def _read_events(response: aiohttp.ClientResponse, body: Body, sent: float) -> Reply:
    """Parse and time every server-sent event as it arrives."""
    text = ""
    usage = None
    timing = Timing(sent)
    reported = []
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if event.get("error"):
            raise ValueError(event["error"])
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            text += choice["text"]
            if "drafted_from" in (stats := choice.get("stats") or {}):
                reported.append(RequestStats(**stats))
            timing.note(time.monotonic(), bool(choice["text"] or choice.get("finish_reason")))
    if usage is None:
        raise ValueError("its stream reported no usage")
    if usage["prompt_tokens"] != len(body["prompt"]):
        raise ValueError(f"it read {usage['prompt_tokens']} prompt tokens of {len(body['prompt'])}")
    timing.tokens = usage["completion_tokens"]
    return Reply(text, timing, reported)
