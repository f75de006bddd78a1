"""Chooses between the flat (1-D) and the tiled (2-D) walk for a layout, and computes the walk's run-time arguments."""

import dataclasses
import math
from collections import Counter
from typing import NamedTuple

from ferrule.codegen import tiles
from ferrule.codegen.schema import Limits
from ferrule.codegen.tiles import Tile
from ferrule.codegen.walks import WITHIN_RUNS
from ferrule.launch.spans import reach
from ferrule.op.layout import Ints, Layout, packed_strides, reorder
from ferrule.symbolic.expressions import apply
from ferrule.symbolic.symbols import is_symbol, node_of, value_of
from ferrule.triton_api.host_math import cdiv

# A tensor's strides as compiled in: each is 0, 1, or None for a run-time argument. The whole pattern is None for a
# tensor that is dense in traversal order, and () for a tensor with a single element.
Pattern = tuple[int | None, ...] | None
# The run-time arguments that give the size of the iteration space.
EXTENTS = ("count", "width", "height", "depth")
_SHARING, FEWEST_TO_SHARE = 4, 1 << 16


class PointwiseForm(NamedTuple):
    """The kernel's specialization: the facts about a layout that are compiled in. No size is among them."""

    tiled: bool
    rank: int
    patterns: tuple[Pattern, ...]
    vector: int
    index_bits: int
    loops: bool
    stacked: int = 1  # as in `walk_tiled`


class Traversal(NamedTuple):
    form: PointwiseForm
    numbers: dict[str, int]  # the kernel's run-time arguments, by name
    tiles: tuple[Tile, ...]  # the default first
    sizes: Ints
    max_programs: int
    strides: tuple[Ints, ...]  # of each tensor

    def grid(self, sides: Ints) -> tuple[int]:
        return (min(_tile_count(self.sizes, sides), self.max_programs),)


def _tile_count(sizes: Ints, sides: Ints) -> int:
    covered = sizes if len(sides) > 1 else (math.prod(sizes),)
    count: int = math.prod(map(cdiv, covered, sides)) * math.prod(covered[2:])
    return count


def divisor(size: int, bits: int) -> tuple[int, int]:
    """Fast divmod: (m, s) such that n // size == ((n * m >> bits) + n) >> s for every n below 2 ** (bits - 1)."""
    shift = (size - 1).bit_length()
    if is_symbol(size) and bits == 64:  # the formula's intermediates exceed 64 bits
        return value_of(apply("reciprocal", node_of(size))), shift
    return (((1 << shift) - size) << bits) // size + 1, shift


def divisor_numbers(axis: int, size: int, bits: int) -> dict[str, int]:
    multiplier, shift = divisor(size, bits)
    return {f"size{axis}": size, f"multiplier{axis}": multiplier, f"shift{axis}": shift}


def _crossing_axis(layout: Layout) -> int | None:
    """The most common fastest axis among the tensors that a walk along axis 0 would read with a stride."""
    votes = Counter(
        min((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: abs(strides[axis]))
        for strides in layout.strides
        if strides[0]
    )
    del votes[0]
    return votes.most_common(1)[0][0] if votes else None


def _pattern(strides: Ints, sizes: Ints, tiled: bool) -> Pattern:
    if not any(strides):
        return ()
    if not tiled and strides == packed_strides(sizes, range(len(sizes))):
        return None
    return tuple(stride if axis <= tiled and stride in (0, 1) else None for axis, stride in enumerate(strides))


def _is_aligned(layout: Layout, form: PointwiseForm, vector: int) -> bool:
    """Whether every run of consecutive elements consists of whole vectors."""
    multiples = list(layout.sizes[: 1 + form.tiled])
    for strides, pattern in zip(layout.strides, form.patterns, strict=True):
        if pattern and 1 in pattern:
            multiples += [stride for axis, stride in enumerate(strides) if axis != pattern.index(1)]
    return all(number % vector == 0 for number in multiples)


def _numbers(layout: Layout, form: PointwiseForm) -> dict[str, int]:
    sizes = layout.sizes
    if form.tiled:
        numbers = {"width": sizes[0], "height": sizes[1], "depth": math.prod(sizes[2:])}
    else:
        numbers = {"count": math.prod(sizes)}
    for axis in range(2 * form.tiled, form.rank - 1):
        numbers |= divisor_numbers(axis, sizes[axis], form.index_bits)
    for tensor, (strides, pattern) in enumerate(zip(layout.strides, form.patterns, strict=True)):
        numbers |= {
            f"stride{tensor}_{axis}": strides[axis] for axis, known in enumerate(pattern or ()) if known is None
        }
    if form.tiled:
        numbers["aligned"] = sum(_is_aligned(layout, form, vector) for vector in (form.vector, cdiv(form.vector, 2)))
    elif form.rank > 1:
        is_dense = not any(pattern and pattern[0] == 1 for pattern in form.patterns)
        numbers["aligned"] = 1 if _is_aligned(layout, form, form.vector) else WITHIN_RUNS.value * is_dense
    return numbers


def traverse(layout: Layout, widest_itemsize: int, limits: Limits, device_limit: int) -> Traversal:
    count, vector = math.prod(layout.sizes), tiles.vector_length(widest_itemsize, limits)
    rectangles: tuple[Tile, ...] = ()
    if len(layout.sizes) > 1 and not limits.prefer_flat and (crossing := _crossing_axis(layout)):
        layout = reorder(layout, [0, crossing, *(axis for axis in range(1, len(layout.sizes)) if axis != crossing)])
        rectangles = tiles.rectangles(layout.sizes[0], layout.sizes[1], count, limits)
    tiled, choices = bool(rectangles), rectangles or tiles.flat_tiles(vector, limits)

    most_programs = min(limits.max_grid_size or device_limit, device_limit)
    # With max_grid_size, every size takes the grid-stride loop, so that the first to exceed it does not recompile.
    loops = limits.max_grid_size is not None or (
        count > most_programs and any(_tile_count(layout.sizes, tile.sides) > most_programs for tile in choices)
    )
    patterns = tuple(_pattern(strides, layout.sizes, tiled) for strides in layout.strides)
    farthest = max(max(-low, high) for low, high in (reach(layout.sizes, strides) for strides in layout.strides))
    # A loop's counter goes up to one whole grid past the last tile.
    narrow = max(farthest, count * (2 if loops else 1) + tiles.MAX_TILE) < 2**31
    form = PointwiseForm(tiled, len(layout.sizes), patterns, vector, 32 if narrow else 64, loops)
    return Traversal(form, _numbers(layout, form), choices, layout.sizes, most_programs, layout.strides)


def traverse_elementwise(layout: Layout, widest_itemsize: int, limits: Limits, device_limit: int) -> Traversal:
    """As `traverse`, with a larger default tile for 16-bit tensors that are transposed."""
    found = traverse(layout, widest_itemsize, limits, device_limit)
    if not found.form.tiled or widest_itemsize != 2 or len(layout.strides) > 3:  # more would not fit the registers
        return found
    large = tiles.large_square(found.sizes[0], found.sizes[1], math.prod(found.sizes), limits)
    return found._replace(tiles=(*large, *found.tiles))


def traverse_with_index(layout: Layout, widest_itemsize: int, limits: Limits, device_limit: int) -> Traversal:
    """The last tensor is the element's index. Four consecutive ones share a Philox counter, if one thread has them."""
    if layout.strides[-1][0] != 1 and math.prod(layout.sizes) >= FEWEST_TO_SHARE:
        tiled = traverse(layout, widest_itemsize, dataclasses.replace(limits, prefer_flat=False), device_limit)
        is_across = tiled.form.tiled and tiled.strides[-1][1] == 1 and tiled.numbers["aligned"] == 2
        # The second tile has half the warps of the first, which leaves each thread a whole stack.
        if is_across and len(tiled.tiles) > 1 and min(tiled.form.vector, tiled.tiles[1].sides[1]) >= _SHARING:
            return tiled._replace(form=tiled.form._replace(stacked=_SHARING), tiles=tiled.tiles[1:2])
    return traverse(layout, widest_itemsize, limits, device_limit)
