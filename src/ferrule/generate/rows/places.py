"""Where a tile's elements lie. `row` and `at` are vectors: which rows the tile has, and which places along them."""

import triton
import triton.language as tl

from ferrule.generate.walks import offset_of, whole


@triton.jit
def _runs(coordinates: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """Offsets along a group whose first stride is 1. The compiler cannot see through the division of `unravel`."""
    if len(strides) == 1:
        return coordinates[0]
    else:
        offsets = whole(offset_of(coordinates, strides, 0) - coordinates[0], VECTOR) + coordinates[0]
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
    """ACROSS or ALONG is above 1 if the tensor consists of whole vectors of that length in that direction.

    Along a ragged row, they start after its `head`.
    """
    if ALONG > 1:
        down, right = whole(offset_of(across, across_strides, 0) + head, ALONG), _runs(along, along_strides, ALONG)
    elif ACROSS > 1:
        down, right = _runs(across, across_strides, ACROSS), whole(offset_of(along, along_strides, 0), ACROSS)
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
def trim(start: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """For a long row at this offset: how many elements precede its whole vectors, and how many are in those."""
    head = -start & (VECTOR - 1)
    return head, whole(length - head, VECTOR)


@triton.jit
def edges_of(head: tl.tensor, body: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The places that `trim` leaves out, and their mask."""
    lane = tl.arange(0, 2 * VECTOR)
    at = tl.where(lane < head, lane, lane + body)
    return at, (at < length)[None, :]
