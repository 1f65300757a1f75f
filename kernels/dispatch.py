"""Choose which implementation of a kernel runs: Triton, the CPU kernel or the PyTorch reference."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import triton

from nebulasd.kernels.cpu.tape import in_python

P = ParamSpec("P")
R = TypeVar("R")

INTERPRETED = bool(triton.knobs.runtime.interpret)

# The interpreter keeps the running program's id in a global, and a worker copies KV from other threads.
_interpreter = threading.Lock()


def with_twin(
    reference: Callable[P, R], on_cpu: Callable[P, R] | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a Triton launcher with its PyTorch reference (its "twin") and, optionally, a CPU kernel.

    The launcher runs for CUDA tensors, and for all tensors in Triton's interpreter. CPU tensors go to
    `on_cpu` if it is given and the first argument has 32-bit elements, and otherwise to `reference`.
    """

    def decorate(launcher: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(launcher)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if INTERPRETED:
                with _interpreter:
                    return launcher(*args, **kwargs)
            first: Any = args[0]
            if first.is_cuda:
                return launcher(*args, **kwargs)
            if on_cpu and first.itemsize == 4:
                return on_cpu(*args, **kwargs)
            return in_python(reference, *args, **kwargs)

        return call

    return decorate
