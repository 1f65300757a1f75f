"""`GET /trace`: a timeline of the latest batches, with the request ids that replies and the log use."""

import asyncio
import math
import time
from collections import deque
from dataclasses import replace

from nebulasd.runtime.client import Client
from nebulasd.scheduler.records.stats import Record
from nebulasd.scheduler.records.trace import Caller, timeline
from nebulasd.server.calls.body import Json
from nebulasd.server.visits import Visit

# A trace holds the latest batches that stay within the first two bounds.
MAX_BATCHES = 4096
MAX_SEQUENCES = 2**16  # batch sizes, summed over the batches, since each batch lists its requests
MAX_CHOICES = 2**14  # finished choices whose request ids are remembered


class Tracer:
    def __init__(self, client: Client) -> None:
        client.keep_records(MAX_BATCHES)
        self._client = client
        self._running: dict[str, Caller] = {}
        self._ended: deque[Caller] = deque()
        self._ended_choices = 0

    def begin(self, visit: Visit) -> None:
        ids = tuple(output.request.id for output in visit.outputs)
        self._running[visit.id] = Caller(visit.id, ids, start=visit.stopwatch.arrival, end=math.inf)

    def end(self, visit: Visit) -> None:
        if caller := self._running.pop(visit.id, None):
            self._ended.append(replace(caller, end=time.monotonic()))
            self._ended_choices += len(caller.requests)
            while self._ended_choices > MAX_CHOICES:
                self._ended_choices -= len(self._ended.popleft().requests)

    async def take(self) -> Json:
        # Records are fetched before callers are listed, so that no batch has a request newer than that list.
        records = _latest(await asyncio.to_thread(self._client.records, MAX_BATCHES))
        now = time.monotonic()
        callers = [*self._ended, *(replace(caller, end=now) for caller in self._running.values())]
        trace = await asyncio.to_thread(timeline, records, callers)
        return trace | {"traceEvents": iter(trace["traceEvents"])}


def _latest(records: list[Record]) -> list[Record]:
    sequences = 0
    for index in reversed(range(len(records))):
        sequences += records[index].rows
        if sequences > MAX_SEQUENCES:
            return records[index + 1 :]
    return records
