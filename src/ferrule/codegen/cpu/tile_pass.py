"""Builds one pass from its axes and tile: the kernel, and the loop over tiles that tile_loop.c runs."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ferrule.codegen.cpu.kernel_specs import BLOCK, KernelSpec, Pattern, Port, Role, ScalarProgram, Schedule
from ferrule.codegen.cpu.tile_loop import COUNTER, MEMORY, NUMBER, Placement, Walk
from ferrule.op.layout import Ints
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv

# Up to this many elements call overhead dominates, so one scalar kernel serves every layout.
SMALL = 256
# The fewest elements that are worth a thread.
GRAIN = 16384
# Offsets within a tile have 32 bits.
REACH = 2**30


class Access(NamedTuple):
    """An operand, a counter, or a piece of scratch memory."""

    name: str
    kind: int
    word: int
    itemsize: int
    strides: Ints  # along every axis, in elements
    offset: int = 0
    alias: str = ""


class Style(NamedTuple):
    """The tunable parameters of a schedule."""

    vectors: int = 4
    tile: int = 16384  # elements
    threaded: bool = True
    autoscheduler: str = ""


class CpuTile(NamedTuple):
    axes: tuple[int, int]
    sides: tuple[int, int]
    vector_axis: int = 0  # an index into `axes`


class Pass(NamedTuple):
    kernel: KernelSpec
    walk: Walk


def within_reach(side: int, accesses: Sequence[Access], axis: int) -> int:
    """Shortens a tile's side until offsets within the tile fit in 32 bits."""
    return max(min(side, REACH // (max(abs(each.strides[axis]) for each in accesses) or 1)), 1)


def leaves_room(size: int, side: int, least: int) -> bool:
    """Whether every tile along an axis, including the last, has at least `least` elements."""
    return bool((size >= least) & (side >= least) & ((size % side == 0) | (size % side >= least)))


def roomy(size: int, side: int, least: int) -> int:
    """The longest side up to `side` that satisfies `leaves_room`, if one is over half as long."""
    shorter = itertools.takewhile(lambda each: each > max(side // 2, least - 1), (side - n for n in itertools.count()))
    return next((each for each in shorter if leaves_room(size, each, least)), side)


def _pattern(access: Access, role: Role, tile: CpuTile, strides: Ints, blocks: bool) -> Pattern:
    """Specializes only on strides that make the kernel faster, since each pattern costs a compile."""
    along, other = strides[tile.vector_axis], strides[1 - tile.vector_axis]
    known = along if along == 1 or (along == 0 and role != "write") else None
    if tile.vector_axis:
        return None, known
    transposed = blocks and role == "read" and access.kind == MEMORY and not access.alias
    return known, 1 if transposed and known is None and other == 1 else None


def _schedule(style: Style, sides: Ints) -> Schedule:
    if not style.autoscheduler:
        return Schedule(style.vectors)
    width, height = (1 << side.bit_length() - 1 for side in sides)
    return Schedule(style.vectors, style.autoscheduler, pinned("the tile", (width, height)))


def make_pass(program: ScalarProgram, sizes: Ints, accesses: Sequence[Access], tile: CpuTile, style: Style) -> Pass:
    """Uses only the accesses that the program names. A reduction's outputs get one value from each tile."""
    by_name = {each.name: each for each in accesses}
    of_rows, of_elements = ([name for name in names if name in by_name] for names in program.outputs())
    written = [*of_rows, *of_elements]
    read = [name for name in by_name if name in program.inputs() and name not in written]

    order = [*tile.axes, *(axis for axis in range(len(sizes)) if axis not in tile.axes)]
    width, height, *others = (sizes[axis] for axis in order)
    sides = min(tile.sides[0], width) or 1, min(tile.sides[1], height)
    counts = cdiv(width, sides[0]) or 1, cdiv(height, sides[1]), *others
    is_small = math.prod(sizes) <= SMALL
    blocks = not program.combining and leaves_room(width, sides[0], BLOCK) and leaves_room(height, sides[1], BLOCK)

    ports, placements = [], []
    for access in map(by_name.__getitem__, [*read, *written]):
        role: Role = "write" if access.name in written else "counter" if access.kind == COUNTER else "read"
        x, y, *outer = (access.strides[axis] for axis in order)
        spans = access.name not in of_rows
        steps = x * sides[0] if spans else x, y * sides[1], *outer
        # Along a side of one element any stride will do, and it must fit in 32 bits.
        strides = spans * (x if sides[0] > 1 else int(x != 0)), y if sides[1] > 1 else int(y != 0)
        pattern: Pattern = (None, None) if is_small else _pattern(access, role, tile, strides, blocks)
        pattern = (0, 0) if access.kind == NUMBER else pinned("a stride", pattern)
        ports.append(Port(access.name, access.itemsize, role, pattern, access.alias))
        if not access.alias:
            whole = spans and pattern[0] != 0, pattern[1] != 0
            placements.append(
                Placement(access.kind, access.word, access.offset, access.itemsize, strides, whole, steps)
            )

    kernel = KernelSpec(program, tuple(ports), tile.vector_axis, Schedule(0) if is_small else _schedule(style, sides))
    grain = cdiv(GRAIN, math.prod(sides)) if style.threaded else math.prod(counts)
    return Pass(kernel, Walk((width, height), sides, counts, grain, tuple(placements)))
