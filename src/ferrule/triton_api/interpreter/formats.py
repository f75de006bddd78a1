"""How values are held in numpy arrays, and conversion between number formats.

As in the compiler's IR, an integer has no sign of its own: each operation says how to read it. bf16 and fp8 values are
held as their bits, and a scalar as an array of one element.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle

Array = NDArray[Any]


class _Format(NamedTuple):
    bits: int
    fraction: int
    bias: int
    largest: float
    nan: int


_PACKED = {
    "bf16": _Format(16, 7, 127, float.fromhex("0x1.fep127"), 0x7FFF),
    "fp8e4nv": _Format(8, 3, 7, 448.0, 0x7F),
    "fp8e5": _Format(8, 2, 15, 57344.0, 0x7F),
    "fp8e4b8": _Format(8, 3, 8, 240.0, 0x80),
    "fp8e5b16": _Format(8, 2, 16, 57344.0, 0x80),
}
FP8_NAMES = tuple(name for name in _PACKED if name.startswith("fp8"))

_STORAGE: dict[str, np.dtype[Any]] = {
    "int1": np.dtype(bool),
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{name: np.dtype(f"uint{form.bits}") for name, form in _PACKED.items()},
}


def storage(dtype: tl.dtype) -> np.dtype[Any]:
    return np.dtype(np.uint64) if dtype.is_ptr() else _STORAGE[dtype.name]


def signed(value: TensorHandle) -> Array:
    data: Array = value.data
    return data.view(f"i{data.itemsize}")


def unsigned(value: TensorHandle) -> Array:
    data: Array = value.data
    return data.view(f"u{data.itemsize}")


def from_integers(data: Array, dtype: tl.dtype) -> TensorHandle:
    """Keep the low bits."""
    if dtype.name == "int1":
        data = data & 1
    return TensorHandle(data.astype(storage(dtype), copy=False), dtype)


def floats(value: TensorHandle) -> Array:
    """The exact values, as float32 unless they are float64."""
    data: Array = value.data
    name = value.dtype.name
    if name in _PACKED:
        return np.asarray(_values(name)[data])
    return data.astype(np.float32) if name == "fp16" else data


def from_floats(data: Array, dtype: tl.dtype, toward_zero: bool = False) -> TensorHandle:
    """Round once, to nearest even unless told otherwise. fp8 saturates, as the GPU's conversions do."""
    form = _PACKED.get(dtype.name)
    if form is None:
        rounded = data.astype(storage(dtype), copy=False)
        if toward_zero:
            rounded = np.where(np.abs(rounded) > np.abs(data), np.nextafter(rounded, rounded.dtype.type(0)), rounded)
        return TensorHandle(rounded, dtype)

    size = np.abs(data.astype(np.float64))
    if form.bits == 8:
        size = np.minimum(size, form.largest)
    else:
        # The first power of two past the largest value has the code of infinity.
        overflows = np.isinf(size) if toward_zero else size > form.largest
        size = np.minimum(size, np.where(overflows, 2.0 ** (form.bias + 1), form.largest))
    # Codes count upwards through the values, so a fraction that rounds up carries into the exponent by itself.
    exponent = np.frexp(np.maximum(size, 2.0 ** (1 - form.bias)))[1] - 1
    steps = (np.trunc if toward_zero else np.rint)(np.ldexp(size, form.fraction - exponent))
    code = steps.astype(np.int32) + ((exponent + form.bias - 1) << form.fraction)
    negative = np.signbit(data)
    if form.nan == 0x80:  # These formats spend negative zero on NaN.
        negative &= code != 0
    code = np.where(np.isnan(data), form.nan, code | (negative.astype(np.int32) << (form.bits - 1)))
    return TensorHandle(code.astype(storage(dtype)), dtype)


def truncate(data: Array, dtype: tl.dtype, is_signed: bool) -> TensorHandle:
    """Float to integer as on a GPU: saturating, with NaN as zero. A GPU has no 8-bit conversion, so those wrap."""
    wide = np.dtype(f"{'i' if is_signed else 'u'}{max(2, storage(dtype).itemsize)}")
    limits = np.iinfo(wide)
    exact = np.nan_to_num(data.astype(np.float64))
    result = np.maximum(exact, float(limits.min)).astype(wide)
    result[exact >= float(limits.max)] = limits.max
    return from_integers(result, dtype)


def constant(number: float, dtype: tl.dtype) -> TensorHandle:
    if dtype.is_floating():
        return from_floats(np.array([number], np.float64), dtype)
    if dtype.name == "int1":
        return TensorHandle(np.array([bool(number)]), dtype)
    return from_integers(np.array([int(number) % 2**64], np.uint64), dtype)


@functools.cache
def _values(name: str) -> Array:
    """The value of every code of a packed format."""
    form = _PACKED[name]
    exponent, fraction = np.divmod(np.arange(1 << (form.bits - 1), dtype=np.int32), 1 << form.fraction)
    whole = np.where(exponent > 0, fraction + (1 << form.fraction), fraction).astype(np.float64)
    size = np.ldexp(whole, np.maximum(exponent, 1) - form.bias - form.fraction)
    special = size > form.largest
    size[special] = np.where(fraction[special] == 0, np.inf, np.nan)
    table: Array = np.concatenate([size, -size]).astype(np.float32)
    table[form.nan] = np.nan
    return table
