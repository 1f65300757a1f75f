"""What HTTP costs: concurrent streams against the same engine offline, and beside a client that stalls."""

import argparse
import asyncio
import json
import multiprocessing
import socket
import statistics
import time
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

import aiohttp
import numpy as np
import psutil
from aiohttp import web

from nebulasd import checks
from nebulasd.bench.common import report
from nebulasd.bench.engine.race import stream_all
from nebulasd.llm import AsyncLLM
from nebulasd.params import SamplingParams
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.server.app import Limits, Server, Service

FULL = {"streams": 256, "input_len": 128, "output_len": 128, "repeats": 3}
QUICK = {"streams": 16, "input_len": 16, "output_len": 16, "repeats": 1}
# Several times what the sockets' and the server's buffers hold, so that the server's writes really block.
STALLED = {"prompt": [1], "n": 8, "max_tokens": 64, "logprobs": 20, "ignore_eos": True, "stream": True}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, value in FULL.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=f"default: {value}")
    add_flags(parser, Options)


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in FULL if getattr(args, name) is not None}
    load = (QUICK if args.quick else FULL) | given
    for name, value in load.items():
        checks.integer(name, value, 1)
    # Every pass sends the same prompts, so with prefix reuse only the first would prefill.
    options = from_args(args, Options, enable_prefix_caching=False)
    with AsyncLLM(**asdict(options)) as llm:
        rows = asyncio.run(_measure(llm, **load))
    report.table(rows, "{streams} streams, {input_len} tokens in and {output_len} out".format(**load))
    report.save(args.out, "serving", asdict(llm.options) | load, rows)


async def _measure(
    llm: AsyncLLM, streams: int, input_len: int, output_len: int, repeats: int
) -> list[report.Row]:
    prompts = np.random.default_rng(0).integers(0, 256, (streams, input_len)).tolist()
    sampling: dict[str, Any] = {"temperature": 0, "max_tokens": output_len, "ignore_eos": True}
    loop = asyncio.get_running_loop()
    passes: dict[str, list[tuple[int, float, int]]] = {}

    def note(mode: str, tokens: int, seconds: float) -> None:
        passes.setdefault(mode, []).append((tokens, seconds, psutil.Process().memory_info().rss))

    # The clients get a process of their own, or they would share the server's interpreter.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        async with _serving(llm, streams) as port:

            async def over_http() -> tuple[int, float]:
                return await loop.run_in_executor(clients, _run_clients, port, prompts, sampling)

            await over_http()  # warms up both ends
            for _ in range(repeats):
                start = time.perf_counter()
                results = await llm.generate(prompts, SamplingParams(**sampling))
                note("offline", sum(len(result.token_ids) for result in results), time.perf_counter() - start)
                note("streams", *await over_http())
                async with _stalled_client(llm, port):
                    note("streams, one client stalled", *await over_http())

    rates = {mode: statistics.median(tokens / s for tokens, s, _ in runs) for mode, runs in passes.items()}
    return [
        {
            "mode": mode,
            "tokens": runs[0][0],
            "tokens_per_s": rates[mode],
            "share_of_offline": rates[mode] / rates["offline"],
            "server_rss_mib": max(rss for _, _, rss in runs) / 2**20,
        }
        for mode, runs in passes.items()
    ]


@asynccontextmanager
async def _serving(llm: AsyncLLM, streams: int) -> AsyncIterator[int]:
    limits = Limits(max_requests=streams + 64, client_timeout_s=86400)  # the stalled client stays to the end
    runner = Server(llm, Service(("bench",)), limits).runner()
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        # Loopback would otherwise soak up megabytes for the stalled client.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        await web.SockSite(runner, listener, backlog=streams + 64).start()
        yield listener.getsockname()[1]
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _stalled_client(llm: AsyncLLM, port: int) -> AsyncIterator[None]:
    """Keep a stream open that nobody reads.

    Its tokens are all generated first, so that the other streams compete only with the stall.
    """
    body = json.dumps(STALLED)
    header = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    loop = asyncio.get_running_loop()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setblocking(False)
        await loop.sock_connect(client, ("127.0.0.1", port))
        await loop.sock_sendall(client, (header + body).encode())
        if b" 200 " not in (status := await loop.sock_recv(client, 32)):
            raise RuntimeError(f"the stalled client was refused: {status!r}")
        while (stats := llm.stats()).running + stats.queued:
            await asyncio.sleep(0.05)
        yield


def _run_clients(port: int, prompts: list[list[int]], sampling: dict[str, Any]) -> tuple[int, float]:
    """Stream every prompt at once. Return the tokens received and the seconds taken."""
    bodies = [dict(prompt=prompt, **sampling) for prompt in prompts]
    url = f"http://127.0.0.1:{port}/v1"
    tokens, seconds = stream_all("the server", url, bodies, _read_usage, aiohttp.ClientTimeout())
    return sum(tokens), seconds


async def _read_usage(response: aiohttp.ClientResponse, *_: object) -> int:
    """Return the token count in a stream's last event. Parsing every event would measure the clients."""
    last = json.loads((await response.read()).rsplit(b"\n\n", 3)[-3].removeprefix(b"data: "))
    if "usage" not in last:
        raise ValueError(f"a stream ended with {last}")
    return last["usage"]["completion_tokens"]
