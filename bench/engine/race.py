"""OpenAI-compatible servers, ours among them, timed over HTTP on the same token ids and in turns."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import IO
from urllib.parse import urlsplit

import aiohttp

from nebulasd.bench.engine.turns import turns
from nebulasd.bench.engine.workloads import RequestSet
from nebulasd.results import RequestStats
from nebulasd.runtime.setup.flags import to_flags
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.records.metrics import Timing
from nebulasd.scheduler.records.speculation import Speculation

# A server sends nothing while it prefills, which takes minutes for a wave of long prompts on a small CPU.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=1800)
WARM_UP_TOKENS = 16


@dataclass
class Lap:
    """One server's answers to one load. `seconds` counts only its own turns."""

    texts: list[str] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    seconds: float = 0.0
    speculation: list[Speculation] = field(default_factory=list)  # of each request, from a server of ours


@dataclass(frozen=True)
class Server:
    name: str
    url: str  # up to and with /v1
    model: str


def parse_peers(flags: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """From each `--peer NAME=URL` to the address of its API."""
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
) -> dict[str, list[Lap]]:
    """Each system's lap of each load. All servers are up throughout, and one works at a time."""
    theirs = [asyncio.run(_greet(name, url)) for name, url in peers.items()]  # before any model loads
    with ExitStack() as running:
        urls = {name: running.enter_context(_our_server(name, options)) for name, options in ours.items()}
        servers = [asyncio.run(_greet(name, url)) for name, url in urls.items()] + theirs
        warm_up = replace(loads[0], prompts=[loads[0].prompts[0][:WARM_UP_TOKENS]])
        for server in servers:
            asyncio.run(_turn(server, warm_up, range(1), Lap()))
        laps = [_take_turns(servers, load) for load in loads]
    return {server.name: [lap[server.name] for lap in laps] for server in servers}


def _take_turns(servers: Sequence[Server], load: RequestSet) -> dict[str, Lap]:
    laps = {server.name: Lap() for server in servers}
    for server, wave in turns(servers, len(load.prompts), load.concurrency):
        asyncio.run(_turn(server, load, range(len(load.prompts))[wave], laps[server.name]))
    return laps


@contextmanager
def _our_server(name: str, options: Options) -> Iterator[str]:
    print(f"nebulasd: starting {name}", file=sys.stderr)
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


async def _greet(name: str, url: str) -> Server:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10), raise_for_status=True) as session,
            session.get(f"{url}/models") as response,
        ):
            return Server(name, url, (await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"--peer {name}: {url}/models lists no model: {error!r}") from None


async def _turn(server: Server, load: RequestSet, wave: range, lap: Lap) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=TIMEOUT) as session:
        began = time.monotonic()
        try:
            answers = await asyncio.gather(*(_ask(session, server, load, index, lap) for index in wave))
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise RuntimeError(f"{server.name} failed a request: {error!r}") from None
        lap.seconds += time.monotonic() - began
    lap.texts += [text for text, _ in answers]
    lap.timings += [timing for _, timing in answers]


async def _ask(
    session: aiohttp.ClientSession, server: Server, load: RequestSet, index: int, lap: Lap
) -> tuple[str, Timing]:
    body = dict(
        model=server.model,
        prompt=load.prompts[index],
        max_tokens=load.lengths[index],
        temperature=0,
        ignore_eos=not load.stop_ids,
        cache_prompt=False,  # which ik_llama.cpp has no flag for
        stream=True,
        stream_options=dict(include_usage=True),
    )
    text, usage, timing = "", None, Timing(time.monotonic())
    async with session.post(f"{server.url}/completions", json=body) as response:
        if response.status != 200:
            raise ValueError(f"status {response.status}: {(await response.text())[:500]}")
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
                    lap.speculation.append(RequestStats(**stats))
                timing.note(time.monotonic(), bool(choice["text"] or choice.get("finish_reason")))
    if usage is None:
        raise ValueError("its stream reported no usage")
    if usage["prompt_tokens"] != len(load.prompts[index]):
        raise ValueError(f"it read {usage['prompt_tokens']} prompt tokens of {len(load.prompts[index])}")
    timing.tokens = usage["completion_tokens"]
    return text, timing
