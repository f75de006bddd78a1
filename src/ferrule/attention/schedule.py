"""Cuts a batch into work items: tiles of rows, each over one or several KV splits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ferrule.attention import variants
from ferrule.attention.batch import Batch, Ints, Tiles, spread
from ferrule.attention.merge_kernels import MERGE_RECORD
from ferrule.attention.problem import Problem
from ferrule.attention.work_items import RECORD, WorkItem

GRAIN = 64  # keys
# Candidate split sizes, as fractions of the keys per processor. The smallest bounds the splits: see `most_splits`.
SHARES = (0.34, 0.5, 1.0, 1.25, 1.6, 2.0)
# The cost of starting a program, and of the merge, as the number of keys that take as long.
START_KEYS = MERGE_KEYS = 192


class Machine(NamedTuple):
    rows: int  # of a tile
    width: int  # the programs that fill the device
    in_waves: bool  # whether a program fills its processor, so that a partial last wave costs a full one


@dataclass(frozen=True)
class Schedule:
    records: Ints  # a `WorkItem` in each row, the longest first
    merges: Ints  # a row for each tile that was split, as `merge_splits` reads it
    slots: int  # the work items that write a partial result to the workspace


def slot_bytes(problem: Problem, tile_rows: int) -> int:
    return 4 * problem.kv_heads * tile_rows * (problem.value_dim + 2)


def most_splits(problem: Problem, machine: Machine) -> int:
    """The most work items that load balancing can add to the number of tiles."""
    return int(machine.width / problem.kv_heads / (SHARES[0] if machine.in_waves else 1)) + 1


def shortest_split(tile_rows: int) -> int:
    """Below this many keys, writing and merging a partial result costs more than it gains."""
    return max(2 * GRAIN, 4 * tile_rows)


def _ceil(a: Ints, b: Ints | int) -> Ints:
    return -(-a // b)


def _even_sizes(lengths: Ints, longest: int) -> Ints:
    """The size of each tile's equal KV splits: at most `longest`, rounded up to the grain."""
    parts = np.maximum(_ceil(lengths, longest), 1)
    return np.maximum(_ceil(lengths, parts * GRAIN), 1) * GRAIN


def _duration(lengths: Ints, sizes: Ints, width: float, tile_rows: int) -> float:
    """The estimated run time, in keys. The longest programs go first, and a wave lasts as long as its longest."""
    parts = _ceil(lengths, sizes)
    times = np.sort(np.repeat(sizes + START_KEYS + 3 * tile_rows * (parts > 1), parts))[::-1]
    firsts = np.arange(0, len(times), width).astype(np.int64)
    return float(times[firsts].sum() + MERGE_KEYS * (parts > 1).any())


def _slots(lengths: Ints, sizes: Ints) -> int:
    parts = _ceil(lengths, sizes)
    return int(parts[parts > 1].sum())


def _balanced_sizes(lengths: Ints, width: float, in_waves: bool, tile_rows: int, room: float) -> Ints:
    share, shortest = lengths.sum() / width, shortest_split(tile_rows)

    def sizes_for(factor: float) -> Ints:
        longest = max(shortest, -int(-share * factor // GRAIN) * GRAIN)
        while _slots(lengths, sizes := _even_sizes(lengths, longest)) > room:
            longest *= 2
        return sizes

    if not in_waves or lengths.max(initial=0) <= share * SHARES[0]:
        return sizes_for(1.0)
    return min(map(sizes_for, SHARES[::-1]), key=lambda sizes: _duration(lengths, sizes, width, tile_rows))


def make_schedule(
    problem: Problem, batch: Batch, machine: Machine, tile_rows: int, split: int | None, room: float
) -> Schedule:
    """Tiles are split every `split` keys, or else so as to balance the load with at most `room` slots."""
    tiles = Tiles(batch, problem.group, machine.rows)
    for mask in reversed(variants.variant_of(problem).masks):  # The first may open a gap, which renumbers the keys.
        mask.bound(tiles)
    lengths = np.maximum(tiles.kv_end - tiles.kv_start, 0)
    if split is None:
        sizes = _balanced_sizes(lengths, machine.width / problem.kv_heads, machine.in_waves, tile_rows, room)
    else:
        sizes = np.full_like(lengths, split)
    parts = np.maximum(_ceil(lengths, sizes), 1)
    kept = np.where(parts > 1, parts, 0)
    first_slots = np.cumsum(kept) - kept

    tile, part = spread(parts)
    start, request = tiles.kv_start[tile] + part * sizes[tile], tiles.request[tile]
    end = np.minimum(start + sizes[tile], tiles.kv_end[tile])
    work = WorkItem(
        first_query=tiles.first_query[tile],
        query_count=tiles.queries[tile],
        key_count=tiles.keys[tile],
        first_page=batch.first_pages[request],
        first_row=tiles.first_row[tile],
        slot=np.where(parts[tile] > 1, first_slots[tile] + part, -1),
        kv_start=start,
        kv_end=end,
        unmasked_start=tiles.unmasked_start[tile],
        unmasked_end=np.minimum(tiles.unmasked_end[tile], end),
        mask_start=0 * tile if batch.mask is None else batch.mask_starts[request],
        prefix=tiles.prefix[tile],
        gap=tiles.gap[tile],
        request=request,
        part=part,
    )
    records = _padded(work[:-1], RECORD.value)[np.argsort(start - end, kind="stable")]
    merges = _padded((tiles.first_query, tiles.queries, tiles.first_row, first_slots, parts), MERGE_RECORD.value)
    return Schedule(records, merges[parts > 1], int(kept.sum()))


def _padded(fields: tuple[Ints, ...], width: int) -> Ints:
    rows = np.zeros((len(fields[0]), width), np.int64)
    rows[:, : len(fields)] = np.transpose(fields)
    return rows
