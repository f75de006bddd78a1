"""The device side of a lookup: from a block of indices to offsets and a mask. A mask of None stands for all true."""

import triton
import triton.language as tl


@triton.jit
def both(mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    return other if mask is None else mask & other


@triton.jit
def bounded(index: tl.tensor, size: tl.tensor, number: tl.tensor, BOUNDS: tl.constexpr) -> tl.tuple:
    """The position along the axis, and whether it is in range. `accesses.Bounds` describes the cases."""
    if BOUNDS == "wrap":
        index = tl.where(index < 0, index + size, index)
    elif BOUNDS != "assert" and BOUNDS != "skip":
        index = index - number
        if BOUNDS == "reflect":
            index = size - 1 - tl.abs(size - 1 - tl.abs(index))
        elif BOUNDS == "replicate":
            index = tl.minimum(tl.maximum(index, 0), size - 1)
        elif BOUNDS == "circular":
            index = tl.where(index < 0, index + size, tl.where(index < size, index, index - size))
    return index.to(tl.int64), (index >= 0) & (index < size)


@triton.jit
def assert_in_range(in_range: tl.tensor, mask: tl.tensor) -> None:
    tl.device_assert(in_range if mask is None else in_range | ~mask, "an index is out of range")


@triton.jit
def add_atomically(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, x: tl.tensor) -> None:
    tl.atomic_add(pointer + offsets, x, mask, sem="relaxed")
