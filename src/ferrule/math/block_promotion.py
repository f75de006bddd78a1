"""PyTorch's type promotion, with a block as a tensor, a scalar as a 0-dim tensor and a literal as a Python number."""

from typing import Any

import triton
import triton.language as tl

from ferrule.math.casts import cast, is_literal


@triton.constexpr_function
def _kind(dtype: tl.dtype) -> int:
    return 2 if dtype.is_floating() else 0 if dtype.is_bool() else 1


@triton.constexpr_function
def _rank(x: Any) -> int:
    return 0 if is_literal(x) else 2 if x.type.is_block() else 1


@triton.constexpr_function
def _type_of(x: Any) -> tl.dtype:
    if not is_literal(x):
        return x.dtype
    return tl.int1 if isinstance(x, bool) else tl.int64 if isinstance(x, int) else tl.float32


@triton.constexpr_function
def _promote(a: tl.dtype, b: tl.dtype) -> tl.dtype:
    if a == b or _kind(a) != _kind(b):
        return a if _kind(a) > _kind(b) else b
    narrow, wide = (a, b) if a.primitive_bitwidth < b.primitive_bitwidth else (b, a)
    if a.is_floating():
        return tl.float32 if a.primitive_bitwidth == b.primitive_bitwidth else wide
    if a.int_signedness == b.int_signedness or (wide.is_int_signed() and narrow.int_bitwidth < wide.int_bitwidth):
        return wide
    if wide.int_bitwidth == 64:
        raise TypeError(f"No type holds both {a} and {b}. Cast one of them.")
    return tl.dtype(f"int{2 * wide.int_bitwidth}")


@triton.constexpr_function
def result_type(x: Any, y: Any = None, z: Any = None) -> tl.dtype:
    """An operand of lower rank counts only if it is of a higher kind."""
    operands = [each for each in (x, y, z) if each is not None]
    result = None
    for rank in (2, 1, 0):
        common = None
        for each in operands:
            if _rank(each) == rank:
                common = _type_of(each) if common is None else _promote(common, _type_of(each))
        if common is not None and (result is None or _kind(common) > _kind(result)):
            result = common
    return result


@triton.constexpr_function
def float_type(x: Any, y: Any = None) -> tl.dtype:
    """The result dtype of a function that turns integers into floats."""
    if any(_type_of(each).is_floating() for each in (x, y) if each is not None):
        return result_type(x, y)
    return tl.float32


@triton.constexpr_function
def _compute_type(x: Any, result: tl.dtype) -> tl.dtype:
    if result.is_floating():
        return tl.float64 if result.is_fp64() else tl.float32
    if is_literal(x) and not result.is_bool() and not result.get_int_min_value() <= x <= result.get_int_max_value():
        raise ValueError(f"{x} does not fit {result}. Cast the other operand to a type that holds it.")
    return result


@triton.jit
def operand(x: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """x in the type to compute RESULT in. A scalar or literal is not rounded to a half type on the way."""
    if _rank(x) == 2:
        return cast(cast(x, RESULT), _compute_type(x, RESULT))
    else:
        return cast(x, _compute_type(x, RESULT))


@triton.jit
def as_float(x: tl.tensor) -> tl.tensor:
    """x as fp32, unless it is fp64."""
    return operand(x, float_type(x))


@triton.constexpr_function
def unsigned(dtype: tl.dtype) -> tl.dtype:
    return dtype if dtype.is_bool() else tl.dtype(f"uint{dtype.primitive_bitwidth}")
