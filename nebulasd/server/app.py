"""The server's routes, and the steps that all requests share: access checks, errors, metrics and logging."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from reprlib import repr as brief

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nebulasd.llm import AsyncLLM
from nebulasd.server import access
from nebulasd.server.admission import Admission
from nebulasd.server.apis.messages import Message, anthropic_error, count_tokens
from nebulasd.server.apis.messages_protocol import read_message
from nebulasd.server.apis.protocol import read_chat_completion, read_completion
from nebulasd.server.apis.replies import ChatCompletion, Completion
from nebulasd.server.apis.responses import Response
from nebulasd.server.apis.responses_protocol import read_response
from nebulasd.server.apis.tokenizing import detokenize, tokenize
from nebulasd.server.calls.body import Json, load, model_name, top_fields
from nebulasd.server.calls.errors import Refusal, as_refusal, busy, http_log
from nebulasd.server.calls.preparing import Job, Preparer
from nebulasd.server.calls.reply import Api, Reply
from nebulasd.server.metrics import Metrics
from nebulasd.server.receiving import Receiver, TooSlowHere
from nebulasd.server.sending import Sender
from nebulasd.server.tracing import Tracer
from nebulasd.server.visits import CLIENT_LEFT, Visit

Route = Callable[[web.Request, Visit], Awaitable[web.StreamResponse]]

PLAIN = Api()
ANTHROPIC = Api(error=anthropic_error, id_header="request-id")
APIS = {
    "/v1/chat/completions": Api(read=read_chat_completion, reply=ChatCompletion, id_prefix="chatcmpl-"),
    "/v1/completions": Api(read=read_completion, reply=Completion, id_prefix="cmpl-"),
    "/v1/responses": Api(read=read_response, reply=Response, id_prefix="resp_"),
    "/v1/messages": replace(ANTHROPIC, read=read_message, reply=Message, id_prefix="msg_"),
}
_POLLED = ("/health", "/metrics")  # these are logged only when they fail


@dataclass(frozen=True)
class Limits:
    max_requests: int = 4096  # counted in choices (prompts times n), queued or running
    max_body_bytes: int = 8 * 2**20
    max_pending_bytes: int = 256 * 2**20  # over all bodies that are arriving or waiting to be parsed
    client_timeout_s: float = 60.0  # for a client to send its body, or to read what the server wrote
    keep_alive_s: float = 5.0  # between keep-alive events on a silent stream


@dataclass(frozen=True)
class Service:
    names: tuple[str, ...]  # the served model names; replies carry the first
    api_keys: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # allowed Host names in addition to loopback, or *
    template_kwargs: Json = field(default_factory=dict)  # defaults, which a request's values override
    trace: bool = False


class Server:
    def __init__(self, llm: AsyncLLM, service: Service, limits: Limits) -> None:
        self._llm = llm
        self._service = service
        self._admission = Admission(limits.max_requests, max(len(service.api_keys), 1))
        self._metrics = Metrics(llm)
        self._receiver = Receiver(limits.max_body_bytes, limits.max_pending_bytes, limits.client_timeout_s)
        self._preparer = Preparer(llm, service.template_kwargs, self._admission.most_for_a_key)
        self._sender = Sender(limits.client_timeout_s, limits.keep_alive_s)
        self._tracer = Tracer(llm._client) if service.trace else None
        self._tracing = asyncio.Lock()
        self._created = int(time.time())
        self._version = _version()
        self._draining = False

    def runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._unrouted])

        def post(path: str, route: Route, api: Api = PLAIN) -> None:
            app.router.add_post(path, partial(self._visit, route, api))

        def get(path: str, route: Route) -> None:
            app.router.add_get(path, partial(self._visit, route, PLAIN))

        for path, api in APIS.items():
            post(path, partial(self._generate, api), api)
        post("/v1/messages/count_tokens", partial(self._convert, count_tokens), ANTHROPIC)
        post("/tokenize", partial(self._convert, tokenize))
        post("/detokenize", partial(self._convert, detokenize))
        get("/v1/models", self._models)
        get("/v1/models/{name:.+}", self._models)
        get("/version", self._tell_version)
        get("/health", self._health)
        get("/metrics", self._scrape)
        get("/trace", self._trace)
        # A disconnect cancels the handler, and with it the request, even while nothing is being written.
        # Only `Receiver` decompresses a body, so that nobody without a key can make the server do so.
        return web.AppRunner(
            app,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=http_log,
            shutdown_timeout=0.5,
        )

    async def drain(self) -> None:
        """Refuses new requests, and returns when those in progress have been answered."""
        self._draining = True
        await self._admission.until_all_are_free()

    @web.middleware
    async def _unrouted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.http_exception:
            api = ANTHROPIC if request.path.startswith("/v1/messages") else PLAIN
            return await self._visit(_refuse_route, api, request)
        return await handler(request)

    async def _visit(self, route: Route, api: Api, request: web.Request) -> web.StreamResponse:
        """Handle one HTTP request, then add the common headers and record its metrics, trace and log line."""
        resource = request.match_info.route.resource
        visit = Visit(resource.canonical if resource else "none", api.id_prefix, self._metrics)
        visit.headers[api.id_header] = visit.id
        visit.headers |= access.cors_headers(request, self._service.origins)
        status = CLIENT_LEFT
        try:
            response = await self._answer(route, api, request, visit)
            if not response.prepared:
                response.headers.update(visit.headers)
            status = response.status
            self._metrics.responses.labels(status).inc()
            return response
        finally:
            if aborted := sum(output.result is None for output in visit.outputs):
                self._metrics.finished.labels("abort").inc(aborted)
            if self._tracer:
                self._tracer.end(visit)
            if status != 200 or visit.route not in _POLLED:
                visit.log(status)

    async def _answer(self, route: Route, api: Api, request: web.Request, visit: Visit) -> web.StreamResponse:
        """Check access and run the route. Any exception becomes an error reply in the API's format."""
        try:
            service = self._service
            if access.is_preflight(request):
                return access.answer_preflight(request, service.origins)
            visit.caller = access.identify(request, service.api_keys)
            if not service.api_keys:
                access.refuse_foreign_pages(request, service.origins, service.hosts)
            return await route(request, visit)
        except Exception as error:
            visit.refusal = refusal = as_refusal(error)
            return web.json_response(api.error(refusal), status=refusal.status, headers=refusal.headers)

    def _check_serving(self) -> None:
        if self._llm.error:
            raise Refusal(503, str(self._llm.error))
        if self._draining:
            raise Refusal(503, "the server is shutting down")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, *self._service.names):
            message = f"model {brief(name)} is not served here; {' or '.join(self._service.names)} is"
            raise Refusal(404, message, code="model_not_found", param="model")

    async def _generate(self, api: Api, request: web.Request, visit: Visit) -> web.StreamResponse:
        caller = visit.caller

        def prepare(body: bytearray, may_be_slow: bool) -> tuple[Job, Reply]:
            assert api.read and api.reply
            call = api.read(load(body))
            self._check_model(call.model)
            if call.needs_grammar and not may_be_slow:
                raise TooSlowHere
            params = replace(call.params, cache_salt=caller.salt(call.params.cache_salt))
            job = self._preparer.prepare(replace(call, params=params, account=caller.account))
            return job, api.reply(job, visit.id, self._service.names[0])

        self._check_serving()
        # One slot is taken before the body is read, which also bounds the number of bodies in memory.
        with self._admission.take(caller.account, 1):
            job, reply = await self._receiver.receive(request, prepare)
            with self._admission.take(caller.account, len(job.outputs) - 1):
                visit.outputs, visit.ignored = job.outputs, job.call.ignored
                async with aclosing(self._advance(visit, reply)) as grown:
                    if job.call.stream:
                        return await self._sender.stream(request, visit.headers, reply, grown)
                    async for _ in grown:
                        pass
                return await self._sender.document(request, visit.headers, reply.whole())

    async def _advance(self, visit: Visit, reply: Reply) -> AsyncGenerator[int, None]:
        """Runs the request, and yields the index of an output whenever it has grown."""
        if self._tracer:
            self._tracer.begin(visit)
        async with aclosing(self._llm.run(visit.outputs)) as chunks:
            async for chunk in chunks:
                visit.stopwatch.observe(chunk)
                if chunk.result and chunk.result.finish_reason == "error":
                    raise Refusal(500, f"the request failed: {chunk.result.error}")
                reply.add(chunk)
                yield chunk.index

    async def _convert(
        self, convert: Callable[[Preparer, Json], Json], request: web.Request, visit: Visit
    ) -> web.StreamResponse:
        """Serve a route that only converts between text and tokens, and generates nothing."""

        def answer(data: bytearray, may_be_slow: bool) -> Json:
            body = top_fields(load(data))
            self._check_model(model_name(body))
            body.pop("cache_salt", None)
            return convert(self._preparer, body)

        self._check_serving()
        with self._admission.take(visit.caller.account, 1):
            return await self._sender.document(
                request, visit.headers, await self._receiver.receive(request, answer)
            )

    async def _models(self, request: web.Request, visit: Visit) -> web.Response:
        """List the served models, or describe one, with both OpenAI's and Anthropic's fields."""

        def card(name: str) -> Json:
            return {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "nebulasd",
                "root": self._llm.options.target,
                "max_model_len": self._llm.max_model_len,
                "type": "model",
                "display_name": name,
                "created_at": datetime.fromtimestamp(self._created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                "max_input_tokens": self._llm.max_model_len - 1,
                "max_tokens": self._llm.max_model_len - 1,
            }

        self._check_model(name := request.match_info.get("name"))
        names = self._service.names
        paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        listing = {"object": "list", "data": [card(each) for each in names], **paging}
        return web.json_response(card(name) if name else listing)

    async def _tell_version(self, request: web.Request, visit: Visit) -> web.Response:
        return web.json_response({"version": self._version})

    async def _health(self, request: web.Request, visit: Visit) -> web.Response:
        self._check_serving()
        return web.json_response({"status": "ok"})

    async def _scrape(self, request: web.Request, visit: Visit) -> web.Response:
        body = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _trace(self, request: web.Request, visit: Visit) -> web.StreamResponse:
        if not self._tracer:
            raise Refusal(404, "this server keeps no trace; start it with --enable-trace")
        if self._tracing.locked():
            raise busy("another trace is being sent")
        async with self._tracing:
            return await self._sender.document(request, visit.headers, await self._tracer.take())


async def _refuse_route(request: web.Request, visit: Visit) -> web.StreamResponse:
    error = request.match_info.http_exception
    assert error
    routes = [route for route in request.app.router.routes() if route.method != "HEAD"]
    known = ", ".join(f"{route.method} {route.resource.canonical}" for route in routes if route.resource)
    message = f"{request.method} {request.path[:100]} is no route; there are {known}"
    headers = {"Allow": error.headers["Allow"]} if error.status == 405 else None
    raise Refusal(error.status, message, headers=headers)


def _version() -> str:
    try:
        return metadata.version("nebulasd")
    except metadata.PackageNotFoundError:
        return "unknown"  # a source tree that is not installed
