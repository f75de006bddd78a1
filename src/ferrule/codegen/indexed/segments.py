"""Kernels that combine the rows with one key in a fixed order. The keys are sorted, and each is an output row's offset.

A run of equal keys is a segment. The sorted rows are cut into chunks, so that a long segment is shared by many threads.
`sum_carries` sums the rows that continue a segment from the chunk before. In `sum_segments`, a segment's first row
gathers the rest of its chunk and then those carries. So each row is read once, and each result is rounded once.
"""

import triton
import triton.language as tl

from ferrule.codegen.walks import round_down
from ferrule.kernel.decorators import jit
from ferrule.math import cast

THREADS = tl.constexpr(128)
NO_KEY = tl.constexpr(-1)  # of a row that is left out
_IDLE = tl.constexpr(-2)  # matches no row
_IN_FLIGHT = tl.constexpr(8)
_SIZES = ["shift", "count", "chunk", "columns", "row_stride", "column_stride", "out_stride"]


@triton.jit
def _vectors(columns: tl.tensor, shift: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """Each thread's row [THREADS, 1], its columns [THREADS, VECTOR], and whether they exist.

    `1 << shift` threads share a row. Since a thread keeps to one row, no key or mask has to pass between threads.
    """
    program, thread = tl.program_id(0), tl.arange(0, THREADS)[:, None]
    across = ((tl.cdiv(columns, VECTOR) - 1) >> shift).to(tl.int32) + 1
    row = (program // across).to(tl.int64) * (tl.full((), THREADS, tl.int32) >> shift) + (thread >> shift)
    first = (((program % across).to(tl.int64) << shift) + (thread & ((tl.full((), 1, tl.int32) << shift) - 1))) * VECTOR
    return row, first + tl.arange(0, VECTOR)[None, :], first < columns


@triton.jit
def _across(column: tl.tensor, stride: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return column if VECTOR > 1 else column * stride


@triton.jit
def _add_segment(
    total: tl.tensor, key: tl.tensor, at: tl.tensor, stop: tl.tensor, keys: tl.tensor, spacing: tl.tensor,
    order: tl.tensor, source: tl.tensor, row_stride: tl.tensor, exists: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds the rows from `at` on that have the key, one by one. Row i's key is at `i * spacing`."""
    more = tl.load(keys + at * spacing, at < stop, NO_KEY) == key
    while tl.max(more.to(tl.int32)) != 0:
        # In phases, so that the loads overlap.
        matches, rows, values = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
        for step in tl.static_range(_IN_FLIGHT):
            inside = more & (at + step < stop)
            matches = matches + (tl.load(keys + (at + step) * spacing, inside, NO_KEY) == key,)
            rows = rows + (at + step if order is None else tl.load(order + at + step, inside, 0),)
        for step in tl.static_range(_IN_FLIGHT):
            values = values + (tl.load(source + rows[step] * row_stride, matches[step] & exists),)
        at += _IN_FLIGHT
        more = tl.load(keys + at * spacing, more & (at < stop), NO_KEY) == key
        for step in tl.static_range(_IN_FLIGHT):
            total = tl.where(matches[step], total + cast(values[step], total.dtype), total)
    return total


@jit(do_not_specialize=_SIZES[:-1])
def sum_carries(
    carries: tl.tensor, source: tl.tensor, keys: tl.tensor, order: tl.tensor,
    count: tl.int64, chunk: tl.int64, columns: tl.int64, row_stride: tl.int64, column_stride: tl.int64,
    shift: tl.int32, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """`carries` has a row for each chunk. Only those that continue a segment are written."""
    row, column, exists = _vectors(columns, shift, VECTOR)
    start = row * chunk
    key = tl.load(keys + start, start < count, NO_KEY)
    continues = (key != NO_KEY) & (key == tl.load(keys + start - 1, (start > 0) & (start < count), NO_KEY))
    total = _add_segment(
        tl.zeros((THREADS, VECTOR), carries.dtype.element_ty), tl.where(continues, key, _IDLE), start,
        tl.minimum(start + chunk, count), keys, 1, order, source + _across(column, column_stride, VECTOR),
        round_down(row_stride, VECTOR), exists,
    )  # fmt: skip
    tl.store(carries + row * round_down(columns, VECTOR) + column, total, continues & exists)


@jit(do_not_specialize=_SIZES)
def sum_segments(
    out: tl.tensor, carries: tl.tensor, source: tl.tensor, keys: tl.tensor, order: tl.tensor,
    count: tl.int64, chunk: tl.int64, columns: tl.int64, row_stride: tl.int64, column_stride: tl.int64,
    out_stride: tl.int64, shift: tl.int32, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """`chunk` is a power of two."""
    row, column, exists = _vectors(columns, shift, VECTOR)
    key = tl.load(keys + row, row < count, NO_KEY)
    is_first = (key != NO_KEY) & (key != tl.load(keys + row - 1, (row > 0) & (row < count), NO_KEY))
    target = out + round_down(key, VECTOR) + _across(column, out_stride, VECTOR)
    source, row_stride = source + _across(column, column_stride, VECTOR), round_down(row_stride, VECTOR)
    first = tl.load(source + tl.load(order + row, row < count, 0) * row_stride, is_first & exists)
    total = cast(tl.load(target, is_first & exists), carries.dtype.element_ty) + cast(first, carries.dtype.element_ty)

    key, stop = tl.where(is_first, key, _IDLE), tl.minimum((row | (chunk - 1)) + 1, count)
    total = _add_segment(total, key, row + 1, stop, keys, 1, order, source, row_stride, exists)
    total = _add_segment(
        total, key, row // chunk + 1, tl.cdiv(count, chunk), keys, chunk, None, carries + column,
        round_down(columns, VECTOR), exists,
    )  # fmt: skip
    tl.store(target, cast(total, out.dtype.element_ty), is_first & exists)


@jit(do_not_specialize=[each for each in _SIZES if each != "chunk"])
def store_last_rows(
    out: tl.tensor, source: tl.tensor, keys: tl.tensor, order: tl.tensor,
    count: tl.int64, columns: tl.int64, row_stride: tl.int64, column_stride: tl.int64, out_stride: tl.int64,
    shift: tl.int32, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Stores each segment's last row, as a serial loop would leave it."""
    row, column, exists = _vectors(columns, shift, VECTOR)
    key = tl.load(keys + row, row < count, NO_KEY)
    wanted = (key != NO_KEY) & (key != tl.load(keys + row + 1, row + 1 < count, NO_KEY)) & exists
    offsets = tl.load(order + row, row < count, 0) * round_down(row_stride, VECTOR)
    values = tl.load(source + offsets + _across(column, column_stride, VECTOR), wanted)
    target = out + round_down(key, VECTOR) + _across(column, out_stride, VECTOR)
    tl.store(target, cast(values, out.dtype.element_ty), wanted)
