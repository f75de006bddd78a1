"""Cuts a batch into programs: tiles of rows, each over one or several stretches of its keys."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ferrule.attention.batch import Batch, Ints, spread
from ferrule.attention.merging import MERGE_RECORD
from ferrule.attention.problem import MAX_INDEX, Problem
from ferrule.attention.steps import RECORD
from ferrule.errors import ArgumentError

_GRAIN = 64  # keys
# Of the keys that each processor would get. The smallest bounds the number of stretches: see `most_splits`.
_SHARES = (0.34, 0.5, 1.0, 1.25, 1.6, 2.0)
# What starting a program costs, and a merge, in the time of so many keys.
_START_KEYS = _MERGE_KEYS = 192


class Machine(NamedTuple):
    rows: int  # of a tile
    width: int  # the programs that fill the device
    in_rounds: bool  # whether a program keeps its processor busy, so that a last, thin round costs as much as any


@dataclass(frozen=True)
class Schedule:
    records: Ints  # a row for each stretch, the longest first, as steps.read_record reads it
    merges: Ints  # a row for each tile that was split, as merging.merge_splits reads it
    slots: int  # the stretches that leave their result in the workspace


def slot_bytes(problem: Problem, tile_rows: int) -> int:
    return 4 * problem.kv_heads * tile_rows * (problem.value_dim + 1)


def most_splits(problem: Problem, machine: Machine) -> int:
    """How many more stretches than tiles a free choice can make."""
    return int(machine.width / problem.kv_heads / (_SHARES[0] if machine.in_rounds else 1)) + 1


def _ceil(a: Ints, b: Ints | int) -> Ints:
    return -(-a // b)


class _Tiles:
    """For each tile: the keys from `low` to `high` that any row sees, and those between that need no mask."""

    def __init__(self, problem: Problem, batch: Batch, rows: int) -> None:
        if (most := batch.query_counts.max(initial=0)) * problem.group > MAX_INDEX:
            raise ArgumentError(
                f"A request has {most} queries. With these heads the limit is {MAX_INDEX // problem.group}."
            )
        self.request, number = spread(_ceil(batch.query_counts * problem.group, rows))
        self.first_row = number * rows
        self.queries, self.keys = batch.query_counts[self.request], batch.key_counts[self.request]
        first = self.first_row // problem.group
        last = np.minimum((self.first_row + rows - 1) // problem.group, self.queries - 1)
        earliest, latest = first + self.keys - self.queries, last + self.keys - self.queries
        zero = np.zeros_like(first)

        self.low = self.clear_low = self.prefix = self.gap = zero
        self.high = self.clear_high = self.keys
        if problem.mask in ("causal", "items"):
            self.high, self.clear_high = np.maximum(latest + 1, 0), earliest + 1
        if problem.mask == "custom":
            self.clear_high = zero
        if problem.window >= 0:
            self.low, self.clear_low = np.maximum(earliest - problem.window, 0), latest - problem.window
        if problem.mask == "items" and len(first):
            tokens = batch.query_starts[self.request]
            starts = np.minimum(
                np.minimum.reduceat(batch.item_starts, tokens + first), batch.item_starts[tokens + last]
            )
            self._skip_other_items(batch.prefixes[self.request], starts)

    def _skip_other_items(self, prefix: Ints, starts: Ints) -> None:
        past_prefix = self.low >= prefix
        self.prefix, self.gap = prefix, np.where(past_prefix, 0, np.maximum(starts - prefix, 0))
        self.low = np.where(past_prefix, np.maximum(self.low, starts), self.low)
        self.high, self.clear_high = self.high - self.gap, np.minimum(self.clear_high, prefix)


def _even_sizes(lengths: Ints, longest: int) -> Ints:
    """The size of each tile's stretches, if none may pass `longest` by more than rounding."""
    parts = np.maximum(_ceil(lengths, longest), 1)
    return np.maximum(_ceil(lengths, parts * _GRAIN), 1) * _GRAIN


def _duration(lengths: Ints, sizes: Ints, width: float, tile_rows: int) -> float:
    """In keys. The longest programs go first, and a round lasts as long as its first."""
    parts = _ceil(lengths, sizes)
    times = np.sort(np.repeat(sizes + _START_KEYS + 3 * tile_rows * (parts > 1), parts))[::-1]
    firsts = np.arange(0, len(times), width).astype(np.int64)
    return float(times[firsts].sum() + _MERGE_KEYS * (parts > 1).any())


def _slots(lengths: Ints, sizes: Ints) -> int:
    parts = _ceil(lengths, sizes)
    return int(parts[parts > 1].sum())


def _balanced_sizes(lengths: Ints, width: float, in_rounds: bool, tile_rows: int, room: float) -> Ints:
    share, shortest = lengths.sum() / width, max(2 * _GRAIN, 4 * tile_rows)

    def sizes_for(factor: float) -> Ints:
        longest = max(shortest, -int(-share * factor // _GRAIN) * _GRAIN)
        while _slots(lengths, sizes := _even_sizes(lengths, longest)) > room:
            longest *= 2
        return sizes

    if not in_rounds or lengths.max(initial=0) <= share * _SHARES[0]:
        return sizes_for(1.0)
    return min(map(sizes_for, _SHARES[::-1]), key=lambda sizes: _duration(lengths, sizes, width, tile_rows))


def make_schedule(
    problem: Problem, batch: Batch, machine: Machine, tile_rows: int, split: int | None, room: float
) -> Schedule:
    """Tiles are split every `split` keys, or else so as to balance the load with at most `room` slots."""
    tiles = _Tiles(problem, batch, machine.rows)
    lengths = np.maximum(tiles.high - tiles.low, 0)
    if split is None:
        sizes = _balanced_sizes(lengths, machine.width / problem.kv_heads, machine.in_rounds, tile_rows, room)
    else:
        sizes = np.full_like(lengths, split)
    parts = np.maximum(_ceil(lengths, sizes), 1)
    kept = np.where(parts > 1, parts, 0)
    first_slots, first_queries = np.cumsum(kept) - kept, batch.query_starts[tiles.request]

    tile, part = spread(parts)
    low = tiles.low[tile] + part * sizes[tile]
    high = np.minimum(low + sizes[tile], tiles.high[tile])
    request = tiles.request[tile]
    fields = [
        *(
            first_queries[tile],
            tiles.queries[tile],
            tiles.keys[tile],
            batch.first_pages[request],
            tiles.first_row[tile],
        ),
        np.where(parts[tile] > 1, first_slots[tile] + part, -1),
        *(low, high, tiles.clear_low[tile], np.minimum(tiles.clear_high[tile], high)),
        *(0 * tile if batch.mask is None else batch.mask_starts[request], tiles.prefix[tile], tiles.gap[tile]),
    ]
    records = _padded(fields, RECORD.value)[np.argsort(low - high, kind="stable")]
    merges = _padded([first_queries, tiles.queries, tiles.first_row, first_slots, parts], MERGE_RECORD.value)
    return Schedule(records, merges[parts > 1], int(kept.sum()))


def _padded(fields: list[Ints], width: int) -> Ints:
    rows = np.zeros((len(fields[0]), width), np.int64)
    rows[:, : len(fields)] = np.transpose(fields)
    return rows
