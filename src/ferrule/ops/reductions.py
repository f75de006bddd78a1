"""Sums, products and counts along dimensions."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.errors import OperandError
from ferrule.math.arithmetic import larger, smaller
from ferrule.ops import combines
from ferrule.ops.direct import passes_to
from ferrule.ops.elementwise import FLOATS, Function
from ferrule.ops.groups import Group
from ferrule.ops.rows import Dims, make_reduction

group = Group("Reductions")


def _with_dtype(function: Function) -> Function:
    return lambda input, dim, keepdim, dtype: function(input, dim, keepdim, dtype=dtype)


def _torch_prod(input: Tensor, dim: int | None, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    if dim is None:
        return torch.prod(input, dtype=dtype).view([1] * input.ndim * keepdim)
    return torch.prod(input, dim, keepdim, dtype=dtype)


def _torch_logsumexp(input: Tensor, dim: Any, keepdim: bool, dtype: None) -> Tensor:
    return torch.logsumexp(input, dim, keepdim)


def _names_a_dim(input: Tensor, dim: Dims, *options: Any) -> None:
    if dim is None or (dim == () and input.ndim and 0 not in input.shape):
        raise OperandError("logsumexp: dim must name at least one dimension.")


@triton.jit
def _truth(input: tl.tensor) -> tl.tensor:
    return (input != 0).to(tl.int32)


def _for_truth(name: str, combine: Any, identity: int) -> Function:
    """Builds `all` or `any`. Its `dtype` is the result's, and does not convert the input."""

    def result(input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> torch.dtype | None:
        if dtype not in (None, torch.bool, torch.uint8):
            raise OperandError(f"{name}: the output must be bool or uint8, not {dtype}.")
        return dtype or (torch.uint8 if input.dtype == torch.uint8 else None)

    kernel = make_reduction(name, combine, identity, _truth, outputs="ALWAYS_BOOL", result=result)

    def run(input: Tensor, dim: Dims, keepdim: bool, out: Tensor | None) -> Any:
        if dim in ((), []) and isinstance(input, Tensor):  # Here an empty dim means no dimension, not all.
            input, dim, keepdim = input.unsqueeze(-1), -1, False
        return kernel(input, dim, keepdim, getattr(out, "dtype", None), out=out)

    return run


_sum = make_reduction(
    "sum", combines.add, 0, outputs="INT_TO_LONG", out="decides", adds_rows=True, like=_with_dtype(torch.sum)
)
_mean = make_reduction(
    "mean", combines.add, 0, None, combines.average, dtypes=FLOATS, out="decides", like=_with_dtype(torch.mean)
)
_prod = make_reduction(
    "prod", combines.multiply, 1, outputs="INT_TO_LONG", single=True, out="decides", like=_torch_prod
)
_logsumexp = make_reduction(
    "logsumexp",
    combines.add_exponentials,
    combines.NO_EXPONENTIALS,
    combines.one_exponential,
    combines.log_of_exponentials,
    outputs="INT_TO_FLOAT",
    out="casts",
    check=_names_a_dim,
    like=_torch_logsumexp,
)
_count_nonzero = make_reduction("count_nonzero", combines.add, 0, combines.one_if_nonzero, outputs="ALWAYS_LONG")
_all, _any = _for_truth("all", smaller, 1), _for_truth("any", larger, 0)


@group.function()
@passes_to(_sum)
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, out: Any = None
) -> Any:
    return _sum(input, dim, keepdim, dtype, out=out)


@group.function()
@passes_to(_mean)
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, out: Any = None
) -> Any:
    return _mean(input, dim, keepdim, dtype, out=out)


@group.function()
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, out: Any = None
) -> Any:
    return _prod(input, dim, keepdim, dtype, out=out)


@group.function()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False, *, out: Any = None) -> Any:
    return _logsumexp(input, dim, keepdim, out=out)


@group.function()
def count_nonzero(input: Tensor, dim: Dims = None) -> Any:
    return _count_nonzero(input, dim)


@group.function()
def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Any = None) -> Any:
    return _all(input, dim, keepdim, out)


@group.function()
def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Any = None) -> Any:
    return _any(input, dim, keepdim, out)
