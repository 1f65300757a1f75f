"""The server's routes and its limits."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from reprlib import repr as brief
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nebulasd.llm import AsyncLLM
from nebulasd.results import Chunk
from nebulasd.server.errors import Refusal, as_refusal
from nebulasd.server.metrics import Metrics, Stopwatch
from nebulasd.server.parsing import CALL
from nebulasd.server.protocol import Call, read_call
from nebulasd.server.replies import Json, Reply

MAX_CHOICES = 1024  # prompts times n, in one HTTP request
MAX_PROMPT_SCORES = 2**22  # logprobs of echoed prompts, in one HTTP request
INLINE_BYTES = 8192  # a smaller body is read and tokenized sooner than a busy loop would hear from a thread


@dataclass(frozen=True)
class Limits:
    max_requests: int = 4096  # choices in progress, queued ones included
    max_body_bytes: int = 8 * 2**20
    client_timeout_s: float = 60.0  # to send a body, or to take what was written


class Server:
    def __init__(self, llm: AsyncLLM, model: str, api_key: str | None, limits: Limits) -> None:
        self._llm = llm
        self._model = model
        self._api_key = api_key
        self._limits = limits
        self._metrics = Metrics(llm)
        self._created = int(time.time())
        self._active = 0
        self._draining = False
        self._idle = asyncio.Event()

    def runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard], client_max_size=self._limits.max_body_bytes)
        app.router.add_post("/v1/chat/completions", partial(self._complete, chat=True))
        app.router.add_post("/v1/completions", partial(self._complete, chat=False))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._scrape)
        # A disconnect cancels the handler, and with it the request, even while nothing is being written.
        return web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)

    async def drain(self) -> None:
        """Refuses new requests, and returns when those in progress have been answered."""
        self._draining = True
        while self._active:
            self._idle.clear()
            await self._idle.wait()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_key(request)
            _check_route(request)
            response = await handler(request)
        except Exception as error:
            refusal = as_refusal(error)
            headers = {"Retry-After": "1"} if refusal.status == 429 else None
            response = web.json_response(refusal.body, status=refusal.status, headers=headers)
        self._metrics.responses.labels(response.status).inc()
        return response

    def _check_key(self, request: web.Request) -> None:
        if self._api_key is None or request.path in ("/health", "/metrics"):
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        given, wanted = (text.encode(errors="surrogateescape") for text in (key.strip(), self._api_key))
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, wanted):
            raise Refusal(401, "send the API key as `Authorization: Bearer KEY`", "invalid_api_key")

    def _check_serving(self) -> None:
        if self._llm.error:
            raise Refusal(503, str(self._llm.error))
        if self._draining:
            raise Refusal(503, "the server is shutting down")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise Refusal(404, f"model {brief(name)} is not served here; {self._model} is", "model_not_found")

    async def _health(self, request: web.Request) -> web.Response:
        self._check_serving()
        return web.json_response({"status": "ok"})

    async def _scrape(self, request: web.Request) -> web.Response:
        body = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, request: web.Request) -> web.Response:
        self._check_model(name := request.match_info.get("name"))
        card = {
            "id": self._model,
            "object": "model",
            "created": self._created,
            "owned_by": "nebulasd",
            "root": self._llm.options.target,
            "max_model_len": self._llm.max_model_len,
        }
        return web.json_response(card if name else {"object": "list", "data": [card]})

    async def _complete(self, request: web.Request, chat: bool) -> web.StreamResponse:
        self._check_serving()
        stopwatch = Stopwatch(self._metrics)
        with self._places(1):  # before the body is read, so that bodies in memory are bounded too
            body = await self._read(request)
            compute = asyncio.to_thread if len(body) > INLINE_BYTES else _inline
            call = await compute(read_call, body, chat)
            self._check_model(call.model)
            if call.choices > (most := min(MAX_CHOICES, self._limits.max_requests)):
                raise ValueError(f"prompts times n is {call.choices}; the limit is {most}")
            with self._places(call.choices - 1):
                reply = await compute(self._prepare, call)
                async with aclosing(self._chunks(reply, stopwatch)) as chunks:
                    if call.stream:
                        return await self._send(request, "text/event-stream", _events(call, reply, chunks))
                    return await self._send(request, "application/json", _document(reply, chunks))

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._active + count > (most := self._limits.max_requests):
            raise Refusal(429, f"the queue is full: the limit is {most} requests (--max-requests)")
        self._active += count
        try:
            yield
        finally:
            self._active -= count
            if not self._active:
                self._idle.set()

    async def _read(self, request: web.Request) -> bytes:
        most, timeout_s = self._limits.max_body_bytes, self._limits.client_timeout_s
        too_large = Refusal(413, f"the body is over the limit of {most} bytes (--max-body-bytes)")
        if (request.content_length or 0) > most:
            raise too_large
        try:
            async with asyncio.timeout(timeout_s):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError as error:
            raise ValueError(f"the body cannot be read: {error}") from None
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {timeout_s:g} s") from None

    def _prepare(self, call: Call) -> Reply:
        llm, prompts = self._llm, call.prompts
        if call.tools and llm.tokenizer and CALL not in llm.tokenizer.template:
            raise ValueError(f"tools need a model whose chat template marks calls with {CALL}")
        if call.chat:
            prompts = [
                llm.encode_chat(prompts[0], tools=call.tools, chat_template_kwargs=call.template_kwargs)
            ]
        outputs = llm.prepare(prompts, call.params)
        if (top := call.params.prompt_logprobs) is not None:
            scores = (top + 1) * sum(len(output.request.prompt) for output in outputs)
            if scores > MAX_PROMPT_SCORES:
                raise ValueError(
                    f"echo with logprobs asks for {scores} scores; the limit is {MAX_PROMPT_SCORES}"
                )
        return Reply(call, outputs, self._model, llm.tokenizer)

    async def _chunks(self, reply: Reply, stopwatch: Stopwatch) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._llm.run(reply.outputs)) as chunks:
            async for chunk in chunks:
                stopwatch.observe(chunk)
                if chunk.result and chunk.result.finish_reason == "error":
                    raise Refusal(500, f"the request failed: {chunk.result.error}")
                yield chunk

    async def _send(
        self, request: web.Request, content_type: str, pieces: AsyncGenerator[bytes, None]
    ) -> web.StreamResponse:
        """The headers go with the first piece, so a request that fails before it gets a true status."""
        response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    await response.prepare(request)
                    async with asyncio.timeout(self._limits.client_timeout_s):
                        await response.write(piece)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()  # a polite close would wait for the client to read
        return response


def _check_route(request: web.Request) -> None:
    if error := request.match_info.http_exception:
        routes = [route for route in request.app.router.routes() if route.method != "HEAD"]
        known = ", ".join(f"{route.method} {route.resource.canonical}" for route in routes if route.resource)
        raise Refusal(error.status, f"{request.method} {request.path[:100]} is no route; there are {known}")


async def _inline(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


async def _document(reply: Reply, chunks: AsyncGenerator[Chunk, None]) -> AsyncGenerator[bytes, None]:
    async for _ in chunks:
        pass
    # A prompt's logprobs can take long enough to hold up the other streams.
    yield await asyncio.to_thread(lambda: json.dumps(reply.whole()).encode())


async def _events(
    call: Call, reply: Reply, chunks: AsyncGenerator[Chunk, None]
) -> AsyncGenerator[bytes, None]:
    started = False
    try:
        async for chunk in chunks:
            yield _event(reply.event(chunk))
            started = True
        if call.include_usage:
            yield _event(reply.usage_event())
    except Exception as error:
        if not started:
            raise
        yield _event(as_refusal(error).body)
    yield b"data: [DONE]\n\n"


def _event(data: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028.
    return f"data: {json.dumps(data)}\n\n".encode()
