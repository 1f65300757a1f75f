"""Runs a measurement in a child process, so that its GPU memory and its global settings end with it."""

import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

R = TypeVar("R")


def isolated(context: Any, function: Callable[..., R], *args: object) -> R:
    """Return `function(*args)`, run in a child of the multiprocessing `context`.

    A ValueError is raised again here, and any other failure becomes a RuntimeError.
    """
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer, args=(theirs, function, args), daemon=True)
    process.start()
    theirs.close()
    try:
        error, result = ours.recv()
        process.join(5)
    except EOFError:
        process.join()
        raise RuntimeError(f"the measuring process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    if error:
        raise error
    return result


def _answer(pipe: Connection, function: Callable[..., object], args: tuple[object, ...]) -> None:
    answer: tuple[Exception | None, object]
    try:
        answer = None, function(*args)
    except ValueError as error:
        answer = ValueError(str(error)), None
    except Exception:
        answer = RuntimeError(f"the measurement failed:\n{traceback.format_exc()}"), None
    sys.stdout.flush()
    pipe.send(answer)
