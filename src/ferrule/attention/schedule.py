"""Cuts a batch into work items: tiles of rows, each over one or several KV splits. The loops are in csrc/planning.c."""

from typing import NamedTuple

import numpy as np

from ferrule.attention import _planning, variants
from ferrule.attention.batch import Batch, largest
from ferrule.attention.mask_tiles import Tiles
from ferrule.attention.problem import MAX_INDEX, Problem
from ferrule.errors import ArgumentError

GRAIN = 64  # keys
# Candidate split sizes, as fractions of the keys per processor. The smallest bounds the splits: see `most_splits`.
SHARES = (0.34, 0.5, 1.0, 1.25, 1.6, 2.0)
# The cost of starting a program, and of the merge, as the number of keys that take as long.
START_KEYS = MERGE_KEYS = 192
_PACKED_SHARES = np.array(SHARES).tobytes()


class Machine(NamedTuple):
    rows: int  # of a tile
    width: int  # the programs that fill the device
    in_waves: bool  # whether a program fills its processor, so that a partial last wave costs a full one


class Schedule(NamedTuple):
    records: bytes  # the words of each `WorkItem`, the longest first
    merge_records: bytes  # those of each tile that was split, as `merge_splits` reads them
    work_items: int
    merges: int
    slots: int  # the work items that write a partial result to the workspace
    most_parts: int  # the most KV splits of a tile
    longest: int  # the keys of the first work item


def slot_bytes(problem: Problem, tile_rows: int) -> int:
    return 4 * problem.kv_heads * tile_rows * (problem.value_dim + 2)


def most_splits(problem: Problem, machine: Machine) -> int:
    """The most work items that load balancing can add to the number of tiles."""
    return int(machine.width / problem.kv_heads / (SHARES[0] if machine.in_waves else 1)) + 1


def shortest_split(tile_rows: int) -> int:
    """Below this many keys, writing and merging a partial result costs more than it gains."""
    return max(2 * GRAIN, 4 * tile_rows)


def make_schedule(
    problem: Problem, batch: Batch, machine: Machine, tile_rows: int, split: int | None, room: float
) -> Schedule:
    """Tiles are split every `split` keys, or else so as to balance the load with at most `room` slots."""
    group = problem.group
    if batch.queries * group > MAX_INDEX and (most := largest(batch.query_counts)) * group > MAX_INDEX:
        raise ArgumentError(f"A request has {most} queries. With these heads the limit is {MAX_INDEX // group}.")
    tiles = _planning.cut_tiles(batch.query_starts, batch.key_counts, batch.first_pages, group, machine.rows)
    if masks := variants.variant_of(problem).masks:
        view = Tiles(batch, tiles)
        for mask in reversed(masks):  # The first may open a gap, which renumbers the keys.
            mask.bound(view)
        if batch.mask is not None:
            view.mask_start = batch.mask_starts[view.request]
    shares, width = _PACKED_SHARES if machine.in_waves else b"", machine.width / problem.kv_heads
    costs = shortest_split(tile_rows), GRAIN, START_KEYS, MERGE_KEYS
    return Schedule._make(_planning.schedule(tiles, split or 0, shares, width, room, tile_rows, *costs))
