# mypy: allow-untyped-defs
"""Loads and stores of tiles. Shapes are constants, strides count elements, and any alignment will do."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nebulasd.kernels.cpu.pointers import I32, I64, call_llvm
from nebulasd.kernels.cpu.tiles import Tile, broadcast_rows, shaped


def _vector(builder, pointer, tile):
    return builder.bitcast(pointer, tile.row.as_pointer())


def _vectors(builder, pointer, stride, tile):
    offsets = [builder.mul(stride, I64(row)) for row in range(tile.rows)]
    return [_vector(builder, builder.gep(pointer, [offset]), tile) for offset in offsets]


@shaped
def load(_, pointer, columns):
    """Load a tile of one row."""
    tile = Tile(pointer.dtype, 1, columns.literal_value)

    def build(context, builder, signature, args):
        return cgutils.pack_array(builder, [builder.load(_vector(builder, args[0], tile), align=1)])

    return tile(pointer, columns), build


@shaped
def load_rows(_, pointer, stride, rows, columns):
    tile = Tile(pointer.dtype, rows.literal_value, columns.literal_value)

    def build(context, builder, signature, args):
        vectors = _vectors(builder, args[0], args[1], tile)
        return cgutils.pack_array(builder, [builder.load(vector, align=1) for vector in vectors])

    return tile(pointer, types.int64, rows, columns), build


@intrinsic
def store(_, pointer, tile):
    """Store a tile of one row."""

    def build(context, builder, signature, args):
        builder.store(builder.extract_value(args[1], 0), _vector(builder, args[0], tile), align=1)

    return types.void(pointer, tile), build


@intrinsic
def store_rows(_, pointer, stride, tile):
    def build(context, builder, signature, args):
        rows = cgutils.unpack_tuple(builder, args[2], tile.rows)
        for row, vector in zip(rows, _vectors(builder, args[0], args[1], tile)):
            builder.store(row, vector, align=1)

    return types.void(pointer, types.int64, tile), build


def _first(context, builder, count, tile):
    """Return the mask of a row's first `count` columns."""
    limit = broadcast_rows(context, builder, count, types.int64, tile.of(types.int32))[0]
    return builder.icmp_signed("<", limit.type(list(range(tile.columns))), limit)


@shaped
def load_up_to(_, pointer, columns, count, other):
    """Load a tile of one row, reading only its first `count` elements. The others are set to `other`."""
    tile = Tile(pointer.dtype, 1, columns.literal_value)

    def build(context, builder, signature, args):
        vector, row = _vector(builder, args[0], tile), cgutils.alloca_once(builder, tile.row)
        with builder.if_else(builder.icmp_signed(">=", args[2], I64(tile.columns)), True) as (whole, short):
            with whole:
                builder.store(builder.load(vector, align=1), row)
            with short:
                mask = _first(context, builder, args[2], tile)
                rest = broadcast_rows(context, builder, args[3], other, tile)[0]
                name = f"llvm.masked.load.{tile.suffix}.p0"
                builder.store(call_llvm(builder, name, tile.row, vector, I32(1), mask, rest), row)
        return cgutils.pack_array(builder, [builder.load(row)])

    return tile(pointer, columns, types.int64, other), build


@intrinsic
def store_up_to(_, pointer, tile, count):
    """Store at most the first `count` elements of a tile of one row."""

    def build(context, builder, signature, args):
        vector, row = _vector(builder, args[0], tile), builder.extract_value(args[1], 0)
        with builder.if_else(builder.icmp_signed(">=", args[2], I64(tile.columns)), True) as (whole, short):
            with whole:
                builder.store(row, vector, align=1)
            with short:
                mask = _first(context, builder, args[2], tile)
                call_llvm(
                    builder, f"llvm.masked.store.{tile.suffix}.p0", ir.VoidType(), row, vector, I32(1), mask
                )

    return types.void(pointer, tile, types.int64), build
