"""Splits a layout of rows into the kernel's specialization, called its form, and its run-time arguments."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ferrule.codegen.rows.axes import Rows
from ferrule.codegen.rows.tiling import Tiling
from ferrule.codegen.tiles import VECTOR_BYTES
from ferrule.codegen.traversal import divisor_numbers
from ferrule.op.layout import Ints, Layout
from ferrule.symbolic.symbols import select

# A tensor's strides, first along the rows and then across. Each is 0, 1 or, as None, a run-time argument.
Pattern = tuple[int | None, ...]


class RowForm(NamedTuple):
    """The facts about a layout that are compiled into the kernel. No size is among them."""

    along_rank: int
    patterns: tuple[Pattern, ...]
    outer: bool
    vector: int
    index_bits: int
    invariant: bool
    # Rows may start unaligned. The elements before a row's first whole vector and after its last are peeled.
    ragged: bool = False
    chunks: int = 1  # the blocks that hold a whole row
    filled: Ints = ()  # in a persistent reduction, the chunks that have no idle lane
    # These tensors' unaligned rows move as `shifting.py` describes. Their starts and lengths are multiples of `grain`.
    shifted: Ints = ()
    grain: int = 1
    lanes: int = 1  # how many of a row's elements a thread of an outer reduction folds at once
    joined: int = 1  # how many rows of a matrix a reduction down its columns takes as one, to have whole vectors
    two_pass: bool = False  # whole rows are reduced by the operator's `row_map`
    late: Ints = ()  # the weights that are loaded after a whole row is reduced, to leave more registers until then

    @property
    def leading_axis(self) -> int:
        """The axis along which loads and stores are vectorized."""
        return self.along_rank if self.outer else 0

    @property
    def slack(self) -> int:
        """The most lanes that come before a shifted row."""
        return self.vector - self.grain if self.shifted else 0

    @property
    def period(self) -> int:
        """Evenly spaced rows repeat their shifts after this many."""
        return self.vector // self.grain if self.shifted else 1

    @property
    def has_long_ends(self) -> bool:
        """Whether a shifted row's partial vectors have enough lanes to be worth a block of their own."""
        return bool(self.shifted) and self.vector >= 8

    @property
    def beside_shifted(self) -> list[int]:
        """The tensors, such as weights, that run along shifted rows and move by elements."""
        return [tensor for tensor, pattern in enumerate(self.patterns) if pattern[0] and tensor not in self.shifted]

    @property
    def multiple(self) -> int:
        """What divides the size of the leading axis."""
        return self.grain if self.shifted else 1 if self.ragged else self.vector

    @property
    def vectorized(self) -> list[int]:
        """The tensors that move in vectors. One that ragged rows share, such as a weight, is not aligned with them."""
        if self.shifted:
            return list(self.shifted)
        running = [tensor for tensor, pattern in enumerate(self.patterns) if pattern[self.leading_axis] == 1]
        moving = [tensor for tensor in running if set(self.patterns[tensor][1:]) != {0}]
        return (self.ragged and moving) or running


def all_strides(rows: Rows) -> list[Ints]:
    return [along + across for along, across in zip(rows.along.strides, rows.across.strides, strict=True)]


def is_outer(rows: Rows, leader: int) -> bool:
    along, across = (abs(layout.strides[leader][0]) for layout in rows)
    return across != 0 and (along == 0 or across < along)


def patterns_of(rows: Rows, known: bool) -> tuple[Pattern, ...]:
    firsts = 0, len(rows.along.sizes)
    return tuple(
        tuple(each if known and each in (0, axis in firsts) else None for axis, each in enumerate(strides))
        for strides in all_strides(rows)
    )


def _is_one_run(sizes: Ints, strides: Ints, vector: int) -> bool:
    """A row may have axes that only a weight tells apart, if it fills a warp and a vector spans two weights at most."""
    is_contiguous = all(strides[at] == math.prod(sizes[:at]) for at in range(1, len(sizes)))
    return len(sizes) == 1 or (is_contiguous and sizes[0] >= vector and math.prod(sizes) >= 32 * vector)


def with_vectors(rows: Rows, form: RowForm, itemsizes: Sequence[int], tile: Tiling, may_peel: bool) -> RowForm:
    """Chooses the vector width. `itemsizes` is for the full-shaped tensors, which come first."""
    axis, tensors = form.leading_axis, zip(all_strides(rows), form.patterns, itemsizes, strict=False)
    running = [(strides, VECTOR_BYTES // itemsize) for strides, pattern, itemsize in tensors if pattern[axis] == 1]
    longest = min(max((length for _, length in running), default=1), tile.rows if form.outer else tile.block)
    others = [stride for strides, _ in running for stride in strides[:axis] + strides[axis + 1 :]]
    bits = functools.reduce(operator.or_, others, longest | (rows.along.sizes + rows.across.sizes)[axis])
    vector = bits & -bits  # the greatest common divisor, since `longest` is a power of two
    has_body = math.prod(rows.along.sizes) > longest * longest if tile.walk == "whole" else tile.rows == 1
    if may_peel and not form.outer and has_body and vector < longest:
        ragged = form._replace(vector=longest, ragged=True)
        peeled = [all_strides(rows)[tensor] for tensor in ragged.vectorized if tensor < len(itemsizes)]
        if peeled and all(each == peeled[0] for each in peeled) and _is_one_run(rows.along.sizes, peeled[0], longest):
            return ragged
    return form._replace(vector=vector)


def with_shifts(rows: Rows, form: RowForm, itemsizes: Sequence[int], leader: int) -> RowForm:
    """Shifts rows that `with_vectors` left in narrow vectors, in the tensors that have the leader's strides.

    A vector may reach into the next row but not past it, so rows must be nearly a vector long, and as far apart.
    A tensor whose itemsize is given as 0 is left out.
    """
    strides, vector = all_strides(rows), VECTOR_BYTES // itemsizes[leader]
    if form.along_rank > 1 or form.outer or form.ragged or form.patterns[leader][0] != 1 or form.vector >= vector:
        return form
    apart = (stride for stride, size in zip(strides[leader][1:], rows.across.sizes, strict=True) if size > 1)
    if any(each < vector - 1 for each in (rows.along.sizes[0], *apart)):
        return form
    alike = tuple(tensor for tensor, size in enumerate(itemsizes) if size and strides[tensor] == strides[leader])
    return form._replace(vector=vector, shifted=alike, grain=form.vector)


def joined_rows(rows: Rows, inputs: int, count: int) -> Rows | None:
    """A matrix whose columns are reduced, with `count` of its rows as one. None unless all inputs are contiguous."""
    along, across = rows
    if len(along.sizes + across.sizes) > 2:
        return None
    strides = all_strides(rows)
    if any(each != (across.sizes[0], 1) for each in strides[:inputs]):
        return None
    longer = tuple((each[0] * count,) for each in strides)
    return Rows(Layout((along.sizes[0] // count,), longer), Layout((across.sizes[0] * count,), across.strides))


def numbers_of(rows: Rows, form: RowForm) -> dict[str, int]:
    numbers = {"rows": math.prod(rows.across.sizes), "length": math.prod(rows.along.sizes)}
    for first, layout in ((0, rows.along), (form.along_rank, rows.across)):
        for axis, size in enumerate(layout.sizes[:-1], first):
            numbers |= divisor_numbers(axis, select(size == 0, 1, size), form.index_bits)
    for tensor, (strides, pattern) in enumerate(zip(all_strides(rows), form.patterns, strict=True)):
        numbers |= {f"stride{tensor}_{axis}": strides[axis] for axis, known in enumerate(pattern) if known is None}
    return numbers
