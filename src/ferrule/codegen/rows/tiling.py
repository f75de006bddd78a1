"""How rows are shared among programs. The sizes here come from sweeps on an H100 and an H200."""

from typing import Literal, NamedTuple

import torch

from ferrule.symbolic.symbols import minimum, select
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# "whole": a row fits in one block. "looped": a program steps through its rows. "split": several programs share a row.
# "cooperative": each program reduces one part, and then maps a slightly earlier one, which is still in L2.
RowWalk = Literal["whole", "looped", "split", "cooperative"]

TILE = 2048
LONGEST_WHOLE = 8192
CUT_BLOCK = 256
# An operator that maps each row after reducing it saves a read by keeping the row in registers. Past this length, one
# program fills an SM and nothing hides its latency, so reading again from the cache is faster.
LONGEST_KEPT = 16384
LOOPED_TILE, REREAD_TILE = 8192, 16384
# Up to this many bytes of rows in flight for each SM, the misses of a second read cost less than cooperating does.
CACHED_BYTES = 512 << 10
MOST_COOPERATING = 256
OUTER_ROWS = 64
OUTER_BYTES = 128  # that a thread of a large outer reduction loads at once
# In an outer reduction, one thread reduces a whole row of up to this length.
SHORT_OUTER = 8
# An unaligned matrix's rows are joined if this many remain, since each joined row adds a partial result.
FEWEST_JOINED = 128
PROGRAMS_PER_PROCESSOR = {"inner": 8, "compound": 16, "outer": 8, "strides": 4, "joined": 4, "mapped": 2}
# A second launch costs more than this many steps of a loop.
FEWEST_STEPS_TO_SPLIT = 8
MOST_PARTS, SHORTEST_RUN = 2048, 512
MERGED_TILE = 2048
INVARIANT_BLOCK, INVARIANT_STEPS, INVARIANT_PARTS = 1024, 32, 512
SCAN_TILE, CHAINED_TILE = 4096, 8192
# The look-back window: how many earlier aggregates a program of a split scan reads at once.
WINDOW = 1024
# Up to these sizes launch overhead dominates, so one binary serves every layout.
SMALL_LENGTH, SMALL_ROWS = 128, 1024
LINE_LENGTH = 64  # the 16-bit elements in a cache line
# From this many elements on, whole rows are worth more binaries: they are peeled, and held in chunks.
LARGE = 1 << 20
CHUNKED_THREADS = 128
# Shared memory for the tiles that a mixed-order reduction loads ahead. Every supported GPU has room for it.
PIPELINED_BYTES = 32 << 10 if torch.version.hip else 64 << 10
# A tile that must shrink first loses length, down to this, and then rows.
SHORTEST_SHRUNK = 32


class RowProblem(NamedTuple):
    rows: int
    length: int
    outer: bool  # adjacent elements belong to different rows
    itemsize: int  # of the largest input
    words: int  # how many registers an element occupies, roughly
    processors: int
    compound: bool = False  # the state has several values

    @property
    def is_small(self) -> bool:
        """A row that fills a block of whole cache lines is not: few lengths do, and their own binaries idle no lane."""
        fills_a_block = (self.length >= LINE_LENGTH) & (self.length & (self.length - 1) == 0)
        return self.length <= SMALL_LENGTH and self.rows <= SMALL_ROWS and not fills_a_block

    @property
    def is_large(self) -> bool:
        return self.length * self.rows >= LARGE

    @property
    def takes_waves(self) -> bool:
        """Whether the rows exceed a GPU's registers, so that occupancy matters more than one program's latency."""
        return self.length * self.rows >= 4 * LARGE


class Tiling(NamedTuple):
    walk: RowWalk
    rows: int  # of a tile
    block: int  # the tile's length along a row
    num_warps: int
    parts: int = 1  # programs that share a row
    steps: int = 1  # blocks in each part


# The tiling for rows whose number and length are not known.
FALLBACK = Tiling("looped", 4, 512, 4)


def _within(size: int, longest: int) -> int:
    return int(min(next_power_of_2(max(size, 1)), max(longest, 1)))


def _floor_power(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def _tiling(problem: RowProblem, rows: int, block: int, parts: int = 1, per_thread: int = 16) -> Tiling:
    steps = max(cdiv(problem.length, block), 1)
    share = cdiv(steps, parts)
    walk: RowWalk = "whole" if steps == 1 else "looped" if share == steps else "split"
    return Tiling(walk, rows, block, min(max(rows * block // (32 * per_thread), 1), 32), cdiv(steps, share), share)


def _parts(problem: RowProblem, rows: int, block: int, kind: str) -> int:
    tiles, steps = cdiv(problem.rows, rows), cdiv(problem.length, block)
    wanted = _floor_power(problem.processors * PROGRAMS_PER_PROCESSOR[kind]) // tiles
    most = 2 * MERGED_TILE // rows if kind == "mapped" else MOST_PARTS
    parts: int = max(min(wanted, steps // 2, most), 1) if steps >= FEWEST_STEPS_TO_SPLIT else 1
    return parts


def _invariant(problem: RowProblem) -> Tiling:
    """The block and the steps fix the order of combining, so both depend on the row length alone."""
    block = _within(problem.length, INVARIANT_BLOCK)
    parts = min(cdiv(problem.length, block * INVARIANT_STEPS), INVARIANT_PARTS)
    rows = max(TILE // block, 16) if problem.outer else SMALL_LENGTH // block
    return _tiling(problem, _within(problem.rows, rows), block, max(parts, 1))


def _cooperative(problem: RowProblem) -> Tiling | None:
    """For rows that would leave L2 before their second read, if each program took a whole one."""
    row_bytes = problem.length * problem.itemsize
    in_flight = minimum(problem.rows, problem.processors) * row_bytes
    parts = cdiv(problem.length, LOOPED_TILE)
    if (in_flight <= problem.processors * CACHED_BYTES) | (parts > MOST_COOPERATING):
        return None
    tile = _tiling(problem, 1, LOOPED_TILE, parts, per_thread=32)
    return tile._replace(walk="cooperative") if tile.walk == "split" else None


def tile_reduction(problem: RowProblem, mapped: bool, invariant: bool) -> Tiling:
    """`mapped` says that the operator makes a second pass over each row."""
    if invariant:
        tile = _invariant(problem)
        # Triton would give a row kept in registers the layout of the tree's result, which can take thousands of them.
        return tile._replace(walk="looped") if mapped and tile.walk == "whole" else tile
    if problem.is_small:
        return _tiling(problem, TILE // SMALL_LENGTH, SMALL_LENGTH, per_thread=4)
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
    if not mapped:  # A compound state takes more registers, and then smaller programs fill an SM better.
        block, kind = (LOOPED_TILE // 2, "compound") if problem.compound else (LOOPED_TILE, "inner")
        return _tiling(problem, 1, block, _parts(problem, 1, block, kind))
    if cooperative := _cooperative(problem):
        return cooperative
    steps = cdiv(problem.length, LOOPED_TILE)
    if (steps >= FEWEST_STEPS_TO_SPLIT) & (problem.rows * steps <= problem.processors):  # or SMs would idle
        return _tiling(problem, 1, TILE, cdiv(problem.length, TILE))
    idles_lanes = (problem.length > REREAD_TILE) & (problem.length < 2 * REREAD_TILE)
    block = LOOPED_TILE if idles_lanes | (problem.rows * 2 < problem.processors) else REREAD_TILE
    return _tiling(problem, 1, block, _parts(problem, 1, block, "mapped"))


def in_strides(problem: RowProblem, tile: Tiling, vector: int) -> tuple[Tiling, int]:
    """An outer reduction's tile, and how many of a row's elements a thread folds at once, before it merges states.

    A thread keeps states for one vector of rows. With many inputs its registers would not hold enough to gain.
    Only an operator with a `vector_map` gains at all: a plain sum is faster in the usual tile.
    """
    lanes = min(OUTER_BYTES // (vector * problem.itemsize), 32) // _floor_power(problem.words)
    block = max(CHUNKED_THREADS * vector // tile.rows, 1) * lanes
    if lanes < 4 or problem.length < FEWEST_STEPS_TO_SPLIT * block:
        return tile, 1
    return _tiling(problem, tile.rows, block, _parts(problem, tile.rows, block, "strides"), vector * lanes), lanes


def tile_joined(problem: RowProblem) -> Tiling:
    """For a matrix with joined rows. They start anywhere in a cache line, so a wider tile wastes less of each."""
    if problem.compound or problem.words > 1 or not problem.takes_waves:  # too few registers, or too few tiles
        return tile_reduction(problem, False, False)
    rows = _within(problem.rows, 2 * OUTER_ROWS)
    block = _within(problem.length, 2 * LOOPED_TILE // max(problem.itemsize, 2) // rows)
    return _tiling(problem, rows, block, _parts(problem, rows, block, "joined"), 64 // max(problem.itemsize, 2))


def tile_runs(problem: RowProblem, run: int) -> Tiling | None:
    """For rows of several runs, each of which a program takes as one part. None if the runs do not suit that."""
    parts = problem.length // max(run, 1)
    fills_the_gpu = 1 < problem.processors <= problem.rows * parts // 2
    if not (fills_the_gpu and problem.is_large) or run < SHORTEST_RUN or parts > MOST_PARTS:
        return None
    tile = _tiling(problem._replace(length=run), 1, _within(run, LOOPED_TILE // 2), per_thread=32)
    return tile._replace(walk="split", parts=parts)


def _chunks(length: int, shortest: int) -> tuple[int, int]:
    """A block and how many hold the length: five eighths of a power of two, or else up to four quarters."""
    block = max(int(next_power_of_2(max(length, 1))) // 8, shortest)
    chunks = int(cdiv(length, block))
    return (block, chunks) if chunks <= 5 else (2 * block, cdiv(chunks, 2))


def in_chunks(
    problem: RowProblem, tile: Tiling, vector: int, ragged: bool, alone: bool, two_pass: bool
) -> tuple[Tiling, int]:
    """Holds whole rows in several blocks, so that fewer lanes idle than in one whose length is a power of two.

    A thread has one vector of each block. For a ragged row it also has one element of the edges.
    A row that is `alone` shares no program, since Triton would then give its weights another layout than the row's.
    """
    body = problem.length // vector * vector
    block, chunks = _chunks(body, max(2 * vector, 32 * alone) * vector)
    if two_pass and not ragged and vector == 8 and chunks == 3 and body <= 5 * LINE_LENGTH:
        block, chunks = LINE_LENGTH, 5  # only without the online merge do a thread's registers hold five vectors
    if not ragged and chunks * block >= tile.block:
        return tile, 1
    rows = 1 if alone else max(CHUNKED_THREADS * vector // block, 1)
    return Tiling("whole", rows, block, min(max(rows * block // (32 * vector), 1), 32)), chunks


def tile_persistent(
    length: int, group: int, streamed: int, few_warps: bool = False, sums: int = 0
) -> tuple[Tiling, int, int]:
    """The tile, the pipeline's stages, and the programs for each SM. `streamed` is the bytes read for each element.

    A mixed-order reduction has few programs, to keep few partial sums, so it hides latency by loading ahead.
    With `few_warps` a thread has 32 elements, so that each reduction has fewer threads to wait for.
    With three `sums` of columns a thread needs about 160 registers, so an SM holds 12 warps and not 16.
    """
    block = int(next_power_of_2(max(length, group, SHORTEST_SHRUNK)))
    halving = 2 if few_warps and block >= TILE // 2 else 1
    is_crowded = sums >= 3 and not few_warps and block <= TILE
    rows = max(TILE // (2 if is_crowded else halving) // block, 1)
    tile = Tiling("whole", rows, block, min(max(rows * block // 512 // halving, 1), 16))
    resident = (12 if is_crowded else 16 // halving) // tile.num_warps
    return tile, 1 + min(PIPELINED_BYTES // (rows * block * streamed), 2), max(resident, 1)


def deep_stages(tile_bytes: int, shared_memory: int) -> int:
    """For an SM with few programs, which each need three tiles in flight. `shared_memory` is a program's share."""
    return 1 + min(shared_memory * 3 // 4 // tile_bytes, 3)


def chunks_of(rows: int, length: int, is_mixed: bool) -> int:
    """How many blocks should hold a persistent row: 3 or 5 where one would leave a quarter of its lanes idle."""
    span = length + select(length % 8 == 0, 0, 7)  # an unaligned row is shifted
    outgrows = (length > LINE_LENGTH) & (span > next_power_of_2(length))
    too_long = (span if is_mixed else length) > LONGEST_WHOLE  # for the registers
    if (rows * length < LARGE) | too_long or not ((span > CUT_BLOCK * 2) | outgrows):
        return 1
    chunks = _chunks(span, 1)[1]
    return chunks if chunks % 2 else 1


def tile_chunks(length: int, chunks: int, streamed: int, is_mixed: bool, is_shifted: bool) -> tuple[Tiling, int, int]:
    """As `tile_persistent`. A thread has eight elements of each chunk, or four of five where it keeps sums too."""
    block, each = int(next_power_of_2(cdiv(length, chunks))), 4 if is_mixed and chunks == 5 else 8
    rows = max(CHUNKED_THREADS * each // block, 1)
    tile = Tiling("whole", rows, block, rows * block // (32 * each))
    resident = (12 if chunks == 3 and not is_shifted else 8) // tile.num_warps  # at 168 registers, or at 255
    return tile, 1 + min(PIPELINED_BYTES // (rows * block * chunks * streamed), 2), max(resident, 1)


def tile_cut(length: int, streamed: int, by_row: bool, is_mixed: bool) -> tuple[Tiling, int, int]:
    """As `tile_persistent`, for rows that are not reduced. Short blocks leave few lanes idle at a row's end."""
    if length > LONGEST_KEPT and not is_mixed:  # what a row has in common is then worked out for more elements
        return Tiling("whole", 1, 2 * TILE, 4), 1, 1
    tile, stages, _ = tile_persistent(min(length, TILE if by_row else CUT_BLOCK), 1, streamed)
    return tile, stages, 12  # whole waves, whether registers allow two, three or four programs at once


def tile_scan(problem: RowProblem, invariant: bool) -> Tiling:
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
    enough = problem.processors * (1 if problem.outer or problem.processors == 1 else 2)
    if cdiv(problem.rows, rows) >= enough or cdiv(problem.length, block) < FEWEST_STEPS_TO_SPLIT:
        return _tiling(problem, rows, block, per_thread=32 // shrink or 1)
    block = max(CHAINED_TILE // shrink // rows, 1)
    return _tiling(problem, rows, block, cdiv(problem.length, block), 64 // shrink or 1)


def repays_shifts(problem: RowProblem, tile: Tiling, slack: int, weights: int, is_scan: bool) -> bool:
    """Not if a weight and a bias need a load for each lane, or a scan of wide elements would outgrow its one block."""
    if not is_scan:
        return weights < 2
    return not (problem.itemsize >= 4 and tile.walk == "whole" and problem.length + slack > tile.block > LINE_LENGTH)


def tile_shifted(problem: RowProblem, slack: int, *, is_scan: bool, mapped: bool) -> Tiling:
    """For rows that may start `slack` lanes into their blocks."""
    wider = problem._replace(length=problem.length + slack)
    if not is_scan:  # More rows for each thread share the masks.
        tile = tile_reduction(wider, mapped, False)
        return tile if mapped else tile._replace(rows=2 * tile.rows)
    tile = tile_scan(problem, False)
    if tile.walk == "whole" and wider.length > tile.block > LINE_LENGTH:  # a block twice as long would be half idle
        return _tiling(wider, max(TILE // tile.block, 1), tile.block // 4)
    return tile_scan(wider, False)


def shrunk(problem: RowProblem, tile: Tiling, factor: int, *, is_scan: bool, invariant: bool) -> Tiling:
    """A tile up to `factor` times smaller, for a GPU that the usual one does not fit."""
    if invariant:  # the block fixes the order of combining, and in a scan so do the warps
        fewer = tile._replace(rows=max(tile.rows // factor, 1), num_warps=max(tile.num_warps // factor, 1))
        return tile if is_scan else fewer
    block = max(tile.block // factor, min(tile.block, SHORTEST_SHRUNK))
    rows = max(tile.rows * tile.block // factor // block, 1)
    chained = is_scan and tile.walk == "split"
    return _tiling(problem, rows, block, cdiv(problem.length, block) if chained else tile.parts)
