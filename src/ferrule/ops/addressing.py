"""PyTorch's ways to address a tensor by indices, each checked and reduced to one description."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule.codegen.indexed.accesses import Access, Bounds, Lookup, coordinate
from ferrule.codegen.operands import Strided
from ferrule.codegen.rows.axes import axis_of
from ferrule.errors import DimensionError, OperandError, UnsupportedError
from ferrule.op.layout import Ints, View, broadcast, spread_strides

INDEX_DTYPES = (torch.int64, torch.int32)


class Addressing(NamedTuple):
    """Which element of a tensor each element of the *values* comes from, or goes to."""

    shape: Ints  # of the values
    axes: Sequence[int | None]  # the tensor's axis that runs with each of theirs
    dims: Ints  # the tensor's other axes. Each has an index tensor, or else it is padded
    span: range  # the values' axes that the indices broadcast to
    bounds: Bounds = "assert"
    numbers: Ints = ()  # of the lookups, if they have any

    def access(self, value: Any, tensor: Strided, indices: Sequence[tuple[Any, Strided]]) -> Access:
        rank, (sizes, strides) = len(self.shape), tensor.view if tensor.view.shape else View((1,), (0,))
        sources = [Access(at, index, ending_at(index.view, self.span.stop, rank)) for at, index in indices]
        sources = sources or [coordinate(dim, rank) for dim in self.dims]
        lookups = (
            Lookup(source, sizes[dim], strides[dim], self.bounds, number)
            for source, dim, number in zip(sources, self.dims, self.numbers or [0] * len(sources), strict=True)
        )
        return Access(value, tensor, tuple(0 if axis is None else strides[axis] for axis in self.axes), tuple(lookups))


def ending_at(view: View, stop: int, rank: int) -> Ints:
    """The strides of a view that is broadcast to the axes before `stop`. It may have one axis too many, of size 1."""
    strides = spread_strides(view, stop)
    return *strides[len(strides) - stop :], *[0] * (rank - stop)


def _check_dtype(name: str, index: Strided, error: type[Exception] = OperandError) -> None:
    if index.dtype not in INDEX_DTYPES:
        raise error(f"{name}: indices must be int64 or int32, not {index.dtype}.")


def _by_rows(shape: Ints, dims: Ints, indexed: Ints, bounds: Bounds = "assert", numbers: Ints = ()) -> Addressing:
    """The axes of the indices take the place of `dims` if those are adjacent, and otherwise come first."""
    kept = [axis for axis in range(len(shape)) if axis not in dims]
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    sizes = (*(shape[axis] for axis in kept[:start]), *indexed, *(shape[axis] for axis in kept[start:]))
    axes = [*kept[:start], *[None] * len(indexed), *kept[start:]]
    return Addressing(sizes, axes, dims, range(start, start + len(indexed)), bounds, numbers)


def along_dim(name: str, dim: Any, tensor: Strided, index: Strided) -> Addressing:
    """As `gather` does. A 0-dim tensor counts as one of one element."""
    shape, wanted = tensor.view.shape, index.view.shape
    dim = axis_of(name, dim, len(shape))
    if 0 not in wanted:
        _check_dtype(name, index)
        if len(shape or [1]) != len(wanted or [1]):
            raise OperandError(f"{name}: 'index' has {len(wanted)} dimension(s), but 'input' has {len(shape)}.")
        if any(axis != dim and wanted[axis] > size for axis, size in enumerate(shape)):
            raise OperandError(f"{name}: 'index' {wanted} exceeds 'input' {shape} in a dimension other than {dim}.")
    return Addressing(wanted, [None if x == dim else x for x in range(len(wanted))], (dim,), range(len(wanted)))


def selected(name: str, dim: Any, tensor: Strided, index: Strided) -> Addressing:
    """As `index_select` does."""
    shape, count = tensor.view.shape, index.view.shape or (1,)
    dim = axis_of(name, dim, len(shape))
    if len(count) > 1:
        raise DimensionError(f"{name}: 'index' must be a vector, but has the shape {count}.")
    _check_dtype(name, index)
    if not shape and count[0] != 1:
        raise OperandError(f"{name}: a 0-dim tensor takes one index, not {count[0]}.")
    return _by_rows(shape, (dim,), count if shape else ())


def embedded(name: str, options: Any, weight: Strided, index: Strided) -> Addressing:
    """`options` is the padding index or -1, `scale_grad_by_freq`, and whether the padding row is left out."""
    if len(weight.view.shape) != 2:
        raise OperandError(f"{name}: 'weight' must be 2-D, but has the shape {weight.view.shape}.")
    _check_dtype(name, index)
    return _by_rows(weight.view.shape, (0,), index.view.shape, "skip" if options[2] else "assert", options[:1])


def advanced(name: str, dims: Ints, tensor: Strided, *indices: Strided) -> Addressing:
    """As `tensor[:, i, j]` does, with an index tensor for each of the `dims`."""
    if not dims or dims[-1] >= len(tensor.view.shape):
        count = dims[-1] + 1 if dims else 0
        raise DimensionError(f"{name}: {count} indices do not suit a tensor of {len(tensor.view.shape)} dimension(s).")
    indexed: Ints = ()
    for index in indices:
        _check_dtype(name, index, DimensionError)
        if (wider := broadcast(indexed, index.view.shape)) is None:
            raise DimensionError(f"{name}: the indices do not broadcast: {[each.view.shape for each in indices]}.")
        indexed = wider
    return _by_rows(tensor.view.shape, dims, indexed, "wrap")


def _check_padding(name: str, mode: str, size: int, before: int, after: int) -> None:
    if mode == "constant":
        fits, rule = size + min(before, 0) + min(after, 0) >= 0, "remove more than the dimension has"
    elif size + before + after < 1:
        fits, rule = False, "leave the dimension empty"
    elif mode == "reflect":
        fits, rule = max(before, after) < size, "be as long as the dimension"
    else:
        fits, rule = mode == "replicate" or max(before, after) <= size, "wrap around more than once"
    if not fits:
        raise OperandError(f"{name}: {mode} padding must not {rule}, but is ({before}, {after}) for the size {size}.")


def padded(name: str, mode: Bounds, tensor: Strided, *amounts: int) -> Addressing:
    """As `pad` does. Circular amounts are not negative."""
    shape = list(tensor.view.shape)
    count, rank = len(amounts) // 2, len(shape)
    if len(amounts) % 2 or count > rank:
        raise OperandError(f"{name}: 'pad' needs two numbers for each of at most {rank} dimensions, not {amounts}.")
    if mode != "constant":
        if not (1 <= count <= 3 and rank - count in (1, 2)):
            raise UnsupportedError(f"{name}: {mode} padding is for the last 1 to 3 dimensions, and 1 or 2 before them.")
        if 0 in shape[rank - count - (mode != "circular") :]:
            raise OperandError(f"{name}: for {mode} padding only the batch may be empty, but the shape is {shape}.")
    pairs = {rank - 1 - at: amounts[2 * at : 2 * at + 2] for at in range(count)}
    for axis, (before, after) in pairs.items():
        _check_padding(name, mode, shape[axis], before, after)
        shape[axis] += before + after
    moved = [axis for axis, pair in pairs.items() if any(pair)]
    dims = range(min(moved), max(moved) + 1) if moved else range(0)
    axes = [None if axis in dims else axis for axis in range(rank)]
    return Addressing(tuple(shape), axes, tuple(dims), dims, mode, tuple(pairs[axis][0] for axis in dims))
