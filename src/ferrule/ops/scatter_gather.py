"""Operators that read or write through index tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.codegen.operands import Strided
from ferrule.errors import ArgumentError, DimensionError, OperandError, UnsupportedError
from ferrule.op.layout import Ints, View, output_strides
from ferrule.ops import addressing
from ferrule.ops.arithmetic import true_divide
from ferrule.ops.checks import check_fits, check_is_tensor
from ferrule.ops.copies import _to_copy
from ferrule.ops.groups import Group
from ferrule.ops.indexed import Indexing
from ferrule.ops.overloads import in_place
from ferrule.ops.table import Entry, register

group = Group("Indexing")
_SPARSE = "Sparse gradients are refused."
_MAX_NORM = "`max_norm` is refused."
_MULTIPLY = '`reduce="multiply"` is refused.'
_ATOMIC = "On a GPU it sums with atomics, unless a deterministic mode is on."
_NO_PADDING = -1


def _check_dtype(name: str, input: Strided, values: Strided) -> None:
    if values.dtype != input.dtype:
        raise OperandError(f"{name}: the source has the dtype {values.dtype}, but 'input' has {input.dtype}.")


def _check_covers(name: str, shape: Ints, input: Strided, src: Strided) -> None:
    _check_dtype(name, input, src)
    wanted, found = shape or (1,), src.view.shape or (1,)
    if 0 not in shape and (len(wanted) != len(found) or any(a > b for a, b in zip(wanted, found, strict=True))):
        raise OperandError(f"{name}: 'src' {src.view.shape} must have the rank of 'index' {shape}, and be no smaller.")


def _check_equals(name: str, shape: Ints, input: Strided, source: Strided) -> None:
    _check_dtype(name, input, source)
    if source.view.shape != shape:
        raise OperandError(f"{name}: 'source' must have the shape {shape}, not {source.view.shape}.")


def _check_broadcasts(name: str, shape: Ints, input: Strided, values: Strided) -> None:
    _check_dtype(name, input, values)
    pairs = zip(values.view.shape[::-1], shape[::-1], strict=False)
    if len(values.view.shape) > len(shape) or not all((a == b) | (a == 1) for a, b in pairs):
        raise OperandError(f"{name}: 'values' {values.view.shape} does not broadcast to the indexed shape {shape}.")


def _check_gradient(name: str, shape: Ints, weight: Strided, grad: Strided) -> None:
    if grad.view.shape != shape:
        raise OperandError(f"{name}: the gradient must have the shape {shape}, not {grad.view.shape}.")


def _as_cloned(shape: Ints, views: Sequence[View]) -> Ints | None:
    return output_strides(shape, views) if views[0].shape == shape else None


def _embedding_backward(options: Any, shape: Sequence[int], grad: Tensor, index: Tensor) -> Any:
    padding_idx, by_frequency, _ = options
    options, weight = (padding_idx, False, True), grad.new_empty(()).expand(shape)
    if by_frequency:
        plain, column = (_NO_PADDING, False, False), grad.new_empty((), dtype=torch.int32).expand(shape[0], 1)
        counts = _EMBEDDING.load(plain, _EMBEDDING.store(plain, column, 1, None, True, "zeros", index), None, index)
        grad = true_divide(grad, _to_copy(counts, dtype=torch.float32 if grad.itemsize < 8 else grad.dtype))
    return _EMBEDDING.store(options, weight, grad, None, True, "zeros", index)


_EMBEDDING = Indexing(
    "embedding",
    addressing.embedded,
    "weight",
    _check_gradient,
    always_ordered=True,
    sums_rows=True,
    load_backward=_embedding_backward,
    counts_indices=lambda options: options[1],
)
_INDEX_SELECT = Indexing("index_select", addressing.selected)
_INDEX_ADD = Indexing("index_add", addressing.selected, check_values=_check_equals)
_GATHER = Indexing("gather", addressing.along_dim)
_SCATTER = Indexing("scatter", addressing.along_dim, check_values=_check_covers)
_SCATTER_ADD = Indexing("scatter_add", addressing.along_dim, check_values=_check_covers)
_INDEX_PUT = Indexing(
    "index_put", addressing.advanced, check_values=_check_broadcasts, strides=_as_cloned, always_ordered=True
)


def add_rows(table: Tensor, index: Tensor, rows: Tensor) -> None:
    """`table[index] += rows` in a fixed order, with one rounding for each of the table's rows. `rows` may be wider."""
    _EMBEDDING.store((_NO_PADDING, False, False), table, rows, None, True, "in place", index, out=table)


def add_into_zeros(name: str, option: int, like: Tensor, values: Tensor, index: Tensor) -> Any:
    """ATen's operator of this name, on zeros with the shape of `like`. `option` is its dim or its padding index."""
    rules = {"index_add": _INDEX_ADD, "scatter_add": _SCATTER_ADD}.get(name, _EMBEDDING)
    options = (option, False, True) if rules is _EMBEDDING else option
    return rules.store(options, like, values, None, True, "zeros", index)


def _aten_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    """The options affect only the backward, which autograd has already recorded."""
    return _EMBEDDING.load((_NO_PADDING, False, False), weight, None, indices)


def _aten_embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding_idx: int, by_frequency: bool) -> Any:
    if not grad.ndim or (by_frequency and not grad.is_floating_point()):
        raise OperandError(f"embedding: a {grad.ndim}-dim tensor of {grad.dtype} cannot be its gradient.")
    return _embedding_backward((padding_idx, by_frequency, True), (rows, grad.shape[-1]), grad, indices)


@group.function(
    module="torch.nn.functional",
    overloads={"embedding.default": _aten_embedding, "embedding_dense_backward.default": _aten_embedding_backward},
    exceptions=[_SPARSE, _MAX_NORM],
)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if sparse or max_norm is not None:
        raise UnsupportedError(f"embedding: {f'sparse=True: {_SPARSE}' if sparse else _MAX_NORM} Use PyTorch's.")
    if padding_idx is None:
        padding_idx = _NO_PADDING
    elif not isinstance(padding_idx, int):
        raise ArgumentError(f"embedding: padding_idx must be an int or None, not {padding_idx!r}.")
    elif isinstance(weight, Tensor) and weight.ndim:
        if not -(rows := weight.shape[0]) <= padding_idx < rows:
            raise DimensionError(f"embedding: padding_idx is {padding_idx}, but 'weight' has {rows} rows.")
        padding_idx += rows if padding_idx < 0 else 0
    return _EMBEDDING.load((padding_idx, bool(scale_grad_by_freq), False), weight, None, input)


@group.function()
def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Any:
    return _INDEX_SELECT.load(dim, input, None, index, out=out)


@group.function(exceptions=[_SPARSE])
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Any:
    if sparse_grad:
        raise UnsupportedError(f"gather: sparse_grad=True: {_SPARSE} Use PyTorch's.")
    return _GATHER.load(dim, input, None, index, out=out)


def _start(input: Tensor, out: Tensor | None) -> str:
    return "in place" if out is input else "copy"


@group.function(exceptions=[_MULTIPLY])
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Any:
    if (src is None) == (value is None):
        raise ArgumentError("scatter takes either src or value.")
    if reduce == "multiply":
        raise UnsupportedError(f"scatter: {_MULTIPLY} Use PyTorch's scatter_reduce.")
    if reduce not in (None, "add"):
        raise OperandError(f"scatter: reduce must be 'add' or None, not {reduce!r}.")
    check_fits("scatter", src := value if src is None else src, input)
    return _SCATTER.store(dim, input, src, None, reduce is not None, _start(input, out), index, out=out)


@group.function(exceptions=[_ATOMIC])
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Any:
    check_is_tensor("scatter_add", "src", src)
    return _SCATTER_ADD.store(dim, input, src, None, True, _start(input, out), index, out=out)


@group.function(exceptions=[_ATOMIC])
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1, out: Tensor | None = None
) -> Any:
    check_is_tensor("index_add", "source", source)
    check_fits("index_add", alpha, input)
    alpha = None if type(alpha) is int and alpha == 1 else alpha
    return _INDEX_ADD.store(dim, input, source, alpha, True, _start(input, out), index, out=out)


def _put(input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, out: Tensor | None) -> Any:
    dims = tuple(dim for dim, index in enumerate(indices) if index is not None)
    if len(indices) > input.ndim:
        raise DimensionError(f"index_put: {len(indices)} indices are too many for {input.ndim} dimension(s).")
    given = [indices[dim] for dim in dims]
    return _INDEX_PUT.store(dims, input, values, None, bool(accumulate), _start(input, out), *given, out=out)


def _as_integers(input: Tensor, indices: Sequence[Any]) -> list[Any]:
    """Replaces each mask with its coordinates, and moves indices from the CPU to the input's device."""
    found: list[Any] = []
    for index in indices:
        if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) and index.ndim:
            if index.shape != (masked := input.shape[len(found) : len(found) + index.ndim]):
                raise DimensionError(f"index_put: a mask of the shape {tuple(index.shape)} indexes {tuple(masked)}.")
            found += index.nonzero().unbind(1)
        else:
            found.append(index)
    return [each.to(input.device) if isinstance(each, Tensor) and each.is_cpu else each for each in found]


def _index_put(
    input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *, out: Tensor | None = None
) -> Any:
    check_is_tensor("index_put", "input", input)
    check_is_tensor("index_put", "values", values)
    if not isinstance(indices, list | tuple):
        raise ArgumentError(f"index_put: 'indices' must be a tuple of tensors, not {type(indices).__name__}.")
    values = values.to(input.device) if values.is_cpu and not values.ndim else values
    return _put(input, _as_integers(input, indices), values, accumulate, out)


def index_put(input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    return _index_put(input, indices, values, accumulate)


def _aten_index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    """Each of PyTorch's forms ends here. Masks are refused, since PyTorch serves some of them without a wait."""
    return _put(input, indices, values, accumulate, input)


register(
    Entry(
        "index_put",
        group.title,
        "torch.index_put",
        index_put,
        {"_index_put_impl_.default": _aten_index_put},
        ["A mask waits for the device, and is not routed. A 0-dim mask is refused."],
        in_place("index_put_", _index_put),
    )
)
