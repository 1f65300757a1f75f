"""`nebulasd serve`: the socket, the engine and the signals."""

import argparse
import asyncio
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import asdict

from aiohttp import web

from nebulasd import checks
from nebulasd.llm import AsyncLLM
from nebulasd.runtime.flags import add_flags, from_args
from nebulasd.runtime.options import Options
from nebulasd.server.app import Limits, Server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, default: object, metavar: str, help: str) -> None:
        help = f"{help} (default: {default})"
        parser.add_argument(name, type=type(default), default=default, metavar=metavar, help=help)

    flag("--host", "127.0.0.1", "HOST", "address to listen on")
    flag("--port", 8000, "PORT", "0 picks a free one")
    parser.add_argument("--api-key", metavar="KEY", help="require this key; by default $NEBULASD_API_KEY")
    parser.add_argument("--served-model-name", metavar="NAME", help="by default the target's name")
    flag("--max-requests", Limits.max_requests, "N", "queued and running requests, beyond which 429")
    flag("--max-body-bytes", Limits.max_body_bytes, "N", "size of a request's body, beyond which 413")
    flag("--drain-timeout-s", 30.0, "X", "how long requests may go on after SIGTERM or Ctrl-C")
    add_flags(parser, Options)


def run(args: argparse.Namespace) -> None:
    options = from_args(args, Options)
    limits = Limits(
        max_requests=checks.integer("--max-requests", args.max_requests, 1),
        max_body_bytes=checks.integer("--max-body-bytes", args.max_body_bytes, 1),
    )
    drain_s = checks.number("--drain-timeout-s", args.drain_timeout_s, 0, 86400)
    api_key = os.environ.get("NEBULASD_API_KEY") if args.api_key is None else args.api_key
    # No header can carry the line break that ends a key read from a file.
    if api_key is not None and not (api_key := api_key.strip()):
        raise ValueError("the API key is empty; leave it out to serve without one")
    _allow_many_connections()
    with _bind(args.host, args.port) as listener, AsyncLLM(**asdict(options)) as llm:
        model = args.served_model_name or str(llm.options.target)
        asyncio.run(_serve(Server(llm, model, api_key, limits), listener, model, drain_s))
        if llm.error:
            raise llm.error


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is below the length of the queue."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _bind(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port in use is reported at once. Listening waits for the engine."""
    checks.integer("--port", port, 0, 65535)
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ValueError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from None
    return listener


async def _serve(server: Server, listener: socket.socket, model: str, drain_s: float) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    runner = server.runner()
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=4096)
        await site.start()
        print(f"Serving {model} at {site.name}", file=sys.stderr, flush=True)
        await signals.get()
        waits = [asyncio.create_task(server.drain()), asyncio.create_task(signals.get())]
        await asyncio.sleep(0)  # the drain has begun by the time it is announced
        print(f"Draining for up to {drain_s:g} s; a second signal stops at once", file=sys.stderr, flush=True)
        await asyncio.wait(waits, timeout=drain_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await runner.cleanup()
