"""The `Kernel` decorator, which launches a CPU kernel as Triton would: `kernel[programs](*arguments)`."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import numpy as np
import torch
from numba import typeof, types

from nebulasd.kernels.cpu import tape, team
from nebulasd.kernels.cpu.compiler import address_of, device

NUMBERS = {int: types.int64, float: types.float32}
# What a pointer parameter takes. `Bytes` point to any type.
ELEMENTS = {types.float32: torch.float32, types.int32: torch.int32, types.int64: torch.int64}


class Kernel:
    """A CPU kernel. The function's first parameter is the program id.

    Programs run in any order, on any thread. A pointer parameter takes None or a contiguous tensor. For
    strided rows, pass the first row and the stride.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = device(function)
        _program, *hints, _result = get_type_hints(function, include_extras=True).values()
        self._kinds = [NUMBERS.get(hint) or hint.__metadata__[0] for hint in hints]
        self._addresses: dict[tuple[Any, ...], int] = {}

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return partial(self._launch, programs)

    def kinds(self, *constants: Any) -> tuple[types.Type, ...]:
        known = (types.literal(value) if isinstance(value, int) else typeof(value) for value in constants)
        return tuple(kind or next(known) for kind in self._kinds)

    def compile(self, *constants: Any) -> int:
        if constants not in self._addresses:
            self._addresses[constants] = address_of(self.function, self.kinds(*constants))
        return self._addresses[constants]

    def _launch(self, programs: int, *arguments: Any) -> None:
        words, constants, tensors = [0] * team.LAUNCH, [], []
        for place, (kind, value) in enumerate(zip(self._kinds, arguments, strict=True), 2):
            if kind is None:
                constants.append(value)
            elif kind is types.int64:
                words[place] = value
            elif kind is types.float32:
                words[place] = int.from_bytes(struct.pack("<f", value), "little")
            elif value is not None:
                assert value.is_contiguous() and value.dtype == ELEMENTS.get(kind.dtype, value.dtype)
                words[place] = value.data_ptr()
                tensors.append(value)
        words[:2] = self.compile(*constants), programs
        tape.launch(np.array([words], np.int64), tensors)
