"""The kernels of a sort. `planner` says how they combine.

A tensor's strides are the one along its rows, then those across, innermost first. `sizes` has the sizes across, but
for the outermost. `runs` is scratch memory, with an array for each word of a record.
"""

import triton
import triton.language as tl

from ferrule.codegen.walks import offset_of
from ferrule.kernel.decorators import jit
from ferrule.math import isnan
from ferrule.ops.sorting.bitonic import first_in_order
from ferrule.ops.sorting.sort_records import load_keys, position_of, precedes, records_of


@triton.jit
def _pointers(tensor: tl.tensor, strides: tl.tuple, sizes: tl.tuple, row: tl.tensor, at: tl.tensor) -> tl.tensor:
    coordinates = ()  # type: tl.tuple
    for axis in tl.static_range(len(sizes)):
        coordinates = coordinates + (row % sizes[axis],)
        row = row // sizes[axis]
    return tensor + offset_of(coordinates + (row,), strides, 1) + at.to(tl.int64) * strides[0]


@triton.jit
def _write_results(
    tensors: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    row: tl.tensor,
    rank: tl.tensor,
    records: tl.tuple,
    mask: tl.tensor,
) -> None:
    """Values are read again, since a key has lost the sign of a zero and the bits of a NaN."""
    position = position_of(records)
    tl.store(_pointers(tensors[1], strides[1], sizes, row, rank), position, mask)
    if len(tensors) == 3:
        value = tl.load(_pointers(tensors[0], strides[0], sizes, row, position), mask)
        tl.store(_pointers(tensors[2], strides[2], sizes, row, rank), value, mask)


@triton.jit
def _write_runs(runs: tl.tuple, offsets: tl.tensor, records: tl.tuple, mask: tl.tensor) -> None:
    for word in tl.static_range(len(runs)):
        tl.store(runs[word] + offsets, records[word], mask)


@jit(do_not_specialize=["descending"])
def best_of_groups(
    x: tl.tensor,
    best: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    length: tl.tensor,
    descending: tl.int32,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the first key in order of each GROUP consecutive elements."""
    tiles, groups = tl.cdiv(length, BLOCK), tl.cdiv(length, GROUP)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    group = tl.program_id(0) % tiles * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    at = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    keys = load_keys(_pointers(x, strides, sizes, row, at), at < length, descending)
    tl.store(best + row * groups + group, tl.min(keys, 1), group < groups)


@jit(do_not_specialize=["rows", "length", "slots", "k", "descending"])
def sort_tiles(
    tensors: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    groups: tl.tensor,
    runs: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    k: tl.tensor,
    descending: tl.int32,
    GROUP: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Sorts each BLOCK of a row's `slots` candidates: all its elements, or those of its k `groups`.

    `tensors` has the input, the indices and, if they are wanted, the values. With `runs`, it writes those instead.
    """
    tiles = tl.cdiv(slots, BLOCK)
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tile = tl.program_id(0) % tiles
    slot = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = slot, (row < rows) & (slot < slots)
    if groups is not None:
        at = tl.load(groups + row * k + slot // GROUP, inside).to(tl.int32) * GROUP + slot % GROUP
        inside &= at < length
    keys = load_keys(_pointers(tensors[0], strides[0], sizes, row, at), inside, descending)
    records = first_in_order(records_of(keys, tl.where(inside, at, length + slot), NARROW), KEPT)  # padding goes last
    rank = tl.arange(0, KEPT)[None, :]
    if runs is None:
        _write_results(tensors, strides, sizes, row, rank, records, (row < rows) & (rank < k))
    else:
        _write_runs(runs, (row * tiles + tile) * KEPT + rank, records, row < rows)


@jit(do_not_specialize=["count", "run", "merged_count", "merged_run"])
def merge_runs(
    tensors: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    runs: tl.tuple,
    merged: tl.tuple,
    count: tl.tensor,
    run: tl.tensor,
    merged_count: tl.tensor,
    merged_run: tl.tensor,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merges every WAYS runs among a row's `count` records, and keeps the first `merged_run` of each result.

    A record finds its rank by a binary search of each other run. Without `merged`, it writes the results.
    """
    tiles = tl.cdiv(count, BLOCK)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    at = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    records = [tl.load(each + row * count + at, at < count) for each in runs]
    found = ()  # type: tl.tuple
    for way in tl.static_range(1, WAYS):
        found += (tl.where(at < count, (at & -run) ^ (way * run), count),)
    # A search takes steps of run / 2, ..., 2, 1 and 1, so it never leaves its run.
    rank, remaining = at & (run - 1), run
    while remaining > 0:
        step, advanced = tl.maximum(remaining // 2, 1), ()  # type: tl.tensor, tl.tuple
        for way in tl.static_range(WAYS - 1):
            exists = found[way] + step <= count
            others = [tl.load(each + row * count + (found[way] + step - 1), exists) for each in runs]
            taken = tl.where(exists & precedes(others, records), step, 0)
            advanced += (found[way] + taken,)
            rank += taken
        found, remaining = advanced, remaining // 2
    kept = (at < count) & (rank < merged_run)
    if merged is None:
        _write_results(tensors, strides, sizes, row, rank, records, kept)
    else:
        _write_runs(merged, row * merged_count + at // run // WAYS * merged_run + rank, records, kept)


@jit
def restore_nans(tensors: tl.tuple, strides: tl.tuple, sizes: tl.tuple, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Gives each NaN among the sorted values the bits that it has in the input."""
    tiles = tl.cdiv(length, BLOCK)
    row, at = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    values = _pointers(tensors[2], strides[2], sizes, row, at)
    is_nan = isnan(tl.load(values, at < length, 0.0))
    position = tl.load(_pointers(tensors[1], strides[1], sizes, row, at), is_nan)
    tl.store(values, tl.load(_pointers(tensors[0], strides[0], sizes, row, position), is_nan), is_nan)
