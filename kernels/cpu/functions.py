# mypy: allow-untyped-defs
"""`exp` and `log` of a float32 tile, each within two units of the last place."""

import math

import numpy as np

from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.tiles import convert, fma, maximum, minimum, view, where

LN2_HIGH = 355 / 512  # so few bits that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23 + 127  # added to a float, it leaves the nearest integer, plus 127, in the low bits
LEAST, MOST = -87.0, 88.0  # exponents whose results are normal numbers
ROOT_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))


@device
def exp(x):
    """Compute exp(x) as 2**n times the Taylor series of exp(x - n * ln 2).

    The result is 0 below LEAST, and at most exp(MOST).
    """
    clamped = minimum(MOST, maximum(LEAST, x))
    rounded = fma(clamped, 1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    rest = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, clamped))
    series = fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = fma(fma(fma(fma(series, rest, 1 / 6), rest, 1 / 2), rest, 1.0), rest, 1.0)
    return where(x < LEAST, 0.0, series * view(view(rounded, np.int32) << 23, np.float32))


@device
def log(x):
    """Compute log(x) for positive, normal numbers.

    With x = 2**n * m and m near 1, log(x) = n * ln 2 + 2 * atanh((m - 1) / (m + 1)).
    """
    bits = view(x, np.int32) + (0x3F800000 - ROOT_HALF)
    n = convert((bits >> 23) - 127, np.float32)
    m = view((bits & 0x7FFFFF) + ROOT_HALF, np.float32)
    ratio = (m - 1.0) / (m + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(n, LN2_HIGH, fma(n, LN2_LOW, series * ratio))


@device
def sigmoid(x):
    return 1.0 / (1.0 + exp(0.0 - x))
