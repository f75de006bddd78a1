"""What a kernel's code needs to know of a layout of rows, and the numbers that it takes at run time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ferrule.generate.layout import Ints
from ferrule.generate.rows.axes import Rows
from ferrule.generate.rows.tiling import Tiling
from ferrule.generate.tiles import VECTOR_BYTES
from ferrule.generate.traversal import divisor_numbers

# A tensor's strides, first along the rows and then across. Each is 0, 1 or, as None, a run-time argument.
Pattern = tuple[int | None, ...]


class Form(NamedTuple):
    """No size is part of it."""

    along_rank: int
    patterns: tuple[Pattern, ...]
    outer: bool
    vector: int
    index_bits: int
    invariant: bool
    # Rows start anywhere within a vector. The elements before a row's first whole one and after its last go apart.
    ragged: bool = False

    @property
    def leading_axis(self) -> int:
        """The axis along which tensors move in vectors."""
        return self.along_rank if self.outer else 0


def all_strides(rows: Rows) -> list[Ints]:
    return [along + across for along, across in zip(rows.along.strides, rows.across.strides, strict=True)]


def is_outer(rows: Rows, leader: int) -> bool:
    along, across = (abs(layout.strides[leader][0]) or math.inf for layout in rows)
    return across < along


def patterns_of(rows: Rows, known: bool) -> tuple[Pattern, ...]:
    firsts = 0, len(rows.along.sizes)
    return tuple(
        tuple(each if known and each in (0, axis in firsts) else None for axis, each in enumerate(strides))
        for strides in all_strides(rows)
    )


def with_vectors(rows: Rows, form: Form, itemsizes: Sequence[int], tile: Tiling, may_trim: bool) -> Form:
    """`itemsizes` is for the tensors that have an element at each place, which come first."""
    axis, tensors = form.leading_axis, zip(all_strides(rows), form.patterns, itemsizes, strict=False)
    running = [(strides, VECTOR_BYTES // itemsize) for strides, pattern, itemsize in tensors if pattern[axis] == 1]
    longest = min(max((length for _, length in running), default=1), tile.rows if form.outer else tile.block)
    others = [stride for strides, _ in running for stride in strides[:axis] + strides[axis + 1 :]]
    vector = math.gcd(longest, (rows.along.sizes + rows.across.sizes)[axis], *others)
    alike = len({strides for strides, _ in running}) == 1 and form.along_rank == 1 and not form.outer
    if vector < longest and alike and may_trim and tile.rows == 1 and tile.walk != "whole":
        return form._replace(vector=longest, ragged=True)
    return form._replace(vector=vector)


def numbers_of(rows: Rows, form: Form) -> dict[str, int]:
    numbers = {"rows": math.prod(rows.across.sizes), "length": math.prod(rows.along.sizes)}
    for first, layout in ((0, rows.along), (form.along_rank, rows.across)):
        for axis, size in enumerate(layout.sizes[:-1], first):
            numbers |= divisor_numbers(axis, size, form.index_bits)
    for tensor, (strides, pattern) in enumerate(zip(all_strides(rows), form.patterns, strict=True)):
        numbers |= {f"stride{tensor}_{axis}": strides[axis] for axis, known in enumerate(pattern) if known is None}
    return numbers
