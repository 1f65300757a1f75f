# mypy: allow-untyped-defs
"""Tiles: small matrices of a constant shape, which a kernel holds in vector registers.

Operators work on each element, and broadcast numbers, single rows and single columns, as NumPy's do.
Nothing is reordered or approximated, so an element's bits do not depend on the shape of its tile.
"""

import operator
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from nebulasd.kernels.cpu.host import LANES
from nebulasd.kernels.cpu.pointers import I32, I64, call_llvm

shaped = intrinsic(prefer_literal=True)


class Tile(types.Type):
    def __init__(self, element, rows, columns):
        self.element, self.rows, self.columns = element, rows, columns
        super().__init__(f"Tile({element}, {rows}, {columns})")

    def of(self, element):
        return Tile(element, self.rows, self.columns)

    @property
    def row(self):
        """The LLVM type of one row. LLVM cuts a long vector into as many registers as it takes."""
        element = ir.FloatType() if self.element == types.float32 else ir.IntType(_bits(self.element))
        return ir.VectorType(element, self.columns)

    @property
    def suffix(self):
        return f"v{self.columns}{'f' if self.element == types.float32 else 'i'}{_bits(self.element)}"


def _bits(element):
    return 1 if element == types.boolean else element.bitwidth


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager, tile):
        super().__init__(manager, tile, ir.ArrayType(tile.row, tile.rows))


@infer_getattr
class _Shape(AttributeTemplate):
    key = Tile

    def generic_resolve(self, tile, name):
        return types.literal(getattr(tile, name)) if name in ("rows", "columns") else None


@lower_getattr_generic(Tile)
def _shape(context, builder, tile, value, name):
    return I64(getattr(tile, name))


def shuffle(builder, first, second, places):
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(places)), list(places)))


def _single(builder, value):
    return builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))


def broadcast_rows(context, builder, value, kind, tile):
    """Return the rows of a tile or a number, broadcast to the shape of `tile`."""
    if isinstance(kind, Tile):
        rows = cgutils.unpack_tuple(builder, value, kind.rows)
    else:
        rows = [_single(builder, context.cast(builder, value, kind, tile.element))]
    if rows[0].type.count < tile.columns:
        rows = [shuffle(builder, row, row, [0] * tile.columns) for row in rows]
    return rows * (tile.rows // len(rows))


def _broadcast(*kinds):
    """Return the tile type that `kinds` broadcast to, with the last tile's element type, or else None."""
    tiles = [kind for kind in kinds if isinstance(kind, Tile)]
    if not tiles or not all(isinstance(kind, Tile | types.Number) for kind in kinds):
        return None
    rows, columns = max(tile.rows for tile in tiles), max(tile.columns for tile in tiles)
    fits = all(tile.rows in (1, rows) and tile.columns in (1, columns) for tile in tiles)
    return Tile(tiles[-1].element, rows, columns) if fits else None


def by_rows(make_row):
    """Return a code generator that builds a tile row by row, with `make_row(builder, tile, *rows)`."""

    def build(context, builder, signature, args):
        tile = _broadcast(*signature.args)
        operands = [broadcast_rows(context, builder, *pair, tile) for pair in zip(args, signature.args)]
        return cgutils.pack_array(builder, [make_row(builder, tile, *rows) for rows in zip(*operands)])

    return build


def _define(functions, make_row, element=None):
    def typer(left, right):
        tile = _broadcast(left, right)
        return tile and tile.of(element or tile.element)

    for function in functions:
        type_callable(function)(lambda _: typer)
        for kinds in (Tile, Tile), (Tile, types.Number), (types.Number, Tile):
            lower_builtin(function, *kinds)(by_rows(make_row))


def _arithmetic(on_floats, on_integers, builder, tile, left, right):
    return getattr(builder, on_floats if tile.element == types.float32 else on_integers)(left, right)


def _compare(sign, builder, tile, left, right):
    return (builder.fcmp_ordered if tile.element == types.float32 else builder.icmp_signed)(sign, left, right)


for _name, _instructions in dict(
    add=("fadd", "add"),
    sub=("fsub", "sub"),
    mul=("fmul", "mul"),
    truediv=("fdiv", None),
    floordiv=(None, "udiv"),
    lshift=(None, "shl"),
    rshift=(None, "lshr"),  # zeros come in from the left
    and_=(None, "and_"),
    or_=(None, "or_"),
    xor=(None, "xor"),
).items():
    _in_place = getattr(operator, f"i{_name.rstrip('_')}")
    _define([getattr(operator, _name), _in_place], partial(_arithmetic, *_instructions))
for _name, _sign in dict(lt="<", le="<=", eq="==", ge=">=", gt=">").items():
    _define([getattr(operator, _name)], partial(_compare, _sign), types.boolean)


@intrinsic
def fma(_, left, right, addend):
    """`left * right + addend`, rounded once on any CPU that can."""

    def make_row(builder, tile, *rows):
        return call_llvm(builder, f"llvm.fmuladd.{tile.suffix}", tile.row, *rows)

    return _broadcast(left, right, addend)(left, right, addend), by_rows(make_row)


@intrinsic
def where(_, condition, chosen, other):
    """One of `chosen` and `other` must be a tile."""
    make_row = lambda builder, tile, *rows: builder.select(*rows)  # noqa: E731
    return _broadcast(condition, chosen, other)(condition, chosen, other), by_rows(make_row)


def _larger(builder, tile, left, right):
    return builder.select(_compare(">", builder, tile, left, right), left, right)


def _smaller(builder, tile, left, right):
    return builder.select(_compare("<", builder, tile, left, right), left, right)


@intrinsic
def maximum(_, left, right):
    """Return the elementwise maximum, or `right` where either is NaN."""
    return _broadcast(left, right)(left, right), by_rows(_larger)


@intrinsic
def minimum(_, left, right):
    """Return the elementwise minimum, or `right` where either is NaN."""
    return _broadcast(left, right)(left, right), by_rows(_smaller)


def _reduction(combine):
    """Make a function that reduces one row, whose length is a power of two, by folding it in half."""

    @intrinsic
    def reduce(_, tile):
        def build(context, builder, signature, args):
            row = builder.extract_value(args[0], 0)
            while half := row.type.count // 2:
                halves = (shuffle(builder, row, row, range(first, first + half)) for first in (0, half))
                row = combine(builder, tile, *halves)
            return builder.extract_element(row, I32(0))

        return tile.element(tile), build

    return reduce


sum_of = _reduction(partial(_arithmetic, "fadd", "add"))
max_of = _reduction(_larger)
min_of = _reduction(_smaller)


@intrinsic
def transpose(_, tile):
    """Transpose a square tile. Each pass swaps one bit of an element's row with that bit of its column."""
    size = tile.columns

    def build(context, builder, signature, args):
        rows = cgutils.unpack_tuple(builder, args[0], size)
        for bit in (1 << shift for shift in range(size.bit_length() - 1)):
            upper = [size + (lane ^ bit) if lane & bit else lane for lane in range(size)]
            lower = [place ^ bit for place in upper]
            for row in (row for row in range(size) if not row & bit):
                pair = rows[row], rows[row | bit]
                rows[row], rows[row | bit] = shuffle(builder, *pair, upper), shuffle(builder, *pair, lower)
        return cgutils.pack_array(builder, rows)

    return tile(tile), build


def _each_row(result, make_row):
    def build(context, builder, signature, args):
        rows = cgutils.unpack_tuple(builder, args[0], result.rows)
        return cgutils.pack_array(builder, [make_row(builder, row) for row in rows])

    return build


@intrinsic
def convert(_, tile, element):
    """Convert integers to float32, or to integers of another width. Narrowing keeps the low bits."""
    result = tile.of(element.dtype)
    if result.element == types.float32:
        name = "sitofp" if tile.element.signed else "uitofp"
    elif _bits(result.element) < _bits(tile.element):
        name = "trunc"
    else:
        name = "sext" if tile.element.signed else "zext"
    return result(tile, element), _each_row(
        result, lambda builder, row: getattr(builder, name)(row, result.row)
    )


@intrinsic
def view(_, tile, element):
    """Reinterpret a tile's bits as another NumPy type. As in NumPy, a narrower type makes more columns."""
    result = Tile(element.dtype, tile.rows, tile.columns * _bits(tile.element) // _bits(element.dtype))
    return result(tile, element), _each_row(result, lambda builder, row: builder.bitcast(row, result.row))


@intrinsic
def extend_half(_, bits):
    """Convert float16s, given as 16-bit integers, to float32. The CPU must have this conversion."""
    result, halves = bits.of(types.float32), ir.VectorType(ir.HalfType(), bits.columns)
    return result(bits), _each_row(result, lambda b, row: b.fpext(b.bitcast(row, halves), result.row))


@intrinsic
def truncate_to_half(_, tile):
    """The inverse of `extend_half`, rounding to even."""
    result, halves = tile.of(types.int16), ir.VectorType(ir.HalfType(), tile.columns)
    return result(tile), _each_row(result, lambda b, row: b.bitcast(b.fptrunc(row, halves), result.row))


@shaped
def repeat(_, tile, columns):
    """Repeat each row until it has this many columns."""
    result = Tile(tile.element, tile.rows, columns.literal_value)
    places = [column % tile.columns for column in range(result.columns)]
    return result(tile, columns), _each_row(result, lambda builder, row: shuffle(builder, row, row, places))


@shaped
def fold(_, tile, columns):
    """Cut one row into rows of this many columns."""
    width = columns.literal_value

    def build(context, builder, signature, args):
        row = builder.extract_value(args[0], 0)
        parts = [range(first, first + width) for first in range(0, tile.columns, width)]
        return cgutils.pack_array(builder, [shuffle(builder, row, row, part) for part in parts])

    return Tile(tile.element, tile.columns // width, width)(tile, columns), build


@intrinsic
def alternate(_, first, second):
    """Interleave two rows into one: a register of the first, a register of the second, and so on."""
    width = first.columns
    starts = [side + start for start in range(0, width, LANES) for side in (0, width)]
    places = [start + lane for start in starts for lane in range(LANES)]
    make_row = lambda builder, tile, *rows: shuffle(builder, *rows, places)  # noqa: E731
    return Tile(first.element, 1, 2 * width)(first, second), by_rows(make_row)


@shaped
def full(_, rows, columns, value):
    """Return a tile filled with `value`: int32 if the value is an integer, and otherwise float32."""
    element = types.int32 if isinstance(value, types.Integer) else types.float32
    tile = Tile(element, rows.literal_value, columns.literal_value)

    def build(context, builder, signature, args):
        return cgutils.pack_array(builder, broadcast_rows(context, builder, args[2], value, tile))

    return tile(rows, columns, value), build


@shaped
def arange(_, columns):
    """Return the int32 row 0, 1, ..., columns - 1."""
    tile = Tile(types.int32, 1, columns.literal_value)
    row = ir.Constant(tile.row, list(range(tile.columns)))
    return tile(columns), lambda context, builder, *_: cgutils.pack_array(builder, [row])


@shaped
def half(_, number):
    """Halve a compile-time constant, so that the result is a constant too."""
    result = number.literal_value // 2
    return types.literal(result)(number), lambda *_: I64(result)
