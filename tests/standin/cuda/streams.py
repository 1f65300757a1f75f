"""Streams and events. Work runs as late as CUDA allows: when the host, or work that it awaits, needs it."""

import threading
import time
from collections import deque
from contextlib import contextmanager

import torch

from tests.standin import settings

_running = threading.RLock()  # one for all streams, since any may wait for any other


@contextmanager
def on_host():
    """Inside, torch is its plain self, and every tensor is the CPU tensor that it really is."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class _Current(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}


current = _Current()


def gpu_index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and not 0 <= index < settings.GPUS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return current.gpu if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", gpu_index(device))
        self.capture = None  # the graph that takes this stream's work
        self.issued = 0
        self._started = 0
        self._queue = deque()

    def issue(self, work):
        if self.capture:
            self.capture.nodes.append(work)
            return
        with _running:
            self._queue.append(work)
            self.issued += 1
            _busy.add(self)

    def run_until(self, count):
        with _running, on_host(), torch.inference_mode():
            while self._started < count:
                self._started += 1
                self._queue.popleft()()
            if not self._queue:
                _busy.discard(self)

    def forbid_capture(self, what):
        if self.capture:
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")

    def synchronize(self):
        self.forbid_capture("waiting for the GPU")
        self.run_until(self.issued)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


_busy = set()
DEFAULT_STREAMS = [Stream(gpu) for gpu in range(settings.GPUS)]  # as in torch, no other stream waits for them


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._timed = enable_timing
        self._stream = None
        self._count = 0
        self._time = None

    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._time = None
        self._stream.issue(self._happen)
        self._count = self._stream.issued

    def _happen(self):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        recorded, count = self._stream, self._count
        if recorded:
            (stream or current_stream()).issue(lambda: recorded.run_until(count))

    def synchronize(self):
        if self._stream:
            self._stream.forbid_capture("waiting for an event")
            self._stream.run_until(self._count)

    def query(self):
        self.synchronize()  # or a caller that polls would never see it happen
        return True

    def elapsed_time(self, end):
        if not (self._timed and end._timed) or None in (self._time, end._time):
            raise RuntimeError("both events must have timing enabled, and have completed")
        return 1e3 * (end._time - self._time)


def current_stream(device=None):
    gpu = gpu_index(device)
    return current.streams.get(gpu, DEFAULT_STREAMS[gpu])


def set_device(device):
    current.gpu = gpu_index(device)


@contextmanager
def use_device(device):
    before = current.gpu
    set_device(device)
    try:
        yield
    finally:
        current.gpu = before


@contextmanager
def use_stream(stream):
    stream = stream or current_stream()
    before = current_stream(stream.device)
    current.streams[stream.device.index] = stream
    try:
        with use_device(stream.device):
            yield
    finally:
        current.streams[stream.device.index] = before


def synchronize(device=None):
    current_stream(device).forbid_capture("waiting for the GPU")
    with _running:
        for stream in list(_busy):
            if stream.device.index == gpu_index(device):
                stream.run_until(stream.issued)
