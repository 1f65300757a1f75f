"""Starts the engine process and talks to it from the user's process. It never imports torch or uses CUDA."""

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from nebulasd.files import replacing, spare_inputs, writable
from nebulasd.runtime.fleet.fleet import STARTUP_TIMEOUTS, TICK_S, EngineError
from nebulasd.runtime.setup.layout import Setup, read_stages, with_models
from nebulasd.runtime.setup.options import PLUGIN_OPTIONS, Options
from nebulasd.runtime.setup.preflight import check_machine
from nebulasd.runtime.setup.summary import announce
from nebulasd.scheduler.messages import TARGET, Request, Update
from nebulasd.scheduler.plugins import GivenClass
from nebulasd.scheduler.policies import make_policy
from nebulasd.scheduler.records.stats import Record, Stats, WorkerInfo
from nebulasd.scheduler.records.trace import timeline

__all__ = ["BaseClient", "Client", "EngineError", "check_owner"]

SUBMIT_SIZE = 4096  # requests per message, since the engine's heartbeat stops while it unpickles one


class BaseClient:
    """What the clients of all executors share. It checks the options and downloads the models."""

    def __init__(
        self, options: Options, synthetic_acceptance: float | None = None, record: bool = False
    ) -> None:
        self._trace = writable(options.trace, "trace") if options.trace else None
        if self._trace:
            spare_inputs("trace", self._trace, (vars(options) | dict(trace=None)).values())
        if synthetic_acceptance is not None:
            options = options.without_default_lookup()
        self.options = with_models(options)
        make_policy(self.options)  # refuses a bad policy before anything is downloaded
        if options.runs_here:
            check_machine(self.options)
        self._setup = Setup(
            self.options, read_stages(self.options), synthetic_acceptance, record or bool(self._trace)
        )
        print(announce(self._setup), file=sys.stderr)
        self.vocab = self._setup.stages[TARGET].vocab
        self.error: EngineError | None = None
        self.max_len = 0  # until the engine is ready
        self._closed = False
        self._owner = os.getpid()

    @property
    def max_len_reason(self) -> str:
        if self.max_len < self._setup.stages[TARGET].max_len:
            return f"a worker's KV pool of {self.max_len} tokens (device_kv_tokens)"
        return "max_model_len" if self.options.max_model_len else "the model's length"

    def _check(self) -> None:
        check_owner(self._owner)
        if self.error or self._closed:
            raise EngineError(str(self.error or "the engine is closed"))

    def _write_trace(self, records: list[Record]) -> None:
        assert self._trace
        with replacing(self._trace) as file:
            file.write_text(json.dumps(timeline(records)))


class Client(BaseClient):
    """Starts the engine and returns at once. Callbacks run on its reader thread, and must not block.

    `synthetic_acceptance` and `record` (keep each batch's Record) are for benchmarks.
    """

    def __init__(
        self,
        options: Options,
        on_updates: Callable[[list[Update]], None],
        on_death: Callable[[EngineError], None],
        *,
        synthetic_acceptance: float | None = None,
        record: bool = False,
    ) -> None:
        if options.executor == "inline":
            raise ValueError(
                "executor inline works with LLM, `generate` and `chat`, whose calls block, and "
                "not with AsyncLLM, `serve` or this benchmark; use executor local"
            )
        if options.executor == "ray" and not find_spec("ray"):
            raise ValueError("executor `ray` needs Ray; install NebulaSD with its `ray` extra")
        _pack_plugins(options)
        super().__init__(options, synthetic_acceptance, record)
        self._on_updates = on_updates
        self._on_death = on_death
        self._ready: Future[int] = Future()
        self._calls: dict[int, Future[Any]] = {}
        self._call_ids = count()
        self._outbox: SimpleQueue[object] = SimpleQueue()

        self._pipe, theirs = Pipe()
        self._heartbeat, their_heartbeat = Pipe()
        self._cause = "the engine process died"
        inherited = theirs.fileno(), their_heartbeat.fileno()
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).absolute().parents[2])]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nebulasd.runtime.engine", *map(str, inherited)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": _folder_for_sockets(options)},
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=inherited,
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        theirs.close()
        their_heartbeat.close()
        self._outbox.put(self._setup)
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._read, self._write)]
        for thread in self._threads:
            thread.start()
        threading.Thread(target=self._watch, daemon=True).start()
        atexit.register(self.close)

    def wait_ready(self) -> None:
        try:
            self.max_len = self._ready.result()
        except BaseException:
            self.close()
            raise

    def submit(self, requests: list[Request]) -> None:
        self._check()
        for first in range(0, len(requests), SUBMIT_SIZE):
            self._outbox.put(("submit", 0, requests[first : first + SUBMIT_SIZE]))

    def cancel(self, ids: list[int]) -> None:
        self._outbox.put(("cancel", 0, ids))

    def stats(self) -> Stats:
        return self._call("stats")

    def workers(self) -> list[WorkerInfo]:
        return self._call("workers")

    def keep_records(self, count: int) -> None:
        """Make the engine keep the records of at least the latest `count` batches from now on."""
        self._outbox.put(("keep", 0, count))

    def records(self, latest: int | None = None) -> list[Record]:
        return self._call("records", latest)

    def resize(self, draft_workers: int | None, target_workers: int | None) -> None:
        self._call("resize", (draft_workers, target_workers))

    def _call(self, kind: str, argument: object = None) -> Any:
        call = next(self._call_ids)
        future = self._calls[call] = Future()
        try:
            self._check()  # after registering: an engine that dies from here on fails the future
            self._outbox.put((kind, call, argument))
            result = future.result()
        finally:
            del self._calls[call]
        if isinstance(result, Exception):
            raise result
        return result

    def _write(self) -> None:
        """Send queued messages on a thread, so that no caller blocks and Ctrl-C cannot split a message."""
        with suppress(OSError):
            while message := self._outbox.get():
                self._pipe.send(message)

    def _watch(self) -> None:
        """Kill the engine if its heartbeat stops.

        Silence is counted in checks and not by the clock, so pausing the whole machine does not kill it.
        """
        timeout = self.options.hang_timeout_s
        silent_s = 0.0
        with self._heartbeat, suppress(EOFError, OSError):
            while silent_s <= timeout * (1 if self.max_len else STARTUP_TIMEOUTS):
                silent_s += TICK_S
                if self._heartbeat.poll(TICK_S):
                    self._heartbeat.recv_bytes()
                    silent_s = 0
            self._cause = f"the engine process gave no sign of life for {timeout:g} s (--hang-timeout-s)"
            os.killpg(self._process.pid, signal.SIGKILL)

    def _listen(self) -> Exception:
        """Dispatch the engine's messages until it ends, and return the error that says why it ended."""
        while True:
            try:
                kind, content = self._pipe.recv()
            except (EOFError, OSError):
                return EngineError("the engine is closed" if self._closed else self._cause)
            if kind == "updates":
                self._on_updates([update for updates in content for update in updates])
            elif kind == "ready":
                self._ready.set_result(content)
            elif kind == "failed":
                return content
            elif future := self._calls.get(content[0]):
                future.set_result(content[1])

    def _read(self) -> None:
        try:
            failure = self._listen()
        except Exception:  # whatever stops this thread must not leave callers waiting
            failure = EngineError(f"the engine's output could not be read:\n{traceback.format_exc()}")
        error = EngineError(str(failure))
        if not self._closed:
            self.error = error
        for future in list(self._calls.values()):
            if not future.done():
                future.set_result(error)
        if not self._ready.done():
            self._ready.set_exception(failure)
        elif not self._closed:
            self._on_death(error)

    def close(self) -> None:
        if self._closed or os.getpid() != self._owner:
            return
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        try:
            if self._trace and self.max_len and not self.error and len(others) == 2:
                self._write_trace(self.records())
        finally:
            self._closed = True
            atexit.unregister(self.close)
            self._outbox.put(("close", 0, None))
            self._outbox.put(None)
            # An engine that had started reaps its workers first, so that their GPU memory is free again.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(30 if self.max_len or self.options.executor == "ray" else 3)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            for thread in others:
                thread.join(5)
            if len(others) == 2:
                self._pipe.close()


def _pack_plugins(options: Options) -> None:
    """Get the user's classes and keywords ready to send, or say which of them cannot be sent."""
    for option in PLUGIN_OPTIONS:
        if isinstance(name := getattr(options, option), GivenClass):
            name.pack(option)
    try:
        pickle.dumps(options.draft_config)
    except Exception as error:
        raise ValueError(f"draft_config is sent to other processes, but cannot be pickled: {error}") from None


def _folder_for_sockets(options: Options) -> str:
    """Return a temporary folder whose path is short enough for Unix sockets.

    A socket's path has at most 107 bytes, of which the fork server needs 32 and Ray 67.
    """
    room = 107 - (67 if options.executor == "ray" else 32)
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= room else "/tmp"


def check_owner(pid: int) -> None:
    """Raise in a forked child. Call it before any wait, since the threads that end waits are not forked."""
    if os.getpid() != pid:
        raise EngineError("the engine belongs to the process that started it, not to this forked child")
