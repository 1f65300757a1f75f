"""How long a message between the engine and a worker takes."""

import select
import statistics
from typing import Any

from nebulasd.bench.common.timing import timed
from nebulasd.runtime.fleet.ring import Ring
from nebulasd.runtime.worker.calibrate import synthetic_run
from nebulasd.scheduler.messages import TARGET


def _await(ring: Ring) -> list[Any]:
    if not select.select([ring.doorbell.number], [], [], 60)[0]:
        raise RuntimeError("the other end of a ring has stopped")
    return ring.receive()


def _echo(there: Ring, back: Ring, trips: int) -> None:
    for _ in range(trips):
        back.send(*_await(there))


def message_s(context: Any, trips: int = 50) -> float:
    """Return half of a small batch's round trip to another process, over the engine's rings."""
    there, back = Ring(), Ring()
    message = synthetic_run(TARGET, 8, 5, 64, 5, 64)
    echo = context.Process(target=_echo, args=(there, back, trips), daemon=True)
    echo.start()

    def trip() -> None:
        there.send(message)
        _await(back)

    seconds = statistics.median(timed(trip) for _ in range(trips))
    echo.join()
    return seconds / 2
