"""Which axes a call runs along, the shapes of its outputs, and the simplest layout of its rows."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule.codegen.dtypes import STORABLE
from ferrule.codegen.operands import Operand, Strided
from ferrule.codegen.results import Results, infer
from ferrule.codegen.rows.stages import OPTION_COUNT, Stages
from ferrule.codegen.schema import Promotion
from ferrule.errors import ArgumentError, DimensionError, OperandError
from ferrule.op.layout import Ints, Layout, View, contiguous_strides, normalize

_WIDENING = (Promotion.INT_TO_LONG, Promotion.BOOL_TO_LONG)


class RowOptions(NamedTuple):
    dims: Ints  # ascending
    flag: bool  # keepdim, or reverse
    dtype: torch.dtype | None


class Rows(NamedTuple):
    """The operands' layout, split into the axes along a row and the axes across rows."""

    along: Layout
    across: Layout

    def runs(self) -> "Rows":
        """Each run along the innermost axis as a row of its own. The rows' first runs come first, then their second."""
        along, across = self
        strides = (outer + inner[1:] for inner, outer in zip(along.strides, across.strides, strict=True))
        return Rows(
            Layout(along.sizes[:1], tuple(each[:1] for each in along.strides)),
            Layout(across.sizes + along.sizes[1:], tuple(strides)),
        )


def axis_of(name: str, dim: int, rank: int) -> int:
    """Wraps a negative dim. As in PyTorch, a 0-dim tensor accepts 0 and -1."""
    if type(dim) is not int:
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise ArgumentError(f"{name}: each dim must be a whole number, not {dim!r}.")
        dim = operator.index(dim)
    span = max(rank, 1)
    if not -span <= dim < span:
        raise DimensionError(
            f"{name}: Dimension out of range (expected to be in range of [{-span}, {span - 1}], but got {dim})."
        )
    return dim % span


def wrapped_dims(name: str, dim: Any, rank: int) -> Ints:
    """The sorted, non-negative dims. None and an empty list mean all."""
    found: list[int] = []
    for each in dim if isinstance(dim, tuple | list) else () if dim is None else (dim,):
        if (axis := axis_of(name, each, rank)) in found:
            raise OperandError(f"{name}: dim {axis} appears multiple times in the list of dims.")
        found.append(axis)
    return tuple(sorted(found) if found and rank else range(rank))


def options_of(stages: Stages, values: Sequence[Any], rank: int) -> RowOptions:
    name, first = stages.schema.name, len(stages.inputs)
    dim, flag, dtype = values[first : first + OPTION_COUNT]
    if stages.is_scan and (dim is None or isinstance(dim, tuple | list)):
        raise ArgumentError(f"{name}: a scan runs along one dimension, so dim must be a whole number, not {dim!r}.")
    if type(flag) is not bool:
        raise ArgumentError(f"{name}: {stages.schema.inputs[first + 1].name} must be True or False, not {flag!r}.")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"{name}: dtype must be a torch.dtype, not {dtype!r}.")
    if dtype is not None and dtype not in STORABLE:
        raise OperandError(f"{name}: the dtype {dtype} is not supported.")
    return RowOptions(wrapped_dims(name, dim, rank), flag, dtype)


def _rank(operands: Sequence[Operand]) -> int:
    return max((len(each.view.shape) for each in operands if isinstance(each, Strided)), default=-1)


def infer_rows(stages: Stages, values: Sequence[Any], operands: Sequence[Operand], default: torch.dtype) -> Results:
    schema, converted = stages.schema, []
    if (rank := _rank(operands[: len(schema.inputs)])) < 0:
        raise ArgumentError(f"{schema.name} needs at least one tensor, but got only numbers.")
    dims, keepdim, dtype = options_of(stages, values, rank)
    if dtype:
        operands = list(operands)
        for position in schema.outputs[0].inputs:
            if isinstance(operand := operands[position], Strided):
                operands[position] = operand._replace(dtype=dtype)
                converted.append(position)
        outputs = (
            dataclasses.replace(each, promotion=Promotion.DEFAULT) if each.promotion in _WIDENING else each
            for each in schema.outputs
        )
        schema = dataclasses.replace(schema, outputs=tuple(outputs))
    shape, device, typings, _ = infer(schema, operands, default, None)
    # All outputs come from one state, so the first decides how the inputs are converted.
    steps = tuple(
        (dtype, *each) if dtype and at in converted else each for at, each in enumerate(typings[0].conversions)
    )
    reduced = tuple(1 if axis in dims else size for axis, size in enumerate(shape) if keepdim or axis not in dims)
    shapes = tuple(shape if index < stages.full_outputs else reduced for index in range(len(typings)))
    return Results(shape, device, tuple(typing._replace(conversions=steps) for typing in typings), shapes)


def strides_beside_rows(view: View, shape: Ints, dims: Ints) -> Ints:
    """The strides of a reduced output, with one for each axis of the inputs."""
    axes = range(len(shape)) if len(view.shape) == len(shape) else _others(shape, dims)
    strides = dict(zip(axes, view.strides, strict=True))
    return tuple(0 if axis in dims else strides[axis] for axis in range(len(shape)))


def index_strides(shape: Ints, dims: Ints) -> Ints:
    """Strides under which an element's offset is its index in its row."""
    strides = dict(zip(dims, contiguous_strides([shape[dim] for dim in dims]), strict=True))
    return tuple(strides.get(axis, 0) for axis in range(len(shape)))


def _others(shape: Ints, dims: Ints) -> Ints:
    return tuple(axis for axis in range(len(shape)) if axis not in dims)


def _group(shape: Ints, strides: Sequence[Ints], axes: Ints, leader: int) -> Layout:
    sizes = tuple(shape[axis] for axis in axes)
    if 0 in sizes or all(size == 1 for size in sizes):
        return Layout((int(0 not in sizes),), ((0,),) * len(strides))
    return normalize(sizes, [tuple(each[axis] for axis in axes) for each in strides], leader)


def rows_of(
    shape: Ints, strides: Sequence[Ints], dims: Ints, leader: int, by_index: bool, across: Ints | None = None
) -> Rows:
    """Axes are ordered as the leading operand lies in memory. With `by_index`, a row keeps the order of its indices.

    With `across`, the rows are in the order of those strides.
    """
    guides = index_strides(shape, dims) if by_index else strides[leader], across or strides[leader]
    groups = (
        _group(shape, [*strides, x], axes, -1) for x, axes in zip(guides, (dims, _others(shape, dims)), strict=True)
    )
    return Rows(*(each._replace(strides=each.strides[:-1]) for each in groups))
