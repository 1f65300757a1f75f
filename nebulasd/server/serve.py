"""The `nebulasd serve` command: its flags, socket, engine and signal handling."""

import argparse
import asyncio
import ipaddress
import os
import resource
import signal
import socket
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace

from aiohttp import web

from nebulasd import checks
from nebulasd.llm import AsyncLLM
from nebulasd.runtime.setup.flags import (
    add_model_argument,
    add_model_flags,
    add_other_engine_flags,
    options_with_model,
)
from nebulasd.server.access import read_origins
from nebulasd.server.app import Limits, Server, Service
from nebulasd.server.visits import logging_requests
from nebulasd.structured.grammars import require_llguidance

USAGE = "[MODEL] [--draft DRAFT] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, default: object, metavar: str, help: str) -> None:
        help = f"{help} (default: {default})"
        server.add_argument(name, type=type(default), default=default, metavar=metavar, help=help)

    def list_flag(name: str, metavar: str, help: str) -> None:
        server.add_argument(name, nargs="+", action="extend", default=[], metavar=metavar, help=help)

    add_model_argument(parser)
    add_model_flags(parser)
    server = parser.add_argument_group("server")
    flag("--host", "127.0.0.1", "HOST", "address to listen on")
    flag("--port", 8000, "PORT", "0 picks a free one")
    list_flag("--api-key", "KEY", "require one of these keys; by default $NEBULASD_API_KEY or $VLLM_API_KEY")
    list_flag("--served-model-name", "NAME", "replies carry the first; by default the target's name")
    list_flag("--allowed-origins", "ORIGIN", "whose pages may call from a browser, or *; by default none")
    server.add_argument(
        "--default-chat-template-kwargs", metavar="JSON", help="defaults that a request may override"
    )
    server.add_argument(
        "--enable-log-requests",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="one line for each request, with none of its text",
    )
    server.add_argument(
        "--disable-log-requests",
        "--disable-uvicorn-access-log",
        dest="enable_log_requests",
        action="store_false",
        help="the same as --no-enable-log-requests",
    )
    server.add_argument("--enable-trace", action="store_true", help="keep the latest batches for GET /trace")
    flag("--max-requests", Limits.max_requests, "N", "queued and running requests, beyond which 429")
    flag("--max-body-bytes", Limits.max_body_bytes, "N", "size of a request's body, beyond which 413")
    flag("--drain-timeout-s", 30.0, "X", "how long requests may go on after SIGTERM or Ctrl-C")
    add_other_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = options_with_model(args)
    service = _service(args)
    limits = Limits(
        max_requests=checks.integer("--max-requests", args.max_requests, 1),
        max_body_bytes=checks.integer("--max-body-bytes", args.max_body_bytes, 1),
    )
    drain_s = checks.number("--drain-timeout-s", args.drain_timeout_s, 0, 86400)
    try:
        require_llguidance("a request with a schema, a grammar or a forced tool call")
    except ValueError as error:
        print(f"nebulasd: warning: {error}", file=sys.stderr)
    _allow_many_connections()
    with (
        _bind(args.host, args.port) as listener,
        AsyncLLM(**asdict(options)) as llm,
        logging_requests() if args.enable_log_requests else nullcontext(),
    ):
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        service = replace(
            service,
            names=service.names or (str(llm.options.target),),
            hosts=(args.host.lower() if is_local else "*",),
        )
        asyncio.run(_serve(Server(llm, service, limits), listener, service.names[0], drain_s))
        if llm.error:
            raise llm.error


def _service(args: argparse.Namespace) -> Service:
    variable = os.environ.get("NEBULASD_API_KEY", os.environ.get("VLLM_API_KEY") or None)
    # Keys are stripped, since one read from a file ends in a line break, which no header can carry.
    keys = tuple(dict.fromkeys(key.strip() for key in args.api_key or [variable] if key is not None))
    if not all(keys):
        raise ValueError("the API key is empty; leave it out to serve without one")
    flag = "--default-chat-template-kwargs"
    return Service(
        names=tuple(dict.fromkeys(filter(None, args.served_model_name))),
        api_keys=keys,
        origins=read_origins(args.allowed_origins),
        template_kwargs=checks.mapping(
            flag, checks.json_text(flag, args.default_chat_template_kwargs or "{}")
        ),
        trace=args.enable_trace,
    )


def _allow_many_connections() -> None:
    """Raise the limit on open files, since the usual 1,024 is below the default `--max-requests`."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _bind(host: str, port: int) -> socket.socket:
    """Bind the socket before the models load, so that a port in use is reported at once.

    The socket listens only once the engine is ready.
    """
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
