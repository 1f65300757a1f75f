"""Routes updates from the engine's reader thread to the thread or event loop that made each call."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from nebulasd.output import Output
from nebulasd.results import Chunk
from nebulasd.runtime.client import Client, EngineError, check_owner
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import Request, Update

if TYPE_CHECKING:
    from nebulasd.runtime.inline import InlineClient

Post = Callable[[Callable[[], None]], object]  # schedules a function on the caller's thread


class PendingCall:
    """The outputs of one API call. Only the caller's thread uses this object."""

    def __init__(self, outputs: list[Output], post: Post, wake: Callable[[], None] = lambda: None) -> None:
        self.open = {output.request.id: output for output in outputs}
        self.post = post
        self._wake = wake
        self._unread: dict[int, Output] = {}
        self._error: EngineError | None = None

    @property
    def done(self) -> bool:
        return not self.open and not self._unread

    def feed(self, update: Update) -> tuple[bool, Request | None]:
        """Apply an update. Return (whether to cancel its request, a request to run instead or None)."""
        output = self.open.get(update.id)
        if output is None:
            return False, None
        output.feed(update)
        if update.tokens or output.result:
            self._unread[output.index] = output
            self._wake()
        if not output.result and output.running.id == update.id:
            return False, None
        del self.open[update.id]
        still_running = update.finish is None
        if output.result:
            return still_running, None
        self.open[output.running.id] = output
        return still_running, output.running

    def fail(self, error: EngineError) -> None:
        self._error = error
        self._wake()

    def chunks(self) -> Iterator[Chunk]:
        """Yield what has arrived since the last call, as one chunk for each output that has grown."""
        while self._unread:
            for index in list(self._unread):
                yield self._unread.pop(index).take()
        if self._error and self.open:
            raise EngineError(*self._error.args)  # a copy, or all callers would share one traceback


class Router:
    """Owns the engine's client. It has no reference to the `LLM`, so an unclosed `LLM` can be collected."""

    def __init__(self, options: Options, blocking: bool = False) -> None:
        """`blocking` says that callers wait for their results, so that their threads can run the engine."""
        self._jobs: dict[int, PendingCall] = {}
        self._pid = os.getpid()
        self.client: Client | InlineClient
        self._inline: InlineClient | None = None
        if blocking and options.executor == "inline":
            from nebulasd.runtime import inline  # only this executor imports torch into the caller's process

            self.client = self._inline = inline.InlineClient(options, self._on_updates, self._fail)
        else:
            self.client = Client(options, self._on_updates, self._fail)

    def check_process(self) -> None:
        check_owner(self._pid)

    def run_inline(self, until: Callable[[], bool]) -> None:
        """Lend the caller's thread to an inline engine. Any other engine runs by itself."""
        if self._inline:
            self._inline.run_until(until)

    @contextmanager
    def running(self, job: PendingCall) -> Iterator[None]:
        """Submit a call's requests, and cancel the unfinished ones however the block ends."""
        self.check_process()
        ids = [
            *job.open,
            *(output.continuation.request.id for output in job.open.values() if output.continuation),
        ]
        try:
            self._jobs.update(dict.fromkeys(ids, job))
            self.client.submit([output.request for output in job.open.values()])
            yield
        finally:
            for id in ids:
                self._jobs.pop(id, None)
            self._cancel(list(job.open))
            job.open.clear()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self.client.close()
        self._fail(EngineError("the engine was closed"))

    def _on_updates(self, updates: list[Update]) -> None:
        # One post per event loop, not per stream: each costs a system call and the interpreter lock.
        batches: dict[Post, list[tuple[PendingCall, Update]]] = defaultdict(list)
        for update in updates:
            if job := self._jobs.get(update.id):
                batches[job.post].append((job, update))
        for post, batch in batches.items():
            _send(post, self._feed, batch)

    def _feed(self, batch: list[tuple[PendingCall, Update]]) -> None:
        dropped, continuations = [], []
        for job, update in batch:
            drop, continuation = job.feed(update)
            if drop:
                dropped.append(update.id)
            if continuation:
                continuations.append(continuation)
        self._cancel(dropped)
        if continuations:
            with suppress(EngineError):  # `_fail` tells the callers
                self.client.submit(continuations)

    def _cancel(self, ids: list[int]) -> None:
        if ids:
            self.client.cancel(ids)

    def _fail(self, error: EngineError) -> None:
        for job in set(self._jobs.copy().values()):
            _send(job.post, job.fail, error)


def _send(post: Post, function: Callable[..., None], argument: object) -> None:
    with suppress(RuntimeError):  # the caller's event loop has closed
        post(lambda: function(argument))
