"""Receives and parses request bodies, with bounds on the memory and the threads that they use."""

import asyncio
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from aiohttp import web

from nebulasd.server.calls.errors import Refusal, busy

# A body up to this size is parsed and tokenized on the event loop. That takes less time than a busy loop
# would need to get the result from a thread.
INLINE_BYTES = 8192
LARGE_BYTES = 2**17  # larger bodies are parsed one at a time, since parsing multiplies their memory
SLOW_THREADS = 4  # so that one hard schema does not hold up the other schemas

Parsed = TypeVar("Parsed")


class TooSlowHere(Exception):
    """Raised by a parser whose work is not bounded by the body's size, such as compiling a schema."""


class Receiver:
    def __init__(self, max_body_bytes: int, max_pending_bytes: int, timeout_s: float) -> None:
        self._max_body_bytes = max_body_bytes
        self._max_pending_bytes = max(max_pending_bytes, max_body_bytes)
        self._timeout_s = timeout_s
        self._pending_bytes = 0
        self._large_executor = ThreadPoolExecutor(1, "large-bodies")
        self._slow_executor = ThreadPoolExecutor(SLOW_THREADS, "slow-bodies")
        self._large_slow_executor = ThreadPoolExecutor(1, "large-slow-bodies")

    async def receive(self, request: web.Request, parse: Callable[[bytearray, bool], Parsed]) -> Parsed:
        """Read the body and return `parse(body, may_be_slow)`. Unlike `request.read`, keep no copy of it.

        `parse` first runs with `may_be_slow` false. If it raises `TooSlowHere`, it runs again, with true, on
        a thread reserved for slow work. Only the raw bytes are kept in between, since they are what
        `max_pending_bytes` counts.
        """
        body = bytearray()
        try:
            await self._read_body(request, body)
            run = asyncio.get_running_loop().run_in_executor
            is_large = len(body) > LARGE_BYTES
            with suppress(TooSlowHere):
                if len(body) <= INLINE_BYTES:
                    return parse(body, False)
                return await run(self._large_executor if is_large else None, parse, body, False)
            return await run(
                self._large_slow_executor if is_large else self._slow_executor, parse, body, True
            )
        finally:
            self._pending_bytes -= len(body)
            body.clear()  # a traceback, or a cancelled call in an executor's queue, still refers to it

    async def _read_body(self, request: web.Request, body: bytearray) -> None:
        self._check_size(request.content_length or 0)
        encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(415, "the body's Content-Encoding must be gzip, deflate or none")
        inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)  # accepts a gzip or a zlib header
        received = 0
        try:
            async with asyncio.timeout(self._timeout_s):
                async for data in request.content.iter_any():
                    received += len(data)
                    self._check_size(received)
                    if encoding != "identity":
                        data = inflater.decompress(data, self._max_body_bytes + 1 - len(body))
                    body += data
                    self._pending_bytes += len(data)
                    self._check_size(len(body))
                    if len(body) > INLINE_BYTES and self._pending_bytes > self._max_pending_bytes:
                        raise busy(f"over {self._max_pending_bytes} bytes of bodies are waiting to be read")
        except (web.RequestPayloadError, zlib.error) as error:
            raise ValueError(f"the body cannot be read: {error}") from None
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {self._timeout_s:g} s") from None

    def _check_size(self, size: int) -> None:
        if size > (most := self._max_body_bytes):
            raise Refusal(413, f"the body is over the limit of {most} bytes (--max-body-bytes)")
