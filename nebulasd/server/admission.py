"""Limits the requests in progress (`--max-requests`), and guarantees each API key a share of them."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from nebulasd.server.calls.errors import busy


class Admission:
    """Half of the slots are reserved for the keys in equal shares. The rest are first come, first served."""

    def __init__(self, limit: int, keys: int) -> None:
        self._limit = limit
        self._reserved = min(max(limit // (2 * keys), 1), limit // keys)  # for each key
        self._common = limit - keys * self._reserved
        self._taken = Counter[int]()
        self._all_free = asyncio.Event()
        self.most_for_a_key = self._reserved + self._common

    @contextmanager
    def take(self, key: int, count: int) -> Iterator[None]:
        """Occupy `count` slots for the API key with index `key`, or raise a 429 if they are not free."""
        taken = self._taken + Counter({key: count})
        if sum(max(slots - self._reserved, 0) for slots in taken.values()) > self._common:
            raise busy(
                f"this key's share of the queue is full; all share {self._limit} requests (--max-requests)"
            )
        self._taken = taken
        try:
            yield
        finally:
            self._taken -= Counter({key: count})
            if not self._taken:
                self._all_free.set()

    async def until_all_are_free(self) -> None:
        while self._taken:
            self._all_free.clear()
            await self._all_free.wait()
