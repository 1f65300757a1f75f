# mypy: allow-untyped-defs
"""Pointers in a CPU kernel: `pointer + n` moves by elements, `pointer[n]` is an element, null is false."""

import operator
import platform
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from nebulasd.kernels.cpu.host import LINE

# What a kernel's parameters are annotated with, beside `int` and `float`.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Constant = Annotated[Any, None]  # an integer or a device function; each value is compiled apart

I32, I64 = ir.IntType(32), ir.IntType(64)
MAX_LINES = 8


@type_callable(operator.add)
@type_callable(operator.iadd)
def _type_offset(_):
    def typer(pointer, count):
        return pointer if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer) else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.Integer)
@lower_builtin(operator.iadd, types.CPointer, types.Integer)
def _offset(context, builder, signature, args):
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


@type_callable(bool)
def _type_exists(_):
    return lambda pointer: types.boolean if isinstance(pointer, types.CPointer) else None


@lower_builtin(bool, types.CPointer)
def _exists(context, builder, signature, args):
    return cgutils.is_not_null(builder, args[0])


def call_llvm(builder, name, result, *args):
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def cast(_, pointer, element):
    """Return the same address as a pointer to the NumPy type `element`."""
    result = types.CPointer(element.dtype)

    def build(context, builder, signature, args):
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(pointer, element), build


@intrinsic(prefer_literal=True)
def scratch(_, rows, columns, element):
    """Allocate an uninitialized matrix of a constant shape on the stack."""
    count = rows.literal_value * columns.literal_value

    def build(context, builder, signature, args):
        with builder.goto_entry_block():
            space = builder.alloca(context.get_data_type(element.dtype), count)
        space.align = LINE
        return space

    return types.CPointer(element.dtype)(rows, columns, element), build


@intrinsic
def prefetch(_, pointer, size):
    """Prefetch `size` bytes, up to MAX_LINES cache lines. The address need not be valid.

    A size that is known once the kernel is inlined leaves no branch.
    """

    def build(context, builder, signature, args):
        for offset in range(0, MAX_LINES * LINE, LINE):
            with builder.if_then(builder.icmp_signed(">", args[1], I64(offset))):
                line = builder.gep(builder.bitcast(args[0], cgutils.voidptr_t), [I64(offset)])
                call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))

    return types.void(pointer, types.int64), build


@intrinsic
def atomic_add(_, pointer, count):
    """Add `count` and return the old value. A thread that sees the sum sees this one's earlier writes."""

    def build(context, builder, signature, args):
        return builder.atomic_rmw("add", *args, "acq_rel")

    return types.int64(pointer, types.int64), build


@intrinsic
def atomic_load(_, pointer):
    def build(context, builder, signature, args):
        return builder.load_atomic(args[0], "acquire", 8)

    return types.int64(pointer), build


@intrinsic
def atomic_store(_, pointer, value):
    """Store with release order: a thread that sees the value also sees this one's earlier writes."""

    def build(context, builder, signature, args):
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(pointer, types.int64), build


@intrinsic
def pause(_):
    """Tell the core that this thread is spinning, so that it favours its other hardware thread."""

    def build(context, builder, signature, args):
        if platform.machine() == "x86_64":
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif platform.machine() == "aarch64":  # its `yield` takes no time
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), build


@intrinsic
def call(_, address, arguments):
    """Call the C function at this address with a tuple of integers and pointers."""

    def build(context, builder, signature, args):
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), build


@intrinsic
def address(_, pointer):
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], I64)


@intrinsic
def pointer_to(_, number):
    """Turn an address into a pointer to 64-bit words."""
    result = types.CPointer(types.int64)
    return result(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], I64.as_pointer())
