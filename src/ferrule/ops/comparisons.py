"""Comparisons, classes of numbers, and extremes."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import OperandError
from ferrule.math.block_promotion import as_float
from ferrule.ops.checks import check_fits
from ferrule.ops.elementwise import NUMBERS, same_dtype
from ferrule.ops.groups import Group

group = Group("Comparisons and extremes")


@group.operator("ALWAYS_BOOL", either="other")
def eq(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input == other


@group.operator("ALWAYS_BOOL", either="other", aliases="not_equal")
def ne(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input != other


@group.operator("ALWAYS_BOOL", either="other", aliases="less")
def lt(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input < other


@group.operator("ALWAYS_BOOL", either="other", aliases="less_equal")
def le(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input <= other


@group.operator("ALWAYS_BOOL", either="other", aliases="greater")
def gt(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input > other


@group.operator("ALWAYS_BOOL", either="other", aliases="greater_equal")
def ge(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input >= other


@group.kernel("isclose", "ALWAYS_BOOL", check=same_dtype("isclose"))
def _isclose(input: tl.tensor, other: tl.tensor, rtol: float, atol: float, equal_nan: tl.int1) -> tl.tensor:
    a, b = as_float(input), as_float(other)
    distance = tl.abs(a - b)
    near = fm.isfinite(distance) & (distance <= fm.add(tl.abs(b) * fm.cast(rtol, b.dtype), atol))
    return (input == other) | near | (equal_nan & (a != a) & (b != b))


@group.function(exceptions=["Half types are compared in float32, where PyTorch rounds the distance and its limit."])
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    if not (rtol >= 0 and atol >= 0):
        raise OperandError(f"isclose: rtol and atol must be at least 0, not {rtol} and {atol}.")
    return _isclose(input, other, rtol, atol, equal_nan)


@group.operator("ALWAYS_BOOL", casts=False)
def isnan(input: tl.tensor) -> tl.tensor:
    return fm.isnan(input)


@group.operator("ALWAYS_BOOL", casts=False)
def isinf(input: tl.tensor) -> tl.tensor:
    return fm.isinf(input)


@group.operator("ALWAYS_BOOL", casts=False)
def isfinite(input: tl.tensor) -> tl.tensor:
    return fm.isfinite(input)


@group.operator("ALWAYS_BOOL", casts=False)
def isposinf(input: tl.tensor) -> tl.tensor:
    return as_float(input) == float("inf")


@group.operator("ALWAYS_BOOL", casts=False)
def isneginf(input: tl.tensor) -> tl.tensor:
    return as_float(input) == -float("inf")


@group.operator("NO_OPMATH", result=torch.bool)
def signbit(input: tl.tensor) -> tl.tensor:
    return fm.signbit(input)


@group.operator(check=same_dtype("heaviside"), casts=False)
def heaviside(input: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(input == 0, values, (input > 0).to(values.dtype))


@group.operator()
def maximum(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.maximum(input, other)


@group.operator()
def minimum(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.minimum(input, other)


@group.operator()
def fmax(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.fmax(input, other)


@group.operator()
def fmin(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.fmin(input, other)


def check_bound(input: Tensor, bound: Any, out: Tensor | None) -> None:
    if not isinstance(input, Tensor) or isinstance(bound, Tensor):
        return
    if type(bound) is int and not input.is_floating_point():
        check_fits("clamp", bound, input)
    if out is not None and out.dtype != input.dtype and out.dtype != torch.result_type(input, bound):
        raise OperandError(f"clamp: with a number as a bound, the output cannot have the dtype {out.dtype}.")


@group.kernel("clamp_min", either="min")
def at_least(input: tl.tensor, min: tl.tensor) -> tl.tensor:
    return fm.maximum(input, min)


@group.function()
def clamp_min(input: Tensor, min: Any, *, out: Tensor | None = None) -> Any:
    check_bound(input, min, out)
    return at_least(input, min, out=out)


@group.kernel("clamp_max", either="max")
def at_most(input: tl.tensor, max: tl.tensor) -> tl.tensor:
    return fm.minimum(input, max)


@group.function()
def clamp_max(input: Tensor, max: Any, *, out: Tensor | None = None) -> Any:
    check_bound(input, max, out)
    return at_most(input, max, out=out)


@group.kernel("clamp", dtypes=NUMBERS, either="min max")
def _between(input: tl.tensor, min: tl.tensor, max: tl.tensor) -> tl.tensor:
    return fm.clamp(input, min, max)


@group.function(aliases="clip")
def clamp(input: Tensor, min: Any = None, max: Any = None, *, out: Tensor | None = None) -> Any:
    if min is None and max is None:
        raise OperandError("clamp: at least one of 'min' or 'max' must not be None.")
    if min is None or max is None:
        return clamp_max(input, max, out=out) if min is None else clamp_min(input, min, out=out)
    check_bound(input, min, None if type(max) is float else out)
    check_bound(input, max, None if type(min) is float else out)
    return _between(input, min, max, out=out)
