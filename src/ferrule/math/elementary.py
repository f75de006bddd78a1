"""Exponentials, logarithms, and trigonometric and special functions.

Triton builds NVIDIA's libdevice to flush subnormal fp32 numbers to zero, so the functions here steer around them.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ferrule.math.block_promotion import as_float, float_type, operand
from ferrule.math.casts import cast


@triton.jit
def lift(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(x, tiny), with x scaled by 2^32 where it is tiny: a subnormal fp32 number or zero."""
    tiny = tl.abs(x) < 2.0**-126 if x.dtype.is_fp32() else False
    return tl.where(tiny, x * 2.0**32, x), tiny


@triton.jit
def _through_origin(x: tl.tensor, value: tl.tensor, SLOPE: tl.constexpr = 1.0) -> tl.tensor:
    """`value`, or SLOPE * x near zero, where libdevice would flush a subnormal result."""
    return tl.where(tl.abs(x) < 2.0**-100, x * SLOPE, value) if x.dtype.is_fp32() else value


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    tiny = a < -87 if a.dtype.is_fp32() else False
    value = libdevice.exp(tl.where(tiny, a + 32, a))
    return cast(tl.where(tiny, value * 1.2664165549094176e-14, value), float_type(x))  # e^-32


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    tiny = a < -125 if a.dtype.is_fp32() else False
    value = libdevice.exp2(tl.where(tiny, a + 32, a))
    return cast(tl.where(tiny, value * 2.0**-32, value), float_type(x))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.expm1(a)), float_type(x))


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    a, tiny = lift(as_float(x))
    value = libdevice.log(a)
    return cast(tl.where(tiny, value - 32 * 0.6931471805599453, value), float_type(x))


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    a, tiny = lift(as_float(x))
    value = libdevice.log2(a)
    return cast(tl.where(tiny, value - 32, value), float_type(x))


@triton.jit
def log10(x: tl.tensor) -> tl.tensor:
    a, tiny = lift(as_float(x))
    value = libdevice.log10(a)
    return cast(tl.where(tiny, value - 32 * 0.3010299956639812, value), float_type(x))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.log1p(a)), float_type(x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return cast(1 / (1 + libdevice.exp(-as_float(x))), float_type(x))


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.sin(a)), float_type(x))


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return cast(libdevice.cos(as_float(x)), float_type(x))


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.tan(a)), float_type(x))


@triton.jit
def asin(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.asin(a)), float_type(x))


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    return cast(libdevice.acos(as_float(x)), float_type(x))


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.atan(a)), float_type(x))


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    RESULT: tl.constexpr = float_type(y, x)
    rise, run = operand(y, RESULT), operand(x, RESULT)
    if RESULT.is_fp64():
        return libdevice.atan2(rise, run)
    else:
        scale = tl.where(tl.maximum(tl.abs(rise), tl.abs(run)) < 2.0**-60, 2.0**64, 1.0)
        angle = libdevice.atan2(rise * scale, run * scale)
        return cast(tl.where(tl.abs(angle) < 2.0**-60, tl.where(rise == 0, rise, rise / run), angle), RESULT)


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.sinh(a)), float_type(x))


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    return cast(libdevice.cosh(as_float(x)), float_type(x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.tanh(a)), float_type(x))


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.asinh(a)), float_type(x))


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    return cast(libdevice.acosh(as_float(x)), float_type(x))


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.atanh(a)), float_type(x))


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.erf(a), 1.1283791670955126), float_type(x))


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    return cast(libdevice.erfc(as_float(x)), float_type(x))


@triton.jit
def erfinv(x: tl.tensor) -> tl.tensor:
    a = as_float(x)
    return cast(_through_origin(a, libdevice.erfinv(a), 0.8862269254527579), float_type(x))


@triton.jit
def lgamma(x: tl.tensor) -> tl.tensor:
    a, tiny = lift(as_float(x))
    value = libdevice.lgamma(a)
    return cast(tl.where(tiny, value + 32 * 0.6931471805599453, value), float_type(x))
