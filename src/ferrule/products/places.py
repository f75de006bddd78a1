"""Which tile of the result a program takes."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)


@triton.jit
def batch_offset(batch: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The strides of the batch's axes come first."""
    offset = tl.zeros((), tl.int64)
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        offset += (batch % sizes[axis]).to(tl.int64) * strides[axis]
        batch //= sizes[axis]
    return offset


@triton.jit
def banded(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Tiles are numbered down the columns of a band of rows, so that those that run together share their inputs."""
    top = tile // (_BAND * across) * _BAND
    height = tl.minimum(down - top, _BAND)
    within = tile % (_BAND * across)
    return top + within % height, within // height


@triton.jit
def find_group(
    offsets: tl.tensor, groups: tl.tensor, M: tl.tensor, row_tile: tl.tensor, BM: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tuple:
    """A row tile's group, first row and end. Rows past the last offset form one more group. Spare tiles are empty."""
    slot = tl.arange(0, SLOTS)
    ends = tl.minimum(tl.maximum(tl.load(offsets + slot, slot < groups, M), 0), M).to(tl.int32)
    starts = tl.minimum(tl.maximum(tl.load(offsets + slot - 1, (slot > 0) & (slot <= groups), 0), 0), M).to(tl.int32)
    tiles = tl.where(slot <= groups, tl.cdiv(tl.maximum(ends - starts, 0), BM), 0)
    within = row_tile - (tl.cumsum(tiles) - tiles)
    mine = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(mine, slot, 0)),
        tl.sum(tl.where(mine, starts + within * BM, 0)),
        tl.sum(tl.where(mine, ends, 0)),
    )
