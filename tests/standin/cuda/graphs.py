"""Graphs. A capture runs nothing, and a replay repeats its work on the tensors that it saw."""

from contextlib import contextmanager

from tests.standin.cuda import memory, streams


class Pool:
    """Memory for what graphs allocate. Graphs that share it take turns, so the largest sets its size."""

    def __init__(self):
        self._bytes = 0

    def grow(self, gpu, size):
        if size > self._bytes:
            memory.ALLOCATORS[gpu].hold(self, size - self._bytes)
            self._bytes = size


class Graph:
    def __init__(self):
        self.nodes = []
        self.borrowed = []  # weak references to cuBLAS workspaces
        self._stream = None
        self._pool = None
        self._bytes = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream = streams.current_stream()
        if self._stream in streams.DEFAULT_STREAMS:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._stream.forbid_capture("another capture")
        self._pool = pool or Pool()
        self._stream.capture = self

    def allocate(self, size):
        self._bytes += size
        self._pool.grow(self._stream.device.index, self._bytes)

    def capture_end(self):
        if streams.current_stream() is not self._stream:
            raise RuntimeError("a capture must end on the stream that it began on")
        self._stream.capture = None

    def replay(self):
        if not all(workspace() for workspace in self.borrowed):
            raise RuntimeError("this graph's cuBLAS workspace went with the thread that captured it")
        streams.current_stream(self._stream.device).issue(self._run)

    def _run(self):
        for node in self.nodes:
            node()


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    with streams.use_stream(stream or streams.Stream()):
        graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            graph.capture_end()
