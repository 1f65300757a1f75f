"""`executor="inline"`: the scheduler and one worker of each stage take turns on the caller's thread.

Nothing overlaps and nothing is restarted, so a debugger or a profiler sees the whole engine.
"""

import copy
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from nebulasd.kernels.cpu import team
from nebulasd.runtime.client import BaseClient
from nebulasd.runtime.engine import MAX_RECORDS
from nebulasd.runtime.fleet.fleet import TICK_S, EngineError, Spawned, Up
from nebulasd.runtime.fleet.node import divide_memory, with_kv_tokens
from nebulasd.runtime.fleet.stores import Store
from nebulasd.runtime.fleet.supervisor import Supervisor
from nebulasd.runtime.setup.layout import Group, Role, Setup
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device, Placement
from nebulasd.runtime.setup.preflight import check_node
from nebulasd.runtime.worker.execution import GroupSetup
from nebulasd.runtime.worker.memory import Pool, load_group
from nebulasd.runtime.worker.movers import Mover, SideStream, kernel_movers, kv_tensor, unpin
from nebulasd.runtime.worker.steps import Loaded
from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.messages import (
    Command,
    Done,
    Event,
    Export,
    Exported,
    Fetched,
    Prepare,
    Request,
    Run,
    Ship,
    Started,
    Update,
)
from nebulasd.scheduler.plugins import unwrapping
from nebulasd.scheduler.records.stats import Record, Stats, WorkerInfo
from nebulasd.scheduler.state import Actions


class InlineWorker:
    def __init__(
        self, setup: Setup, group: Group, role: Role, loaded: Loaded, pool: Pool, store: Store | None
    ) -> None:
        self._stream = SideStream(pool.tensor.device)
        self._movers: tuple[Mover, ...] = ()
        host_blocks = 0
        if store:
            model = setup.stages[role.stage]
            self._movers, host_blocks = kernel_movers(store, 0, model, pool.tensor, pool.blocks)
        self._step, self.spec = GroupSetup(setup, group).set_up_worker(
            role, loaded, pool, self._stream, self._movers, host_blocks
        )
        self._threads = torch.get_num_threads()  # as `on_device` has set them

    def execute(self, command: Prepare | Run | Export) -> list[Event]:
        torch.set_num_threads(self._threads)
        began = time.monotonic()
        if isinstance(command, Run):
            with self._stream.awaited():
                result = self._step(command)
            team.rest()
            done = Done(batch=command.batch, began=began, at=time.monotonic(), **result._asdict())
            return [Started(command.batch, began), done]
        fetch, export = self._movers
        move, event = (fetch, Fetched) if isinstance(command, Prepare) else (export, Exported)
        move(command.segments)
        return [event(command.batch, began, time.monotonic())]


class InlineFleet:
    """A fleet in this process, with one device for each stage. `start` returns once the group has loaded."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.workers: dict[int, InlineWorker] = {}
        self.notices: list[Spawned | Up] = []
        self._stores: dict[int, Store] = {}

    def devices(self, stage: int) -> list[Device]:
        return [Device(0, name) for name in self._placement.offered(stage, self._placement.gpu_count())[:1]]

    def open(self, setup: Setup) -> None:
        check_node(self._placement)
        self._setup = setup.stamped()
        self._cpu_tokens, self._stores = divide_memory(setup, self.devices)

    def start(self, group: Group) -> None:
        group = with_kv_tokens(group, self._setup, self._cpu_tokens)
        with GroupSetup(self._setup, group).on_device():
            loaded, pools = load_group(self._setup, group)
            for role, pool in zip(group.roles, pools):
                store = self._stores.get(role.stage)
                self.workers[role.id] = InlineWorker(
                    self._setup, group, role, loaded[role.stage], pool, store
                )
        specs = tuple(self.workers[role.id].spec for role in group.roles)
        self.notices += [Spawned(group.id, (os.getpid(),)), Up(group.id, specs)]

    def stop(self, group: int) -> None:
        raise AssertionError("only a resize stops a group")

    def close(self) -> None:
        self.workers.clear()
        for stage, store in self._stores.items():
            unpin(kv_tensor(store.parts[0], self._setup.stages[stage]))
        self._stores = {}


class InlineClient(BaseClient):
    """The client of an engine that runs only inside `run_until`. Threads that call it take turns."""

    def __init__(
        self,
        options: Options,
        on_updates: Callable[[list[Update]], None],
        on_death: Callable[[EngineError], None],
    ) -> None:
        with unwrapping():
            super().__init__(options)
        self._on_updates = on_updates
        self._on_death = on_death
        self._fleet = InlineFleet(self._setup.placement)
        self._calls: deque[Callable[[], None]] = deque()  # submissions and cancellations, for the next step
        self._commands: deque[Command] = deque()
        self._records: deque[Record] = deque(maxlen=MAX_RECORDS if self._trace else 0)
        self._lock = threading.RLock()  # reentrant, so that `stats` can be called at a breakpoint
        self._runner: int | None = None  # the thread that is inside the engine

    def wait_ready(self) -> None:
        with self._running():
            self._supervisor = Supervisor(self._setup, self._fleet)
            for notice in self._fleet.notices:
                self._supervisor.handle(notice, time.monotonic())
        assert self._supervisor.scheduler is not None
        self._scheduler: Scheduler = self._supervisor.scheduler
        self.max_len = self._scheduler.max_len

    def submit(self, requests: list[Request]) -> None:
        self._check()
        if self._runner == threading.get_ident():
            raise ValueError("executor inline cannot generate from inside one of its own plug-ins")
        self._calls.extend([partial(self._scheduler.submit, request) for request in requests])

    def cancel(self, ids: list[int]) -> None:
        self._calls.extend([partial(self._scheduler.cancel, id) for id in ids])

    def stats(self) -> Stats:
        with self._lock:
            self._check()
            if self._runner is None:
                with self._running():
                    self._take_calls()
            return copy.deepcopy(self._scheduler.stats())  # the scheduler goes on counting in its own

    def workers(self) -> list[WorkerInfo]:
        with self._lock:
            self._check()
            return self._supervisor.workers()

    def resize(self, draft_workers: int | None, target_workers: int | None) -> None:
        raise ValueError(
            "executor inline has one worker of each stage, and cannot resize; use executor local"
        )

    def run_until(self, done: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                if done():  # asked under the lock, since another thread's step may have done it
                    return
                self._check()
                with self._running():
                    self._step()

    def _step(self) -> None:
        """Execute the oldest command, tell the scheduler, and queue what it asks for next."""
        scheduler = self._scheduler
        self._take_calls()
        if self._commands:
            command = self._commands.popleft()
            assert not isinstance(command, Ship), "one node has nowhere to ship to"
            for event in self._fleet.workers[command.worker].execute(command):
                scheduler.handle(event)
        self._apply(scheduler.advance(time.monotonic()))
        actions = scheduler.plan(time.monotonic())
        self._apply(actions)
        if not self._commands and scheduler.state.requests.by_id:  # a policy is keeping a batch open
            time.sleep(max(0.0, min(actions.wake - time.monotonic(), TICK_S)))

    def _take_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def _apply(self, actions: Actions) -> None:
        self._commands.extend(actions.commands)
        self._records.extend(actions.records)
        if actions.updates:
            self._on_updates([update for updates in actions.updates for update in updates])

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Run part of the engine. Any exception ends the engine, since a batch may be half done."""
        threads = torch.get_num_threads()
        self._runner = threading.get_ident()
        try:
            with unwrapping():
                yield
        except BaseException as error:
            self.error = EngineError(f"the inline engine was ended by {error!r}")
            self._on_death(self.error)
            raise
        finally:
            self._runner = None
            torch.set_num_threads(threads)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._fleet.close()
            if self._trace and self.max_len and not self.error:
                self._write_trace([*self._records, *self._scheduler.open_records()])
