"""The functions of floats that a graph may name: Triton's own, and NVIDIA's math library by symbol."""

import math
import operator
from collections.abc import Callable
from typing import Any

import halide as hl

from ferrule.codegen.cpu.lowering import elementary, special
from ferrule.codegen.cpu.lowering.reals import Real
from ferrule.triton_api.graphs import UntranslatableError


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Real], Real]:
    return lambda x: x.through(rounding)


def _round_away(x: Real) -> Real:
    whole = x.through(hl.trunc)
    return whole.unless(abs(x - whole) >= 0.5, whole + x.like(1).times_sign_of(x))


def _fma(a: Real, b: Real, addend: Real) -> Real:
    """In float64 the product is exact. The sum is rounded to odd, so that narrowing it counts as the only rounding."""
    if a.is_double:
        raise UntranslatableError("a fused multiply-add in float64")
    product, addend = a.to(64) * b.to(64), addend.to(64)
    total = product + addend
    added = total - product
    lost = (product - (total - added)) + (addend - added)
    towards_zero = total.bits - ((total.bits ^ lost.bits) >> 63)
    return total.unless(abs(lost) > 0, Real.from_bits(towards_zero | total.word(1)))


def _cbrt(x: Real) -> Real:
    size = abs(x).to(64)
    root = elementary.exp2(elementary.log2(size) / 3)
    root += (size / (root * root) - root) / 3
    return x.unless((size > 0) & (size < math.inf), root.to(x.width).times_sign_of(x))


_ELEMENTARY = (
    "acos acosh asin asinh atan atan2 atanh cos cosh exp exp2 expm1 hypot log log10 log1p log2 sin sinh sqrt tan tanh"
)
# A function that returns a Halide boolean is a predicate.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(elementary, name) for name in _ELEMENTARY.split()},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfcx", "erfinv", "fmod", "lgamma")},
    **{name: _whole(getattr(hl, name)) for name in ("ceil", "floor", "trunc")},
    **dict.fromkeys(("rint", "nearbyint", "llrint", "float2int_rn", "double2int_rn"), _whole(hl.round)),
    **dict.fromkeys(("float2int_rz", "double2int_rz"), _whole(hl.trunc)),
    **dict.fromkeys(("round", "llround"), _round_away),
    **dict.fromkeys(("fadd", "fadd_rn", "dadd_rn"), operator.add),
    **dict.fromkeys(("fsub", "fsub_rn", "dsub_rn"), operator.sub),
    **dict.fromkeys(("fmul", "fmul_rn", "dmul_rn"), operator.mul),
    **dict.fromkeys(("fdiv", "precise_divf", "approx_divf", "fdivide", "fdiv_rn", "ddiv_rn"), operator.truediv),
    **dict.fromkeys(("precise_sqrt", "fsqrt_rn", "dsqrt_rn"), elementary.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / elementary.sqrt(x)),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), lambda x: 1 / x),
    **dict.fromkeys(("fma", "fmaf_rn"), _fma),
    **dict.fromkeys(("isnan", "isnand"), Real.is_nan),
    **dict.fromkeys(("isinf", "isinfd"), lambda x: abs(x).equals(math.inf)),
    **dict.fromkeys(("finite", "isfinited"), lambda x: abs(x) < math.inf),
    **dict.fromkeys(("signbit", "signbitd"), Real.is_negative),
    "cbrt": _cbrt,
    "copysign": lambda x, y: abs(x).times_sign_of(y),
    "cyl_bessel_i0": special.bessel_i0,
    "cyl_bessel_i1": special.bessel_i1,
    "fabs": abs,
    "fneg": operator.neg,
    "frem": special.fmod,
    "pow": elementary.power,
}


def external(symbol: str) -> Callable[..., Any]:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    function = FUNCTIONS.get(name) or FUNCTIONS.get(name.removesuffix("f"))
    if function is None or not symbol.startswith("__nv_"):
        raise UntranslatableError(f"the external function {symbol}")
    return function
