"""One machine's workers and host stores: the `Fleet` of a local engine, and each node of a cluster."""

import selectors
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.fleet import (
    STARTUP_TIMEOUTS,
    TICK_S,
    Culprit,
    Down,
    EngineError,
    Notice,
    Spawned,
    Up,
)
from nebulasd.runtime.fleet.forks import ForkWatch, start_forkserver
from nebulasd.runtime.fleet.links import BEAT, COMPUTE, EXPORT, STATUS_ROWS, Link, new_status, status_rows
from nebulasd.runtime.fleet.ranks import Quorum, merge_specs, split_group
from nebulasd.runtime.fleet.ring import Ring
from nebulasd.runtime.fleet.shared import Fd
from nebulasd.runtime.fleet.stores import Store, make_stores, settle
from nebulasd.runtime.setup.layout import Group, Role, Setup
from nebulasd.runtime.setup.machine import usable_memory
from nebulasd.runtime.setup.placement import Device, Placement
from nebulasd.runtime.setup.preflight import check_node
from nebulasd.scheduler.messages import TARGET, Command, Ship
from nebulasd.scheduler.tables.workers import WorkerSpec

CPU_KV_SHARE = 24  # by default, the KV pools of CPU workers may grow to 1/24 of free memory
STUCK_TIMEOUTS = 30  # hang timeouts allowed for one batch or copy


@dataclass(eq=False)
class _Running:
    """The processes and channels of a group that has been started and not yet cleaned up."""

    group: Group
    quorum: Quorum  # merges the events of the target's ranks
    links: list[Link] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # of the status table, one per process
    processes: list[BaseProcess] = field(default_factory=list)
    controls: list[Connection] = field(default_factory=list)
    specs: list[WorkerSpec] = field(default_factory=list)  # reported so far; each link reports one
    up: bool = False
    cause: str | BaseProcess | None = None  # why the group ended: a message, or the first process to die
    at_fault: Culprit = "worker"

    @property
    def reported(self) -> bool:
        return len(self.specs) == len(self.links) > 0


def _child(module: str, function: str, *args: Any) -> None:
    getattr(import_module(f"nebulasd.runtime.worker.{module}"), function)(*args)


def cpu_kv_tokens(setup: Setup, memory: int) -> int:
    """Return the default size of a CPU worker's KV pool, in tokens.

    The pool fits the longest request (at least 4,096 tokens), as far as the targets' pools fit a quarter of
    `memory`. It gets 1/CPU_KV_SHARE of `memory` if that is more. The size is the same with and without a
    draft, and a pool takes memory only as it fills.
    """
    target = setup.stages[TARGET]
    tokens = memory // (target.token_bytes * target.ranks * max(target.workers, 1))
    longest_request = min(max(target.max_len, 4096), tokens // 4)
    return min(max(tokens // CPU_KV_SHARE, longest_request, BLOCK), 1 << 17)


def divide_memory(setup: Setup, offered: Callable[[int], list[Device]]) -> tuple[int, dict[int, Store]]:
    """Return the default size of a CPU worker's KV pool, and the host stores."""
    memory = usable_memory()
    devices = {stage: [name for device in offered(stage) for name in device.names] for stage in setup.stages}
    weights = sum(
        setup.weight_bytes(stage, "cpu") * model.ranks * model.workers
        for stage, model in setup.stages.items()
        if "cpu" in devices[stage]
    )
    cpu_tokens = cpu_kv_tokens(setup, max(memory - weights, memory // 8))
    return cpu_tokens, make_stores(setup, devices, cpu_tokens, memory)


def with_kv_tokens(group: Group, setup: Setup, cpu_tokens: int) -> Group:
    """Give each worker its KV capacity. On a GPU it may stay unset, to be taken from the free memory."""
    default = setup.options.device_kv_tokens or (cpu_tokens if group.device.on_cpu else None)
    roles = tuple(replace(role, kv_tokens=role.kv_tokens or default) for role in group.roles)
    return replace(group, roles=roles)


def _how_it_ended(process: BaseProcess) -> str:
    code = process.exitcode or 0
    if code >= 0:
        return f"process {process.pid} exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}  # real-time signals have none
    return f"process {process.pid} was killed by {names.get(-code, f'signal {-code}')}"


class Node:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._options = placement.options
        self._gpus = placement.gpu_count()
        self._selector = selectors.EpollSelector()
        self._status = new_status()
        self._rows = status_rows(self._status)
        self._unused_rows = list(range(STATUS_ROWS))
        self._seen = self._rows.copy()  # the status table at the last check
        self._unchanged = np.zeros(self._rows.shape, int)  # checks in a row at which a cell had not changed
        self._checked = 0.0
        self._groups: dict[int, _Running] = {}
        self._links: dict[int, list[Link]] = {}  # by worker id, one link for each rank
        self._notices: list[Notice] = []

    def devices(self, stage: int) -> list[Device]:
        return [Device(0, name) for name in self._placement.offered(stage, self._gpus)]

    def open(self, setup: Setup) -> None:
        check_node(self._placement)
        self.setup = setup.stamped()
        self._cpu_tokens, self.stores = divide_memory(setup, self.devices)
        self._context = start_forkserver()
        self._forks = ForkWatch(self._options.hang_timeout_s)

    def start(self, group: Group) -> None:
        running = self._groups[group.id] = _Running(group, Quorum(len(group.device.names)))
        try:
            self._launch(running)
        except (OSError, EOFError) as error:  # out of descriptors or of memory, or the fork server is gone
            self._end(running, f"it could not be started: {error}")

    def _launch(self, running: _Running) -> None:
        group = running.group
        rendezvous = Fd.of_memory() if len(group.device.names) > 1 else None
        for rank, part in split_group(with_kv_tokens(group, self.setup, self._cpu_tokens)):
            links = [self._link(running, role, rank, rendezvous) for role in part.roles]
            self._spawn_rank(running, part, links)
        self._notices.append(Spawned(group.id, tuple(process.pid or 0 for process in running.processes)))

    def _link(self, running: _Running, role: Role, rank: int, rendezvous: Fd | None) -> Link:
        link = Link(
            role=role,
            rank=rank if role.stage == TARGET else 0,
            commands=Ring(),
            events=Ring(),
            row=self._unused_rows.pop(),
            store=self.stores.get(role.stage),
            rendezvous=rendezvous if role.stage == TARGET else None,
        )
        running.links.append(link)
        self._links.setdefault(role.id, []).append(link)
        self._watch(link.events.doorbell.number, running, partial(self._read, running, link))
        return link

    def _spawn_rank(self, running: _Running, part: Group, links: list[Link]) -> None:
        """Start one device's execution process, and its DMA process if it has one."""
        num_pipes = 2 if self.setup.transfer == "process" else 0
        pipes = [[self._context.Pipe() for _ in range(num_pipes)] for _ in links]
        ends = [
            [replace(link, dma=tuple(p[i] for p in pairs)) for link, pairs in zip(links, pipes)]
            for i in (0, 1)
        ]
        self._spawn(running, "execution", "execution_main", ends[0], part)
        if num_pipes:
            self._spawn(running, "movers", "dma_main", ends[1])

    def _spawn(self, running: _Running, module: str, main: str, links: list[Link], *more: object) -> None:
        ours, theirs = self._context.Pipe()
        row = self._unused_rows.pop()
        running.rows.append(row)
        args = module, main, theirs, self._status, row, self.setup, links, *more
        process = self._context.Process(target=_child, args=args, daemon=True)
        process.start()
        theirs.close()
        self._unchanged[row] = 0
        running.processes.append(process)
        running.controls.append(ours)
        self._watch(ours.fileno(), running, partial(self._read_control, running, ours, process))

    def _watch(self, fd: int, running: _Running, handler: Callable[[], object]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, (running, handler))

    def _read(self, running: _Running, link: Link) -> None:
        events = link.events.receive()
        self._notices += running.quorum.hear(link.rank, events) if link.rendezvous else events
        if running.quorum.fault:
            self._end(running, running.quorum.fault)

    def _read_control(self, running: _Running, control: Connection, process: BaseProcess) -> None:
        try:
            message = control.recv()
        except (EOFError, OSError):
            self._end(running, process)
            return
        if isinstance(message, list):
            running.specs += message
        else:
            self._end(running, *message)

    def _announce(self) -> None:
        """Report `Up` for the groups that have loaded.

        A group that uses a host store waits until the store's size is settled, which needs the reports of all
        the store's first workers.
        """
        starting = [running for running in self._groups.values() if not running.up and running.cause is None]
        sizing = [r for r in starting if any(link.store and not link.store.settled for link in r.links)]
        if not all(running.reported for running in sizing):
            starting = [running for running in starting if running not in sizing]
        starting = [running for running in starting if running.reported]
        settle(self.stores, [spec for running in starting for spec in running.specs])
        for running in starting:
            running.up = True
            sizes = {stage: store.blocks for stage, store in self.stores.items()}
            merged = merge_specs(running.group, running.specs)
            specs = (replace(spec, host_blocks=sizes.get(spec.stage, 0)) for spec in merged)
            self._notices.append(Up(running.group.id, tuple(specs)))

    def stop(self, group: int) -> None:
        if group in self._groups:
            self._end(self._groups[group], "it was stopped")

    def _end(self, running: _Running, cause: str | BaseProcess, at_fault: Culprit = "worker") -> None:
        """Kill the group. A process can take seconds to give its GPU back, so nothing waits for it here."""
        if running.cause is not None:
            return
        running.cause = cause
        running.at_fault = at_fault
        for key in [key for key in self._selector.get_map().values() if key.data[0] is running]:
            self._selector.unregister(key.fd)
        for link in running.links:
            self._links.pop(link.role.id, None)
        for process in running.processes:
            process.kill()
            self._watch(process.sentinel, running, partial(self._selector.unregister, process.sentinel))

    def _clean_up(self, running: _Running) -> None:
        """Free a dead group's resources and report `Down`.

        Call it only once every process has been reaped, since until then one of their KV copies may land.
        """
        assert running.cause is not None
        reason = running.cause if isinstance(running.cause, str) else _how_it_ended(running.cause)
        for process in running.processes:
            if process.sentinel in self._selector.get_map():
                self._selector.unregister(process.sentinel)
            process.close()
        for control in running.controls:
            control.close()
        for link in running.links:
            self._read(running, link)
        rows = running.rows + [link.row for link in running.links]
        self._rows[rows] = 0
        self._unused_rows += rows
        del self._groups[running.group.id]
        self._notices.append(Down(running.group.id, reason, running.at_fault))

    def send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            assert not isinstance(command, Ship), "one node has nowhere to ship to"
            for link in self._links.get(command.worker, ()):
                link.commands.send(command)
                if link.commands.backlog and link.commands.credit.number not in self._selector.get_map():
                    running = self._selector.get_key(link.events.doorbell.number).data[0]
                    self._watch(link.commands.credit.number, running, partial(self._flush, link.commands))

    def _flush(self, ring: Ring) -> None:
        ring.flush()
        if not ring.backlog:
            self._selector.unregister(ring.credit.number)

    def fileno(self) -> int:
        return self._selector.fileno()

    def poll(self) -> list[Notice]:
        if self._forks.failure:
            raise EngineError(self._forks.failure)
        for key, _ in self._selector.select(0):
            if self._selector.get_map().get(key.fd) is key:  # an earlier handler may have ended its group
                key.data[1]()
        if time.monotonic() >= self._checked + TICK_S:
            self._check_heartbeats()
        for running in [running for running in self._groups.values() if running.cause is not None]:
            if not any(process.is_alive() for process in running.processes):
                self._clean_up(running)
        if any(running.reported and not running.up for running in self._groups.values()):
            self._announce()
        notices, self._notices = self._notices, []
        return notices

    def _check_heartbeats(self) -> None:
        """Kill each group whose heartbeat has stopped, or that is stuck in a collective, a batch or a copy.

        Time is counted in checks and not by the clock, so pausing the whole machine kills nothing.
        """
        self._checked = time.monotonic()
        timeout = self._options.hang_timeout_s
        stuck_s = timeout * STUCK_TIMEOUTS
        self._unchanged = np.where(self._rows == self._seen, self._unchanged + 1, 0)
        self._seen = self._rows.copy()
        busy_s = self._unchanged * (self._seen > 0) * TICK_S
        for running in [running for running in self._groups.values() if running.cause is None]:
            thread_cells = np.s_[[link.row for link in running.links], COMPUTE : EXPORT + 1]
            silent_s = self._unchanged[running.rows, BEAT].max() * TICK_S
            if silent_s > timeout * (1 if running.up else STARTUP_TIMEOUTS):
                self._end(running, f"a process gave no sign of life for {timeout:g} s (--hang-timeout-s)")
            elif busy_s[running.rows, COMPUTE].max() > stuck_s:
                self._end(running, f"its ranks waited over {stuck_s:g} s for each other (--hang-timeout-s)")
            elif busy_s[thread_cells].max() > stuck_s:
                self._end(running, f"a batch or a copy ran for over {stuck_s:g} s (--hang-timeout-s)")

    def close(self) -> None:
        for group in list(self._groups):
            self.stop(group)
        for running in self._groups.values():
            for process in running.processes:
                process.join(self._options.hang_timeout_s)
