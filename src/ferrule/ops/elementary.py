"""Exponentials, logarithms and trigonometry."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.ops.elementwise import FLOATS
from ferrule.ops.groups import Group
from ferrule.ops.half_precision import hyperbolic_tangent, logistic

group = Group("Exponentials, logarithms and trigonometry")


@group.operator("INT_TO_FLOAT")
def exp(input: tl.tensor) -> tl.tensor:
    return fm.exp(input)


@group.operator("INT_TO_FLOAT")
def exp2(input: tl.tensor) -> tl.tensor:
    return fm.exp2(input)


@group.operator("INT_TO_FLOAT")
def expm1(input: tl.tensor) -> tl.tensor:
    return fm.expm1(input)


@group.operator("INT_TO_FLOAT")
def log(input: tl.tensor) -> tl.tensor:
    return fm.log(input)


@group.operator("INT_TO_FLOAT")
def log2(input: tl.tensor) -> tl.tensor:
    return fm.log2(input)


@group.operator("INT_TO_FLOAT")
def log10(input: tl.tensor) -> tl.tensor:
    return fm.log10(input)


@group.operator("INT_TO_FLOAT")
def log1p(input: tl.tensor) -> tl.tensor:
    return fm.log1p(input)


@group.operator("INT_TO_FLOAT", narrow=True)
def sigmoid(input: tl.tensor) -> tl.tensor:
    return logistic(input, input)


@triton.jit
def _log_of_sum(a: tl.tensor, b: tl.tensor, BASE_2: tl.constexpr) -> tl.tensor:
    gap = tl.where(a == b, 0, -tl.abs(a - b))  # Equal infinities have no difference.
    rest = fm.log1p(fm.exp2(gap)) * 1.4426950408889634 if BASE_2 else fm.log1p(fm.exp(gap))
    return fm.maximum(a, b) + rest


@group.operator(dtypes=FLOATS)
def logaddexp(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return _log_of_sum(input, other, False)


@group.operator(dtypes=FLOATS)
def logaddexp2(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return _log_of_sum(input, other, True)


@group.kernel("logit", "INT_TO_FLOAT", like=lambda input, eps: input.logit(None if eps < 0 else eps))
def _logit(input: tl.tensor, eps: float) -> tl.tensor:
    """A negative `eps` stands for none."""
    p = tl.where(eps < 0, input, tl.where(input < eps, eps, tl.where(input > 1 - eps, 1 - eps, input)))
    return fm.log(fm.div(p, 1 - p))


@group.function()
def logit(input: Tensor, eps: float | None = None, *, out: Tensor | None = None) -> Any:
    return _logit(input, -1.0 if eps is None else eps, out=out)


@group.operator("INT_TO_FLOAT", either="input other")
def xlogy(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where((input == 0) & (other == other), 0, input * fm.log(other))


@group.operator("INT_TO_FLOAT")
def sin(input: tl.tensor) -> tl.tensor:
    return fm.sin(input)


@group.operator("INT_TO_FLOAT")
def cos(input: tl.tensor) -> tl.tensor:
    return fm.cos(input)


@group.operator("INT_TO_FLOAT")
def tan(input: tl.tensor) -> tl.tensor:
    return fm.tan(input)


@group.operator("INT_TO_FLOAT", aliases="arcsin")
def asin(input: tl.tensor) -> tl.tensor:
    return fm.asin(input)


@group.operator("INT_TO_FLOAT", aliases="arccos")
def acos(input: tl.tensor) -> tl.tensor:
    return fm.acos(input)


@group.operator("INT_TO_FLOAT", aliases="arctan")
def atan(input: tl.tensor) -> tl.tensor:
    return fm.atan(input)


@group.operator("INT_TO_FLOAT")
def sinh(input: tl.tensor) -> tl.tensor:
    return fm.sinh(input)


@group.operator("INT_TO_FLOAT")
def cosh(input: tl.tensor) -> tl.tensor:
    return fm.cosh(input)


@group.operator("INT_TO_FLOAT", narrow=True)
def tanh(input: tl.tensor) -> tl.tensor:
    return hyperbolic_tangent(input)


@group.operator("INT_TO_FLOAT", aliases="arcsinh")
def asinh(input: tl.tensor) -> tl.tensor:
    return fm.asinh(input)


@group.operator("INT_TO_FLOAT", aliases="arccosh")
def acosh(input: tl.tensor) -> tl.tensor:
    return fm.acosh(input)


@group.operator("INT_TO_FLOAT", aliases="arctanh")
def atanh(input: tl.tensor) -> tl.tensor:
    return fm.atanh(input)


@group.operator("INT_TO_FLOAT", aliases="arctan2")
def atan2(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.atan2(input, other)


@group.operator("INT_TO_FLOAT")
def sinc(input: tl.tensor) -> tl.tensor:
    turn = input * 3.141592653589793
    return tl.where(input == 0, 1, fm.div(fm.sin(turn), turn))


@group.operator("INT_TO_FLOAT")
def deg2rad(input: tl.tensor) -> tl.tensor:
    return input * 0.017453292519943295


@group.operator("INT_TO_FLOAT")
def rad2deg(input: tl.tensor) -> tl.tensor:
    return input * 57.29577951308232
