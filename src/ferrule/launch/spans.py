"""The address range of a strided view."""

from collections.abc import Iterable, Sequence

import torch

from ferrule.symbolic.symbols import select

Span = tuple[int, int]  # half-open


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and highest element offset of a non-empty view."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(select(step < 0, step, 0) for step in steps), sum(select(step < 0, 0, step) for step in steps)


def span_of(start: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Span:
    """The byte range of a non-empty view whose first element is at address `start`."""
    low, high = reach(shape, strides)
    return start + low * itemsize, start + (high + 1) * itemsize


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The storage as bytes."""
    storage = tensor.untyped_storage()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any((start < span[1]) & (span[0] < end) for start, end in others)
