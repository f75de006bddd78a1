"""Copies rows in aligned 16-byte vectors, however the source lies against the target.

A target vector is cut from the two source vectors that it straddles. Both lie inside the source's row, so the few
columns near its ends are left to go one by one, with the padding.
"""

import triton
import triton.language as tl

from ferrule.codegen.indexed.lookups import bounded


@triton.jit
def _vectors_at(addresses: tl.tensor, vector: tl.tensor, DTYPE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Pointers, as [rows, vectors, LANES], from each row's aligned address."""
    starts = tl.multiple_of(addresses.to(tl.pointer_type(DTYPE)), 16)
    return starts[:, None, None] + (vector * LANES)[None, :, None] + tl.arange(0, LANES)[None, None, :]


@triton.jit
def _words(vectors: tl.tensor) -> tl.tuple:
    even, odd = vectors.reshape(vectors.shape[0], vectors.shape[1], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _moved(words: tl.tuple, condition: tl.tensor, BY: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    moved = ()  # type: tl.tuple
    for at in tl.static_range(COUNT):
        moved = moved + (tl.where(condition, words[at + BY], words[at]),)
    return moved


@triton.jit
def _cut(low: tl.tensor, high: tl.tensor, skew: tl.tensor, ITEMSIZE: tl.constexpr) -> tl.tensor:
    """The 16 bytes that start `skew` bytes into two adjacent vectors of 32-bit words."""
    words = _moved(_moved(_words(low) + _words(high), skew & 8 != 0, 2, 6), skew & 4 != 0, 1, 5)
    if ITEMSIZE < 4:
        bits, shifted = (skew & 3).to(tl.uint64) * 8, ()  # type: tl.tensor, tl.tuple
        for at in tl.static_range(4):
            shifted = shifted + (((words[at + 1].to(tl.uint64) << 32 | words[at]) >> bits).to(tl.uint32),)
        words = shifted
    return tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3])).reshape(low.shape)


@triton.jit
def copy_padded(
    target: tl.tensor, source: tl.tensor, is_row: tl.tensor, has_source: tl.tensor, value: tl.tensor,
    width: tl.tensor, size: tl.tensor, before: tl.tensor, block: tl.tensor, blocks: tl.tensor,
    MODE: tl.constexpr, ITEMSIZE: tl.constexpr, THREADS: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    """One block of rows of `width` columns, from rows of `size`. The first four arguments have a value for each row.

    `has_source` is None if all rows have one, and otherwise `value` fills the others. THREADS share a row,
    and each moves VECTORS vectors.
    """
    VECTOR: tl.constexpr = 16 // ITEMSIZE
    goal, origin = target.to(tl.int64), source.to(tl.int64) - before.to(tl.int64) * ITEMSIZE
    skew = (origin - goal).to(tl.int32) & 15
    lag, misaligned = skew // ITEMSIZE, (goal.to(tl.int32) & 15) // ITEMSIZE
    first = (tl.maximum(before + lag, 0) + misaligned + (VECTOR - 1) & -VECTOR) - misaligned
    end = tl.minimum(before + size + tl.where(skew == 0, 0, lag - VECTOR), width)
    count = tl.where(is_row, tl.maximum(end - first, 0) // VECTOR, 0)
    goal, origin = goal + first.to(tl.int64) * ITEMSIZE, origin + first.to(tl.int64) * ITEMSIZE - skew
    copied = (count if has_source is None else tl.where(has_source, count, 0))[:, None, None]

    thread = tl.arange(0, THREADS)
    loaded = ()  # type: tl.tuple
    for step in tl.static_range(VECTORS):
        vector = (block * VECTORS + step) * THREADS + thread
        words, mask = _vectors_at(origin, vector, tl.uint32, 4), vector[None, :, None] < copied
        loaded = loaded + ((tl.load(words, mask), tl.load(words + 4, mask & (skew != 0)[:, None, None])),)
    for step in tl.static_range(VECTORS):
        vector = (block * VECTORS + step) * THREADS + thread
        mask = vector[None, :, None] < copied
        tl.store(_vectors_at(goal, vector, tl.uint32, 4), _cut(*loaded[step], skew[:, None], ITEMSIZE), mask)
        if has_source is not None:
            filled = vector[None, :, None] < tl.where(has_source, 0, count)[:, None, None]
            tl.store(_vectors_at(goal, vector, value.dtype, VECTOR), value, filled)

    # The vectors leave the padding, and fewer than three vectors' worth of the source.
    most = width - tl.minimum(before + size, width) + tl.maximum(before, 0) + (3 * VECTOR - 2)
    for part in tl.range(block, tl.cdiv(most, THREADS), blocks, num_stages=1):
        lane = part * THREADS + thread[None, :]
        column = tl.where(lane < first[:, None], lane, lane + count[:, None] * VECTOR)
        position, inside = bounded(column, size, before, MODE)
        live = is_row[:, None] & (column < width)
        present = live & inside if has_source is None else live & inside & has_source[:, None]
        tl.store(target[:, None] + column, tl.load(source[:, None] + position, present, value), live)
