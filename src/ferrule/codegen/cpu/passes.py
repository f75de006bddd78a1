"""Splits a call into passes over its tensors, and chooses the tile of each pass."""

import math
import sys
from collections.abc import Sequence

from ferrule.codegen.cpu import tile_pass
from ferrule.codegen.cpu.kernel_specs import BLOCK, ROW_LANES, Combining, KernelSpec, ScalarProgram
from ferrule.codegen.cpu.tile_loop import MEMORY
from ferrule.codegen.cpu.tile_pass import (
    REACH,
    Access,
    CpuTile,
    Pass,
    Style,
    leaves_room,
    make_pass,
    roomy,
    within_reach,
)
from ferrule.op.layout import Ints, packed_strides
from ferrule.triton_api.graphs import Graph, Node, UntranslatableError, bits_of
from ferrule.triton_api.host_math import cdiv

# An axis that is shorter is not worth a vector loop.
SHORT = 16
# The longest row that one pass reduces, with vectors along it and across it. Rounding errors grow with both.
LONGEST_ALONG, LONGEST_ACROSS = 65536, 256
# A tile's extent across rows that are adjacent in memory, and along the contiguous axis of a transposed tensor.
OUTER_ROWS, CROSSING = 1024, 128
# A scan keeps the states of a tile in one allocation.
LONGEST_SCAN = REACH // 8
_ALIGNMENT = 64


def _packed(sizes: Ints, unit: int = 1) -> Ints:
    return tuple(unit * stride for stride in packed_strides(sizes, range(len(sizes))))


def _renamed(accesses: Sequence[Access], stem: str) -> list[Access]:
    return [each._replace(name=f"{stem}{part}") for part, each in enumerate(accesses)]


def _apart(accesses: Sequence[Access]) -> list[Access]:
    """The accesses without their aliases, for a pass that writes only scratch memory."""
    return [each._replace(alias="") for each in accesses]


class Passes:
    """A call's passes. Axes come innermost first: along the rows, then across. The last argument word is scratch."""

    def __init__(self, style: Style, scratch_word: int, invariant: bool = False) -> None:
        self._style, self._scratch_word, self._invariant = style, scratch_word, invariant
        self._elements = REACH if style.autoscheduler else style.tile  # an autoscheduler makes its own tiles
        self.passes: list[Pass] = []
        self.scratch_bytes = 0

    @property
    def kernels(self) -> list[KernelSpec]:
        return [each.kernel for each in self.passes]

    def _scratch(self, types: dict[str, str], elements: int, strides: Ints) -> list[Access]:
        found = []
        for name, dtype in types.items():
            itemsize = cdiv(bits_of(dtype), 8)
            found.append(Access(name, MEMORY, self._scratch_word, itemsize, strides, self.scratch_bytes // itemsize))
            self.scratch_bytes += cdiv(elements * itemsize, _ALIGNMENT) * _ALIGNMENT
        return found

    def _add(self, program: ScalarProgram, sizes: Ints, accesses: Sequence[Access], tile: CpuTile) -> None:
        self.passes.append(make_pass(program, sizes, accesses, tile, self._style))

    def elementwise(self, graph: Graph, sizes: Ints, accesses: Sequence[Access]) -> None:
        sizes, accesses = (*sizes, 1), [each._replace(strides=(*each.strides, 0)) for each in accesses]
        leader = next(each for each in accesses if each.name == graph.outputs[0][0])
        axes = sorted(range(len(sizes)), key=lambda axis: (sizes[axis] == 1, abs(leader.strides[axis])))
        x = next((axis for axis in axes if sizes[axis] >= SHORT), axes[0])
        axes.remove(x)
        # A tensor that is contiguous along another axis is read in 2-D tiles, so that whole cache lines are used.
        crossing = [
            axis
            for each in accesses
            for axis in axes
            if each.kind == MEMORY and sizes[axis] > 1 and 0 < abs(each.strides[axis]) < abs(each.strides[x])
        ]
        y, elements = (crossing or axes)[0], self._elements
        width = within_reach(min(elements // (min(sizes[y], CROSSING) if crossing else 1), sizes[x]), accesses, x)
        height = within_reach(min(elements // width, sizes[y]), accesses, y)
        sides = (roomy(sizes[x], width, BLOCK), roomy(sizes[y], height, BLOCK)) if crossing else (width, height)
        self._add(ScalarProgram(graph), sizes, accesses, CpuTile((x, y), sides))

    def _runs_across(self, sizes: Ints, along: int, accesses: Sequence[Access], combining: Combining) -> bool:
        """Whether adjacent elements of the largest input belong to different rows."""
        names = ScalarProgram(None, combining).inputs()
        inputs = [each for each in accesses if each.kind == MEMORY and each.name in names] or accesses
        lead = max(inputs, key=lambda each: math.prod(n for n, step in zip(sizes, each.strides, strict=True) if step))
        step, across = (abs(lead.strides[axis]) or sys.maxsize for axis in (0, along))
        return across < step and sizes[along] >= SHORT

    def _reducing_tile(self, sizes: Ints, along: int, accesses: Sequence[Access], program: ScalarProgram) -> CpuTile:
        """The tile of a reduction. Its width and its vector axis fix the order of combining."""
        elementwise, combining = program
        assert combining
        width = roomy(sizes[0], within_reach(min(sizes[0], LONGEST_ALONG), accesses, 0), ROW_LANES)
        across = not leaves_room(sizes[0], width, ROW_LANES)
        if self._invariant and within_reach(LONGEST_ALONG, accesses, 0) < min(sizes[0], LONGEST_ALONG):
            raise UntranslatableError(f"batch_invariant with rows that span over {REACH} elements")
        if not self._invariant:
            across |= math.prod(sizes) <= tile_pass.SMALL or self._runs_across(sizes, along, accesses, combining)
        width = min(width, LONGEST_ACROSS) if across else width
        # Data that is read once need not fit the cache, so tiles grow as long as the threads have enough of them.
        grows = not elementwise and math.prod(sizes) >= 128 * self._elements
        rows = max(self._elements * (4 if grows else 1) // width, OUTER_ROWS if across and width >= ROW_LANES else 1)
        return CpuTile((0, along), (width, within_reach(rows, accesses, along)), int(across))

    def reduction(self, program: ScalarProgram, sizes: Ints, along: int, accesses: Sequence[Access]) -> None:
        """`along` is the number of axes along the rows."""
        elementwise, combining = program
        assert combining
        if any(each.alias in program.outputs()[0] for each in accesses):
            raise UntranslatableError("a reduction that overwrites an input with its rows' results")
        tile = self._reducing_tile(sizes, along, accesses, program)
        fits = along == 1 and sizes[0] <= tile.sides[0]
        if elementwise and (not fits or any(each.alias for each in accesses)):
            self._reduce_then_map(elementwise, combining, sizes, along, accesses)
        elif fits:
            self._add(program, sizes, accesses, tile)
        else:
            self._reduce_in_pieces(combining, sizes, along, accesses, tile)

    def _reduce_in_pieces(
        self, combining: Combining, sizes: Ints, along: int, accesses: Sequence[Access], tile: CpuTile
    ) -> None:
        """Each piece of a row writes a partial state to scratch. The next pass reduces those as a shorter row."""
        pieces, across = (cdiv(sizes[0], tile.sides[0]), *sizes[1:along]), sizes[along:]
        count, rows = math.prod(pieces), math.prod(across)
        piece_step, row_step = (rows, 1) if tile.vector_axis and not self._invariant else (1, count)
        types = combining.identity.output_types()
        states = self._scratch(types, count * rows, _packed(pieces, piece_step) + _packed(across, row_step))
        self._add(
            ScalarProgram(None, combining._replace(finalize=None)),
            sizes,
            [*accesses, *_renamed(states, "merged")],
            tile,
        )
        kept = [each._replace(strides=(0, *each.strides[along:])) for each in accesses if each.name not in types]
        kept += [each._replace(strides=(piece_step, *each.strides[along:])) for each in states]
        self.reduction(ScalarProgram(None, combining._replace(map=None)), (count, *across), 1, kept)

    def _reduce_then_map(
        self, elementwise: Graph, combining: Combining, sizes: Ints, along: int, accesses: Sequence[Access]
    ) -> None:
        assert combining.finalize
        types = {name: dtype for name, dtype in combining.finalize.output_types().items() if name.startswith("reduced")}
        results = self._scratch(types, math.prod(sizes[along:]), (0,) * along + _packed(sizes[along:]))
        if combining.finalize.outputs:
            self.reduction(ScalarProgram(None, combining), sizes, along, [*_apart(accesses), *results])
        self.elementwise(elementwise, sizes, [*accesses, *results])

    def scan(self, program: ScalarProgram, sizes: Ints, accesses: Sequence[Access]) -> None:
        elementwise, combining = program
        assert elementwise and combining
        if any(each.alias for each in accesses):  # the states go to scratch memory first
            types = combining.identity.output_types()
            nodes = tuple(Node("input", dtype, (), f"reduced{part}") for part, dtype in enumerate(types.values()))
            keeping = Graph(nodes, tuple((name, part) for part, name in enumerate(types)))
            states = self._scratch(types, math.prod(sizes), _packed(sizes))
            self.scan(ScalarProgram(keeping, combining), sizes, [*_apart(accesses), *states])
            self.elementwise(elementwise, sizes, [*accesses, *_renamed(states, "reduced")])
            return
        if within_reach(LONGEST_SCAN, accesses, 0) < sizes[0]:
            raise UntranslatableError(f"a scan of rows that have over {LONGEST_SCAN} elements, or span over {REACH}")
        across = sizes[0] < SHORT or self._runs_across(sizes, 1, accesses, combining)
        rows = max(self._style.tile // sizes[0], min(4 * SHORT, LONGEST_SCAN // sizes[0]) if across else 1)
        self._add(program, sizes, accesses, CpuTile((0, 1), (sizes[0], within_reach(rows, accesses, 1)), int(across)))
