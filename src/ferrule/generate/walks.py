"""The two ways through a layout, for any rank and any number of operands.

A walk calls `visit(offsets, mask, *operands)` with a block of offsets for each tensor. Axes are listed innermost
first, and a stride that is always 0 or 1 arrives as a constant.

No size or stride is specialized on, or new sizes would recompile. Whether they allow wide loads and stores is a
run-time flag instead, and the branch that it selects shows the compiler so by rounding them to whole vectors.
"""

from typing import Any

import triton
import triton.language as tl

# As a tensor's only stride: it lies in memory in the order of the walk. Triton 3.6 mishandles None in nested tuples.
IN_ORDER = tl.constexpr(-1)


@triton.constexpr_function
def is_fixed(stride: Any, value: int) -> bool:
    return not isinstance(stride, tl.tensor) and stride == value


@triton.jit
def whole(number: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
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
    """The coordinates are those of the axes after the skipped ones."""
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
        offsets = whole(offset_of(coordinates, strides, 0), VECTOR) + lanes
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
    if aligned != 0:
        flat_block(visit, operands, strides, index, lanes, unravel(index, divisors), index < count, VECTOR)
    elif tile * TILE + TILE <= count:  # without a mask, tensors in the order of the walk still move in vectors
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
        offsets = whole(offset_of(batch, strides, 2), VECTOR) + y * whole(strides[1], VECTOR) + x
    elif is_fixed(strides[1], 1):
        offsets = whole(offset_of(batch, strides, 2), VECTOR) + x * whole(strides[0], VECTOR) + y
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
    if APART:  # In the shape of another branch, its loads would be given that one's layout and then be shuffled.
        x, y = x[None, :, :], y[None, :, :]
    inside = (x < whole(width, VECTOR)) & (y < whole(height, VECTOR))
    visit([tiled_offsets(x, y, batch, each, VECTOR) for each in strides], inside, *operands)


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
) -> None:
    across, down = tl.cdiv(width, WIDTH), tl.cdiv(height, HEIGHT)
    left, top = tile % across * WIDTH, tile // across % down * HEIGHT
    batch = unravel(tile // across // down, divisors)
    if aligned == 2:
        rectangle(left, top, batch, visit, operands, strides, width, height, WIDTH, HEIGHT, VECTOR)
    elif VECTOR > 2 and aligned == 1:
        rectangle(left, top, batch, visit, operands, strides, width, height, WIDTH, HEIGHT, VECTOR // 2, True)
    else:  # In strips, or this branch's registers would leave room for fewer programs in the other two.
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
) -> None:
    """Each program takes a rectangle of the first two axes, so a tensor that runs along either is read in order.

    `aligned` is 2 if the layout allows whole vectors, and 1 if it allows half ones.
    """
    first = tl.program_id(0).to(width.dtype)
    if LOOPS:
        tiles = tl.cdiv(width, WIDTH) * tl.cdiv(height, HEIGHT) * depth
        for tile in tl.range(first, tiles, tl.num_programs(0), num_stages=1):
            tiled_tile(tile, visit, operands, strides, width, height, divisors, aligned, WIDTH, HEIGHT, VECTOR)
    else:
        tiled_tile(first, visit, operands, strides, width, height, divisors, aligned, WIDTH, HEIGHT, VECTOR)
