"""The engine process: it passes client and worker events to the scheduler, and carries out its actions."""

import math
import os
import select
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from nebulasd.runtime.fleet.fleet import TICK_S, Down, EngineError, Fleet, Spawned, Up
from nebulasd.runtime.fleet.links import wake_on_close
from nebulasd.runtime.fleet.node import Node
from nebulasd.runtime.fleet.ray_setup import connect
from nebulasd.runtime.fleet.supervisor import Supervisor
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.worker.ranges import annotate
from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.plugins import PluginError
from nebulasd.scheduler.records.stats import Record
from nebulasd.scheduler.state import Actions

MAX_RECORDS = 200_000


class Engine:
    def __init__(self, client: Connection, setup: Setup, fleet: Fleet) -> None:
        self._client = client
        self._fleet = fleet
        self._parent = os.getppid()
        self._supervisor = Supervisor(setup, fleet)
        self._records: deque[Record] = deque(maxlen=MAX_RECORDS if setup.record else 0)
        self._resizes: deque[tuple[int, Any]] = deque()  # (call id, sizes); the first is under way
        self._resizing = False

    def run(self) -> None:
        while self._supervisor.scheduler is None:
            if self._wait(math.inf):  # before `ready`, the client can only be closing
                raise EOFError
            self._poll_fleet()
        scheduler = self._supervisor.scheduler
        wake = math.inf
        self._client.send(("ready", scheduler.max_len))
        while True:
            while self._wait(wake):
                self._handle_call(scheduler, *self._client.recv())
                wake = 0.0
            self._poll_fleet()
            self._apply(scheduler.advance(time.monotonic()))
            self._resize()
            with annotate("plan"):
                actions = scheduler.plan(time.monotonic())
            self._apply(actions)
            wake = min(actions.wake, self._supervisor.tick(time.monotonic()))

    def _wait(self, until: float) -> bool:
        """Sleep until a message arrives, `until` or the next tick. Return whether the client sent one."""
        timeout = max(0.0, min(until - time.monotonic(), TICK_S))
        readable = select.select([self._client.fileno(), self._fleet.fileno()], [], [], timeout)[0]
        if os.getppid() != self._parent:  # a fork of the client may be keeping its end of the pipe open
            raise EOFError
        return self._client.fileno() in readable

    def _poll_fleet(self) -> None:
        for notice in self._fleet.poll():
            if isinstance(notice, Spawned | Up | Down):
                self._supervisor.handle(notice, time.monotonic())
            elif self._supervisor.scheduler:
                self._supervisor.scheduler.handle(notice)

    def _handle_call(self, scheduler: Scheduler, kind: str, call: int, argument: Any) -> None:
        match kind:
            case "submit":
                for request in argument:
                    scheduler.submit(request)
            case "cancel":
                for id in argument:
                    scheduler.cancel(id)
            case "resize":
                self._resizes.append((call, argument))
            case "stats":
                self._client.send(("reply", (call, scheduler.stats())))
            case "workers":
                self._client.send(("reply", (call, self._supervisor.workers())))
            case "records":
                records = [*self._records, *scheduler.open_records()]
                self._client.send(("reply", (call, records[-argument:] if argument else records)))
            case "keep":  # keep at least this many batch records from now on
                self._records = deque(self._records, max(argument, self._records.maxlen or 0))
            case "close":
                raise EOFError

    def _resize(self) -> None:
        """Run the queued resizes one at a time, and reply to the client as each one ends."""
        while self._resizes:
            call, sizes = self._resizes[0]
            try:
                if not self._resizing:
                    self._supervisor.resize(sizes)
                self._resizing = not self._supervisor.settled
                if self._resizing:
                    return
                outcome = self._supervisor.failure
            except ValueError as error:
                outcome = error
            self._client.send(("reply", (call, outcome)))
            self._resizes.popleft()

    def _apply(self, actions: Actions) -> None:
        if actions.commands:
            self._fleet.send(actions.commands)
        if actions.updates:
            self._client.send(("updates", actions.updates))
        self._records.extend(actions.records)


def _fleet(setup: Setup) -> Fleet:
    if setup.options.executor == "local":
        return Node(setup.placement)
    connect(setup.options.ray_address)
    from nebulasd.runtime.fleet.cluster import Cluster

    return Cluster(setup.placement)


def _beat(heartbeat: Connection) -> None:
    with suppress(OSError):
        while True:
            heartbeat.send_bytes(b"")
            time.sleep(TICK_S)


def main(client: Connection, heartbeat: Connection) -> None:
    wake_on_close(heartbeat)  # if stopped, this process is resumed when the client exits
    threading.Thread(target=_beat, args=(heartbeat,), daemon=True).start()
    fleet, failure = None, None
    try:
        setup = client.recv()
        fleet = _fleet(setup)
        Engine(client, setup, fleet).run()
    except (EOFError, ConnectionError):  # the client closed or exited, which is the normal end
        pass
    except Exception as error:
        expected = type(error) in (ValueError, PluginError, EngineError)
        failure = error if expected else EngineError(f"the engine failed:\n{traceback.format_exc()}")
    if failure:
        with suppress(OSError):
            client.send(("failed", failure))
    if fleet:
        fleet.close()


if __name__ == "__main__":
    # The engine uses `select`, since only it can wait for under a millisecond. It takes no file descriptor
    # above 1,023, and the inherited ones may be higher, so they are duplicated to low numbers.
    lines = [Connection(os.dup(int(number))) for number in sys.argv[1:]]
    for number in sys.argv[1:]:
        os.close(int(number))
    main(*lines)
