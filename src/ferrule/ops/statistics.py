"""Variances and vector norms."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import ArgumentError, OperandError
from ferrule.math.arithmetic import larger, smaller
from ferrule.ops import combines
from ferrule.ops.combines import add
from ferrule.ops.elementwise import FLOATS, Function
from ferrule.ops.reductions import group
from ferrule.ops.rows import Dims, make_reduction

_SILENT = ["It does not warn when no degrees of freedom are left."]


@triton.jit
def _variance(mean: tl.tensor, squares: tl.tensor, n: tl.tensor, count: tl.tensor, correction: float) -> tl.tensor:
    return tl.where(count == 0, float("nan"), fm.div(squares, tl.maximum(count.to(n.dtype) - correction, 0)))


@triton.jit
def _deviation(mean: tl.tensor, squares: tl.tensor, n: tl.tensor, count: tl.tensor, correction: float) -> tl.tensor:
    return fm.sqrt(_variance(mean, squares, n, count, correction))


@triton.jit
def _variance_and_mean(
    mean: tl.tensor, squares: tl.tensor, n: tl.tensor, count: tl.tensor, correction: float
) -> tuple[tl.tensor, tl.tensor]:
    return _variance(mean, squares, n, count, correction), tl.where(count == 0, float("nan"), mean)


def _of_moments(name: str, finalize: Any, outputs: str = "DEFAULT") -> Function:
    def like(input: Tensor, correction: float, dim: Dims, keepdim: bool, dtype: None) -> Any:
        return getattr(torch, name)(input, dim, correction=correction, keepdim=keepdim)

    state = combines.add_moments, combines.NO_MOMENTS, combines.one_sample
    return make_reduction(name, *state, finalize, outputs=outputs, dtypes=FLOATS, out="decides", like=like)


def _spread_options(name: str, dim: Any, unbiased: bool | None, correction: float | None) -> tuple[float, Dims]:
    """In PyTorch's older signatures `unbiased` stands for the correction, and may take the place of `dim`."""
    if type(dim) is bool and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is not None:
        if correction is not None or type(unbiased) is not bool:
            raise ArgumentError(f"{name} takes either correction=, or unbiased as True or False.")
        correction = float(unbiased)
    return 1.0 if correction is None else correction, dim


_var, _std = _of_moments("var", _variance), _of_moments("std", _deviation)
_var_mean = _of_moments("var_mean", _variance_and_mean, "DEFAULT DEFAULT")


@group.function(exceptions=_SILENT)
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Any = None,
) -> Any:
    return _var(input, *_spread_options("var", dim, unbiased, correction), keepdim, out=out)


@group.function(exceptions=_SILENT)
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Any = None,
) -> Any:
    return _std(input, *_spread_options("std", dim, unbiased, correction), keepdim, out=out)


@group.function(exceptions=[*_SILENT, "With an infinity, the order of the sum decides if the mean is infinite or NaN."])
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    return _var_mean(input, *_spread_options("var_mean", dim, unbiased, correction), keepdim)


@triton.jit
def _magnitude(input: tl.tensor) -> tl.tensor:
    return tl.abs(input)


@triton.jit
def _root(total: tl.tensor) -> tl.tensor:
    return fm.sqrt(total)


@triton.jit
def _power(input: tl.tensor, ord: float) -> tl.tensor:
    return fm.pow(tl.abs(input), ord)


@triton.jit
def _inverse_power(total: tl.tensor, ord: float) -> tl.tensor:
    return fm.pow(total, fm.div(1, ord))


def _check_norm(input: Tensor, *options: Any) -> None:
    dtype = options[-1] or input.dtype
    if input.dtype not in FLOATS or torch.promote_types(input.dtype, dtype) != dtype:
        raise OperandError(f"vector_norm needs floats that {dtype} holds without narrowing, not {input.dtype}.")


def _norm(ord: float | None, *stages: Any, filled: bool = False) -> Function:
    """Without `ord`, the operator takes it after the input."""

    def like(input: Tensor, *options: Any) -> Any:
        return torch.linalg.vector_norm(input, options[0] if ord is None else ord, *options[-3:-1], dtype=options[-1])

    return make_reduction("vector_norm", *stages, dtypes=FLOATS, filled=filled, check=_check_norm, like=like)


_NORMS = {
    0: _norm(0, add, 0, combines.one_if_nonzero),
    1: _norm(1, add, 0, _magnitude),
    2: _norm(2, add, 0, combines.square, _root),
    math.inf: _norm(math.inf, larger, 0, _magnitude, filled=True),
    -math.inf: _norm(-math.inf, smaller, math.inf, _magnitude, filled=True),
}
_positive_norm = _norm(None, add, 0, _power, _inverse_power)
_negative_norm = _norm(None, add, 0, _power, _inverse_power, filled=True)


def norm_of_order(name: str, ord: Any) -> tuple[Function, tuple[float, ...]]:
    """The operator for this order, and the arguments that it takes between the input and `dim`."""
    if not isinstance(ord, int | float):
        raise (OperandError if isinstance(ord, complex) else ArgumentError)(f"{name}: ord cannot be {ord!r}.")
    for special, kernel in _NORMS.items():
        if ord == special:
            return kernel, ()
    return _negative_norm if ord < 0 else _positive_norm, (ord,)


@group.function(module="torch.linalg", aten="linalg_vector_norm")
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
) -> Any:
    kernel, order = norm_of_order("vector_norm", ord)
    return kernel(x, *order, dim, keepdim, dtype, out=out)
