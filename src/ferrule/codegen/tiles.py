"""Tile sizes for elementwise kernels: a default by rule, and a few more for the tuner to try."""

import dataclasses
import functools
import math
from typing import NamedTuple

from ferrule.codegen.schema import Limits
from ferrule.triton_api.host_math import cdiv

VECTOR_BYTES = 16
# No tile is larger, so that a flat index stays within its type while it runs past the last element.
MAX_TILE = 1 << 14

_SQUARE = 64
# Below this many square tiles masked lanes cost nothing, so one binary serves every size.
_FEW_TILES = 1024


class Tile(NamedTuple):
    sides: tuple[int, ...]  # innermost first: one for a flat walk, two for a tiled one
    num_warps: int


def _power_of_2_within(limit: int | None, wanted: int) -> int:
    return wanted if limit is None else min(wanted, 1 << (limit.bit_length() - 1))


def vector_length(widest_itemsize: int, limits: Limits) -> int:
    return _power_of_2_within(limits.max_tile_size, VECTOR_BYTES // widest_itemsize)


def shrunk(limits: Limits, factor: int) -> Limits:
    """Tighter limits, for a GPU that the usual tile does not fit."""
    if factor == 1:
        return limits
    return dataclasses.replace(limits, max_tile_size=_power_of_2_within(limits.max_tile_size, _SQUARE**2 // factor))


def _bounded(tile: Tile, limits: Limits) -> Tile:
    sides, warps = list(tile.sides), tile.num_warps
    while limits.max_tile_size and math.prod(sides) > limits.max_tile_size:
        sides[sides.index(max(sides))] //= 2
        warps = max(warps // 2, 1)
    return Tile(tuple(sides), _power_of_2_within(limits.max_num_warps, warps))


@functools.lru_cache(maxsize=256)
def flat_tiles(vector: int, limits: Limits) -> tuple[Tile, ...]:
    """1-D tiles, default first. For simple functions on an H100 the others are within a few percent of it."""
    choices = [(1, 4), (2, 4), (4, 4), (1, 8), (2, 8), (4, 8)]  # vectors for each thread, and warps
    tiles = (Tile((vectors * vector * 32 * warps,), warps) for vectors, warps in choices)
    return tuple(dict.fromkeys(_bounded(tile, limits) for tile in tiles))


def _side(size: int, longest: int) -> int:
    """The longest side that keeps two lanes in three busy."""
    side = longest
    while 3 * size < 2 * side * cdiv(size, side):
        side //= 2
    return side


def large_square(width: int, height: int, count: int, limits: Limits) -> tuple[Tile, ...]:
    """The tile that reads 16-bit elements in runs of two cache lines, if the layout is large enough to gain."""
    side = 2 * _SQUARE
    suits = count >= 2 * _FEW_TILES * side**2 and _side(width, side) == _side(height, side) == side
    return (Tile((side, side), 16),) if suits and not (limits.max_tile_size or limits.max_num_warps) else ()


def rectangles(width: int, height: int, count: int, limits: Limits) -> tuple[Tile, ...]:
    """2-D tiles, default first. Empty if both axes are so short that a flat walk already hits the cache."""
    sides = [_SQUARE, _SQUARE]
    squares = cdiv(width, _SQUARE) * cdiv(height, _SQUARE) * (count // width // height)
    if squares > (_FEW_TILES if width * height >= 256 else 4):
        sides = [_side(width, _SQUARE), _side(height, _SQUARE)]
        narrow = min(sides)
        sides = [
            _side(size, _SQUARE**2 // narrow) if side > narrow else side
            for size, side in zip((width, height), sides, strict=True)
        ]
    x, y = sides
    if x * y < 1024:
        return ()
    warps = 8 if x * y >= 4096 else 4
    tiles = [Tile((x, y), warps), Tile((x, y), warps // 2), Tile((2 * x, y), warps), Tile((x, 2 * y), warps)]
    tiles += [Tile((max(x // 2, 1), y), 4), Tile((x, max(y // 2, 1)), 4)]
    return tuple(dict.fromkeys(_bounded(tile, limits) for tile in tiles))
