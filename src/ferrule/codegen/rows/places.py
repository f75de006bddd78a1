"""Offsets and masks of a tile. `row` holds the tile's row indices, and `at` its indices along a row."""

import triton
import triton.language as tl

from ferrule.codegen.walks import offset_of, round_down


@triton.jit
def _runs(coordinates: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """Offsets along axes whose first stride is 1, with hints, since the compiler cannot see through `unravel`."""
    if len(strides) == 1:
        return coordinates[0]
    else:
        offsets = round_down(offset_of(coordinates, strides, 0) - coordinates[0], VECTOR) + coordinates[0]
        return tl.max_contiguous(tl.multiple_of(offsets, VECTOR), VECTOR)


@triton.jit
def as_rows(at: tl.tensor) -> tl.tensor:
    """Indices along the rows, as a 2-D block. They already are one where each row has its own."""
    return at[None, :] if len(at.shape) == 1 else at


@triton.jit
def locate(
    across: tl.tuple,
    along: tl.tuple,
    across_strides: tl.tuple,
    along_strides: tl.tuple,
    ACROSS: tl.constexpr,
    ALONG: tl.constexpr,
    head: tl.tensor = 0,
) -> tl.tensor:
    """The tile's offsets. ACROSS or ALONG is the tensor's vector width in that direction, or 1.

    Along a ragged row, the vectors start after `head` elements.
    """
    if ALONG > 1:
        down = round_down(offset_of(across, across_strides, 0)[:, None] + head, ALONG)
        right = _runs(along, along_strides, ALONG)
    elif ACROSS > 1:
        down = _runs(across, across_strides, ACROSS)[:, None]
        right = round_down(offset_of(along, along_strides, 0), ACROSS)
    else:
        down, right = offset_of(across, across_strides, 0)[:, None], offset_of(along, along_strides, 0)
    return down + as_rows(right)


@triton.jit
def run_from(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The indices of the block with this number."""
    return first * COUNT + tl.arange(0, COUNT)


@triton.jit
def inside(row: tl.tensor, at: tl.tensor, rows: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (row < rows)[:, None] & (as_rows(at) < length)


@triton.jit
def vector_starts(at: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    if VECTOR == 1 or at.numel == 1:
        return at
    else:
        return vector_starts(at.reshape(at.numel // 2, 2).split()[0], VECTOR // 2)


@triton.jit
def spliced(first: tl.tensor, last: tl.tensor, count: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Spreads two values over each vector's lanes: `first` over `count` of them, and `last` over the rest."""
    is_first = tl.arange(0, LANES)[None, None, :] < as_rows(count)[:, :, None]
    return tl.where(is_first, first[:, :, None], last[:, :, None]).reshape(first.shape[0], first.shape[1] * LANES)


@triton.jit
def peel(start: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The lengths of a row's unaligned head and of its vectorized body. `start` is one offset, or a column of them."""
    head = -start & (VECTOR - 1)
    return head, round_down(length - head, VECTOR)


@triton.jit
def edges_of(head: tl.tensor, body: tl.tensor, VECTOR: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The indices that `peel` leaves out, and which lanes to use. The first VECTOR lanes are for the head.

    Runs of consecutive indices make Triton spread a row's lanes over adjacent threads, as it does the row's vectors.
    """
    lane = tl.arange(0, WIDTH)[None, :]
    at = tl.where(lane < VECTOR, lane, lane - VECTOR + head + body)
    return tl.max_contiguous(at, [1, VECTOR]), (lane < head) | (lane >= VECTOR)
