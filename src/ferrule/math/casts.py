"""Conversion between types, as `Tensor.to` does it."""

import math

import triton
import triton.language as tl

from ferrule.math.fp8_bits import float_to_fp8, fp8_to_float


@triton.constexpr_function
def is_literal(x: object) -> bool:
    return not isinstance(x, tl.tensor)


@triton.constexpr_function
def _is_negative_zero(number: float) -> bool:
    return number == 0 and math.copysign(1, number) < 0


@triton.constexpr_function
def _exact_type(number: float) -> tl.dtype:
    if isinstance(number, float):
        return tl.float64
    return tl.int64 if number < 2**63 else tl.uint64


@triton.constexpr_function
def _emulated_format(dtype: tl.dtype) -> str:
    """The fp8 types whose conversions in Triton are not PyTorch's, or are missing on some targets."""
    return {"fp8e5": "float8_e5m2", "fp8e4b8": "float8_e4m3fnuz", "fp8e5b16": "float8_e5m2fnuz"}.get(dtype.name, "")


@triton.jit
def literal(number: tl.constexpr) -> tl.tensor:
    """Triton would round a float to fp32, and drop the sign of a zero."""
    if _is_negative_zero(number):
        return tl.full((), 1 << 63, tl.uint64).to(tl.float64, bitcast=True)
    else:
        return tl.full((), number, _exact_type(number))


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x, which may be a literal, converted as by `Tensor.to(dtype)`."""
    if is_literal(x):
        x = literal(x)
    if x.dtype != dtype:
        if _emulated_format(x.dtype) != "":
            x = fp8_to_float(x, _emulated_format(x.dtype))
        elif x.dtype.is_fp8():
            x = x.to(tl.float32)

        if _emulated_format(dtype) != "":
            x = float_to_fp8(x, _emulated_format(dtype)).to(dtype, bitcast=True)
        elif dtype == tl.bfloat16 and x.dtype.is_int() and x.dtype.primitive_bitwidth >= 32:
            x = (x.to(tl.float32) + 0.0).to(dtype)  # The sum keeps the compiler from merging the two roundings.
        elif dtype.is_floating() and dtype.primitive_bitwidth < 32:
            x = x.to(tl.float32).to(dtype)  # PyTorch rounds twice too.
        elif x.dtype.is_floating() and dtype == tl.uint8:
            x = x.to(tl.int64).to(dtype)  # wraps, where Triton's would saturate
        elif x.dtype.is_floating() and (dtype == tl.int8 or dtype == tl.int16):
            x = x.to(tl.int32).to(dtype)
        else:
            x = x.to(dtype)
    return x


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """The nearest bf16 value, ties to even, as fp32."""
    x = cast(x, tl.float32)
    bits = x.to(tl.uint32, bitcast=True)
    # On the bits, so that no compiler can cancel a narrowing against the widening after it.
    rounded = ((bits >> 16) + ((bits & 0xFFFF) + ((bits >> 16) & 1) > 0x8000).to(tl.uint32)) << 16
    return tl.where(x != x, x, rounded.to(tl.float32, bitcast=True))
