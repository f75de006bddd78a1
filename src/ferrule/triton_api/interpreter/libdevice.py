"""NVIDIA's math library, by symbol. Floats are computed in float64 and rounded to the result's type."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from ferrule.triton_api.interpreter.builder_operations import fused_multiply_add, reinterpret
from ferrule.triton_api.interpreter.faults import Unsupported
from ferrule.triton_api.interpreter.formats import Array, floats, from_floats, from_integers, signed, truncate, unsigned


def _torch(name: str) -> Callable[[Array], Array]:
    return lambda x: getattr(torch.special, name)(torch.from_numpy(x)).numpy()


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except OverflowError:
        return math.copysign(math.inf, x)
    except ValueError:
        return math.copysign(math.inf, x) if x == 0 else math.nan


def _remainder(x: float, y: float) -> float:
    return math.nan if y == 0 or math.isinf(x) else math.remainder(x, y)


_AS_IN_NUMPY = (
    "abs cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log log10 log1p log2 rint "
    "signbit sin sinh sqrt tan tanh trunc"
)
_MATH: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _torch(name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint", "float2int_rn", "double2int_rn"), np.rint),
    **dict.fromkeys(("float2int_rz", "double2int_rz"), np.trunc),
    **dict.fromkeys(("round", "llround"), _round_away),
    **dict.fromkeys(("finite", "isfinited"), np.isfinite),
    **dict.fromkeys(("divide", "fdivide", "fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), fused_multiply_add),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    "llabs": np.abs,
    "isnand": np.isnan,
    "isinfd": np.isinf,
    "signbitd": np.signbit,
    "scalbn": np.ldexp,
    "exp10": lambda x: 10.0**x,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "fdim": lambda x, y: np.where(x <= y, 0.0, x - y),
    "saturate": lambda x: np.fmin(np.fmax(x, 0.0), 1.0),
    "lgamma": _torch("gammaln"),
    "normcdf": lambda x: _torch("erfc")(-x / math.sqrt(2)) / 2,
    "normcdfinv": _torch("ndtri"),
    "cyl_bessel_i0": _torch("i0"),
    "cyl_bessel_i1": _torch("i1"),
    "tgamma": np.vectorize(_gamma, otypes=[np.float64]),
    "remainder": np.vectorize(_remainder, otypes=[np.float64]),
}
_BITS: dict[str, Callable[[int, int], int]] = {
    "popc": lambda x, width: x.bit_count(),
    "clz": lambda x, width: width - x.bit_length(),
    "ffs": lambda x, width: (x & -x).bit_length(),
}


def call(symbol: str, values: Sequence[TensorHandle], result: tl.dtype) -> TensorHandle:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if symbol.startswith("__nv_"):
        if "_as_" in name:
            return reinterpret(values[0], result)
        if name.removesuffix("f") == "nextafter":  # The one function that depends on the operands' own precision.
            return from_floats(np.nextafter(*map(floats, values)), result)
        if count := _BITS.get(name.removesuffix("ll")):
            bits = unsigned(values[0])
            return from_integers(np.asarray(np.frompyfunc(count, 2, 1)(bits, 8 * bits.itemsize)), result)
        if function := _MATH.get(name) or _MATH.get(name.removesuffix("f")):
            data = function(*(floats(x).astype(np.float64) if x.dtype.is_floating() else signed(x) for x in values))
            if result.is_floating():
                return from_floats(data, result)
            return truncate(data, result, True) if data.dtype.kind == "f" else from_integers(data, result)
    raise Unsupported(f"the external function {symbol}")
