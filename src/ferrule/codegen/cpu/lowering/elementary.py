"""Exponentials, logarithms and trigonometry that vectorize, and hold for every input.

Halide's own are either scalar calls or, in float32, approximations that mishandle subnormals, infinities and NaN.
"""

import functools
import math
from typing import Any

import halide as hl
import numpy as np

from ferrule.codegen.cpu.lowering.reals import Expr, Real, as_signed, as_unsigned, fitted, precise_context, unsigned

_LN2 = math.log(2)
# ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
_LN2_PARTS = {32: (355 / 512, _LN2 - 355 / 512), 64: (2977044471 / 2**32, 1.9082149292705877e-10)}


def _exp_tail(mp: Any, r: Any) -> Any:
    return (mp.expm1(r) - r) / r**2


def _exp_series(x: Real) -> list[float]:
    """Coefficients of the series of e^x, from the highest power down to x^2."""
    return fitted(_exp_tail, -0.35, 0.35, (5, 11)[x.is_double])


def _exp2_slope(mp: Any, r: Any) -> Any:
    return mp.expm1(r * mp.ln2) / r


def _log_tail(mp: Any, square: Any) -> Any:
    return (2 * mp.atanh(mp.sqrt(square)) / mp.sqrt(square) - 2) / square


def _sine_slope(mp: Any, square: Any) -> Any:
    return mp.sinpi(mp.sqrt(square)) / mp.sqrt(square)


def _atan_tail(mp: Any, square: Any) -> Any:
    return (mp.atan(mp.sqrt(square)) / mp.sqrt(square) - 1) / square


def sqrt(x: Real) -> Real:
    return x.through(hl.sqrt)


def _nearest_integer(x: Real, offset: int) -> tuple[Real, Expr]:
    """round(x) as a float, and round(x) + offset in the low bits of a word."""
    shift = 1.5 * 2.0**x.fraction + offset
    shifted = x + shift
    return shifted - shift, shifted.bits


def _scaled(x: Real, exponent: Expr) -> Real:
    """x * 2^n, where `exponent` is n plus twice the bias. Two multiplications reach subnormals and infinity."""
    half = exponent >> 1
    return x * Real.from_bits(half << x.fraction) * Real.from_bits((exponent - half) << x.fraction)


def _less_ln2(x: Real, times: Real) -> Real:
    high, low = _LN2_PARTS[x.width]
    return x - times * high - times * low


def _exp_parts(x: Real) -> tuple[Real, Expr]:
    """(excess, exponent) such that e^x is `_scaled(1 + excess, exponent)`."""
    whole, exponent = _nearest_integer(x * (1 / _LN2), 2 * x.bias)
    rest = _less_ln2(x, whole)
    return rest + rest * rest * rest.polynomial(_exp_series(x)), exponent


def _exponential(x: Real, natural: bool, never_positive: bool) -> Real:
    """With `never_positive`, a scaled-down polynomial and a larger power of two reach subnormals in one step."""
    unit, lift = _LN2 if natural else 1, x.width - 1 if never_positive else 0  # odd, so that ties round alike
    x = x.at_least(-(x.bias + x.fraction + 2) * unit)
    x = x if never_positive else x.at_most((x.bias + 2) * unit)
    whole, exponent = _nearest_integer(x * (1 / _LN2) if natural else x, x.bias + (lift or x.bias))
    if natural:
        rest, series = _less_ln2(x, whole), [*_exp_series(x), 1, 1]
    else:  # the fit leans to the side where an ulp is smaller
        rest, series = x - whole, [*fitted(_exp2_slope, -0.505, 0.495, (5, 12)[x.is_double]), 1]
    value = rest.polynomial_by_pairs([each * 2.0**-lift for each in series])
    return value * Real.from_bits(exponent << x.fraction) if never_positive else _scaled(value, exponent)


def exp(x: Real, never_positive: bool = False) -> Real:
    return _exponential(x, True, never_positive)


def exp2(x: Real, never_positive: bool = False) -> Real:
    return _exponential(x, False, never_positive)


def _near_origin(x: Real, value: Real) -> Real:
    """Returns x near 0, for a function with slope 1 there. That preserves -0.0 and subnormals."""
    return value.unless(abs(x) < 2.0**-60, x)


def _moderate_expm1(x: Real) -> Real:
    """expm1 for x from -50 to 50."""
    excess, exponent = _exp_parts(x)
    power = Real.from_bits((exponent - x.word(x.bias)) << x.fraction)
    return excess * power + (power - 1)


def expm1(x: Real) -> Real:
    excess, exponent = _exp_parts(x.at_least(-50).at_most((x.bias + 2) * _LN2))
    power = Real.from_bits((exponent - x.word(x.bias)) << x.fraction)
    return _near_origin(x, (excess * power + (power - 1)).unless(x > 50, _scaled(excess + 1, exponent)))


def _log_parts(x: Real) -> tuple[Real, Real]:
    """(n, log(x / 2^n)) for a positive x."""
    subnormal = x < 2.0 ** (1 - x.bias)
    bits = x.unless(subnormal, x * 2.0**x.fraction).bits
    power = as_signed(bits - x.like(math.sqrt(0.5)).bits) >> x.fraction
    excess = Real.from_bits(bits - (as_unsigned(power) << x.fraction)) - 1
    ratio = excess / (excess + 2)
    square = ratio * ratio
    rest = excess - ratio * (excess - square * square.fit(_log_tail, 0, 0.0295, (3, 7)))
    whole = Real(hl.cast(hl.Float(x.width), hl.cast(hl.Int(32), power)))
    return whole - x.like(0).unless(subnormal, x.fraction), rest


def _within_domain(x: Real, logarithm: Real) -> Real:
    outside = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return outside.unless((x > 0) & (x < math.inf), logarithm)


def log(x: Real) -> Real:
    (power, rest), (high, low) = _log_parts(x), _LN2_PARTS[x.width]
    return _within_domain(x, power * high + (rest + power * low))


def log2(x: Real) -> Real:
    power, rest = _log_parts(x)
    return _within_domain(x, power + rest * (1 / _LN2))


def log10(x: Real) -> Real:
    (power, rest), high = _log_parts(x), 1233 / 4096
    return _within_domain(x, power * high + (rest * math.log10(math.e) + power * 4.605038981195214e-06))


def log1p(x: Real) -> Real:
    total = x + 1
    (power, rest), (high, low) = _log_parts(total), _LN2_PARTS[x.width]
    lost = (x - (total - 1)) / total
    return _near_origin(x, _within_domain(total, power * high + (rest + (power * low + lost))))


def power(base: Real, exponent: Real) -> Real:
    if base.is_double:
        return Real(hl.pow(base.expr, exponent.expr))
    size = exp2(log2(abs(base).to(64)) * exponent.to(64)).to(32).unless(abs(base).equals(1), 1)
    is_whole, half = exponent.through(hl.floor).equals(exponent), exponent * 0.5
    signed = size.unless(is_whole & (half.through(hl.floor) < half), size.times_sign_of(base))
    undefined = ((base < 0) & (base > -math.inf) & hl.logical_not(is_whole)) | (exponent.is_nan() & (base < 1))
    return signed.unless(undefined, math.nan).unless(exponent.equals(0), 1)


def sine_of_half_turns(turns: Real) -> Real:
    """sin(pi * turns), for turns from -1/2 to 1/2."""
    return turns * (turns * turns).fit(_sine_slope, 0, 0.2501, (5, 9))


@functools.cache
def _half_turns_table() -> Any:
    """For each float32 exponent, 1/pi in two parts, without the leading bits that would only add whole turns."""
    table, mp = np.zeros((256, 2)), precise_context()
    for field in range(256):
        rest = mp.fmod(1 / mp.pi, mp.mpf(2) ** (151 - field))
        high = mp.fadd(rest, 0, prec=29)  # so that its product with 24 bits is exact
        table[field] = float(high), float(rest - high)
    return hl.Buffer(table, "half_turns")


def _sine(x: Real, phase: float) -> Real:
    """sin(x + pi * phase) in float32."""
    field, wide = hl.cast(hl.Int(32), (x.bits >> 23) & x.word(255)), x.to(64)
    high, low = (wide * Real(_half_turns_table()[part, field]) for part in range(2))
    shift = 1.5 * 2.0**52
    nearest = (high + low + phase if phase else high + low) + shift
    turns = (high - (nearest - shift - phase if phase else nearest - shift)) + low
    odd = hl.cast(hl.UInt(32), nearest.bits) << unsigned(32, 31)
    return Real.from_bits(sine_of_half_turns(turns.to(32)).at_most(1).at_least(-1).bits ^ odd)


def sin(x: Real) -> Real:
    return x.through(hl.sin) if x.is_double else _sine(x, 0).unless(abs(x) < 2.0**-12, x)


def cos(x: Real) -> Real:
    return x.through(hl.cos) if x.is_double else _sine(x, 0.5).unless(abs(x) < 2.0**-12, 1)


def tan(x: Real) -> Real:
    return x.through(hl.tan) if x.is_double else sin(x) / cos(x)


def atan2(rise: Real, run: Real) -> Real:
    up, along = abs(rise), abs(run)
    steep = up > along
    ratio = (up.unless(steep, along) / along.unless(steep, up)).unless(up.equals(along), up.like(1).unless(up <= 0, 0))
    square = ratio * ratio
    angle = ratio + ratio * square * square.fit(_atan_tail, 0, 1, (9, 21))
    angle = angle.unless(steep, math.pi / 2 - angle)
    return angle.unless(run.is_negative(), math.pi - angle).times_sign_of(rise)


def atan(x: Real) -> Real:
    return atan2(x, x.like(1))


def asin(x: Real) -> Real:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Real) -> Real:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def _half_exp(size: Real) -> Real:
    """e^size / 2, which is finite for longer than e^size."""
    excess, exponent = _exp_parts(size.at_most((size.bias + 3) * _LN2))
    return _scaled(excess + 1, exponent - size.word(1))


def sinh(x: Real) -> Real:
    grown = _moderate_expm1(abs(x))
    size = (0.5 * (grown + grown / (grown + 1))).unless(abs(x) > 40, _half_exp(abs(x)))
    return _near_origin(x, size.times_sign_of(x))


def cosh(x: Real) -> Real:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Real) -> Real:
    size = abs(x).at_most(20)
    grown = _moderate_expm1(size + size)
    return (grown / (grown + 2)).times_sign_of(x)


def _log1p_or_doubled(size: Real, excess: Real) -> Real:
    """log1p(excess), or log(2 * size) where the squares in `excess` could overflow."""
    huge = size > 2.0**30
    logarithm = log1p(excess.unless(huge, size))
    return logarithm.unless(huge, logarithm + (_LN2 - 1 / size))


def asinh(x: Real) -> Real:
    size, square = abs(x), x * x
    return _log1p_or_doubled(size, size + square / (1 + sqrt(1 + square))).times_sign_of(x)


def acosh(x: Real) -> Real:
    excess = x - 1
    return _log1p_or_doubled(x, excess + sqrt(excess * (x + 1))).unless(x < 1, math.nan)


def atanh(x: Real) -> Real:
    size = abs(x)
    return (0.5 * log1p((size + size) / (1 - size))).times_sign_of(x)


def hypot(x: Real, y: Real) -> Real:
    a, b = abs(x).to(64), abs(y).to(64)
    if x.is_double:
        larger = a.unless(b > a, b)
        scale = a.like(1).unless(larger > 2.0**500, 2.0**-600).unless(larger < 2.0**-500, 2.0**600)
        length = sqrt(a * scale * (a * scale) + b * scale * (b * scale)) / scale
    else:
        length = sqrt(a * a + b * b).to(32)
    return length.unless(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf)
