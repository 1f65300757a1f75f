"""The control plane between an engine and a worker (appendix E.3): rings of fixed-layout records."""

import os
import struct
from dataclasses import fields
from typing import Any

import numpy as np

from nebulasd.runtime.shared import Arena, Fd
from nebulasd.scheduler import messages as m

_KINDS = (m.Prepare, m.Run, m.Export, m.Fetched, m.Started, m.Done, m.Exported)
_DTYPES: dict[object, np.dtype] = {m.Ints: np.dtype("i4"), m.Floats: np.dtype("f4")}
_PREFIX = struct.Struct("qq")  # a record's size and kind


class _Layout:
    """A header with each scalar and each array's length, then the arrays, padded to 8 bytes."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.fields = [
            (f.name, None if f.type in (int, float) else _DTYPES.get(f.type, m.SAMPLING))
            for f in fields(kind)
        ]
        self.header = struct.Struct("".join("d" if f.type is float else "q" for f in fields(kind)))


_LAYOUTS = [_Layout(kind) for kind in _KINDS]


def encode(message: Any) -> bytes:
    kind = _KINDS.index(type(message))
    layout, header, parts = _LAYOUTS[kind], [], []
    for name, dtype in layout.fields:
        value = getattr(message, name)
        header.append(value if dtype is None else value.size)
        if dtype is not None and value.size:
            parts += [value.astype(dtype, copy=False).tobytes(), bytes(-value.size * dtype.itemsize % 8)]
    body = b"".join([layout.header.pack(*header), *parts])
    return _PREFIX.pack(_PREFIX.size + len(body), kind) + body


def decode(record: bytearray) -> Any:
    layout = _LAYOUTS[_PREFIX.unpack_from(record)[1]]
    values, offset = list(layout.header.unpack_from(record, _PREFIX.size)), _PREFIX.size + layout.header.size
    for i, (_, dtype) in enumerate(layout.fields):
        if dtype is not None:
            values[i] = np.frombuffer(record, dtype, values[i], offset)
            offset += (values[i].nbytes + 7) // 8 * 8
    return layout.kind(*values)


class Ring:
    """A bounded single-producer, single-consumer stream of records.

    The doorbells carry the indices. The producer adds the bytes that it wrote to one eventfd, and the
    consumer adds the bytes that it took to the other. So rings that coalesce lose nothing, the system
    call orders the memory on any processor, and a producer that dies half-way has published nothing.
    """

    def __init__(self, size: int = 1 << 20) -> None:
        self._arena, self._size = Arena(size), size
        self.doorbell = Fd(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self.credit = Fd(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self._position, self._room = 0, size
        self._taken = 0  # by the consumer, and not yet given back
        self.backlog = bytearray()  # the producer's unsent bytes, or the consumer's unfinished record

    def send(self, message: object) -> None:
        """Never blocks. While there is a `backlog`, wait for `credit` and call `flush`."""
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
        while len(self.backlog) >= _PREFIX.size and len(self.backlog) >= (
            n := _PREFIX.unpack_from(self.backlog)[0]
        ):
            messages.append(decode(self.backlog[:n]))
            del self.backlog[:n]
        return messages

    def _advance(self, count: int) -> list[tuple[int, int]]:
        start, end = self._position, self._position + count
        self._position = end % self._size
        return [(start, end)] if end <= self._size else [(start, self._size), (0, self._position)]


def _drain(eventfd: Fd) -> int:
    try:
        return os.eventfd_read(eventfd.number)
    except BlockingIOError:
        return 0
