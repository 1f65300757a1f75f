# mypy: allow-untyped-defs
"""A CPU's dot-product instructions, as operations on tiles of 32-bit words.

A word holds four 8-bit integers or two bfloat16s. An instruction multiplies the parts of one word by those of
another, and adds the products to the sum in that word's lane. Integer sums are exact, so every entry of
BYTE_DOTS gives the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.extending import intrinsic

from nebulasd.kernels.cpu.host import LANES, has
from nebulasd.kernels.cpu.pointers import call_llvm
from nebulasd.kernels.cpu.tiles import by_rows, shuffle

BYTES, SHORTS, WORDS = (ir.VectorType(ir.IntType(bits), 32 * LANES // bits) for bits in (8, 16, 32))


def _signed(builder, weights):
    return builder.xor(builder.bitcast(weights, BYTES), BYTES([-128] * BYTES.count))


def _vnni(builder, sums, weights, inputs):
    return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, weights, inputs)


def _byte_pairs(builder, unsigned, signed):
    """Add each two neighbouring byte products into 16 bits, with saturation."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return call_llvm(builder, name, SHORTS, builder.bitcast(unsigned, BYTES), builder.bitcast(signed, BYTES))


def _short_pairs(builder, left, right):
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return call_llvm(builder, name, WORDS, builder.bitcast(left, SHORTS), builder.bitcast(right, SHORTS))


def _in_pairs(builder, sums, weights, inputs):
    """Move each weight's sign to its input. Two products then sum to at most 2 * 128 * 127, which fits."""
    weights, inputs = _signed(builder, weights), builder.bitcast(inputs, BYTES)
    if LANES == 16:
        inputs = builder.select(builder.icmp_signed("<", weights, BYTES(None)), builder.neg(inputs), inputs)
    else:
        inputs = call_llvm(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, weights)
    sizes = call_llvm(builder, f"llvm.abs.v{BYTES.count}i8", BYTES, weights, ir.IntType(1)(0))
    pairs = _byte_pairs(builder, sizes, inputs)
    return builder.add(sums, _short_pairs(builder, pairs, SHORTS([1] * SHORTS.count)))


def _arm(builder, sums, weights, inputs):
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return call_llvm(builder, name, WORDS, sums, _signed(builder, weights), builder.bitcast(inputs, BYTES))


def _portable(builder, sums, weights, inputs):
    """Multiply the even bytes and then the odd ones as 16-bit integers, which hold a product exactly."""
    eight, sixteen = SHORTS([8] * SHORTS.count), WORDS([16] * LANES)
    odd = [builder.bitcast(operand, SHORTS) for operand in (_signed(builder, weights), inputs)]
    for operands in [builder.shl(operand, eight) for operand in odd], odd:
        products = builder.bitcast(
            builder.mul(*(builder.ashr(operand, eight) for operand in operands)), WORDS
        )
        for half in builder.shl(products, sixteen), products:
            sums = builder.add(sums, builder.ashr(half, sixteen))
    return sums


class ByteDot(NamedTuple):
    name: str
    exists: bool  # on the CPU that kernels are compiled for
    build: Callable[..., Any]
    excess: int = 0  # added to each weight, if the instruction takes a weight's byte as unsigned
    pairs: bool = False  # it has `add_byte_pairs` and `add_short_pairs`, which are faster for 4-bit weights


BYTE_DOTS = (
    ByteDot("AVX-512 VNNI", has("avx512vnni"), _vnni, excess=128),
    ByteDot("AVX-512", has("avx512bw"), _in_pairs, pairs=True),
    ByteDot("AVX-VNNI", has("avxvnni") and LANES == 8, _vnni, excess=128),
    ByteDot("AVX2", has("avx2") and LANES == 8, _in_pairs, pairs=True),
    ByteDot("ARM dot product", has("dotprod"), _arm),
    ByteDot("portable", True, _portable),
)
BYTE_DOT = next(entry for entry in BYTE_DOTS if entry.exists)

# Only AMD's CPUs have SSE4a. On Intel's, the bfloat16 instruction is slower than two float32 multiply-adds.
HAS_BFLOAT16_DOT = has("avx512bf16") and has("sse4a")


def _by_register(instruction):
    """Turn an instruction on three registers into an operation on three tiles, of the first tile's type."""

    def make_row(builder, tile, *rows):
        parts = [
            instruction(builder, *(shuffle(builder, row, row, range(first, first + LANES)) for row in rows))
            for first in range(0, tile.columns, LANES)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2])
            parts = [shuffle(builder, *pair, range(2 * pair[0].type.count)) for pair in pairs]
        return parts[0]

    @intrinsic
    def operation(_, sums, weights, inputs):
        return sums(sums, weights, inputs), by_rows(make_row)

    return operation


# Each word adds four weights, which are stored with 128 added, times four signed inputs from -127 to 127.
dot_bytes = _by_register(BYTE_DOT.build)


@_by_register
def add_byte_pairs(builder, sums, codes, inputs):
    """Add to each 16-bit half of a word the dot product of two unsigned bytes and two signed ones."""
    return builder.bitcast(
        builder.add(builder.bitcast(sums, SHORTS), _byte_pairs(builder, codes, inputs)), WORDS
    )


@_by_register
def add_short_pairs(builder, sums, left, right):
    """Add to each word the dot product of two pairs of signed 16-bit integers."""
    return builder.add(sums, _short_pairs(builder, left, right))


@_by_register
def dot_bfloat16(builder, sums, weights, inputs):
    """Add to each float32 the dot product of two pairs of bfloat16s."""
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, weights, inputs)
