"""How rows are shared among programs. The sizes here come from sweeps on an H100."""

from typing import Literal, NamedTuple

from ferrule.triton_api.host_math import cdiv, next_power_of_2

# "whole": a row fits in one block. "looped": a program steps through its rows. "split": several programs share a row.
Walk = Literal["whole", "looped", "split"]

TILE = 2048
LONGEST_WHOLE = 8192
# An operator that maps each row after reducing it saves a read by keeping the row in registers. Past this, one program
# fills a multiprocessor and nothing hides its waits, so reading again from the cache is faster.
LONGEST_KEPT = 16384
LOOPED_TILE, REREAD_TILE = 8192, 16384
OUTER_ROWS = 64
# Rows up to this length that lie across memory are each reduced within one thread.
SHORT_OUTER = 8
PROGRAMS_PER_PROCESSOR = {"inner": 8, "outer": 8, "mapped": 2}
# A second launch costs more than this many steps of a loop.
FEWEST_STEPS_TO_SPLIT = 8
MOST_PARTS = 2048
MERGED_TILE = 2048
INVARIANT_BLOCK, INVARIANT_STEPS, INVARIANT_PARTS = 1024, 32, 512
SCAN_TILE, CHAINED_TILE = 4096, 8192
# How many totals of earlier blocks a program of a split scan reads at once.
WINDOW = 1024
# Up to here a launch takes longer than the work, so one binary may as well serve every layout.
SMALL_LENGTH, SMALL_ROWS = 128, 1024


class Problem(NamedTuple):
    rows: int
    length: int
    outer: bool  # neighbours in memory belong to different rows
    itemsize: int  # of the largest input
    words: int  # how many registers an element occupies, roughly
    processors: int

    @property
    def is_small(self) -> bool:
        return self.length <= SMALL_LENGTH and self.rows <= SMALL_ROWS


class Tiling(NamedTuple):
    walk: Walk
    rows: int  # of a tile
    block: int  # its length
    num_warps: int
    parts: int = 1  # programs that share a row
    steps: int = 1  # blocks in each part


def _within(size: int, longest: int) -> int:
    return int(min(next_power_of_2(max(size, 1)), max(longest, 1)))


def _floor_power(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def _tiling(problem: Problem, rows: int, block: int, parts: int = 1, per_thread: int = 16) -> Tiling:
    steps = max(cdiv(problem.length, block), 1)
    share = cdiv(steps, parts)
    walk: Walk = "whole" if steps == 1 else "looped" if share == steps else "split"
    return Tiling(walk, rows, block, min(max(rows * block // (32 * per_thread), 1), 32), cdiv(steps, share), share)


def _parts(problem: Problem, rows: int, block: int, kind: str) -> int:
    tiles, steps = cdiv(problem.rows, rows), cdiv(problem.length, block)
    wanted = _floor_power(problem.processors * PROGRAMS_PER_PROCESSOR[kind]) // tiles
    most = 2 * MERGED_TILE // rows if kind == "mapped" else MOST_PARTS
    return int(max(min(wanted, steps // 2, most), 1)) if steps >= FEWEST_STEPS_TO_SPLIT else 1


def _invariant(problem: Problem) -> Tiling:
    """The order of combining follows from the block and the steps, so they depend on the length alone."""
    block = _within(problem.length, INVARIANT_BLOCK)
    parts = min(cdiv(problem.length, block * INVARIANT_STEPS), INVARIANT_PARTS)
    rows = max(TILE // block, 16) if problem.outer else SMALL_LENGTH // block
    return _tiling(problem, _within(problem.rows, rows), block, max(parts, 1))


def tile_reduction(problem: Problem, mapped: bool, invariant: bool) -> Tiling:
    """`mapped` is for an operator that goes over each row again."""
    if invariant:
        tile = _invariant(problem)
        # Triton would spread a kept row as the tree left its result, which can take thousands of registers.
        return tile._replace(walk="looped") if mapped and tile.walk == "whole" else tile
    if problem.is_small:
        return _tiling(problem, TILE // SMALL_LENGTH, SMALL_LENGTH)
    length, longest = next_power_of_2(max(problem.length, 1)), LONGEST_WHOLE
    if problem.outer:
        if length <= SHORT_OUTER:
            return _tiling(problem, _within(problem.rows, TILE // problem.itemsize), length)._replace(num_warps=4)
        rows = _within(problem.rows, max(OUTER_ROWS, TILE // length))
        if mapped and length * min(rows, 32) <= longest:
            return _tiling(problem, min(rows, longest // length), length, per_thread=32)
        block = _within(length, TILE * (1 + mapped) // rows)
        parts = _parts(problem, rows, block, "mapped" if mapped else "outer")
        return _tiling(problem, rows, block, parts, 16 * (1 + mapped))
    if length <= (max(LONGEST_KEPT // _floor_power(problem.words), longest) if mapped else longest):
        return _tiling(
            problem, _within(problem.rows, TILE // (1 + mapped) // length), length, per_thread=max(length // 512, 16)
        )
    block = REREAD_TILE if mapped and problem.rows * 2 >= problem.processors else LOOPED_TILE
    if problem.rows >= 2 * problem.processors:
        return _tiling(problem, 1, block)
    return _tiling(problem, 1, block, _parts(problem, 1, block, "mapped" if mapped else "inner"))


def tile_scan(problem: Problem, invariant: bool) -> Tiling:
    """In a split scan each program takes one block."""
    shrink = _floor_power(problem.words)
    length = next_power_of_2(problem.length)
    if invariant:
        block = _within(max(length, SMALL_LENGTH), SCAN_TILE // shrink)
        steps = cdiv(problem.length, block)
        return _tiling(problem, 1, block, steps if steps > INVARIANT_STEPS else 1)
    if problem.is_small:
        return _tiling(problem, TILE // SMALL_LENGTH, SMALL_LENGTH)
    if not problem.outer and length <= LONGEST_WHOLE // shrink:
        return _tiling(problem, _within(problem.rows, TILE // length), length, per_thread=32 // shrink or 1)
    tile = SCAN_TILE // shrink
    rows = _within(problem.rows, max(128 // problem.itemsize, tile // length)) if problem.outer else 1
    block = _within(length, tile // rows)
    if cdiv(problem.rows, rows) >= problem.processors or cdiv(problem.length, block) < FEWEST_STEPS_TO_SPLIT:
        return _tiling(problem, rows, block, per_thread=32 // shrink or 1)
    block = max(CHAINED_TILE // shrink // rows, 1)
    return _tiling(problem, rows, block, cdiv(problem.length, block), 64 // shrink or 1)
