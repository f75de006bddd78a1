"""The two traversals of a layout, flat and tiled, for any rank and any number of operands.

A walk calls `visit(offsets, mask, *operands)` with a block of offsets for each tensor. Axes are listed innermost first,
and a stride that is always 0 or 1 arrives as a constant.

No size or stride is specialized on, or new sizes would recompile. A run-time flag says instead whether they allow
vector loads and stores. The flag's branch rounds them to whole vectors, which proves the alignment to the compiler.
"""

from typing import Any

import triton
import triton.language as tl

# As a tensor's only stride, means dense in traversal order. Not None, which Triton 3.6 mishandles in nested tuples.
IN_ORDER = tl.constexpr(-1)
# As a flat walk's `aligned`: only the length of the innermost axis is odd, so a tile inside one run moves in vectors.
WITHIN_RUNS = tl.constexpr(-1)


@triton.constexpr_function
def is_fixed(stride: Any, value: int) -> bool:
    return not isinstance(stride, tl.tensor) and stride == value


@triton.jit
def round_down(number: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return number // VECTOR * VECTOR


@triton.jit
def unravel(index: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """The coordinates of a flat index. Each divisor is a size, with the multiplier and shift that divide by it."""
    coordinates = ()  # type: Any
    for axis in tl.static_range(len(divisors)):
        size, multiplier, shift = divisors[axis]
        unsigned = index.to(multiplier.dtype)
        outer = ((tl.umulhi(unsigned, multiplier) + unsigned) >> shift).to(index.dtype)
        coordinates = coordinates + (index - outer * size,)
        index = outer
    return coordinates + (index,)


@triton.jit
def offset_of(coordinates: tl.tuple, strides: tl.tuple, SKIPPED: tl.constexpr) -> tl.tensor:
    """The dot product of the coordinates with the strides after the first SKIPPED."""
    offset = coordinates[0] * 0
    for axis in tl.static_range(len(strides) - SKIPPED):
        offset += coordinates[axis] * strides[SKIPPED + axis]
    return offset


@triton.jit
def flat_offsets(
    index: tl.tensor, lanes: tl.tensor, coordinates: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr
) -> tl.tensor:
    """With a VECTOR above 1, the coordinates are those of each vector's first element."""
    if len(strides) == 0:  # it has one element
        offsets = tl.zeros_like(tl.program_id(0))
    elif is_fixed(strides[0], IN_ORDER):
        offsets = index + lanes
    elif VECTOR == 1 or is_fixed(strides[0], 0):
        offsets = offset_of(coordinates, strides, 0)
    elif is_fixed(strides[0], 1):
        offsets = round_down(offset_of(coordinates, strides, 0), VECTOR) + lanes
    else:
        offsets = offset_of(coordinates, strides, 0) + lanes * strides[0]
    return offsets


@triton.jit
def flat_block(
    visit: tl.constexpr,
    operands: tl.tuple,
    strides: tl.tuple,
    index: tl.tensor,
    lanes: tl.tensor,
    coordinates: tl.tuple,
    mask: tl.tensor,
    VECTOR: tl.constexpr,
) -> None:
    visit([flat_offsets(index, lanes, coordinates, each, VECTOR) for each in strides], mask, *operands)


@triton.jit
def flat_tile(
    tile: tl.tensor,
    visit: tl.constexpr,
    operands: tl.tuple,
    strides: tl.tuple,
    count: tl.tensor,
    divisors: tl.tuple,
    aligned: tl.tensor,
    TILE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    index = tile * TILE + tl.arange(0, TILE // VECTOR)[:, None] * VECTOR
    lanes = tl.arange(0, VECTOR)[None, :]
    if len(divisors) > 0:
        column = unravel(tile * TILE, divisors)[0]
        aligned = tl.where(aligned == WITHIN_RUNS, column <= divisors[0][0] - TILE, aligned != 0)
    if aligned != 0:
        flat_block(visit, operands, strides, index, lanes, unravel(index, divisors), index < count, VECTOR)
    elif tile * TILE + TILE <= count:  # without a mask, dense tensors are still vectorized
        flat_block(visit, operands, strides, index, lanes, unravel(index + lanes, divisors), None, 1)
    else:
        flat_block(visit, operands, strides, index, lanes, unravel(index + lanes, divisors), index + lanes < count, 1)


@triton.jit
def walk_flat(
    visit: tl.constexpr,
    operands: tl.tuple,
    strides: tl.tuple,
    count: tl.tensor,
    divisors: tl.tuple,
    aligned: tl.tensor,
    TILE: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Each program takes a run of consecutive elements."""
    first = tl.program_id(0).to(count.dtype)
    if LOOPS:
        for tile in tl.range(first, tl.cdiv(count, TILE), tl.num_programs(0), num_stages=1):
            flat_tile(tile, visit, operands, strides, count, divisors, aligned, TILE, VECTOR)
    else:
        flat_tile(first, visit, operands, strides, count, divisors, aligned, TILE, VECTOR)


@triton.jit
def tiled_offsets(x: tl.tensor, y: tl.tensor, batch: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    if len(strides) == 0:
        offsets = tl.zeros_like(tl.program_id(0))
    elif is_fixed(strides[0], 1):
        offsets = round_down(offset_of(batch, strides, 2), VECTOR) + y * round_down(strides[1], VECTOR) + x
    elif is_fixed(strides[1], 1):
        offsets = round_down(offset_of(batch, strides, 2), VECTOR) + x * round_down(strides[0], VECTOR) + y
    else:
        offsets = offset_of(batch, strides, 2) + x * strides[0] + y * strides[1]
    return offsets


@triton.jit
def rectangle(
    left: tl.tensor,
    top: tl.tensor,
    batch: tl.tuple,
    visit: tl.constexpr,
    operands: tl.tuple,
    strides: tl.tuple,
    width: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTOR: tl.constexpr,
    APART: tl.constexpr = False,
) -> None:
    x, y = left + tl.arange(0, WIDTH)[None, :], top + tl.arange(0, HEIGHT)[:, None]
    if APART:  # With the other branch's shape, these loads would get its layout and need a conversion.
        x, y = x[None, :, :], y[None, :, :]
    inside = (x < round_down(width, VECTOR)) & (y < round_down(height, VECTOR))
    visit([tiled_offsets(x, y, batch, each, VECTOR) for each in strides], inside, *operands)


@triton.jit
def stacks(
    left: tl.tensor, top: tl.tensor, batch: tl.tuple, visit: tl.constexpr, operands: tl.tuple, strides: tl.tuple,
    width: tl.tensor, height: tl.tensor,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr, VECTOR: tl.constexpr, STACKED: tl.constexpr,
) -> None:  # fmt: skip
    """As `rectangle`. The last tensor runs down the stacks, and LLVM can see that they differ only in its low bits."""
    x = left + tl.arange(0, WIDTH)[None, None, :]
    y, level = top + tl.arange(0, HEIGHT // STACKED)[:, None, None] * STACKED, tl.arange(0, STACKED)[None, :, None]
    inside = (x < round_down(width, VECTOR)) & (y + level < height)
    offsets = [tiled_offsets(x, y + level, batch, each, VECTOR) for each in strides[: len(strides) - 1]]
    last = tiled_offsets(x, y, batch, strides[len(strides) - 1], VECTOR) & -STACKED | level
    visit(offsets + [last], inside, *operands)


@triton.jit
def tiled_tile(
    tile: tl.tensor,
    visit: tl.constexpr,
    operands: tl.tuple,
    strides: tl.tuple,
    width: tl.tensor,
    height: tl.tensor,
    divisors: tl.tuple,
    aligned: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTOR: tl.constexpr,
    STACKED: tl.constexpr,
) -> None:
    across, down = tl.cdiv(width, WIDTH), tl.cdiv(height, HEIGHT)
    left, top = tile % across * WIDTH, tile // across % down * HEIGHT
    batch = unravel(tile // across // down, divisors)
    if STACKED > 1:
        stacks(left, top, batch, visit, operands, strides, width, height, WIDTH, HEIGHT, VECTOR, STACKED)
    elif aligned == 2:
        rectangle(left, top, batch, visit, operands, strides, width, height, WIDTH, HEIGHT, VECTOR)
    elif VECTOR > 2 and aligned == 1:
        rectangle(left, top, batch, visit, operands, strides, width, height, WIDTH, HEIGHT, VECTOR // 2, True)
    else:  # In strips, or this branch's register use would lower the occupancy of the other two.
        STRIP: tl.constexpr = HEIGHT // 4 if HEIGHT >= 32 else HEIGHT
        for start in tl.range(top, top + HEIGHT, STRIP, num_stages=1, disable_licm=True):
            rectangle(left, start, batch, visit, operands, strides, width, height, WIDTH, STRIP, 1)


@triton.jit
def walk_tiled(
    visit: tl.constexpr,
    operands: tl.tuple,
    strides: tl.tuple,
    width: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    divisors: tl.tuple,
    aligned: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
    STACKED: tl.constexpr = 1,
) -> None:
    """Each program takes a 2-D tile of the first two axes, so a tensor contiguous along either gets coalesced reads.

    `aligned` is 2 if the layout allows whole vectors, and 1 if it allows half ones. With whole ones, each thread
    may have STACKED vectors that are neighbours along the second axis.
    """
    first = tl.program_id(0).to(width.dtype)
    if LOOPS:
        tiles = tl.cdiv(width, WIDTH) * tl.cdiv(height, HEIGHT) * depth
        for tile in tl.range(first, tiles, tl.num_programs(0), num_stages=1):
            tiled_tile(tile, visit, operands, strides, width, height, divisors, aligned, WIDTH, HEIGHT, VECTOR, STACKED)
    else:
        tiled_tile(first, visit, operands, strides, width, height, divisors, aligned, WIDTH, HEIGHT, VECTOR, STACKED)
