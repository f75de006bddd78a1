"""Running sums, products and extremes."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.ops import combines
from ferrule.ops.combines import comparable
from ferrule.ops.elementwise import FLOATS, Function
from ferrule.ops.groups import Group
from ferrule.ops.rows import make_scan

group = Group("Scans")


@triton.jit
def _with_index(input: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return comparable(input), index


@triton.jit
def _last_largest(a: tl.tensor, i: tl.tensor, b: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    later = (b != b) | (b > a) | ((b == a) & (j > i))  # The identity has the lowest index.
    return tl.where(later, b, a), tl.where(later, j, i)


@triton.jit
def _last_smallest(a: tl.tensor, i: tl.tensor, b: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    later = (b != b) | (b < a) | ((b == a) & (j > i))
    return tl.where(later, b, a), tl.where(later, j, i)


def _accumulating(name: str, combine: Any, identity: int) -> Function:
    def like(input: Tensor, dim: int, reverse: bool, dtype: torch.dtype | None) -> Any:
        return getattr(torch, name)(input, dim, dtype=dtype)

    return make_scan(name, combine, identity, outputs="INT_TO_LONG", out="decides", like=like)


def _along(function: Function) -> Function:
    return lambda input, dim, *options: function(input, dim)


_cumsum, _cumprod = _accumulating("cumsum", combines.add, 0), _accumulating("cumprod", combines.multiply, 1)
_INDEXED = "DEFAULT ALWAYS_LONG"
_cummax = make_scan("cummax", _last_largest, (-math.inf, -1), _with_index, outputs=_INDEXED, like=_along(torch.cummax))
_cummin = make_scan("cummin", _last_smallest, (math.inf, -1), _with_index, outputs=_INDEXED, like=_along(torch.cummin))
_logcumsumexp = make_scan(
    "logcumsumexp",
    combines.add_exponentials,
    combines.NO_EXPONENTIALS,
    combines.one_exponential,
    combines.log_of_exponentials,
    dtypes=FLOATS,
    like=_along(torch.logcumsumexp),
)


@group.function()
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Any = None) -> Any:
    return _cumsum(input, dim, False, dtype, out=out)


@group.function()
def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Any = None) -> Any:
    return _cumprod(input, dim, False, dtype, out=out)


@group.function()
def cummax(input: Tensor, dim: int, *, out: Any = None) -> Any:
    return torch.return_types.cummax(_cummax(input, dim) if out is None else _cummax(input, dim, out=out))


@group.function()
def cummin(input: Tensor, dim: int, *, out: Any = None) -> Any:
    return torch.return_types.cummin(_cummin(input, dim) if out is None else _cummin(input, dim, out=out))


@group.function()
def logcumsumexp(input: Tensor, dim: int, *, out: Any = None) -> Any:
    return _logcumsumexp(input, dim, out=out)
