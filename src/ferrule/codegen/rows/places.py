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
        down, right = round_down(offset_of(across, across_strides, 0) + head, ALONG), _runs(along, along_strides, ALONG)
    elif ACROSS > 1:
        down, right = _runs(across, across_strides, ACROSS), round_down(offset_of(along, along_strides, 0), ACROSS)
    else:
        down, right = offset_of(across, across_strides, 0), offset_of(along, along_strides, 0)
    return down[:, None] + right[None, :]


@triton.jit
def run_from(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The indices of the block with this number."""
    return first * COUNT + tl.arange(0, COUNT)


@triton.jit
def inside(row: tl.tensor, at: tl.tensor, rows: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (row < rows)[:, None] & (at < length)[None, :]


@triton.jit
def peel(start: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """Peels a long row at offset `start`: the lengths of its unaligned head, and of its vectorized body."""
    head = -start & (VECTOR - 1)
    return head, round_down(length - head, VECTOR)


@triton.jit
def edges_of(head: tl.tensor, body: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The indices of the head and tail that `peel` leaves out, and their mask."""
    lane = tl.arange(0, 2 * VECTOR)
    at = tl.where(lane < head, lane, lane + body)
    return at, (at < length)[None, :]
