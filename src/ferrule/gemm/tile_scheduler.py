"""The tile scheduler: maps a program to its output tile."""

import triton
import triton.language as tl

from ferrule.kernel.decorators import jit

_GROUP_M = tl.constexpr(8)
DECREASING_OFFSETS = tl.constexpr("matmul: 'offsets' decrease. Pass each group's end: the cumsum of the counts")


@triton.jit
def batch_offset(batch: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The element offset of a flat batch index. `strides` starts with the batch axes' strides."""
    offset = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        offset += (batch % sizes[axis]).to(tl.int64) * strides[axis]
        batch //= sizes[axis]
    return offset


@triton.jit
def swizzle_tile(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tl.tuple:
    """Grouped tile order, for L2 reuse: column-major within each _GROUP_M row tiles. Returns (tile_m, tile_n)."""
    first_m = tile // (_GROUP_M * tiles_n) * _GROUP_M
    height = tl.minimum(tiles_m - first_m, _GROUP_M)
    within = tile % (_GROUP_M * tiles_n)
    return first_m + within % height, within // height


@jit(do_not_specialize=["groups"], debug=True)  # Without `debug`, Triton drops assertions.
def check_offsets(offsets: tl.tensor, groups: tl.tensor) -> None:
    """A kernel of its own, because an assertion makes ptxas serialize a kernel's wgmmas."""
    for first in range(1, groups, 256):
        group = first + tl.arange(0, 256)
        start, end = tl.load(offsets + group - 1, group < groups, 0), tl.load(offsets + group, group < groups, 0)
        tl.device_assert(start <= end, DECREASING_OFFSETS)


@triton.jit
def find_group(
    offsets: tl.tensor, groups: tl.tensor, M: tl.tensor, tile_m: tl.tensor, BM: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tuple:
    """A row tile's (group, start, end). Rows past the last offset form one more group. Spare tiles are empty."""
    slot = tl.arange(0, SLOTS)
    ends = tl.minimum(tl.maximum(tl.load(offsets + slot, slot < groups, M), 0), M).to(tl.int32)
    starts = tl.minimum(tl.maximum(tl.load(offsets + slot - 1, (slot > 0) & (slot <= groups), 0), 0), M).to(tl.int32)
    tiles = tl.where(slot <= groups, tl.cdiv(tl.maximum(ends - starts, 0), BM), 0)
    within = tile_m - (tl.cumsum(tiles) - tiles)
    mine = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(mine, slot, 0)),
        tl.sum(tl.where(mine, starts + within * BM, 0)),
        tl.sum(tl.where(mine, ends, 0)),
    )
