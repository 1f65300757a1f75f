"""Which of a kernel and its twin runs: Triton on a GPU or under the interpreter, PyTorch otherwise."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import triton

P = ParamSpec("P")
R = TypeVar("R")

BLOCK = 16  # tokens per KV block, as in scheduler/messages.py, which kernels may not import
INTERPRETED = bool(triton.knobs.runtime.interpret)

# The interpreter keeps the running program's id in a global, and a worker copies KV from other threads.
_interpreter = threading.Lock()


def with_twin(twin: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a launcher fall back on `twin` when its first argument is a CPU tensor."""

    def decorate(launcher: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(launcher)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if INTERPRETED:
                with _interpreter:
                    return launcher(*args, **kwargs)
            first: Any = args[0]
            return (launcher if first.is_cuda else twin)(*args, **kwargs)

        return call

    return decorate
