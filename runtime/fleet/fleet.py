"""The one interface through which an engine reaches workers, on its own machine or on many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nebulasd.runtime.setup.layout import Group, Setup
from nebulasd.runtime.setup.placement import Device
from nebulasd.scheduler.messages import Command, Event
from nebulasd.scheduler.tables.workers import WorkerSpec

Culprit = Literal["worker", "input", "plug-in"]

TICK_S = 0.5  # between heartbeats, and between the checks on them
STARTUP_TIMEOUTS = 6  # hang timeouts allowed for a heartbeat while a process loads


class EngineError(RuntimeError):
    """The engine has failed or has been closed."""


@dataclass(frozen=True)
class Spawned:
    group: int
    pids: tuple[int, ...]


@dataclass(frozen=True)
class Up:
    group: int
    specs: tuple[WorkerSpec, ...]


@dataclass(frozen=True)
class Down:
    """Every process of the group has been reaped, or its node is gone. Nothing of it comes after this."""

    group: int
    reason: str
    at_fault: Culprit = "worker"


Notice = Event | Spawned | Up | Down


class Fleet(Protocol):
    def devices(self, stage: int) -> list[Device]:
        """Where workers can run now. It changes as nodes come and go."""

    def open(self, setup: Setup) -> None:
        """Called once, before the first group starts."""

    def start(self, group: Group) -> None: ...

    def stop(self, group: int) -> None: ...

    def send(self, commands: Sequence[Command]) -> None:
        """Never blocks. A worker gets its commands in order; those for a dead one are dropped."""

    def fileno(self) -> int:
        """Readable when `poll` has news."""

    def poll(self) -> list[Notice]:
        """Never waits. Call it at least every TICK_S."""

    def close(self) -> None: ...
