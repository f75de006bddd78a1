"""`ferrule.StridedBuffer`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.errors import ArgumentError, OperandError
from ferrule.launch.spans import span_of


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentError(f"StridedBuffer: {name} must be whole numbers, not {values!r}.") from None


class StridedBuffer:
    """A tensor's storage, seen with any shape, strides, dtype and offset. Strides may be negative.

    Omitted values are the base's. Strides and offset count elements of `dtype`, from the base's first element.
    """

    __slots__ = ("_strides", "base", "dtype", "offset", "shape")

    def __init__(
        self,
        base: torch.Tensor,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        offset: int = 0,
    ) -> None:
        if not isinstance(base, torch.Tensor) or base.layout != torch.strided:
            raise ArgumentError(f"StridedBuffer: the base must be a strided tensor, not {type(base).__name__}.")
        if not isinstance(dtype, torch.dtype | None):
            raise ArgumentError(f"StridedBuffer: dtype must be a torch.dtype, not {dtype!r}.")
        self.base = base
        self.dtype = dtype or base.dtype
        self.shape = torch.Size(base.shape if shape is None else _integers("shape", shape))
        self._strides = base.stride() if strides is None else _integers("strides", strides)
        [self.offset] = _integers("offset", [offset])
        check_bounds(self)

    def _first_byte(self) -> int:
        return int(self.base.storage_offset()) * self.base.element_size() + self.offset * self.dtype.itemsize

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + self._first_byte()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.base.untyped_storage()

    def unwrap(self) -> torch.Tensor:
        return self.base

    def __repr__(self) -> str:
        layout = f"shape={tuple(self.shape)}, strides={self._strides}, dtype={self.dtype}, offset={self.offset}"
        return f"StridedBuffer({layout})"


def tensor_behind(value: Any) -> torch.Tensor | None:
    return value.base if isinstance(value, StridedBuffer) else value if isinstance(value, torch.Tensor) else None


def check_bounds(buffer: StridedBuffer) -> None:
    """Operators repeat this on each call, because a storage can shrink."""
    if len(buffer.shape) != len(buffer._strides) or min(buffer.shape, default=0) < 0:
        raise OperandError(f"{buffer!r} needs one stride for each size, and no negative size.")
    if not buffer.numel():
        return
    size, start = buffer.dtype.itemsize, buffer._first_byte()
    first, end = span_of(start, buffer.shape, buffer._strides, size)
    available = buffer.untyped_storage().nbytes()
    if first < 0 or end > available:
        raise OperandError(f"{buffer!r} reaches bytes {first} to {end} of a storage that has {available}.")
    if buffer.data_ptr() % size:
        raise OperandError(f"{buffer!r} starts at byte {start} of its storage, which is no multiple of {size}.")
