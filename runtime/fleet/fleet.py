"""`Fleet`: the interface through which an engine reaches its workers, on one machine or on many.

Workers start and stop in groups. A group is one CPU worker, or the workers that share GPUs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nebulasd.runtime.setup.layout import Group, Setup
from nebulasd.runtime.setup.placement import Device
from nebulasd.scheduler.messages import Command, Event
from nebulasd.scheduler.tables.workers import WorkerSpec

Culprit = Literal["worker", "input", "plug-in"]

TICK_S = 0.5  # between heartbeats, and between the checks on them
STARTUP_TIMEOUTS = 6  # while a process loads, its heartbeat may be silent for this many hang timeouts


class EngineError(RuntimeError):
    """The engine has failed or has been closed."""


@dataclass(frozen=True)
class Spawned:
    """A group's processes have started, and are loading their models."""

    group: int
    pids: tuple[int, ...]


@dataclass(frozen=True)
class Up:
    """A group's workers are ready to run batches."""

    group: int
    specs: tuple[WorkerSpec, ...]


@dataclass(frozen=True)
class Down:
    """Every process of the group has been reaped, or its node is gone. No event of the group follows."""

    group: int
    reason: str
    at_fault: Culprit = "worker"


Notice = Event | Spawned | Up | Down


class Starter(Protocol):
    """The part of a fleet that the supervisor uses."""

    def devices(self, stage: int) -> list[Device]:
        """Return the devices on which a stage's workers can run now. They change as nodes come and go."""

    def open(self, setup: Setup) -> None:
        """Called once, before the first group starts."""

    def start(self, group: Group) -> None: ...

    def stop(self, group: int) -> None: ...


class Fleet(Starter, Protocol):
    def send(self, commands: Sequence[Command]) -> None:
        """Send without blocking. Each worker gets its commands in order; a dead worker's are dropped."""

    def fileno(self) -> int:
        """Return a file descriptor that is readable when `poll` has notices."""

    def poll(self) -> list[Notice]:
        """Return the new notices without waiting. Call it at least every TICK_S."""

    def close(self) -> None: ...
