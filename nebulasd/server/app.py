"""The server's routes and its limits."""

import asyncio
import hmac
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from reprlib import repr as brief

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nebulasd import checks
from nebulasd.llm import AsyncLLM
from nebulasd.output import Output
from nebulasd.server.encoding import BLOCK_BYTES, at_once, fragments, next_block
from nebulasd.server.errors import Refusal, as_refusal, busy, http_log
from nebulasd.server.intake import Intake
from nebulasd.server.metrics import Metrics, Stopwatch
from nebulasd.server.protocol import Call, read_call
from nebulasd.server.replies import Json, Reply
from nebulasd.text import CALL

# These three hold for each HTTP request.
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_SCORES = 2**22  # logprobs of echoed prompts
MAX_OUTPUT_SCORES = 2**24  # logprobs of outputs, were all to reach `max_tokens`


@dataclass(frozen=True)
class Limits:
    max_requests: int = 4096  # choices in progress, queued ones included
    max_body_bytes: int = 8 * 2**20
    max_pending_bytes: int = 256 * 2**20  # of all the bodies that are arriving or waiting to be parsed
    client_timeout_s: float = 60.0  # to send a body, or to take what was written


class Server:
    def __init__(self, llm: AsyncLLM, model: str, api_key: str | None, limits: Limits) -> None:
        self._llm = llm
        self._model = model
        self._api_key = api_key
        self._limits = limits
        self._metrics = Metrics(llm)
        self._intake = Intake(limits.max_body_bytes, limits.max_pending_bytes, limits.client_timeout_s)
        # One thread, since each one more would take the interpreter lock from the event loop more often.
        self._encoder = ThreadPoolExecutor(1, "encoder")
        self._created = int(time.time())
        self._active = 0
        self._draining = False
        self._idle = asyncio.Event()

    def runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard])
        app.router.add_post("/v1/chat/completions", partial(self._complete, chat=True))
        app.router.add_post("/v1/completions", partial(self._complete, chat=False))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._scrape)
        # A disconnect cancels the handler, and with it the request, even while nothing is being written.
        return web.AppRunner(
            app, handler_cancellation=True, access_log=None, logger=http_log, shutdown_timeout=0.5
        )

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
            response = web.json_response(refusal.body, status=refusal.status, headers=refusal.headers)
        self._metrics.responses.labels(response.status).inc()
        return response

    def _check_key(self, request: web.Request) -> None:
        if self._api_key is None or request.path in ("/health", "/metrics"):
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        given, wanted = (text.encode(errors="surrogateescape") for text in (key.strip(), self._api_key))
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, wanted):
            message = "send the API key as `Authorization: Bearer KEY`"
            raise Refusal(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _check_serving(self) -> None:
        if self._llm.error:
            raise Refusal(503, str(self._llm.error))
        if self._draining:
            raise Refusal(503, "the server is shutting down")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            message = f"model {brief(name)} is not served here; {self._model} is"
            raise Refusal(404, message, code="model_not_found", param="model")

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
            reply = await self._intake.take(request, partial(self._prepare, chat=chat))
            with self._places(len(reply.outputs) - 1):
                async with aclosing(self._advance(reply, stopwatch)) as grown:
                    if reply.call.stream:
                        return await self._send(request, "text/event-stream", self._events(reply, grown))
                    return await self._send(request, "application/json", self._document(reply, grown))

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._active + count > (most := self._limits.max_requests):
            raise busy(f"the queue is full: the limit is {most} requests (--max-requests)")
        self._active += count
        try:
            yield
        finally:
            self._active -= count
            if not self._active:
                self._idle.set()

    def _prepare(self, body: bytearray, chat: bool) -> Reply:
        call = read_call(body, chat)
        self._check_model(call.model)
        if call.choices > (most := min(MAX_CHOICES, self._limits.max_requests)):
            field = "n" if call.params.n > 1 else "prompt"
            raise checks.BadField(field, f"prompts times n is {call.choices}; the limit is {most}")
        llm, prompts = self._llm, call.prompts
        if call.tools and llm.tokenizer and CALL not in llm.tokenizer.template:
            raise checks.bad("tools", f"need a model whose chat template marks calls with {CALL}")
        if chat:
            prompts = [
                llm.encode_chat(prompts[0], tools=call.tools, chat_template_kwargs=call.template_kwargs)
            ]
        outputs = llm.prepare(prompts, call.params, call.add_special_tokens)
        _check_scores(call, outputs)
        return Reply(call.without_inputs(), outputs, self._model, llm.tokenizer)

    async def _advance(self, reply: Reply, stopwatch: Stopwatch) -> AsyncGenerator[int, None]:
        """Runs the request, and yields the index of a choice whenever it has grown."""
        async with aclosing(self._llm.run(reply.outputs)) as chunks:
            async for chunk in chunks:
                stopwatch.observe(chunk)
                if chunk.result and chunk.result.finish_reason == "error":
                    raise Refusal(500, f"the request failed: {chunk.result.error}")
                reply.add(chunk)
                yield chunk.index

    async def _document(self, reply: Reply, grown: AsyncGenerator[int, None]) -> AsyncGenerator[bytes, None]:
        async for _ in grown:
            pass
        async for block in self._blocks(fragments(reply.whole())):
            yield block

    async def _events(self, reply: Reply, grown: AsyncGenerator[int, None]) -> AsyncGenerator[bytes, None]:
        is_short = reply.call.params.logprobs is None and not reply.call.echo
        started = False
        try:
            async for index in grown:
                if is_short:
                    yield _event(reply.event(index))
                else:
                    parts = chain(["data: "], fragments(reply.event(index)), ["\n\n"])
                    async for block in self._blocks(parts):
                        yield block
                started = True
            last = _event(reply.usage_event()) if reply.call.include_usage else b""
        except Exception as error:
            if not started:
                raise
            last = _event(as_refusal(error).body)
        yield last + b"data: [DONE]\n\n"

    async def _blocks(self, parts: Iterator[str]) -> AsyncGenerator[bytes, None]:
        """A block is encoded only once the client has taken the one before, so long replies take turns."""
        while block := await asyncio.get_running_loop().run_in_executor(self._encoder, next_block, parts):
            yield block
            if len(block) < BLOCK_BYTES:
                return

    async def _send(
        self, request: web.Request, content_type: str, pieces: AsyncGenerator[bytes, None]
    ) -> web.StreamResponse:
        """The headers go with the first piece, so a request that fails before it gets a true status."""
        response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    await response.prepare(request)
                    timer = (
                        asyncio.timeout(self._limits.client_timeout_s) if _may_block(request, piece) else None
                    )
                    async with timer or nullcontext():
                        await response.write(piece)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()  # a polite close would wait for the client to read
        return response


def _may_block(request: web.Request, piece: bytes) -> bool:
    """A timer costs as much as a short event, which cannot block while all before it has left."""
    return len(piece) > 4096 or not request.transport or request.transport.get_write_buffer_size() > 0


def _check_route(request: web.Request) -> None:
    if error := request.match_info.http_exception:
        routes = [route for route in request.app.router.routes() if route.method != "HEAD"]
        known = ", ".join(f"{route.method} {route.resource.canonical}" for route in routes if route.resource)
        message = f"{request.method} {request.path[:100]} is no route; there are {known}"
        headers = {"Allow": error.headers["Allow"]} if error.status == 405 else None
        raise Refusal(error.status, message, headers=headers)


def _check_scores(call: Call, outputs: list[Output]) -> None:
    if (top := call.params.prompt_logprobs) is not None:
        scores = (top + 1) * sum(len(output.request.prompt) for output in outputs)
        if scores > MAX_PROMPT_SCORES:
            problem = f"with logprobs asks for {scores} scores; the limit is {MAX_PROMPT_SCORES}"
            raise checks.bad("echo", problem)
    if (top := call.params.logprobs) is not None:
        scores = (top + 1) * sum(output.request.max_tokens for output in outputs)
        if scores > MAX_OUTPUT_SCORES:
            raise checks.bad(
                "logprobs",
                f"may come to {scores} scores; the limit is {MAX_OUTPUT_SCORES}. "
                "Lower max_tokens, n or the number of alternatives",
            )


def _event(data: Json) -> bytes:
    return f"data: {at_once(data)}\n\n".encode()
