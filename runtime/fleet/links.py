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

# Columns of the status table, which has a row for each process and for each rank of a worker. Each cell has
# one writer and is one aligned word, so it cannot be torn.
# - BEAT is the time of a process's last heartbeat.
# - COMPUTE, FETCH and EXPORT are the times at which a worker's three threads began their current jobs,
#   or 0. In a process's row, COMPUTE is the time of its last collective at start-up (`collectives.py`).
# - USES_CORES is 1 while a worker computes with its share of the CPU's cores. Kernels scan this column, so
#   the table is stored by column.
BEAT, COMPUTE, FETCH, EXPORT, USES_CORES = range(5)
STATUS_ROWS = 8192  # three per worker at the maximum worker count, and spares for workers being replaced


def new_status() -> Arena:
    return Arena(STATUS_ROWS * 5 * 8)


def status_rows(status: Arena) -> np.ndarray:
    return np.frombuffer(status.bytes, np.float64).reshape(5, STATUS_ROWS).T


@dataclass(frozen=True)
class Link:
    """The channels between a node and one worker, or one rank of a tensor-parallel worker."""

    role: Role
    rank: int  # within its worker
    row: int  # in the status table
    commands: Ring
    events: Ring
    store: Store | None
    rendezvous: Fd | None  # the file in which the ranks of a worker find each other
    dma: tuple[Connection, ...] = ()  # pipes for fetches and exports; empty unless a DMA process moves the KV


def wake_on_close(line: Connection) -> None:
    """Have the kernel resume this process group when the other end closes: a stopped process sees no EOF."""
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(line, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(line, fcntl.F_SETFL, fcntl.fcntl(line, fcntl.F_GETFL) | os.O_ASYNC)


class Child:
    """A child process's connection to its node: it reports heartbeats and errors, and exits on EOF."""

    def __init__(self, control: Connection, status: Arena, row: int) -> None:
        self._control = control
        self._sending = threading.Lock()
        self.status = status_rows(status)
        self.own_status = self.status[row]
        wake_on_close(control)
        self.spawn(self._beat)

    def _beat(self) -> None:
        while True:
            self.own_status[BEAT] = time.monotonic()
            if self._control.poll(TICK_S):  # the node never writes here, so readable means closed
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
        except (EOFError, ConnectionError):  # a sibling process died; let the node see that death first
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
