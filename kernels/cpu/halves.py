# mypy: allow-untyped-defs
"""Conversions between float32 tiles and the two 16-bit float types, whose bits are held in int16 tiles."""

import numpy as np

from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.host import has
from nebulasd.kernels.cpu.tiles import convert, extend_half, maximum, minimum, truncate_to_half, view, where

FLOAT16_MAX = 65504.0
# Without an instruction, LLVM would call a library function that a kernel cannot link to.
CONVERTS_FLOAT16 = has("f16c") or has("neon")


@device
def from_bfloat16(bits):
    return view(convert(view(bits, np.uint16), np.int32) << 16, np.float32)


@device
def to_bfloat16(x):
    """Return the bits of `x` as bfloat16, rounded to nearest even."""
    bits = view(x, np.int32)
    return convert(where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0), np.int16)


@device
def _from_float16_by_arithmetic(bits):
    """Under float32's wider exponent, the same bits are 2**-112 of the value."""
    wide = convert(bits, np.int32)
    magnitude = (wide & 0x7FFF) << 13
    finite = view(view(magnitude, np.float32) * 2.0**112, np.int32)
    return view(where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite) | wide & 1 << 31, np.float32)


@device
def _to_float16_by_arithmetic(x):
    """`x` must be NaN or within float16's range. Adding 0.5 leaves a subnormal float16 in the low bits."""
    magnitude = view(x, np.int32) & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = view(view(magnitude, np.float32) + 0.5, np.int32) - 0x3F000000
    bits = where(x == x, where(magnitude < 113 << 23, subnormal, normal), 0x7E00)
    return convert(bits | view(x, np.int32) >> 16 & 0x8000, np.int16)


from_float16 = extend_half if CONVERTS_FLOAT16 else _from_float16_by_arithmetic
_to_float16 = truncate_to_half if CONVERTS_FLOAT16 else _to_float16_by_arithmetic


@device
def to_float16(x):
    """Return the bits of `x` as float16, rounded to nearest even and clamped to the finite range."""
    return _to_float16(minimum(FLOAT16_MAX, maximum(-FLOAT16_MAX, x)))
