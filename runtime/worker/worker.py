"""A worker: three threads that compute, fetch KV from the host and export KV to it, all at once.

This is the paper's Eq. E.3. A fourth thread reads commands from the ring and queues them for the others. The
scheduler owns the worker's two banks, each of which takes one batch, and its block tables. Apart from KV,
what the worker keeps about a request is in its request slot (`model/step/slots.py`).
"""

import select
import threading
import time
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from nebulasd.kernels.cpu import team
from nebulasd.model.drafters.steps import Step
from nebulasd.runtime.fleet.links import COMPUTE, EXPORT, FETCH, USES_CORES, Child, Link
from nebulasd.runtime.worker.movers import Mover, SideStream
from nebulasd.runtime.worker.ranges import annotate
from nebulasd.scheduler.messages import (
    DRAFT,
    Done,
    Export,
    Exported,
    Fetched,
    Prepare,
    Run,
    Started,
)


class Worker:
    def __init__(
        self,
        child: Child,
        link: Link,
        step: Step,
        stream: SideStream,
        movers: tuple[Mover, ...],
        threads: int,
    ) -> None:
        """`threads` is how many cores the CPU workers divide among themselves.

        With 0, this worker computes on one thread and is not counted in that division.
        """
        self._child = child
        self._link = link
        self._step = step
        self._stream = stream
        self._movers = movers  # (fetch, export), or none without a host store
        self._status = child.status[link.row]
        self._threads = threads
        self._queues: dict[type, SimpleQueue[Any]] = {kind: SimpleQueue() for kind in (Run, Prepare, Export)}
        self._fetching: dict[int, threading.Event] = {}
        self._sending = threading.Lock()

    def run(self) -> None:
        """Start the other threads, and compute on the calling one."""
        for task in (self._listen, partial(self._copy, Prepare), partial(self._copy, Export)):
            self._child.spawn(task)
        self._compute()

    def _listen(self) -> None:
        ring, waiter = self._link.commands, select.poll()
        waiter.register(ring.doorbell.number, select.POLLIN)
        while waiter.poll():
            for command in ring.receive():
                if isinstance(command, Prepare):
                    self._fetching[command.batch] = threading.Event()
                self._queues[type(command)].put(command)

    def _compute(self) -> None:
        name = "draft" if self._link.role.stage == DRAFT else "verify"
        cores = self._threads
        busy = self._child.status[:, USES_CORES]
        torch.set_num_threads(1)
        # CPU workers that are computing divide the cores, so an idle stage's cores go to the busy stage.
        if self._threads:
            team.share(cores, busy)
        with self._stream.awaited():  # the steps run on this CUDA stream
            while run := self._queues[Run].get():  # the inputs are ready, and this thread is free
                if fetch := self._fetching.get(run.batch):
                    fetch.wait()  # until the KV is on the device
                began = self._status[COMPUTE] = time.monotonic()
                self._emit(Started(run.batch, began))
                if self._threads:
                    self._status[USES_CORES] = 1
                    torch.set_num_threads(max(1, cores // int(np.count_nonzero(busy))))
                with annotate(name):
                    result = self._step(run)
                team.rest()
                self._status[COMPUTE] = self._status[USES_CORES] = 0
                self._emit(Done(batch=run.batch, began=began, at=time.monotonic(), **result._asdict()))

    def _copy(self, kind: type[Prepare | Export]) -> None:
        fetching = kind is Prepare
        status_column = FETCH if fetching else EXPORT
        torch.set_num_threads(1)
        while command := self._queues[kind].get():
            began = self._status[status_column] = time.monotonic()
            with annotate("prepare" if fetching else "copy"):
                fetch, export = self._movers
                move = fetch if fetching else export
                move(command.segments)
            self._status[status_column] = 0
            event = Fetched if fetching else Exported
            self._emit(event(command.batch, began, time.monotonic()))
            if fetching:
                self._fetching.pop(command.batch).set()

    def _emit(self, event: object) -> None:
        ring = self._link.events
        with self._sending:
            ring.send(event)
            while ring.backlog:
                waiter = select.poll()
                waiter.register(ring.credit.number, select.POLLIN)
                waiter.poll()
                ring.flush()
