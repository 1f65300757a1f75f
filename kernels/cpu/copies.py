# mypy: allow-untyped-defs
"""Kernels that take the place of PyTorch's small operators, such as copying and row selection, on a tape.

A forward streams its weights through all the caches, so each PyTorch operator after it starts cold, and takes
about 50 microseconds. A draft step has several such operators.

Each function in LOWERINGS takes an operator's result and then its arguments. It launches a kernel that writes
the same result and returns True, or returns False if no kernel suits those tensors.
"""

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.cpu import tape
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Bytes, Floats, Ints, Longs, cast

_aten = torch.ops.aten


@Kernel
def _copy_rows(
    _: int,
    source: Bytes,  # [source_rows, size], with rows `source_stride` apart; or null for zeros
    ids: Ints,  # [rows]: the row of `source` that each copy reads, or null to read them in order
    out: Bytes,  # [any, size], with rows `out_stride` apart
    places: Longs,  # [rows]: the row of `out` that each copy writes, or null to write them in order
    rows: int,
    source_rows: int,
    size: int,
    source_stride: int,
    out_stride: int,
) -> None:
    """There is one program. Ids are clamped to the source's rows, so nothing is read out of bounds."""
    for row in range(rows):
        target = out + (places[row] if places else row) * out_stride
        if source:
            chosen = source + (min(max(ids[row], 0), source_rows - 1) if ids else row) * source_stride
            for at in range(size):
                target[at] = chosen[at]
        else:
            for at in range(size):
                target[at] = 0


@Kernel
def _fill(_: int, out: Floats, count: int, value: float) -> None:
    for at in range(count):
        out[at] = value


@Kernel
def _copy_columns(row: int, source: Floats, columns: Longs, out: Floats, count: int, width: int) -> None:
    for at in range(count):
        out[row * width + columns[at]] = source[row * count + at]


@Kernel
def _to_int64(_: int, values: Ints, out: Longs, count: int) -> None:
    for at in range(count):
        out[at] = values[at]


@Kernel
def _from_bfloat16(_: int, values: Bytes, out: Floats, count: int) -> None:
    halves, words = cast(values, np.uint16), cast(out, np.uint32)
    for at in range(count):
        words[at] = halves[at] << 16


@Kernel
def _mark_below(_: int, values: Ints, out: Bytes, count: int, bound: int) -> None:
    for at in range(count):
        out[at] = values[at] < bound


@Kernel
def _clamp_min(_: int, values: Ints, out: Ints, count: int, least: int) -> None:
    for at in range(count):
        out[at] = max(values[at], least)


@Kernel
def _fill_one_per_row(_: int, out: Floats, columns: Ints, rows: int, width: int, value: float) -> None:
    for row in range(rows):
        out[row * width + columns[row]] = value


_CONVERSIONS = {(torch.int32, torch.int64): _to_int64, (torch.bfloat16, torch.float32): _from_bfloat16}


def _is_contiguous(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and tensor.is_contiguous()


def _move_rows(out: Tensor, source: Tensor, ids: Tensor | None = None, places: Tensor | None = None) -> bool:
    """Launch `_copy_rows` if both tensors have contiguous rows of one shape and dtype, and say if it did."""
    if not (out.ndim and out.numel() and source.ndim and source.numel()):
        return False
    first, first_out = source[0], out[0]
    if first.shape != first_out.shape or not (_is_contiguous(first, out.dtype) and first_out.is_contiguous()):
        return False
    rows = len(out if places is None else places)
    strides = source.stride(0) * source.itemsize, out.stride(0) * out.itemsize
    _copy_rows[1](first, ids, first_out, places, rows, len(source), first.nbytes, *strides)
    return True


def _zero(out: Tensor, *_: object) -> bool:
    if not out.is_contiguous():
        return False
    _copy_rows[1](None, None, out, None, 1, 0, out.nbytes, 0, 0)
    return True


def _new_full(out: Tensor, _: Tensor, shape: object, value: float) -> bool:
    if not _is_contiguous(out, torch.float32):
        return False
    _fill[1](out, out.numel(), value)
    return True


def _clone(out: Tensor, source: Tensor) -> bool:
    """Copy contiguous tensors as one long row, and any others row by row."""
    return out.shape == source.shape and (_move_rows(out[None], source[None]) or _move_rows(out, source))


def _copy(out: Tensor, _: Tensor, source: Tensor, *rest: object) -> bool:
    return _clone(out, source)


def _convert(out: Tensor, values: Tensor, *_: object) -> bool:
    kernel = _CONVERSIONS.get((values.dtype, out.dtype))
    if not (kernel and values.is_contiguous() and out.is_contiguous()):
        return False
    kernel[1](values, out, values.numel())
    return True


def _concatenate(out: Tensor, parts: list[Tensor], dim: int = 0) -> bool:
    if not (
        out.ndim == 2
        and out.is_contiguous()
        and all(p.numel() and _is_contiguous(p, out.dtype) for p in parts)
    ):
        return False
    return all(map(_clone, out.split([part.shape[dim] for part in parts], dim), parts))


def _select(out: Tensor, source: Tensor, dim: int, ids: Tensor) -> bool:
    return dim == 0 and _is_contiguous(ids, torch.int32) and _move_rows(out, source, ids=ids)


def _index_copy(out: Tensor, _: Tensor, dim: int, places: Tensor, source: Tensor) -> bool:
    if not places.is_contiguous():
        return False
    if dim == 0:
        return _move_rows(out, source, places=places)
    if not (out.ndim == 2 and _is_contiguous(out, torch.float32) and source.is_contiguous()):
        return False
    _copy_columns[len(out)](source, places, out, len(places), out.shape[1])
    return True


def _less_than(out: Tensor, values: Tensor, bound: object) -> bool:
    if not (_is_contiguous(values, torch.int32) and isinstance(bound, int)):
        return False
    _mark_below[1](values, out, values.numel(), bound)
    return True


def _clamp(out: Tensor, values: Tensor, least: object = None, most: object = None) -> bool:
    if not (_is_contiguous(values, torch.int32) and isinstance(least, int) and most is None):
        return False
    _clamp_min[1](values, out, values.numel(), least)
    return True


def _scatter(out: Tensor, _: Tensor, dim: int, columns: Tensor, value: float) -> bool:
    one_per_row = dim == 1 and columns.shape == (len(out), 1)
    if not (one_per_row and _is_contiguous(out, torch.float32) and _is_contiguous(columns, torch.int32)):
        return False
    _fill_one_per_row[1](out, columns, *out.shape, value)
    return True


LOWERINGS: tape.Lowerings = {
    _aten.zeros.default: _zero,
    _aten.zeros_like.default: _zero,
    _aten.new_full.default: _new_full,
    _aten.copy_.default: _copy,
    _aten.to.dtype: _convert,
    _aten.contiguous.default: _clone,
    _aten.cat.default: _concatenate,
    _aten.index_select.default: _select,
    _aten.index_copy_.default: _index_copy,
    _aten.lt.Scalar: _less_than,
    _aten.clamp.default: _clamp,
    _aten.scatter_.value: _scatter,
}
