"""Constants, casts, elementwise operations and dots, under the names that Triton's front end calls."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle

from ferrule.triton_api.interpreter import formats
from ferrule.triton_api.interpreter.formats import Array, floats, from_floats, from_integers, signed, unsigned

Operation = Callable[..., TensorHandle]
Reader = Callable[[TensorHandle], Array]

_FP4 = np.array([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def _on_floats(function: Callable[..., Array]) -> Operation:
    return lambda *values: from_floats(function(*map(floats, values)), values[0].dtype)


def _on_integers(function: Callable[..., Array], read: Reader) -> Operation:
    return lambda *values: from_integers(function(*map(read, values)), values[0].dtype)


def _comparison(function: Callable[..., Array], read: Reader) -> Operation:
    return lambda left, right: TensorHandle(function(read(left), read(right)), tl.int1)


def _constant(dtype: tl.dtype) -> Operation:
    return lambda number: formats.constant(tl.core._unwrap_if_constexpr(number), dtype)


def _quotient(left: Array, right: Array) -> Array:
    """Rounds toward zero, where numpy rounds down."""
    return np.asarray((left - np.fmod(left, right)) // right)


def _high_product(left: Array, right: Array) -> Array:
    wide = object if left.itemsize == 8 else np.uint64
    return np.asarray((left.astype(wide) * right.astype(wide)) >> (8 * left.itemsize)).astype(left.dtype)


def fused_multiply_add(left: Array, right: Array, addend: Array) -> Array:
    return np.asarray(left.astype(np.longdouble) * right + addend)


def _extreme(function: Callable[..., Array], is_negative: Callable[..., Array]) -> Callable[..., Array]:
    """A GPU puts -0.0 below 0.0, where numpy returns either."""

    def choose(left: Array, right: Array) -> Array:
        zero = np.where(is_negative(np.signbit(left), np.signbit(right)), -0.0, 0.0)
        return np.where((left == 0) & (right == 0), zero, function(left, right))

    return choose


def _clamp(value: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
    above, below = (np.fmax, np.fmin) if nans == ir.PROPAGATE_NAN.NONE else (np.maximum, np.minimum)
    return from_floats(below(above(floats(value), floats(low)), floats(high)), value.dtype)


def _select(condition: TensorHandle, chosen: TensorHandle, other: TensorHandle) -> TensorHandle:
    return TensorHandle(np.where(condition.data, chosen.data, other.data.view(chosen.data.dtype)), chosen.dtype)


def _convert(value: TensorHandle, to: tl.dtype, rounding: Any = None) -> TensorHandle:
    return from_floats(floats(value), to.scalar, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)


def _resize(value: TensorHandle, to: tl.dtype, is_signed: bool) -> TensorHandle:
    return from_integers(signed(value) if is_signed else unsigned(value), to.scalar)


def reinterpret(value: TensorHandle, to: tl.dtype) -> TensorHandle:
    return TensorHandle(value.data.view(formats.storage(to.scalar)), to.scalar)


def _dot(left: TensorHandle, right: TensorHandle, total: TensorHandle, *precision: Any) -> TensorHandle:
    if left.dtype.is_int():
        # float64 holds these sums exactly, and numpy has no fast integer product.
        product = signed(left).astype(np.float64) @ signed(right).astype(np.float64)
        return from_integers(product.astype(np.int64) + signed(total), total.dtype)
    return from_floats(floats(left) @ floats(right) + floats(total), total.dtype)


def _scaled(rows: TensorHandle, scale: TensorHandle | None, packed_along_k: bool) -> Array:
    """An operand of dot_scaled with K last. Integers hold two fp4 values each, the first in the low bits."""
    if rows.dtype.is_floating():
        values = floats(rows)
    else:
        codes = unsigned(rows) if packed_along_k else unsigned(rows).swapaxes(-1, -2)
        values = _FP4[np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)]
        values = values if packed_along_k else values.swapaxes(-1, -2)
    if scale is None:
        return values
    if scale.dtype.is_floating():
        factors = floats(scale)
    else:
        factors = np.where(unsigned(scale) == 255, np.nan, np.exp2(unsigned(scale) - 127.0))
    return np.asarray(values * np.repeat(factors, values.shape[-1] // factors.shape[-1], -1))


def _dot_scaled(*operands: Any) -> TensorHandle:
    left, left_scale, _, right, right_scale, _, _, left_along_k, right_along_k, total = operands
    columns = _scaled(TensorHandle(right.data.swapaxes(-1, -2), right.dtype), right_scale, right_along_k)
    return from_floats(_scaled(left, left_scale, left_along_k) @ columns.swapaxes(-1, -2) + floats(total), total.dtype)


_FLOAT: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("ceil", "cos", "exp", "exp2", "fabs", "floor", "log", "log2", "sin")},
    **dict.fromkeys(("fdiv", "precise_divf", "approx_divf"), np.divide),
    **dict.fromkeys(("sqrt", "precise_sqrt"), np.sqrt),
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "frem": np.fmod,
    "fneg": np.negative,
    "fma": fused_multiply_add,
    "minnumf": _extreme(np.fmin, np.logical_or),
    "maxnumf": _extreme(np.fmax, np.logical_and),
    "minimumf": _extreme(np.minimum, np.logical_or),
    "maximumf": _extreme(np.maximum, np.logical_and),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}
_SIGNED: dict[str, Callable[..., Array]] = {
    "sdiv": _quotient,
    "srem": np.fmod,
    "ashr": np.right_shift,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "iabs": np.abs,
}
_UNSIGNED: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "lshr": np.right_shift,
    "udiv": np.floor_divide,
    "urem": np.fmod,
    "minui": np.minimum,
    "maxui": np.maximum,
    "umulhi": _high_product,
}
_ORDERS = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
_READERS: dict[str, Reader] = {"icmpS": signed, "icmpU": unsigned, "fcmpO": floats}
_TYPES = [*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, *tl.dtype.STANDARD_FP_TYPES, *formats.FP8_NAMES]

OPERATIONS: dict[str, Operation] = {
    **{f"get_{name}": _constant(tl.dtype(name)) for name in _TYPES},
    "get_null_value": lambda dtype: formats.constant(0, dtype.scalar),
    "get_all_ones_value": lambda dtype: formats.constant(-1, dtype.scalar),
    **{f"create_{name}": _on_floats(function) for name, function in _FLOAT.items()},
    **{f"create_{name}": _on_integers(function, signed) for name, function in _SIGNED.items()},
    **{f"create_{name}": _on_integers(function, unsigned) for name, function in _UNSIGNED.items()},
    **{
        f"create_{kind}{order}": _comparison(function, read)
        for kind, read in _READERS.items()
        for order, function in _ORDERS.items()
    },
    "create_icmpEQ": _comparison(np.equal, unsigned),
    "create_icmpNE": _comparison(np.not_equal, unsigned),
    "create_fcmpOEQ": _comparison(np.equal, floats),
    "create_fcmpUNE": _comparison(np.not_equal, floats),
    "create_clampf": _clamp,
    "create_select": _select,
    **dict.fromkeys(("create_fp_to_fp", "create_fp_ext", "create_fp_trunc"), _convert),
    "create_si_to_fp": lambda value, to: from_floats(signed(value), to.scalar),
    "create_ui_to_fp": lambda value, to: from_floats(unsigned(value), to.scalar),
    "create_fp_to_si": lambda value, to: formats.truncate(floats(value), to.scalar, True),
    "create_fp_to_ui": lambda value, to: formats.truncate(floats(value), to.scalar, False),
    "create_int_cast": _resize,
    **dict.fromkeys(("create_bitcast", "create_ptr_to_int"), reinterpret),
    "create_dot": _dot,
    "create_dot_scaled": _dot_scaled,
}
