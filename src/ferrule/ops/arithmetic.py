"""Sums, products, quotients and signs."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.codegen.elements import negate
from ferrule.errors import OperandError
from ferrule.ops.checks import check_is_tensor
from ferrule.ops.direct import passes_to
from ferrule.ops.elementwise import BITS, FLOATS, NUMBERS
from ferrule.ops.groups import Group

group = Group("Arithmetic")
_BOTH = "input other"
_BY_ZERO = "Integer division by zero gives 0, where PyTorch raises on a CPU and is undefined on a GPU."
_ROUNDED_ONCE = "Half types are divided in float32, so a quotient just short of an integer is not rounded up to it."


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) == torch.bool


def _check_alpha(input: Any, other: Any, alpha: Any) -> None:
    dtype = torch.result_type(input, other)
    if isinstance(alpha, bool) and dtype != torch.bool:
        raise OperandError(f"A bool alpha needs a bool result, but the result is {dtype}. Pass a number.")
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise OperandError(f"For integral input tensors, argument alpha must not be a floating point number: {alpha}.")


def _check_difference(input: Any, other: Any, alpha: Any = 1) -> None:
    if _is_bool(input) or _is_bool(other):
        raise OperandError("Subtraction with a bool is not supported. Use logical_xor or logical_not.")
    _check_alpha(input, other, alpha)


@group.kernel("add", either=_BOTH)
def add_plain(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.add(input, other)


@group.kernel("add", either=_BOTH, numbers="alpha", check=_check_alpha)
def add_scaled(input: tl.tensor, other: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return fm.add(input, other * fm.cast(alpha, other.dtype))


@group.function()
@passes_to(add_plain)
def add(input: Any, other: Any, *, alpha: Any = 1, out: Tensor | None = None) -> Any:
    if type(alpha) is int and alpha == 1:
        return add_plain(input, other) if out is None else add_plain(input, other, out=out)
    return add_scaled(input, other, alpha, out=out)


@group.kernel("sub", either=_BOTH, check=_check_difference)
def sub_plain(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input - other


@group.kernel("sub", either=_BOTH, numbers="alpha", check=_check_difference)
def sub_scaled(input: tl.tensor, other: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return input - other * fm.cast(alpha, other.dtype)


@group.function(aliases="subtract")
@passes_to(sub_plain)
def sub(input: Any, other: Any, *, alpha: Any = 1, out: Tensor | None = None) -> Any:
    if type(alpha) is int and alpha == 1:
        return sub_plain(input, other) if out is None else sub_plain(input, other, out=out)
    return sub_scaled(input, other, alpha, out=out)


@group.function()
def rsub(input: Tensor, other: Any, *, alpha: Any = 1) -> Any:
    check_is_tensor("rsub", "input", input)
    return sub(other, input, alpha=alpha)


@group.operator(either=_BOTH, aliases="multiply")
def mul(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input & other if input.dtype.is_bool() else input * other


@group.operator("INT_TO_FLOAT", either=_BOTH)
def true_divide(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.div(input, other)


@group.operator(dtypes=NUMBERS, either=_BOTH, exceptions=[_BY_ZERO, _ROUNDED_ONCE])
def floor_divide(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.floor_divide(input, other)


@group.kernel("div", dtypes=NUMBERS, either=_BOTH, like=lambda a, b: torch.div(a, b, rounding_mode="floor"))
def _div_floor(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.floor_divide(input, other)


@group.kernel("div", dtypes=NUMBERS, either=_BOTH, like=lambda a, b: torch.div(a, b, rounding_mode="trunc"))
def _div_trunc(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.trunc_divide(input, other)


@group.function(aliases="divide", exceptions=[_BY_ZERO, _ROUNDED_ONCE])
@passes_to(true_divide)
def div(input: Any, other: Any, *, rounding_mode: str | None = None, out: Tensor | None = None) -> Any:
    if rounding_mode is None:
        return true_divide(input, other) if out is None else true_divide(input, other, out=out)
    if rounding_mode not in ("floor", "trunc"):
        raise OperandError(f"div: rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}.")
    return (_div_floor if rounding_mode == "floor" else _div_trunc)(input, other, out=out)


@group.operator("NO_OPMATH", dtypes=NUMBERS, either=_BOTH, exceptions=[_BY_ZERO])
def remainder(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.remainder(input, other)


@group.operator("NO_OPMATH", dtypes=NUMBERS, either="other", exceptions=[_BY_ZERO])
def fmod(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.fmod(input, other)


@group.operator("INT_TO_FLOAT")
def reciprocal(input: tl.tensor) -> tl.tensor:
    return fm.div(1, input)


@group.operator(dtypes=NUMBERS, aliases="negative")
def neg(input: tl.tensor) -> tl.tensor:
    return negate(input)


@group.operator(aliases="absolute")
def abs(input: tl.tensor) -> tl.tensor:
    return tl.abs(input)


@group.operator(aliases="sgn")
def sign(input: tl.tensor) -> tl.tensor:
    return input if input.dtype.is_bool() else (input > 0).to(input.dtype) - (input < 0).to(input.dtype)


@group.operator("INT_TO_FLOAT")
def angle(input: tl.tensor) -> tl.tensor:
    return tl.where(input != input, input, (input < 0).to(input.dtype) * 3.141592653589793)


@group.operator("INT_TO_FLOAT", either="other")
def copysign(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.copysign(input, other)


@group.operator("NO_OPMATH", dtypes=FLOATS)
def nextafter(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.nextafter(input, other)


@group.kernel("addcmul", dtypes=NUMBERS, numbers="value")
def add_product(input: tl.tensor, tensor1: tl.tensor, tensor2: tl.tensor, value: tl.tensor) -> tl.tensor:
    return input + fm.cast(value, input.dtype) * tensor1 * tensor2


@group.function()
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1, out: Tensor | None = None) -> Any:
    return add_product(input, tensor1, tensor2, value, out=out)


def _check_quotient(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> None:
    if tensor1.dtype in BITS and tensor2.dtype in BITS:
        raise OperandError("Integer division with addcdiv is not supported. Convert an operand to a float.")


@group.kernel("addcdiv", dtypes=FLOATS, check=_check_quotient)
def add_quotient(input: tl.tensor, tensor1: tl.tensor, tensor2: tl.tensor, value: float) -> tl.tensor:
    return input + value * fm.div(tensor1, tensor2)


@group.function()
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1, out: Tensor | None = None) -> Any:
    return add_quotient(input, tensor1, tensor2, value, out=out)


def _check_lerp(input: Tensor, end: Tensor, weight: Any) -> None:
    for name, value in (("end", end), ("weight", weight if getattr(weight, "ndim", 0) else input)):
        if value.dtype != input.dtype:
            raise OperandError(f"lerp: expected dtype {input.dtype} for {name!r}, but got {value.dtype}.")


@group.operator(dtypes=FLOATS, either="weight", check=_check_lerp)
def lerp(input: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    span = end - input  # Starting from the nearer end makes both ends exact.
    return tl.where(tl.abs(weight) < 0.5, input + weight * span, end - span * (1 - weight))
