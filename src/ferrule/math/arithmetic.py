"""Sums, quotients, remainders and extremes."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ferrule.math.block_promotion import float_type, operand, result_type, unsigned
from ferrule.math.casts import cast
from ferrule.math.floats import signbit, with_sign


@triton.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x + y, where True + True is True."""
    RESULT: tl.constexpr = result_type(x, y)
    a, b = operand(x, RESULT), operand(y, RESULT)
    return a | b if RESULT.is_bool() else cast(tl.add(a, b, sanitize_overflow=False), RESULT)


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype.is_fp32() else a / b


@triton.jit
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x / y, correctly rounded."""
    RESULT: tl.constexpr = float_type(x, y)
    return cast(_divide(operand(x, RESULT), operand(y, RESULT)), RESULT)


@triton.jit
def _negate_if(negative: tl.tensor, a: tl.tensor) -> tl.tensor:
    return tl.where(negative, tl.sub(0, a, sanitize_overflow=False), a)


@triton.jit
def _divide_integers(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The truncated quotient and its remainder. Both are zero where b is."""
    tl.static_assert(not a.dtype.is_bool(), "bools have no integer quotient or remainder")
    if a.dtype.is_int_signed():
        # Signed division is undefined for INT_MIN / -1, and the magnitudes' is not.
        quotient, rest = _divide_magnitudes(tl.abs(a).to(unsigned(a.dtype)), tl.abs(b).to(unsigned(b.dtype)))
        quotient, rest = _negate_if((a ^ b) < 0, quotient.to(a.dtype)), _negate_if(a < 0, rest.to(a.dtype))
    else:
        quotient, rest = _divide_magnitudes(a, b)
    return quotient, rest


@triton.jit
def _divide_magnitudes(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    divisor = tl.where(b == 0, 1, b)
    return tl.where(b == 0, 0, a // divisor), a % divisor


@triton.jit
def _truncated_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_int():
        return _divide_integers(a, b)[1]
    elif a.dtype.is_fp64():
        return libdevice.fmod(a, b)
    else:
        # libdevice flushes subnormals. So a tiny divisor is scaled up, and then so is the first remainder.
        tiny = tl.abs(b) < 2.0**-100
        divisor = tl.where(tiny, b * 2.0**48, b)
        rest = tl.where(tl.abs(a) < tl.abs(divisor), a, libdevice.fmod(a, divisor))
        return tl.where(tiny, libdevice.fmod(tl.where(tiny, rest * 2.0**48, 0.0), divisor) * 2.0**-48, rest)


@triton.jit
def _rounded_up(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Whether the truncated quotient that left this remainder lies above the true one."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The remainder with the sign of x."""
    RESULT: tl.constexpr = result_type(x, y)
    return cast(_truncated_remainder(operand(x, RESULT), operand(y, RESULT)), RESULT)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The remainder with the sign of y."""
    RESULT: tl.constexpr = result_type(x, y)
    b = operand(y, RESULT)
    rest = _truncated_remainder(operand(x, RESULT), b)
    return cast(tl.where(_rounded_up(rest, b), tl.add(rest, b, sanitize_overflow=False), rest), RESULT)


@triton.jit
def trunc_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x / y, rounded towards zero."""
    RESULT: tl.constexpr = result_type(x, y)
    a, b = operand(x, RESULT), operand(y, RESULT)
    return _divide_integers(a, b)[0] if RESULT.is_int() else cast(libdevice.trunc(_divide(a, b)), RESULT)


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x / y, rounded down. For floats this is the quotient that goes with `remainder`, so 1.0 // 0.1 is 9."""
    RESULT: tl.constexpr = result_type(x, y)
    a, b = operand(x, RESULT), operand(y, RESULT)
    if RESULT.is_int():
        quotient, rest = _divide_integers(a, b)
        return quotient - _rounded_up(rest, b).to(RESULT)
    else:
        rest = _truncated_remainder(a, b)
        near = _divide(tl.where(b == 0, a, a - rest), b) - _rounded_up(rest, b).to(a.dtype)
        whole = tl.floor(near)
        whole = tl.where(near - whole > 0.5, whole + 1, whole)  # Rounding may have left it just short of an integer.
        return cast(with_sign(whole, signbit(a) != signbit(b)), RESULT)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN if either is."""
    return clamp(x, None, y)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN if either is."""
    return clamp(x, y, None)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`maximum` without promotion, for a reduction to combine with."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def clamp(x: tl.tensor, min: tl.tensor = None, max: tl.tensor = None) -> tl.tensor:
    """NaN if any of the three is, and `max` where the bounds cross."""
    RESULT: tl.constexpr = result_type(x, min, max)
    value = operand(x, RESULT)
    if min is not None:
        value = tl.maximum(value, operand(min, RESULT), tl.PropagateNan.ALL)
    if max is not None:
        value = tl.minimum(value, operand(max, RESULT), tl.PropagateNan.ALL)
    return cast(value, RESULT)


@triton.jit
def fmin(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN only if both are."""
    RESULT: tl.constexpr = result_type(x, y)
    return cast(tl.minimum(operand(x, RESULT), operand(y, RESULT)), RESULT)


@triton.jit
def fmax(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN only if both are."""
    RESULT: tl.constexpr = result_type(x, y)
    return cast(tl.maximum(operand(x, RESULT), operand(y, RESULT)), RESULT)
