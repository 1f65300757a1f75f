"""One machine's workers and host stores: the `Fleet` of a local engine, and each node of a cluster."""

import os
import selectors
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from multiprocessing import forkserver, get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from nebulasd.runtime.fleet import TICK_S, Down, Notice, Spawned, Up
from nebulasd.runtime.layout import Device, Group, Role, Setup, node_devices
from nebulasd.runtime.links import BEAT, COMPUTE, EXPORT, STATUS_ROWS, Link, new_status, status_rows
from nebulasd.runtime.machine import gpus, usable_memory
from nebulasd.runtime.options import Options
from nebulasd.runtime.ring import Ring
from nebulasd.runtime.shared import Arena
from nebulasd.scheduler.messages import BLOCK, Command, Ship

CPU_KV_SHARE = 24  # by default, the pools of CPU workers may grow to this fraction of free memory
STARTING, STUCK = 6, 30  # hang timeouts allowed for a beat while loading, and for one batch or copy


@dataclass
class _Running:
    id: int
    links: list[Link]
    rows: list[int] = field(default_factory=list)  # of the status table, one per process
    processes: list[BaseProcess] = field(default_factory=list)
    controls: list[Connection] = field(default_factory=list)
    up: bool = False


def _child(module: str, function: str, *args: Any) -> None:
    getattr(import_module(f"nebulasd.runtime.{module}"), function)(*args)


def start_forkserver() -> Any:
    """Workers fork from a server that has imported torch and never touches CUDA, so they start fast."""
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # long enough to bridge two operators, and no longer
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # oneDNN keeps a kernel for every batch size that it has met
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):  # such memory cannot be shared by CUDA IPC
        kept = [
            part for part in os.environ.pop(name, "").split(",") if part and "expandable_segments" not in part
        ]
        if kept:
            os.environ[name] = ",".join(kept)
    forkserver.set_forkserver_preload(["nebulasd.runtime.execution"])
    forkserver.ensure_running()
    return get_context("forkserver")


class Node:
    def __init__(self, options: Options) -> None:
        self._options, self._gpus = options, len(gpus())
        self._selector = selectors.EpollSelector()
        self._status = new_status()
        self._rows = status_rows(self._status)
        self._unused_rows = list(range(STATUS_ROWS))
        self._seen, self._unchanged = self._rows.copy(), np.zeros(self._rows.shape, int)
        self._checked = 0.0
        self._groups: dict[int, _Running] = {}
        self._links: dict[int, Link] = {}
        self._notices: list[Notice] = []
        self._stores: dict[int, Arena] = {}

    def devices(self, stage: int) -> list[Device]:
        return [Device(0, name) for name in node_devices(self._options, stage, self._gpus)]

    def open(self, setup: Setup) -> None:
        self.setup, memory, stages = setup, usable_memory(), setup.stages.values()
        token_bytes = sum(stage.token_bytes for stage in stages)
        pools = sum(stage.token_bytes * max(stage.workers, 1) for stage in stages)
        self._cpu_tokens = min(max(memory // CPU_KV_SHARE // pools, min(4096, memory // 4 // pools)), 1 << 17)
        if any(device.name != "cpu" for stage in setup.stages for device in self.devices(stage)):
            host_tokens = min(
                min(memory // 3, self._gpus << 35) // token_bytes, 1 << 22
            )  # pinning takes time
        else:
            host_tokens = self._cpu_tokens // (2 if setup.options.kv == "retain" else 1)
        self._host_blocks = (
            max(1, (setup.options.host_kv_tokens or host_tokens) // BLOCK) if setup.transfer else 0
        )
        if (size := self._host_blocks * BLOCK * token_bytes) > memory:
            raise ValueError(
                f"the host stores need {size:,} bytes, but {memory:,} are free; lower --host-kv-tokens"
            )
        self._context = start_forkserver()

    def store(self, stage: int) -> Arena:
        if stage not in self._stores:
            self._stores[stage] = Arena(self._host_blocks * BLOCK * self.setup.stages[stage].token_bytes)
        return self._stores[stage]

    def start(self, group: Group) -> None:
        default = self._options.device_kv_tokens or (self._cpu_tokens if group.device.name == "cpu" else None)
        roles = tuple(replace(role, kv_tokens=role.kv_tokens or default) for role in group.roles)
        links = [self._link(role) for role in roles]
        running = self._groups[group.id] = _Running(group.id, links)
        lanes = 2 if self.setup.transfer == "process" else 0
        pipes = [[self._context.Pipe() for _ in range(lanes)] for _ in links]
        ends = [
            [replace(link, dma=tuple(p[i] for p in own)) for link, own in zip(links, pipes)] for i in (0, 1)
        ]
        self._spawn(running, "execution", "execution_main", ends[0], replace(group, roles=roles))
        if lanes:
            self._spawn(running, "movers", "dma_main", ends[1])
        for link in links:
            self._links[link.role.id] = link
            self._watch(link.events.doorbell.number, running, partial(self._read, link))
        self._notices.append(Spawned(group.id, tuple(process.pid or 0 for process in running.processes)))

    def _link(self, role: Role) -> Link:
        host = self.store(role.stage) if self._host_blocks else None
        return Link(role, self._unused_rows.pop(), Ring(), Ring(), host, self._host_blocks, ())

    def _spawn(self, running: _Running, module: str, main: str, links: list[Link], *more: object) -> None:
        (ours, theirs), row = self._context.Pipe(), self._unused_rows.pop()
        args = module, main, theirs, self._status, row, self.setup, links, *more
        process = self._context.Process(target=_child, args=args, daemon=True)
        process.start()
        theirs.close()
        self._unchanged[row] = 0
        running.rows.append(row)
        running.processes.append(process)
        running.controls.append(ours)
        self._watch(ours.fileno(), running, partial(self._hear, running, ours, process))

    def _watch(self, fd: int, running: _Running, handler: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, (running, handler))

    def _read(self, link: Link) -> None:
        self._notices += link.events.receive()

    def _hear(self, running: _Running, control: Connection, process: BaseProcess) -> None:
        try:
            message = control.recv()
        except (EOFError, OSError):
            process.join(TICK_S)
            code = process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            message = f"process {process.pid} {how}", False
        if isinstance(message, list):
            running.up = True
            self._notices.append(Up(running.id, tuple(message)))
        else:
            self._end(running, *message)

    def stop(self, group: int) -> None:
        if group in self._groups:
            self._end(self._groups[group], "it was stopped")

    def _end(self, running: _Running, reason: str, bad_input: bool = False) -> None:
        """Reap every process first: only then can none of their copies land."""
        for process in running.processes:
            process.kill()
        for process in running.processes:
            process.join()
            process.close()
        for key in [key for key in self._selector.get_map().values() if key.data[0] is running]:
            self._selector.unregister(key.fd)
        for control in running.controls:
            control.close()
        for link in running.links:
            self._read(link)
            del self._links[link.role.id]
        rows = running.rows + [link.row for link in running.links]
        self._rows[rows] = 0
        self._unused_rows += rows
        del self._groups[running.id]
        self._notices.append(Down(running.id, reason, bad_input))

    def send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            assert not isinstance(command, Ship), "one node has nowhere to ship to"
            if link := self._links.get(command.worker):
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
        for key, _ in self._selector.select(0):
            running, handler = key.data
            if self._groups.get(running.id) is running:
                handler()
        if time.monotonic() >= self._checked + TICK_S:
            self._check_pulses()
        notices, self._notices = self._notices, []
        return notices

    def _check_pulses(self) -> None:
        """Counted in checks, not seconds, so that pausing the whole machine kills nobody."""
        self._checked, timeout = time.monotonic(), self._options.hang_timeout_s
        self._unchanged = np.where(self._rows == self._seen, self._unchanged + 1, 0)
        self._seen = self._rows.copy()
        for running in list(self._groups.values()):
            lanes = np.s_[[link.row for link in running.links], COMPUTE : EXPORT + 1]
            if self._unchanged[running.rows, BEAT].max() * TICK_S > timeout * (1 if running.up else STARTING):
                self._end(running, f"a process gave no sign of life for {timeout:g} s (--hang-timeout-s)")
            elif (self._unchanged[lanes] * (self._seen[lanes] > 0)).max() * TICK_S > timeout * STUCK:
                self._end(running, f"a batch or a copy ran for over {timeout * STUCK:g} s (--hang-timeout-s)")

    def close(self) -> None:
        for group in list(self._groups):
            self.stop(group)
