"""Cuts a batch into work items: tiles of rows, each over one or several KV splits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.attention import variants
from ferrule.attention.batch import Batch, Ints, Tiles, largest, spread
from ferrule.attention.merge_kernels import MERGE_RECORD
from ferrule.attention.problem import Problem
from ferrule.attention.work_items import RECORD, WorkItem

GRAIN = 64  # keys
# Candidate split sizes, as fractions of the keys per processor. The smallest bounds the splits: see `most_splits`.
SHARES = (0.34, 0.5, 1.0, 1.25, 1.6, 2.0)
# The cost of starting a program, and of the merge, as the number of keys that take as long.
START_KEYS = MERGE_KEYS = 192
_FEW = 256  # work items

Words = NDArray[np.int32]
_AT = WorkItem._make(range(len(WorkItem._fields)))  # each field's column in a record
# A merge record starts as these words of a tile's first split. The fifth becomes the number of splits.
_MERGE_WORDS = np.resize([_AT.first_query, _AT.query_count, _AT.first_row, _AT.slot], MERGE_RECORD.value)
_NO_MERGES = np.zeros((0, MERGE_RECORD.value), np.int32)


class Machine(NamedTuple):
    rows: int  # of a tile
    width: int  # the programs that fill the device
    in_waves: bool  # whether a program fills its processor, so that a partial last wave costs a full one


class Schedule(NamedTuple):
    records: Words  # a `WorkItem` in each row, the longest first
    merges: Words  # a row for each tile that was split, as `merge_splits` reads it
    slots: int  # the work items that write a partial result to the workspace


def slot_bytes(problem: Problem, tile_rows: int) -> int:
    return 4 * problem.kv_heads * tile_rows * (problem.value_dim + 2)


def most_splits(problem: Problem, machine: Machine) -> int:
    """The most work items that load balancing can add to the number of tiles."""
    return int(machine.width / problem.kv_heads / (SHARES[0] if machine.in_waves else 1)) + 1


def shortest_split(tile_rows: int) -> int:
    """Below this many keys, writing and merging a partial result costs more than it gains."""
    return max(2 * GRAIN, 4 * tile_rows)


def _parts(lengths: Ints, longest: int) -> Ints:
    """The number of each tile's KV splits, for lengths of at least 1."""
    return (lengths + (longest - 1)) // longest


def _even_sizes(lengths: Ints, parts: Ints) -> Ints:
    """The size of each tile's equal KV splits, rounded up to the grain."""
    return ((lengths - 1) // parts | GRAIN - 1) + 1


def _slots(parts: Ints) -> int:
    return int(parts.dot(parts > 1))


def _duration(lengths: Ints, longest: int, width: float, tile_rows: int) -> float:
    """The estimated run time, in keys. The longest programs go first, and a wave lasts as long as its longest."""
    parts = _parts(lengths, longest)
    is_split = parts > 1
    times = (_even_sizes(lengths, parts) + 3 * tile_rows * is_split).repeat(parts)
    times.sort()
    firsts = times[::-1][np.arange(0, len(times), width).astype(np.int64)].tolist()
    return float(sum(firsts) + START_KEYS * len(firsts) + MERGE_KEYS * (len(times) > len(parts)))


def _balanced_limit(lengths: Ints, most: int, width: float, in_waves: bool, tile_rows: int, room: float) -> int:
    """The most keys of a KV split. The longest tile has `most`."""
    share, shortest = int(np.add.reduce(lengths)) / width, shortest_split(tile_rows)

    def limit_for(factor: float) -> int:
        longest = -int(-max(shortest, share * factor) // GRAIN) * GRAIN
        # There are at most two slots for each added work item, so an ample workspace needs no count.
        while longest < most and 2 * width / factor > room and _slots(_parts(lengths, longest)) > room:
            longest *= 2
        return min(longest, most)

    if not in_waves or most <= share * SHARES[0]:
        return limit_for(1.0)
    limits = list(dict.fromkeys(map(limit_for, SHARES[::-1])))
    return min(limits, key=lambda each: _duration(lengths, each, width, tile_rows)) if limits[1:] else limits[0]


def _whole_tiles(tiles: Tiles) -> Words:
    """A work item for each tile."""
    records = np.zeros((len(tiles.request), RECORD.value), np.int32)
    mask_start = 0 if tiles.batch.mask is None else tiles.batch.mask_starts[tiles.request]
    work = WorkItem(
        *(tiles.first_query, tiles.queries, tiles.keys, tiles.first_page, tiles.first_row, -1),
        *(tiles.kv_start, tiles.kv_end, tiles.unmasked_start, tiles.unmasked_end),
        *(mask_start, tiles.prefix, tiles.gap, tiles.request, 0),
    )
    for column, values in enumerate(work):
        if type(values) is not int or values:
            records[:, column] = values
    return records


def _split(whole: Words, tiles: Tiles, parts: Ints, sizes: Ints) -> tuple[Schedule, Ints]:
    """Also gives each work item's number of keys."""
    (tile, part), is_split = spread(parts), parts > 1
    records, size, has_slot = whole.take(tile, 0), sizes[tile], is_split[tile]
    start = records[:, _AT.kv_start] + part * size
    end = np.minimum(start + size, tiles.kv_end[tile])
    slots = np.add.accumulate(has_slot, dtype=np.int64)
    records[:, _AT.kv_start], records[:, _AT.kv_end], records[:, _AT.part] = start, end, part
    records[:, _AT.unmasked_end] = np.minimum(tiles.unmasked_end[tile], end)
    records[:, _AT.slot] = slots * has_slot - 1
    merges = records.take(_MERGE_WORDS, 1)[has_slot > part]  # the first split of each tile
    merges[:, 4] = parts[is_split]
    return Schedule(records, merges, int(slots[-1])), end - start


def make_schedule(
    problem: Problem, batch: Batch, machine: Machine, tile_rows: int, split: int | None, room: float
) -> Schedule:
    """Tiles are split every `split` keys, or else so as to balance the load with at most `room` slots."""
    tiles = Tiles(batch, problem.group, machine.rows)
    for mask in reversed(variants.variant_of(problem).masks):  # The first may open a gap, which renumbers the keys.
        mask.bound(tiles)
    lengths = np.maximum(tiles.kv_end - tiles.kv_start, 1)
    most, width = largest(lengths), machine.width / problem.kv_heads
    longest = split or _balanced_limit(lengths, most, width, machine.in_waves, tile_rows, room)
    schedule = Schedule(_whole_tiles(tiles), _NO_MERGES, 0)
    if most > longest:
        parts = _parts(lengths, longest)
        sizes = _even_sizes(lengths, parts) if split is None else np.full_like(lengths, split)
        schedule, lengths = _split(schedule.records, tiles, parts, sizes)
    if len(lengths) > _FEW:  # NumPy sorts 16-bit integers in linear time.
        lengths = ((lengths - 1) >> max(most.bit_length() - 14, 0)).astype(np.int16)
    return Schedule(schedule.records.take((-lengths).argsort(kind="stable"), 0), schedule.merges, schedule.slots)
