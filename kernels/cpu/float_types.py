# mypy: allow-untyped-defs
"""Reading and writing any float type as float32 tiles. Kernels take these functions as constants."""

from typing import Any, NamedTuple

import numpy as np
import torch

from nebulasd.kernels.cpu.access import load_up_to, store_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.halves import from_bfloat16, from_float16, to_bfloat16, to_float16
from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.pointers import cast

# Each function reads or writes LANES elements from element `at` of `memory` on, or only the first `count`.
# Elements that are not read are 0.


@device
def _read_float32(memory, at, count):
    return load_up_to(cast(memory, np.float32) + at, LANES, count, 0.0)


@device
def _read_bfloat16(memory, at, count):
    return from_bfloat16(load_up_to(cast(memory, np.int16) + at, LANES, count, 0))


@device
def _read_float16(memory, at, count):
    return from_float16(load_up_to(cast(memory, np.int16) + at, LANES, count, 0))


@device
def _write_float32(memory, at, tile, count):
    store_up_to(cast(memory, np.float32) + at, tile, count)


@device
def _write_bfloat16(memory, at, tile, count):
    store_up_to(cast(memory, np.int16) + at, to_bfloat16(tile), count)


@device
def _write_float16(memory, at, tile, count):
    store_up_to(cast(memory, np.int16) + at, to_float16(tile), count)


class Access(NamedTuple):
    read: Any
    write: Any


FLOAT_ACCESS = {
    torch.float32: Access(_read_float32, _write_float32),
    torch.bfloat16: Access(_read_bfloat16, _write_bfloat16),
    torch.float16: Access(_read_float16, _write_float16),
}
