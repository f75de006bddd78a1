"""Indexed loads and stores on the CPU: the check of the indices, and the default back end, in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ferrule.errors import DimensionError
from ferrule.ops.addressing import Addressing


def check_range(name: str, index: Tensor, dim: int, size: int, wraps: bool) -> None:
    for extreme in map(int, torch.aminmax(index)):
        if not -size * wraps <= extreme < size:
            raise DimensionError(f"{name}: the index {extreme} is out of range for dimension {dim} of size {size}.")


def _is_elementwise(addressing: Addressing) -> bool:
    """Whether one index tensor has the values' shape."""
    return len(addressing.dims) == 1 and any(addressing.axes[axis] is not None for axis in addressing.span)


def _padding_indices(addressing: Addressing, tensor: Tensor) -> Sequence[Tensor]:
    lines = []
    for dim, before in zip(addressing.dims, addressing.numbers, strict=True):
        size = tensor.shape[dim]
        amounts = before, addressing.shape[dim] - size - before
        lines.append(pad(torch.arange(size, device="cpu")[None], amounts, addressing.bounds)[0])
    return torch.meshgrid(*lines, indexing="ij")


def _as_rows(addressing: Addressing, tensor: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The tensor with its indexed axes side by side, the same with those as one axis, and the indices into that."""
    tensor, (dims, start) = torch.atleast_1d(tensor), (addressing.dims, addressing.span.start)
    rows: Any = 0
    for dim, index in zip(dims, indices or _padding_indices(addressing, tensor), strict=True):
        rows = rows * tensor.shape[dim] + index.long() % tensor.shape[dim]
    moved = tensor.movedim(dims, tuple(range(start, start + len(dims))))
    return moved, moved.flatten(start, start + len(dims) - 1), rows.flatten()


def load(addressing: Addressing, tensor: Tensor, other: Any, indices: Sequence[Tensor]) -> Tensor:
    if addressing.bounds == "constant" or not addressing.dims:
        amounts = [0] * 2 * tensor.ndim
        for dim, before in zip(addressing.dims, addressing.numbers, strict=True):
            amounts[2 * dim : 2 * dim + 2] = addressing.shape[dim] - tensor.shape[dim] - before, before
        return torch.constant_pad_nd(tensor, amounts[::-1], 0 if other is None else other)
    if _is_elementwise(addressing):
        return tensor.gather(addressing.dims[0], indices[0].long())
    _, flat, rows = _as_rows(addressing, tensor, indices)
    found = flat.index_select(addressing.span.start, rows)
    if addressing.bounds == "skip":
        found[rows == addressing.numbers[0]] = 0
    return found.reshape(addressing.shape)


def store(addressing: Addressing, out: Tensor, values: Tensor, indices: Sequence[Tensor], adds: bool) -> None:
    """PyTorch's scatters visit repeated indices in order, on any number of threads."""
    scatter, (start, stop) = (
        Tensor.scatter_add_ if adds else Tensor.scatter_,
        (addressing.span.start, addressing.span.stop),
    )
    if not addressing.dims:
        out.add_(values) if adds else out.copy_(values)
    elif _is_elementwise(addressing):
        scatter(out, addressing.dims[0], indices[0].long(), values)
    else:
        moved, flat, rows = _as_rows(addressing, out, indices)
        values = values.reshape(*values.shape[:start], len(rows), *values.shape[stop:])
        if addressing.bounds == "skip":
            kept = rows != addressing.numbers[0]
            rows, values = rows[kept], values[kept]
        total = flat
        if values.dtype != out.dtype:  # An embedding's terms may be wider. Only the rows that they reach are widened.
            reached, rows = rows.unique(return_inverse=True)
            total = flat.index_select(start, reached).to(values.dtype)
        scatter(total, start, rows.view(-1, *[1] * (values.ndim - start - 1)).expand_as(values), values)
        if total is not flat:
            flat.index_copy_(start, reached, total.to(out.dtype))
        if flat.data_ptr() != moved.data_ptr():
            moved.copy_(flat.view(moved.shape))
