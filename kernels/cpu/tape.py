"""Tapes, the CPU's counterpart of CUDA graphs: a function's launches, recorded once and replayed natively.

The function must read and write only buffers whose addresses are fixed, and must not branch on their values.
Any PyTorch operator in it is recorded too. Unless a kernel can take its place, the operator is replayed from
Python between two runs of launches.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nebulasd.kernels.cpu import team

Call = Callable[[], None]
# A lowering replaces a PyTorch operator by a kernel. It takes the operator's result and arguments, launches
# the kernel if it can, and returns whether it did.
Lowerings = Mapping[Any, Callable[..., bool]]

_aten = torch.ops.aten
ALLOCATORS = (_aten.empty.memory_format, _aten.empty_like.default, _aten.new_empty.default)


class _Current(threading.local):
    tape: "_Tape | None" = None


_current = _Current()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Buffers:
    """The memory pool for tensors allocated while recording. Tapes that share one must not run at once."""

    def __init__(self) -> None:
        self._all: dict[int, Tensor] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by bytes, which are a power of two

    def like(self, tensor: Tensor) -> Tensor:
        """Allocate a tensor like `tensor`. Its buffer is reused once the result and its views are gone."""
        size = 1 << max(tensor.nbytes - 1, 63).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._all[buffer.data_ptr()] = buffer
        lease = buffer.numpy()
        weakref.finalize(lease, free.append, buffer).atexit = False
        return torch.from_numpy(lease).view(tensor.dtype)[: tensor.numel()].view(tensor.shape)

    def lasting(self, tensor: Tensor) -> Tensor:
        """Return a view of the same memory that a tape can keep without stopping the buffer's reuse."""
        if (buffer := self._all.get(_storage(tensor))) is None:
            return tensor
        return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def holds(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._all


class _Tape(TorchDispatchMode):
    def __init__(self, buffers: Buffers, lowerings: Lowerings, run: bool) -> None:
        super().__init__()
        self.run = run
        self.skipped: list[NDArray[np.int64]] = []  # launches that were recorded and have not run
        self.buffers = buffers
        self._lowerings = lowerings
        self.steps: list[NDArray[np.int64] | Call] = []
        self.kept: list[Tensor] = []  # launches have only their addresses

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports it, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _current.tape is None:  # inside a step
            return operator(*args, **kwargs)
        if operator in ALLOCATORS:
            return self.buffers.like(operator(*args, **kwargs))
        assert torch.Tag.data_dependent_output not in operator.tags, f"a tape cannot replay {operator}"
        if operator.is_view:  # or, as `reshape` and `to` may, it copies
            result = operator(*args, **kwargs)
            if _storage(result if isinstance(result, Tensor) else result[0]) == _storage(args[0]):
                return result
        result = self.step(operator, args, kwargs)
        last = len(self.steps) - 1
        lower = self._lowerings.get(operator)
        if lower and lower(result, *args):
            del self.steps[last]
        return result

    def step(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` now, and record the call for every replay.

        A replay copies the function's new tensors to the addresses that they had in the recording.
        """
        _current.tape = None
        try:
            given = {_storage(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
            results = tree_map_only(
                Tensor,
                lambda result: (
                    result if _storage(result) in given else self.buffers.like(result).copy_(result)
                ),
                function(*args, **kwargs),
            )
            args, kwargs, places = tree_map_only(Tensor, self.buffers.lasting, (args, kwargs, results))
            fresh = [
                (index, place)
                for index, place in enumerate(tree_leaves(places))
                if isinstance(place, Tensor) and _storage(place) not in given
            ]
            self.steps.append(partial(_call_again, partial(function, *args, **kwargs), fresh))
            return results
        finally:
            _current.tape = self


def _call_again(call: Callable[[], Any], places: Sequence[tuple[int, Tensor]]) -> None:
    results = call()
    leaves = [results] if isinstance(results, Tensor) else tree_leaves(results)
    for index, place in places:
        place.copy_(leaves[index])


class Replay:
    def __init__(self, tape: _Tape) -> None:
        self._memory = tape.buffers, tape.kept
        self._has_operators = not all(isinstance(step, np.ndarray) for step in tape.steps)
        self.steps: list[Any] = []
        for native, run in groupby(tape.steps, lambda step: isinstance(step, np.ndarray)):
            steps: list[Any] = list(run)
            self.steps += [partial(team.run, np.concatenate(steps))] if native else steps

    def __call__(self) -> None:
        with torch.inference_mode() if self._has_operators else nullcontext():
            for step in self.steps:
                step()


def record(call: Call, buffers: Buffers, lowerings: Lowerings | None = None, run: bool = True) -> Replay:
    """Record `call` on a tape, which also runs it once.

    Without `run`, its kernels are skipped during the recording, unless `in_python` needs their results.
    """
    tape = _current.tape = _Tape(buffers, lowerings or {}, run)
    try:
        with tape:
            call()
    finally:
        _current.tape = None
    return Replay(tape)


def launch(words: NDArray[np.int64], tensors: Sequence[Tensor]) -> None:
    """Run one launch, and record it if a tape is being recorded. `words` point into `tensors`."""
    if tape := _current.tape:
        tape.steps.append(words)
        tape.kept += [tensor for tensor in tensors if not tape.buffers.holds(tensor)]
        if not tape.run:
            tape.skipped.append(words)
            return
    team.run(words)


def in_python(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that depends on tensors' values. Each replay calls it again with the same arguments."""
    if not (tape := _current.tape):
        return function(*args, **kwargs)
    while tape.skipped:
        team.run(tape.skipped.pop(0))
    return tape.step(function, args, kwargs)
