"""Writes replies, whole or as server-sent events, no faster than their clients read them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext, suppress

from aiohttp import web

from nebulasd.server.calls.body import Json
from nebulasd.server.calls.encoding import BLOCK_BYTES, fragments, next_block
from nebulasd.server.calls.errors import as_refusal
from nebulasd.server.calls.reply import Reply

Headers = Mapping[str, str]


class Sender:
    def __init__(self, timeout_s: float, keep_alive_s: float) -> None:
        self._timeout_s = timeout_s
        self._keep_alive_s = keep_alive_s
        # One thread, since each extra thread would take the GIL from the event loop more often.
        self._encoder = ThreadPoolExecutor(1, "encoder")

    async def document(self, request: web.Request, headers: Headers, value: Json) -> web.StreamResponse:
        response = _response(headers, "application/json")
        return await self._send(request, response, self._blocks(fragments(value)))

    async def stream(
        self, request: web.Request, headers: Headers, reply: Reply, grown: AsyncGenerator[int, None]
    ) -> web.StreamResponse:
        """Send the reply as server-sent events. `grown` yields the index of each output that has grown."""
        response = _response(headers, "text/event-stream")
        return await self._send(request, response, self._events(response, reply, grown))

    async def _events(
        self, response: web.StreamResponse, reply: Reply, grown: AsyncGenerator[int, None]
    ) -> AsyncGenerator[bytes, None]:
        """Yield the bytes of a stream, and write keep-alives while it is silent.

        The opening comes at once, even if it is empty, so that the headers are sent. A prefill can take
        longer than a client waits for them.
        """
        yield reply.opening()
        silent_since: float | None = time.monotonic()  # None while an event is being written

        async def keep_alive() -> None:
            with suppress(ConnectionError):
                while True:
                    await asyncio.sleep(self._keep_alive_s)
                    if silent_since and time.monotonic() - silent_since >= self._keep_alive_s / 2:
                        await response.write(reply.keep_alive())

        keep_alive_task = asyncio.create_task(keep_alive())
        failure = None
        try:
            async for index in grown:
                if not (events := reply.events(index)):  # for example, while reasoning is hidden
                    continue
                silent_since = None
                if isinstance(events, bytes):
                    yield events
                else:
                    async for block in self._blocks(events):
                        yield block
                silent_since = time.monotonic()
        except Exception as error:
            failure = as_refusal(error)
        finally:
            keep_alive_task.cancel()
        yield reply.ending(failure)

    async def _blocks(self, parts: Iterator[str]) -> AsyncGenerator[bytes, None]:
        """Encode `parts` on a thread, a block at a time.

        A block is encoded only after the previous one has been written, so long replies share the thread.
        """
        while block := await asyncio.get_running_loop().run_in_executor(self._encoder, next_block, parts):
            yield block
            if len(block) < BLOCK_BYTES:
                return

    async def _send(
        self, request: web.Request, response: web.StreamResponse, pieces: AsyncGenerator[bytes, None]
    ) -> web.StreamResponse:
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    await response.prepare(request)
                    timer = asyncio.timeout(self._timeout_s) if _may_block(request, piece) else None
                    async with timer or nullcontext():
                        await response.write(piece)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()  # a graceful close would wait for the client to read
        return response


def _response(headers: Headers, content_type: str) -> web.StreamResponse:
    return web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache", **headers})


def _may_block(request: web.Request, piece: bytes) -> bool:
    """Whether writing `piece` may block, and so needs a timeout.

    A short piece cannot block while the write buffer is empty, and a timer would cost as much as the write.
    """
    return len(piece) > 4096 or not request.transport or request.transport.get_write_buffer_size() > 0
