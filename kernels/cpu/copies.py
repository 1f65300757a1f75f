# mypy: allow-untyped-defs
"""Kernels that take the place of PyTorch's small operators, such as copying and row selection, on a tape.

A forward streams its weights through all the caches, so each PyTorch operator after it starts cold, and takes
about 50 microseconds. A draft's step has several.
"""

import torch
from torch import Tensor

from nebulasd.kernels.cpu import tape
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Floats, Ints

_aten = torch.ops.aten


@Kernel
def _copy_rows(
    _: int,
    source: Bytes,  # [source_rows, size], or null for zeros
    ids: Ints,  # [rows]: the source of each, or null for the same row
    out: Bytes,  # [rows, size]
    rows: int,
    source_rows: int,
    size: int,
) -> None:
    """There is one program. Ids are clamped to the source's rows, so nothing is read out of bounds."""
    for row in range(rows):
        target = out + row * size
        if source:
            chosen = source + (min(max(ids[row], 0), source_rows - 1) if ids else row) * size
            for at in range(size):
                target[at] = chosen[at]
        else:
            for at in range(size):
                target[at] = 0


@Kernel
def _mark_below(_: int, values: Ints, out: Bytes, count: int, bound: int) -> None:
    for at in range(count):
        out[at] = values[at] < bound


@Kernel
def _raise_to(_: int, values: Ints, out: Ints, count: int, least: int) -> None:
    for at in range(count):
        out[at] = max(values[at], least)


@Kernel
def _fill_one_per_row(_: int, out: Floats, columns: Ints, rows: int, width: int, value: float) -> None:
    for row in range(rows):
        out[row * width + columns[row]] = value


def _zero(out: Tensor, *_: object) -> bool:
    _copy_rows[1](None, None, out, 1, 0, out.nbytes)
    return True


def _copy(out: Tensor, _: Tensor, source: Tensor, *rest: object) -> bool:
    if (source.shape, source.dtype) != (out.shape, out.dtype) or not source.is_contiguous():
        return False
    _copy_rows[1](source, None, out, 1, 1, out.nbytes)
    return True


def _select(out: Tensor, source: Tensor, dim: int, ids: Tensor) -> bool:
    if dim or ids.dtype != torch.int32 or not (source.is_contiguous() and ids.is_contiguous()):
        return False
    _copy_rows[1](source, ids, out, len(ids), len(source), source.nbytes // len(source))
    return True


def _less_than(out: Tensor, values: Tensor, bound: object) -> bool:
    if values.dtype != torch.int32 or not values.is_contiguous() or not isinstance(bound, int):
        return False
    _mark_below[1](values, out, values.numel(), bound)
    return True


def _clamp(out: Tensor, values: Tensor, least: object = None, most: object = None) -> bool:
    if values.dtype != torch.int32 or not values.is_contiguous():
        return False
    if most is not None or not isinstance(least, int):
        return False
    _raise_to[1](values, out, values.numel(), least)
    return True


def _scatter(out: Tensor, _: Tensor, dim: int, columns: Tensor, value: float) -> bool:
    one_per_row = dim == 1 and columns.shape == (len(out), 1) and columns.is_contiguous()
    if not one_per_row or (out.dtype, columns.dtype) != (torch.float32, torch.int32):
        return False
    _fill_one_per_row[1](out, columns, *out.shape, value)
    return True


LOWERINGS: tape.Lowerings = {
    _aten.zeros.default: _zero,
    _aten.zeros_like.default: _zero,
    _aten.copy_.default: _copy,
    _aten.index_select.default: _select,
    _aten.lt.Scalar: _less_than,
    _aten.clamp.default: _clamp,
    _aten.scatter_.value: _scatter,
}
