"""Error functions, the logarithm of gamma, Bessel functions and the exact remainder. Most work in float64."""

import functools
import math
from collections.abc import Callable
from typing import Any

import halide as hl

from ferrule.codegen.cpu.lowering.elementary import exp, log, log1p, sine_of_half_turns, sqrt
from ferrule.codegen.cpu.lowering.reals import Expr, Real, as_signed, unsigned

# erf(x) / x as a quotient of polynomials in x^2, fitted for the least relative error up to where erf rounds to 1.
_ERF_ABOVE = (2.05008261e-06, 0.000284883945, 0.00376566067, 0.0527488578, 0.190407454, 1.12837915)
_ERF_BELOW = (3.80917308e-05, 0.00116254657, 0.0149693036, 0.114109524, 0.502076953, 1.0)
_ERF_END = 3.92
# Three pieces of erfinv(y) / y. Each is (rooted, low, high), a range of w = -log(1 - y^2) or, if rooted, of sqrt(w).
_ERFINV_PIECES = ((False, 0.0, 6.25), (True, 2.5, 4.0), (True, 4.0, 6.1))


def _erf_slope(mp: Any, square: Any) -> Any:
    return mp.erf(mp.sqrt(square)) / mp.sqrt(square)


def _flattened_erfcx(mp: Any, t: Any) -> Any:
    x = 8 / (1 - t) - 4
    return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)


@functools.cache
def _erfinv_slope(rooted: bool, middle: float) -> Callable[..., Any]:
    def slope(mp: Any, offset: Any) -> Any:
        y = mp.sqrt(-mp.expm1(-((offset + middle) ** (1 + rooted))))
        return mp.erfinv(y) / y

    return slope


def _lgamma_slope(mp: Any, offset: Any) -> Any:
    return mp.loggamma(2 + offset) / offset


def _stirling_tail(mp: Any, inverse_square: Any) -> Any:
    x = 1 / mp.sqrt(inverse_square)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


@functools.cache
def _bessel_tail(order: int) -> Callable[..., Any]:
    return lambda mp, inverse: mp.besseli(order, 1 / inverse) * mp.exp(-1 / inverse) / mp.sqrt(inverse)


def _in_double(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda x: function(x.to(64)).to(x.width)


def _gaussian(size: Real, sign: int) -> Real:
    """exp(sign * size^2), without the rounding of the square."""
    size = size.at_most(30)
    high = Real.from_bits(size.bits & size.word(-1 << 27))
    small = (size - high) * (size + high) * sign
    return exp(high * high * sign) * small.polynomial([1 / 24, 1 / 6, 1 / 2, 1, 1])


def _positive_erfcx(size: Real) -> Real:
    return (1 - 8 / (size + 4)).fit(_flattened_erfcx, -1, 1, (26, 26)) / (size + 0.5)


@_in_double
def erfcx(x: Real) -> Real:
    scaled = _positive_erfcx(abs(x))
    return scaled.unless(x < 0, 2 * _gaussian(abs(x), 1) - scaled)


@_in_double
def erfc(x: Real) -> Real:
    tail = _positive_erfcx(abs(x)) * _gaussian(abs(x), -1)
    return tail.unless(x < 0, 2 - tail).unless(abs(x) < 0.5, 1 - x * (x * x).fit(_erf_slope, 0, 1, (13, 13)))


def erf(x: Real) -> Real:
    size, square = abs(x), x * x
    if x.is_double:
        far = 1 - _positive_erfcx(size) * _gaussian(size, -1)
        return far.times_sign_of(x).unless(size < 1, x * square.fit(_erf_slope, 0, 1, (13, 13)))
    near = size * (square.polynomial(_ERF_ABOVE) / square.polynomial(_ERF_BELOW))
    return near.at_most(1).unless(size > _ERF_END, 1).times_sign_of(x)


@_in_double
def erfinv(y: Real) -> Real:
    size = abs(y)
    w = -log1p((-(size * size)).unless(size > 0.5, -size)) - size.like(0).unless(size > 0.5, log1p(size))
    slope = y.like(math.nan)
    for rooted, low, high in reversed(_ERFINV_PIECES):
        variable, reach = sqrt(w) if rooted else w, (high - low) / 2
        piece = (variable - (low + reach)).fit(_erfinv_slope(rooted, low + reach), -reach, reach, (26, 26))
        slope = slope.unless(variable <= high, piece)
    return y * slope.unless(size.equals(1), math.inf)


@_in_double
def lgamma(x: Real) -> Real:
    size = abs(x)
    nearest = size.through(hl.round)
    offset = size - nearest
    # The recurrence leads to 2 + offset.
    product = size.unless(nearest <= 0, size * (size + 1)).unless(nearest >= 2, 1)
    for step in range(1, 7):
        product = product.unless(nearest >= step + 2, product * (size - step))
    logarithm = log(product.unless(size > 8, size))
    near = offset * offset.fit(_lgamma_slope, -0.5, 0.5, (20, 20)) + logarithm.unless(nearest < 2, -logarithm)
    tail = (1 / (size * size)).fit(_stirling_tail, 0, 1 / 64, (7, 7)) / size
    positive = near.unless(size > 8, (size - 0.5) * (logarithm - 1) + (tail + (math.log(2 * math.pi) - 1) / 2))
    reflected = log(math.pi / abs(size * sine_of_half_turns(offset))) - positive
    is_pole = size.equals(math.inf) | ((x < 0) & offset.equals(0))
    return positive.unless(x < -(2.0**-70), reflected).unless(is_pole, math.inf)


def _bessel(order: int, x: Real) -> Real:
    size = abs(x)
    series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in reversed(range(32))]
    near, root = (size * size * 0.25).polynomial(series), exp(size * 0.5)
    far = root * ((1 / size).fit(_bessel_tail(order), 0, 1 / 16, (16, 16)) / sqrt(size)) * root
    value = (near * size * 0.5 if order else near).unless(size > 16, far).unless(size.equals(math.inf), math.inf)
    return value.times_sign_of(x) if order else value


bessel_i0, bessel_i1 = (_in_double(functools.partial(_bessel, order)) for order in range(2))


def _significand(size: Real) -> tuple[Expr, Expr]:
    """The significand as a 64-bit integer, and the exponent field that scales it."""
    field = hl.max(size.bits >> size.fraction, size.word(1))
    return hl.cast(hl.UInt(64), size.bits - ((field - size.word(1)) << size.fraction)), field


def _as_double(number: Expr) -> Real:
    return Real(hl.cast(hl.Float(64), as_signed(number)))


def _product_modulo(a: Expr, b: Expr, modulus: Expr) -> Expr:
    """a * b % modulus. The float quotient is off by a few at most, and a second one corrects the wrapped remainder."""
    rest, near, divisor = a * b, _as_double(a) * _as_double(b), _as_double(modulus)
    for _ in range(2):
        rest -= (near / divisor).through(hl.round).whole(64) * modulus
        near = _as_double(rest)
    return hl.select(as_signed(rest) < 0, rest + modulus, rest)


def _single_fmod(size: Real, divisor: Real) -> Real:
    """Each step takes 28 bits off the quotient, so that its product with the divisor is exact in float64."""
    rest, wide = size.to(64), divisor.to(64)
    inverse = 1 / wide
    for step in reversed(range(10)):
        scale = 2.0 ** (28 * step)
        rest -= (rest * (inverse * (1 / scale))).through(hl.round) * (wide * scale)
    return abs(rest.unless(rest < 0, rest + wide).to(32))


def _double_fmod(size: Real, divisor: Real) -> Real:
    """a * 2^gap modulo b, for their significands, with the power of two by repeated squaring."""
    (a, high), (b, low) = _significand(size), _significand(divisor)
    gap, one = high - low, unsigned(64, 1)
    factor = _product_modulo(one << ((gap >> 6) & unsigned(64, 31)), one, b)
    for bit in reversed(range(6)):
        factor = _product_modulo(factor, factor << ((gap >> bit) & one), b)
    unit = Real.from_bits(low << 52) * 2.0**-52
    return _as_double(_product_modulo(_product_modulo(a, one, b), factor, b)) * unit


def fmod(x: Real, y: Real) -> Real:
    size, divisor = abs(x), abs(y)
    rest = (_double_fmod if x.is_double else _single_fmod)(size, divisor).unless(size < divisor, size)
    return x.like(math.nan).unless((size < math.inf) & (divisor > 0), rest.times_sign_of(x))
