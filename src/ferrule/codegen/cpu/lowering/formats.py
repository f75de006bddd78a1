"""How values are held, and conversion between number formats.

Every integer is unsigned, since Halide may assume that signed ones do not overflow. Half types are held as their bits.
"""

import halide as hl

from ferrule.codegen.cpu.lowering.reals import Expr, Real, as_signed, as_unsigned, unsigned
from ferrule.triton_api.graphs import bits_of


def from_storage(bits: Expr, dtype: str) -> Expr:
    if dtype == "i1":
        return bits != unsigned(8, 0)
    return Real.from_bits(bits).expr if dtype in ("fp32", "fp64") else bits


def to_storage(value: Expr) -> Expr:
    return hl.cast(hl.UInt(8), value) if value.type().is_bool() else as_unsigned(value)


def constant(bits: int, dtype: str) -> Expr:
    return from_storage(unsigned(max(bits_of(dtype), 8), bits), dtype)


def resized(value: Expr, bits: int, is_signed: bool = False) -> Expr:
    """Converts an integer to this width, wrapping."""
    value = to_storage(value)
    if bits == 1:
        return (value & unsigned(value.type().bits(), 1)) != unsigned(value.type().bits(), 0)
    if is_signed and bits > value.type().bits():
        return as_unsigned(hl.cast(hl.Int(bits), as_signed(value)))
    return hl.cast(hl.UInt(bits), value)


def widened(value: Expr, dtype: str) -> Real:
    """The exact value, as float32 unless it is float64."""
    if dtype == "bf16":
        return Real.from_bits(hl.cast(hl.UInt(32), value) << 16)
    return Real(hl.cast(hl.Float(32), hl.reinterpret(hl.Float(16), value)) if dtype == "fp16" else value)


def _rounded_to_odd(x: Real) -> Real:
    """A float32 that rounds to a half type as the float64 itself would."""
    near = x.to(32)
    back = abs(near.to(64))
    towards_zero = near.bits - hl.cast(hl.UInt(32), back > abs(x))
    return Real.from_bits(towards_zero | hl.cast(hl.UInt(32), hl.logical_not(back.equals(abs(x)))))


def rounded(x: Real, dtype: str) -> Expr:
    """Converts to `dtype` with a single rounding, ties to even."""
    if dtype in ("fp32", "fp64"):
        return x.to(bits_of(dtype)).expr
    x = _rounded_to_odd(x) if x.is_double else x
    if dtype == "fp16":
        return as_unsigned(hl.cast(hl.Float(16), x.expr))
    nearest = x.bits + x.word(0x7FFF) + ((x.bits >> 16) & x.word(1))
    return hl.cast(hl.UInt(16), hl.select(x.equals(x), nearest, x.word(0x7FFF0000)) >> 16)


def from_integer(value: Expr, is_signed: bool, dtype: str) -> Expr:
    number = as_signed(to_storage(value)) if is_signed else to_storage(value)
    through_double = dtype == "fp64" or (dtype != "fp32" and number.type().bits() > 16)
    return rounded(Real(hl.cast(hl.Float(64 if through_double else 32), number)), dtype)


def truncated(x: Real, bits: int, is_signed: bool) -> Expr:
    """Float to integer as on a GPU: saturating, with NaN as zero. A GPU has no 8-bit conversion, so those wrap."""
    end, wide = 1 << max(bits, 16) - is_signed, max(bits, 32)
    safe = x.like(0).unless(x < end, x.at_least(-end if is_signed else 0))
    return resized(hl.select(x >= end, unsigned(wide, end - 1), safe.whole(wide)), bits)
