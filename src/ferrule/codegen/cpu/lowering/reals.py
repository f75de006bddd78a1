"""Halide's float expressions with exact literals. Halide itself would round a Python float to 32 bits."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import halide as hl

Expr = Any
_Operator = Callable[["Real", "Real | float"], "Real"]


def unsigned(bits: int, number: int) -> Expr:
    """An unsigned constant, wrapped to the width."""
    wide = max(bits, 32)
    return hl.cast(hl.UInt(bits), hl.Expr((number + (1 << wide - 1)) % (1 << wide) - (1 << wide - 1)))


def as_signed(x: Expr) -> Expr:
    return hl.reinterpret(hl.Int(x.type().bits()), x)


def as_unsigned(x: Expr) -> Expr:
    return hl.reinterpret(hl.UInt(x.type().bits()), x)


def _arithmetic(function: Callable[[Expr, Expr], Expr]) -> tuple[_Operator, _Operator]:
    return (
        lambda self, other: Real(function(self.expr, self.like(other).expr)),
        lambda self, other: Real(function(self.like(other).expr, self.expr)),
    )


def _comparison(function: Callable[[Expr, Expr], Expr]) -> Any:
    return lambda self, other: function(self.expr, self.like(other).expr)


class Real:
    """A float32 or float64 value. Comparisons give Halide's booleans."""

    def __init__(self, expr: Expr) -> None:
        self.expr, self.width = expr, int(expr.type().bits())
        self.is_double = self.width == 64
        self.fraction, self.bias = (52, 1023) if self.is_double else (23, 127)

    @staticmethod
    def from_bits(bits: Expr) -> "Real":
        return Real(hl.reinterpret(hl.Float(bits.type().bits()), bits))

    def like(self, value: "Real | float") -> "Real":
        """A literal is given by its bits, so that Halide cannot take -0.0 for 0.0."""
        if isinstance(value, Real):
            return value
        packed = struct.pack("<d" if self.is_double else "<f", value)
        return Real.from_bits(self.word(int.from_bytes(packed, "little")))

    def word(self, number: int) -> Expr:
        return unsigned(self.width, number)

    @property
    def bits(self) -> Expr:
        return as_unsigned(self.expr)

    @property
    def sign(self) -> Expr:
        return self.bits & self.word(1 << self.width - 1)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __lt__, __gt__, equals = _comparison(operator.lt), _comparison(operator.gt), _comparison(operator.eq)
    # On x86 Halide compiles a <= b as not (a > b), which holds for NaN. LLVM makes one comparison of these two.
    __le__, __ge__ = _comparison(lambda a, b: (a < b) | (a == b)), _comparison(lambda a, b: (a > b) | (a == b))

    def __neg__(self) -> "Real":
        return Real.from_bits(self.bits ^ self.word(1 << self.width - 1))

    def __abs__(self) -> "Real":
        return Real.from_bits(self.bits & self.word((1 << self.width - 1) - 1))

    def times_sign_of(self, other: "Real") -> "Real":
        return Real.from_bits(self.bits ^ other.sign)

    def is_nan(self) -> Expr:
        return hl.logical_not(self.equals(self))

    def is_negative(self) -> Expr:
        """Whether the sign bit is set, as it is for -0.0."""
        return as_signed(self.bits) < 0

    def unless(self, condition: Expr, other: "Real | float") -> "Real":
        return Real(hl.select(condition, self.like(other).expr, self.expr))

    def at_least(self, low: float) -> "Real":
        """max(self, low), propagating NaN."""
        return self.unless(self < low, low)

    def at_most(self, high: float) -> "Real":
        return self.unless(self > high, high)

    def through(self, function: Callable[[Expr], Expr]) -> "Real":
        return Real(function(self.expr))

    def to(self, width: int) -> "Real":
        """Converts the width. Adding -0.0 is free, and keeps Halide from merging two roundings into one."""
        return Real(hl.cast(hl.Float(width), self.expr)) + -0.0

    def whole(self, bits: int) -> Expr:
        """Truncates to a two's complement integer. Halide makes the cast unsigned, so it gets only the magnitude."""
        size = hl.cast(hl.UInt(bits), abs(self).expr)
        return hl.select(self.is_negative(), unsigned(bits, 0) - size, size)

    def polynomial(self, coefficients: Sequence[float]) -> "Real":
        """Highest power first. Even and odd powers are evaluated separately, which halves the dependency chain."""
        if len(coefficients) < 5:
            return functools.reduce(
                lambda total, each: total * self + each, coefficients[1:], self.like(coefficients[0])
            )
        *higher, constant = coefficients
        square = self * self
        odd, even = (
            functools.reduce(lambda total, each: total * square + each, part[1:], self.like(part[0]))
            for part in (higher[::-2][::-1], higher[-2::-2][::-1])
        )
        return (odd * self + even * square) + constant

    def polynomial_by_pairs(self, coefficients: Sequence[float]) -> "Real":
        """As `polynomial`, with a shorter dependency chain but one more rounding at the result's magnitude."""
        square, odd = self * self, len(coefficients) % 2
        pairs = [self * high + low for high, low in zip(coefficients[odd::2], coefficients[odd + 1 :: 2], strict=True)]
        terms = [*map(self.like, coefficients[:odd]), *pairs]
        return functools.reduce(lambda total, each: total * square + each, terms)

    def fit(self, function: Callable[..., Any], low: float, high: float, terms: tuple[int, int]) -> "Real":
        """Evaluates the Chebyshev fit of `function` over [low, high]. `terms` is for (float32, float64).

        `function` takes an mpmath context and a number, which is never an end of the interval.
        """
        return self.polynomial(fitted(function, low, high, terms[self.is_double]))


def precise_context() -> Any:
    """A private mpmath context with 75 digits, independent of the global one."""
    import mpmath

    context = mpmath.mp.clone()
    context.dps = 75
    return context


@functools.lru_cache(maxsize=128)
def fitted(function: Callable[..., Any], low: float, high: float, terms: int) -> list[float]:
    context = precise_context()
    exact = functools.cache(lambda x: function(context, x + context.mpf(2) ** -90))  # off a removable pole at 0
    return [float(each) for each in context.chebyfit(exact, [low, high], terms)]
