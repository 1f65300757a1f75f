"""Writes replies at the pace at which their clients read."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext

from aiohttp import web

from nebulasd.server.calls.body import Json
from nebulasd.server.calls.encoding import BLOCK_BYTES, fragments, next_block
from nebulasd.server.calls.errors import as_refusal
from nebulasd.server.calls.reply import Reply

Headers = Mapping[str, str]


class Sender:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        # One thread, since each one more would take the interpreter lock from the event loop more often.
        self._encoder = ThreadPoolExecutor(1, "encoder")

    async def document(self, request: web.Request, headers: Headers, value: Json) -> web.StreamResponse:
        return await self._send(request, headers, "application/json", self._blocks(fragments(value)))

    async def stream(
        self, request: web.Request, headers: Headers, reply: Reply, grown: AsyncGenerator[int, None]
    ) -> web.StreamResponse:
        """`grown` yields the index of an output whenever the reply has more of it."""
        return await self._send(request, headers, "text/event-stream", self._events(reply, grown))

    async def _events(self, reply: Reply, grown: AsyncGenerator[int, None]) -> AsyncGenerator[bytes, None]:
        started = False
        failure = None
        try:
            async for index in grown:
                if isinstance(events := reply.events(index), bytes):
                    yield events
                else:
                    async for block in self._blocks(events):
                        yield block
                started = True
        except Exception as error:
            if not started:
                raise
            failure = as_refusal(error)
        yield reply.ending(failure)

    async def _blocks(self, parts: Iterator[str]) -> AsyncGenerator[bytes, None]:
        """A block is encoded only once the client has taken the one before, so long replies take turns."""
        while block := await asyncio.get_running_loop().run_in_executor(self._encoder, next_block, parts):
            yield block
            if len(block) < BLOCK_BYTES:
                return

    async def _send(
        self, request: web.Request, headers: Headers, content_type: str, pieces: AsyncGenerator[bytes, None]
    ) -> web.StreamResponse:
        """The headers go with the first piece, so a request that fails before it gets a true status."""
        response = web.StreamResponse(
            headers={"Content-Type": content_type, "Cache-Control": "no-cache", **headers}
        )
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    await response.prepare(request)
                    timer = asyncio.timeout(self._timeout_s) if _may_block(request, piece) else None
                    async with timer or nullcontext():
                        await response.write(piece)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()  # a polite close would wait for the client to read
        return response


def _may_block(request: web.Request, piece: bytes) -> bool:
    """A timer costs as much as a short event, which cannot block while all before it has left."""
    return len(piece) > 4096 or not request.transport or request.transport.get_write_buffer_size() > 0
