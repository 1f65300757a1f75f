"""A run's records as a timeline in the Trace Event format, which Perfetto opens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nebulasd.scheduler.messages import STAGES
from nebulasd.scheduler.records.stats import Record

TRACKS = ("compute", "host to device", "device to host", "bank 0", "bank 1")


@dataclass(frozen=True)
class Caller:
    """A client that sent some of the engine's requests and waited for them, such as one HTTP request."""

    name: str
    requests: tuple[int, ...]
    start: float
    end: float


def spans(record: Record) -> Iterator[tuple[int, str, float, float]]:
    """Yield (track, name, start, end) for a batch's compute, its copies, and its bank's states."""
    for track, (name, times) in enumerate(
        [(STAGES[record.stage], record.compute), ("fetch", record.fetch), ("export", record.export)]
    ):
        if times:
            yield track, name, *times
    filled = record.fetch[1] if record.fetch else record.prepared
    marks = [record.prepared, filled, *(record.compute or ()), record.freed]  # `freed` may be 0
    for name, start, end in zip(("FILLING", "READY", "COMPUTING", "EXPORTING"), marks, marks[1:]):
        if end - start >= 1e-6:
            yield 3 + record.bank, name, start, end


def path(records: Sequence[Record]) -> list[Record]:
    """The batches of the request that visited the most workers, in order."""
    ran = sorted((r for r in records if r.compute), key=lambda r: r.compute or ())
    id_lists: list[list[int]] = [[] if r.requests is None else r.requests.tolist() for r in ran]
    visits = Counter(
        id for id, _ in dict.fromkeys((id, r.worker) for r, ids in zip(ran, id_lists) for id in ids)
    )
    return [r for chosen, _ in visits.most_common(1) for r, ids in zip(ran, id_lists) if chosen in ids]


def timeline(records: Sequence[Record], callers: Sequence[Caller] = ()) -> dict[str, Any]:
    """Return the trace. Each caller that overlaps the records gets a span, and batches name their callers."""
    origin = min((record.prepared for record in records), default=0.0)
    callers = [caller for caller in callers if caller.end >= origin]
    origin = min([origin, *(caller.start for caller in callers)])
    names = {id: caller.name for caller in callers for id in caller.requests}

    def micros(seconds: float) -> int:
        """Return whole microseconds, since Perfetto drops a span that a rounding error makes overlap."""
        return round((seconds - origin) * 1e6)

    events: list[dict[str, Any]] = []
    for worker, stage in sorted({(record.worker, record.stage) for record in records}):
        name = f"{STAGES[stage]} worker {worker}"
        events.append(dict(ph="M", name="process_name", pid=worker + 1, args=dict(name=name)))
        for track, name in enumerate(TRACKS):
            events.append(dict(ph="M", name="thread_name", **_track(worker, track), args=dict(name=name)))
    for record in records:
        args = dict(rows=record.rows, tokens=record.tokens, depth=record.depth, kv_wait_s=record.kv_wait_s)
        args |= dict(fetched_bytes=record.fetched_bytes, written_bytes=record.written_bytes)
        for track, name, start, end in spans(record):
            times = dict(ts=micros(start), dur=micros(end) - micros(start))
            shown: dict[str, Any] = args if track < 3 else {}
            if track == 0 and names and record.requests is not None:
                caller_names = (names[id] for id in record.requests.tolist() if id in names)
                shown = args | dict(requests=" ".join(dict.fromkeys(caller_names)))
            events.append(dict(ph="X", name=name, **_track(record.worker, track), **times, args=shown))
    for caller in callers:
        span = dict(name=caller.name, cat="request", id=caller.name, pid=0, tid=0)
        events += [dict(ph="b", ts=micros(caller.start), **span), dict(ph="e", ts=micros(caller.end), **span)]
    steps = path(records)
    for i, record in enumerate(steps if len(steps) > 1 else ()):
        phase = {0: "s", len(steps) - 1: "f"}.get(i, "t")  # a flow's start, finish, or a step between
        middle = micros(sum(record.compute or ()) / 2)
        events.append(
            dict(ph=phase, name="request", cat="path", id=1, bp="e", ts=middle, **_track(record.worker, 0))
        )
    return dict(traceEvents=events, displayTimeUnit="ms")


def _track(worker: int, track: int) -> dict[str, int]:
    return dict(pid=worker + 1, tid=10 * (worker + 1) + track)
