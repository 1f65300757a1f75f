"""The control plane between an engine and a worker (appendix E.3): ring buffers of fixed-layout records."""

import os
import struct
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from nebulasd.runtime.fleet.shared import Arena, Fd
from nebulasd.scheduler import messages as m

_KINDS = (m.Prepare, m.Run, m.Export, m.Fetched, m.Started, m.Done, m.Exported)
_DTYPES: dict[object, np.dtype] = {m.Ints: np.dtype("i4"), m.Floats: np.dtype("f4")}
_PREFIX = struct.Struct("qq")  # a record's size and kind


def _leaves(kind: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the (dotted path, type) of each number and array in a message type, nested ones included."""
    for name, part in kind.__annotations__.items():
        yield from _leaves(part, f"{path}{name}.") if hasattr(part, "_fields") else [(path + name, part)]


def _builder(kind: Any) -> Callable[[Iterator[Any]], Any]:
    """Return a function that builds a message of this type from an iterator over its leaves."""
    parts = {name: _builder(p) if hasattr(p, "_fields") else next for name, p in kind.__annotations__.items()}
    return lambda leaves: kind(**{name: build(leaves) for name, build in parts.items()})


class _Layout:
    """A message type's wire format: a header with each number and each array's length, then the arrays."""

    def __init__(self, kind: Any) -> None:
        paths, types = zip(*_leaves(kind))
        self.number = _KINDS.index(kind)
        self.read = attrgetter(*paths)
        self.build = _builder(kind)
        self.arrays = [(i, _DTYPES.get(t, m.SAMPLING)) for i, t in enumerate(types) if t not in (int, float)]
        self.header = struct.Struct(_PREFIX.format + "".join("d" if t is float else "q" for t in types))


_LAYOUTS = {kind: _Layout(kind) for kind in _KINDS}


def encode(message: Any) -> bytes:
    layout = _LAYOUTS[type(message)]
    leaves = list(layout.read(message))
    parts = []
    for i, dtype in layout.arrays:
        values = leaves[i]
        leaves[i] = values.size
        if leaves[i]:
            parts.append((values if values.dtype is dtype else values.astype(dtype)).tobytes())
    body = b"".join(parts)
    return layout.header.pack(layout.header.size + len(body), layout.number, *leaves) + body


def decode(record: bytearray) -> Any:
    layout = _LAYOUTS[_KINDS[_PREFIX.unpack_from(record)[1]]]
    leaves = list(layout.header.unpack_from(record)[2:])
    offset = layout.header.size
    for i, dtype in layout.arrays:
        leaves[i] = np.frombuffer(record, dtype, leaves[i], offset) if leaves[i] else np.empty(0, dtype)
        offset += leaves[i].nbytes
    return layout.build(iter(leaves))


class Ring:
    """A bounded single-producer, single-consumer queue of records in shared memory.

    Two eventfds replace shared head and tail indices. The producer adds the bytes that it wrote to
    `doorbell`, and the consumer adds the bytes that it took to `credit`. So coalesced notifications lose
    nothing, the system call orders memory on any processor, and a producer that dies in the middle of a write
    has published nothing.
    """

    def __init__(self, size: int = 1 << 20) -> None:
        self._arena = Arena(size)
        self._size = size
        self.doorbell = Fd(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self.credit = Fd(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self._position = 0
        self._room = size  # bytes that the producer may write without more credit
        self._taken = 0  # bytes that the consumer has read and not yet returned as credit
        self.backlog = bytearray()  # the producer's unsent bytes, or the consumer's unfinished record

    def send(self, message: object) -> None:
        """Send without blocking. While a `backlog` remains, the caller must wait for `credit` and `flush`."""
        self.backlog += encode(message)
        self.flush()

    def flush(self) -> None:
        if len(self.backlog) > self._room:
            self._room += _drain(self.credit)
        count = min(len(self.backlog), self._room)
        for start, stop in self._advance(count):
            self._arena.bytes[start:stop] = self.backlog[: stop - start]
            del self.backlog[: stop - start]
        if count:
            self._room -= count
            os.eventfd_write(self.doorbell.number, count)

    def receive(self) -> list[Any]:
        count = _drain(self.doorbell)
        for start, stop in self._advance(count):
            self.backlog += self._arena.bytes[start:stop]
        self._taken += count
        if 2 * self._taken >= self._size:
            os.eventfd_write(self.credit.number, self._taken)
            self._taken = 0
        messages = []
        while len(self.backlog) >= _PREFIX.size:
            size = _PREFIX.unpack_from(self.backlog)[0]
            if len(self.backlog) < size:
                break
            messages.append(decode(self.backlog[:size]))
            del self.backlog[:size]
        return messages

    def _advance(self, count: int) -> list[tuple[int, int]]:
        """Move on by `count` bytes, and return their (start, stop) spans: two if they wrap around."""
        start, end = self._position, self._position + count
        self._position = end % self._size
        return [(start, end)] if end <= self._size else [(start, self._size), (0, self._position)]


def _drain(eventfd: Fd) -> int:
    try:
        return os.eventfd_read(eventfd.number)
    except BlockingIOError:
        return 0
