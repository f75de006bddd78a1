"""Powers and roots."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import OperandError
from ferrule.ops.elementwise import BITS, FLOATS
from ferrule.ops.groups import Group

group = Group("Powers and roots")
# These powers are a multiplication or a root, so each gets a specialized kernel.
CHEAP_EXPONENTS = (2, 3, 0.5, -0.5, -1, -2)


def _check_power(input: Any, exponent: Any) -> None:
    if isinstance(exponent, Tensor) and torch.result_type(input, exponent) == torch.bool:
        raise OperandError("pow is not implemented for a bool result of a tensor exponent. Convert an operand.")


@group.kernel("pow", either="input exponent", check=_check_power)
def general_pow(input: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return fm.pow(input, exponent)


def check_cheap_power(input: Tensor, exponent: Any, known: float) -> None:
    if known < 0 and input.dtype in BITS and isinstance(exponent, int):
        raise OperandError("Integers to negative integer powers are not allowed. Convert the base to a float.")


@group.kernel("pow", either="exponent", check=check_cheap_power, like=lambda x, n, _: torch.pow(x, n))
def cheap_pow(input: tl.tensor, exponent: tl.tensor, KNOWN: tl.constexpr) -> tl.tensor:
    """`exponent` only takes part in promotion."""
    return fm.pow(input, KNOWN)


@group.function()
def pow(input: Any, exponent: Any, *, out: Tensor | None = None) -> Any:
    if type(exponent) is int or type(exponent) is float:
        if exponent in CHEAP_EXPONENTS:
            return cheap_pow(input, exponent, exponent, out=out)
        if exponent < 0 and isinstance(input, Tensor):
            check_cheap_power(input, exponent, exponent)
    return general_pow(input, exponent, out=out)


@group.operator("BOOL_TO_LONG", casts=True)
def square(input: tl.tensor) -> tl.tensor:
    return input * input


@group.operator("INT_TO_FLOAT")
def sqrt(input: tl.tensor) -> tl.tensor:
    return fm.sqrt(input)


@group.operator("INT_TO_FLOAT")
def rsqrt(input: tl.tensor) -> tl.tensor:
    return fm.rsqrt(input)


@group.operator(dtypes=FLOATS)
def hypot(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.hypot(input, other)
