"""The largest and smallest elements, and where they are. NaN wins, and a tie goes to the first."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.codegen.rows.stages import vector_map_of
from ferrule.errors import ArgumentError
from ferrule.math.arithmetic import larger, smaller
from ferrule.ops.combines import comparable
from ferrule.ops.comparisons import maximum, minimum
from ferrule.ops.elementwise import NUMBERS, Function
from ferrule.ops.reductions import group
from ferrule.ops.rows import Dims, make_reduction


@triton.constexpr_function
def _lowest(dtype: tl.dtype) -> Any:
    return dtype.get_int_min_value()


@triton.jit
def _entrant(x: tl.tensor, index: tl.tensor, BEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Maps NaN to the best value with a negative index, so that it wins every tie and `combine` needs no NaN test."""
    if x.dtype.is_floating():
        return tl.where(x != x, BEST, x), tl.where(x != x, index | _lowest(index.dtype), index)
    else:
        return comparable(x), index


@triton.jit
def _for_largest(input: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    value, at = _entrant(input, index, float("inf"))
    return value, at


@triton.jit
def _for_smallest(input: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    value, at = _entrant(input, index, float("-inf"))
    return value, at


@triton.jit
def _first_place(best: tl.tensor, x: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where((x == best[:, :, None]) | (x != x), index, ~_lowest(index.dtype)), 2)


@vector_map_of(_for_largest)
@triton.jit
def _largest_of_vectors(input: tl.tensor, index: tl.tensor) -> tl.tuple:
    best = tl.reduce(comparable(input), 2, larger).to(input.dtype)
    return _for_largest(best, _first_place(best, input, index))


@vector_map_of(_for_smallest)
@triton.jit
def _smallest_of_vectors(input: tl.tensor, index: tl.tensor) -> tl.tuple:
    best = tl.reduce(comparable(input), 2, smaller).to(input.dtype)
    return _for_smallest(best, _first_place(best, input, index))


@triton.jit
def _first_largest(a: tl.tensor, i: tl.tensor, b: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = (a > b) | ((a == b) & (i < j))
    return tl.where(first, a, b), tl.where(first, i, j)


@triton.jit
def _first_smallest(a: tl.tensor, i: tl.tensor, b: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = (a < b) | ((a == b) & (i < j))
    return tl.where(first, a, b), tl.where(first, i, j)


@triton.jit
def _place(value: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tl.where(at < 0, at ^ _lowest(at.dtype), at)


@triton.jit
def _value_and_place(value: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if value.dtype.is_floating():
        value = tl.where(at < 0, float("nan"), value)
    return value, _place(value, at)


def _along(function: Function) -> Function:
    return lambda input, dim, keepdim, dtype: function(input, () if dim is None else dim, keepdim)


def _kernels(name: str, plain: Any, indexed: Any, entrant: Any, worst: float) -> tuple[Function, ...]:
    """For "max": `amax`, `argmax`, `max(x)`, `max(x, dim)`, and a function that picks among the forms of `max`."""
    theirs, start = getattr(torch, name), (worst, math.inf)
    values = make_reduction(f"a{name}", plain, worst, comparable, filled=True, like=_along(getattr(torch, f"a{name}")))
    # A separate operator, since for a NaN its gradient differs from amax's.
    whole = make_reduction(name, plain, worst, comparable, filled=True, like=lambda input, *options: theirs(input))
    rules: dict[str, Any] = {"single": True, "filled": True}
    places = make_reduction(
        f"arg{name}", indexed, start, entrant, _place, outputs="ALWAYS_LONG", dtypes=NUMBERS, **rules
    )
    both = make_reduction(name, indexed, start, entrant, _value_and_place, outputs="DEFAULT ALWAYS_LONG", **rules)
    named, elementwise = getattr(torch.return_types, name), maximum if name == "max" else minimum

    def any_form(input: Tensor, dim: Any, keepdim: bool, other: Tensor | None, out: Any) -> Any:
        if other is None and isinstance(dim, Tensor):
            dim, other = None, dim
        if dim is not None and other is None:
            return named(both(input, dim, keepdim) if out is None else both(input, dim, keepdim, out=out))
        if keepdim or dim is not None:
            raise ArgumentError(f"{name} takes a tensor alone, with dim and keepdim, or with another tensor.")
        return whole(input, out=out) if other is None else elementwise(input, other, out=out)

    return values, places, whole, both, any_form


largest, _argmax, max_of_all, max_along, _max = _kernels("max", larger, _first_largest, _for_largest, -math.inf)
smallest, _argmin, min_of_all, min_along, _min = _kernels("min", smaller, _first_smallest, _for_smallest, math.inf)


@group.function()
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Any = None) -> Any:
    return largest(input, dim, keepdim, out=out)


@group.function()
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Any = None) -> Any:
    return smallest(input, dim, keepdim, out=out)


@group.function()
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Any = None) -> Any:
    return _argmax(input, dim, keepdim, out=out)


@group.function()
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Any = None) -> Any:
    return _argmin(input, dim, keepdim, out=out)


@group.function()
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None, out: Any = None) -> Any:
    return _max(input, dim, keepdim, other, out)


@group.function()
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None, out: Any = None) -> Any:
    return _min(input, dim, keepdim, other, out)
