"""Powers and roots."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ferrule.math.arithmetic import div
from ferrule.math.block_promotion import as_float, float_type, operand, result_type
from ferrule.math.casts import cast, is_literal
from ferrule.math.elementary import exp2, lift, log2
from ferrule.math.floats import with_sign


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Correctly rounded."""
    a = as_float(x)
    return cast(tl.sqrt_rn(a) if a.dtype.is_fp32() else tl.sqrt(a), float_type(x))


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    a, tiny = lift(as_float(x))
    value = libdevice.rsqrt(a)
    return cast(tl.where(tiny, value * 2.0**16, value), float_type(x))


@triton.jit
def cbrt(x: tl.tensor) -> tl.tensor:
    # Triton has none for AMD. One step of Newton's method makes up for the logarithm's error.
    a = as_float(x)
    size = tl.abs(a)
    root = exp2(log2(size) / 3)
    root += (div(size, root * root) - root) / 3
    return cast(tl.where((size > 0) & (size < float("inf")), with_sign(root, a < 0), a), float_type(x))


@triton.jit
def hypot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    RESULT: tl.constexpr = float_type(x, y)
    a, b = operand(x, RESULT), operand(y, RESULT)
    if RESULT.is_fp64():
        return libdevice.hypot(a, b)
    else:
        tiny = tl.maximum(tl.abs(a), tl.abs(b)) < 2.0**-60  # libdevice flushes subnormal numbers.
        scale = tl.where(tiny, 2.0**64, 1.0)
        return cast(libdevice.hypot(a * scale, b * scale) * tl.where(tiny, 2.0**-64, 1.0), RESULT)


@triton.constexpr_function
def _exponent_bits(exponent: Any, dtype: tl.dtype) -> int:
    return int(exponent).bit_length() if is_literal(exponent) else int(dtype.int_bitwidth - dtype.is_int_signed())


@triton.jit
def _integer_power(base: tl.tensor, exponent: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    square, remaining = tl.broadcast(base, exponent)
    power = tl.full(square.shape, 1, square.dtype)
    for _ in range(BITS):
        power = tl.where(remaining & 1 != 0, tl.mul(power, square, sanitize_overflow=False), power)
        square = tl.mul(square, square, sanitize_overflow=False)
        remaining >>= 1
    if base.dtype.is_int_signed():
        power = tl.where((exponent < 0) & (base != 1) & (base != -1), 0, power)
    return power


@triton.jit
def _float_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if base.dtype.is_fp64():
        return libdevice.pow(base, exponent)
    else:
        lifted, tiny = lift(base)
        power = libdevice.pow(lifted, lift(exponent)[0])  # Only the sign of so small an exponent matters.
        return tl.where(tiny, power * tl.exp2(exponent * -32), power)


@triton.jit
def _literal_power(base: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """PyTorch takes the same short cuts, which shows at negative zero and negative infinity."""
    if EXPONENT == 1:
        return base
    elif EXPONENT == 2:
        return base * base
    elif EXPONENT == 3:
        return base * base * base
    elif EXPONENT == 0.5:
        return sqrt(base)
    elif EXPONENT == -0.5:
        return rsqrt(base)
    elif EXPONENT == -1:
        return div(1, base)
    elif EXPONENT == -2:
        return div(1, base * base)
    else:
        return _float_power(base, cast(EXPONENT, base.dtype))


@triton.jit
def pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x to the power y. Integers wrap, and a negative integer power is 0 unless x is 1 or -1."""
    RESULT: tl.constexpr = result_type(x, y)
    base, exponent = operand(x, RESULT), operand(y, RESULT)
    if RESULT.is_bool():
        return base | ~exponent
    elif RESULT.is_int():
        return _integer_power(base, exponent, _exponent_bits(y, RESULT))
    elif is_literal(y):
        return cast(_literal_power(base, y), RESULT)
    else:
        return cast(_float_power(base, exponent), RESULT)
