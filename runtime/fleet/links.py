"""What a node shares with its processes: rings, host stores, pipes and status rows."""

import fcntl
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np

from nebulasd.checks import BadField
from nebulasd.runtime.fleet.fleet import TICK_S
from nebulasd.runtime.fleet.ring import Ring
from nebulasd.runtime.fleet.shared import Arena, Fd
from nebulasd.runtime.fleet.stores import Store
from nebulasd.runtime.setup.layout import Role
from nebulasd.scheduler.plugins import PluginError

# Columns of the status table. Each cell has one writer and is one aligned word, so it cannot be torn.
# A lane's cell holds the time at which its present job began, or 0. In a process's own row, COMPUTE is
# the time of its last collective at start-up (`collectives.py`). USES_CORES is 1 while a worker computes
# with its share of the CPU's cores; kernels scan that column, so columns are contiguous.
BEAT, COMPUTE, FETCH, EXPORT, USES_CORES = range(5)
STATUS_ROWS = 8192  # three for each of the most workers, and some for those being replaced


def new_status() -> Arena:
    return Arena(STATUS_ROWS * 5 * 8)


def status_rows(status: Arena) -> np.ndarray:
    return np.frombuffer(status.bytes, np.float64).reshape(5, STATUS_ROWS).T


@dataclass(frozen=True)
class Link:
    """One worker's, or one rank's."""

    role: Role
    rank: int  # within its worker
    row: int
    commands: Ring
    events: Ring
    store: Store | None
    rendezvous: Fd | None  # the file in which the ranks of a worker find each other
    dma: tuple[Connection, ...] = ()  # for fetches and for exports; empty unless a DMA process moves its KV


def wake_on_close(line: Connection) -> None:
    """Have the kernel resume this process group when the other end closes: a stopped process sees no EOF."""
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(line, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(line, fcntl.F_SETFL, fcntl.fcntl(line, fcntl.F_GETFL) | os.O_ASYNC)


class Child:
    """A process's line to its node: it beats, reports, and exits when the node's end closes."""

    def __init__(self, control: Connection, status: Arena, row: int) -> None:
        self._control, self._sending = control, threading.Lock()
        self.status = status_rows(status)
        self.own_status = self.status[row]
        wake_on_close(control)
        self.spawn(self._beat)

    def _beat(self) -> None:
        while True:
            self.own_status[BEAT] = time.monotonic()
            if self._control.poll(TICK_S):  # nothing is ever sent this way
                os._exit(0)

    def report(self, message: object) -> None:
        with self._sending:
            self._control.send(message)

    def spawn(self, task: Callable[[], None]) -> None:
        threading.Thread(target=self._guard, args=(task,), daemon=True).start()

    def _guard(self, task: Callable[[], None]) -> None:
        """Any error in any thread ends the process, after the node has been told its cause."""
        try:
            task()
        except (EOFError, ConnectionError):  # a sibling died, and its own end is the news
            time.sleep(2 * TICK_S)
            os._exit(1)
        except BaseException as error:
            self._die(error)

    def _die(self, error: BaseException) -> NoReturn:
        try:
            if type(error) in (ValueError, BadField, PluginError):
                self.report((str(error), "plug-in" if type(error) is PluginError else "input"))
            else:
                self.report((traceback.format_exc(), "worker"))
        finally:
            os._exit(1)
