"""Classes, signs, neighbours and rounding. All are exact, for subnormal numbers too."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ferrule.math.block_promotion import as_float, float_type, operand, result_type, unsigned
from ferrule.math.casts import cast, is_literal, literal


@triton.jit
def isnan(x: tl.tensor) -> tl.tensor:
    value = as_float(x)
    return value != value


@triton.jit
def isinf(x: tl.tensor) -> tl.tensor:
    return tl.abs(as_float(x)) == float("inf")


@triton.jit
def isfinite(x: tl.tensor) -> tl.tensor:
    return tl.abs(as_float(x)) < float("inf")


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    if is_literal(x):
        x = literal(x)
    if x.dtype.is_floating():  # In its own type, because a conversion may drop the sign of a NaN.
        return x.to(unsigned(x.dtype), bitcast=True) >> (x.dtype.primitive_bitwidth - 1) != 0
    else:
        return x < 0


@triton.jit
def with_sign(x: tl.tensor, negative: tl.tensor) -> tl.tensor:
    """|x| with the given sign. Triton's `-x` may be `0 - x`, which never gives a negative zero."""
    sign = negative.to(unsigned(x.dtype)) << (x.dtype.primitive_bitwidth - 1)
    return (tl.abs(x).to(unsigned(x.dtype), bitcast=True) | sign).to(x.dtype, bitcast=True)


@triton.jit
def copysign(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    RESULT: tl.constexpr = float_type(x, y)
    return cast(with_sign(operand(x, RESULT), signbit(y)), RESULT)


@triton.jit
def nextafter(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The neighbour of x towards y. Half types take a step of their own size."""
    RESULT: tl.constexpr = result_type(x, y)
    tl.static_assert(RESULT.is_standard_floating(), "nextafter takes floats of 16 bits or more")
    start, goal = cast(x, RESULT), cast(y, RESULT)
    a, b = as_float(start), as_float(goal)
    bits = start.to(unsigned(RESULT), bitcast=True)
    outwards = (b > a) == (a > 0)
    stepped = tl.where(outwards, bits + 1, tl.sub(bits, 1, sanitize_overflow=False))
    smallest = (b < 0).to(bits.dtype) << (RESULT.primitive_bitwidth - 1) | 1
    moved = tl.where(a == 0, smallest, stepped).to(RESULT, bitcast=True)
    return tl.where(a != a, start, tl.where((a == b) | (b != b), goal, moved))


@triton.jit
def round(x: tl.tensor) -> tl.tensor:
    """To the nearest integer, with ties to even."""
    RESULT: tl.constexpr = result_type(x)
    value = operand(x, RESULT)
    if RESULT.is_floating():
        value = libdevice.nearbyint(value)
    return cast(value, RESULT)


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    RESULT: tl.constexpr = result_type(x)
    value = operand(x, RESULT)
    if RESULT.is_floating():
        value = libdevice.trunc(value)
    return cast(value, RESULT)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    RESULT: tl.constexpr = result_type(x)
    value = operand(x, RESULT)
    if RESULT.is_floating():
        whole = tl.floor(value)
        value = tl.where(whole > value, -1.0, whole)  # libdevice reads a subnormal number as zero.
    return cast(value, RESULT)


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    RESULT: tl.constexpr = result_type(x)
    value = operand(x, RESULT)
    if RESULT.is_floating():
        whole = tl.ceil(value)
        value = tl.where(whole < value, 1.0, whole)  # libdevice reads a subnormal number as zero.
    return cast(value, RESULT)
