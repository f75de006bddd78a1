"""Shifted rows: a block starts at the aligned address at or before its row, so lane `at` holds element `head + at`.

`head` is 0 or less. The vectors at a row's ends are loaded whole, with some of the next row, and stored by elements.
No load passes the end of a tensor, so the last row's last vector is loaded by elements too.

`ends` is the tuple (rows, length, head).
"""

import triton
import triton.language as tl

from ferrule.codegen.rows.places import as_rows
from ferrule.codegen.rows.states import halvings


@triton.jit
def _floor(number: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """As `round_down`, without the instructions for a sign."""
    return (number >> halvings(VECTOR)) * VECTOR


@triton.jit
def head_of(start: tl.tensor, VECTOR: tl.constexpr, GRAIN: tl.constexpr) -> tl.tensor:
    """`start` is a row's offset, or a column of them, and a multiple of GRAIN."""
    return -_floor(start & (VECTOR - 1), GRAIN)


@triton.jit
def lane_offsets(start: tl.tensor, at: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """In 64 bits, a thread's addresses differ by constants that its instructions can hold."""
    return _floor(start, VECTOR).to(tl.int64)[:, None] + at[None, :]


@triton.jit
def in_length(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Whether 0 <= index < length, by one comparison."""
    return as_rows(index).to(tl.uint32 if length.dtype == tl.int32 else tl.uint64) < length


@triton.jit
def elements(row: tl.tensor, at: tl.tensor, ends: tl.tuple) -> tl.tensor:
    """The lanes that hold a row's elements."""
    rows, length, head = ends
    return in_length(head + as_rows(at), length) & (row < rows)[:, None]


@triton.jit
def covering(row: tl.tensor, at: tl.tensor, ends: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """The vectors to load."""
    rows, length, head = ends
    stop = tl.where(row < rows - 1, length + (VECTOR - 1), tl.where(row < rows, length, 0))[:, None]
    return at[None, :] < _floor(stop - head, VECTOR)


@triton.jit
def interior(row: tl.tensor, at: tl.tensor, ends: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """The vectors to store: those that lie wholly inside a row."""
    rows, length, head = ends
    stop = _floor(tl.where(row < rows, length, 0)[:, None] - head, VECTOR)
    return (at[None, :] >= _floor(VECTOR - 1 - head, VECTOR)) & (at[None, :] < stop)


@triton.jit
def completed(
    fetch: tl.constexpr, arguments: tl.tuple, values: tl.tuple, row: tl.tensor, at: tl.tensor, ends: tl.tuple,
    is_last: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Fetches a block again if it may hold the end of the last row, which `covering` left out."""
    if is_last:
        values = fetch(row, at, elements(row, at, ends), None, *arguments)
    return values


@triton.jit
def padded_state(
    begin: tl.constexpr, pad: tl.constexpr, arguments: tl.tuple, values: tl.tuple, at: tl.tensor, ends: tl.tuple,
    has_ends: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Rows past the last need no padding, as they are not stored."""
    _, length, head = ends
    state = begin(values, head + at[None, :], *arguments)
    if has_ends:
        state = pad(state, in_length(head + at[None, :], length))
    return state


@triton.jit
def apply_shifted(
    apply: tl.constexpr, arguments: tl.tuple, state: tl.tuple, values: tl.tuple, row: tl.tensor, at: tl.tensor,
    ends: tl.tuple, has_ends: tl.tensor, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    whole = interior(row, at, ends, VECTOR)
    apply(state, values, row, at, whole, *arguments)
    if has_ends:
        apply(state, values, row, at, elements(row, at, ends) & ~whole, *arguments)


@triton.jit
def apply_to_ends(
    fetch: tl.constexpr, apply: tl.constexpr, arguments: tl.tuple, reduced: tl.tuple, row: tl.tensor, ends: tl.tuple,
    VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Maps each row's two partial vectors with a lane for each thread, so that their stores coalesce."""
    _, length, head = ends
    first = tl.max_contiguous(head * 0 + tl.arange(0, VECTOR)[None, :], [1, VECTOR])
    last = tl.max_contiguous(_floor(length - head, VECTOR) + first, [1, VECTOR])
    in_first, in_last = elements(row, first, ends) & (head < 0), elements(row, last, ends)
    opening, closing = fetch(row, first, in_first, None, *arguments), fetch(row, last, in_last, None, *arguments)
    apply(reduced, opening, row, first, in_first, *arguments)
    apply(reduced, closing, row, last, in_last, *arguments)
