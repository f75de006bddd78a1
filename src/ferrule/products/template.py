"""The kernel of every matrix product, and the one that adds up its parts when K is split.

A tensor's strides are a tuple: those of the batch's axes, whose `sizes` are another, then its rows' and its columns'.
A descriptor has only the first kind. In a grouped product the one batch axis counts the groups.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ferrule.kernel.decorators import jit
from ferrule.products.finishing import finish, read_extras, store
from ferrule.products.places import banded, batch_offset, find_group
from ferrule.products.sums import sum_by_descriptors, sum_by_pointers
from ferrule.quant.codes import scale_row_offset


@triton.jit
def _side_by_side(tile: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    return (tile,) if PIECES == 1 else tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@jit(do_not_specialize=["M", "batches", "splits", "start_row"])
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    block_scales: tl.tensor,
    offsets: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    batches: tl.tensor,
    splits: tl.tensor,
    chunk: tl.tensor,  # the part of K in each split
    sizes: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    b_length: tl.tensor,  # K, in b's elements
    scale_width: tl.tensor,
    start_row: tl.tensor,
    PRECISION: tl.constexpr,
    A_FP8: tl.constexpr,  # the format of bytes that are widened here
    B_FP8: tl.constexpr,
    FP4_BLOCK: tl.constexpr,
    SCALE_TILE: tl.constexpr,
    GROUP_SLOTS: tl.constexpr,
    M_MULTIPLE: tl.constexpr,
    N_MULTIPLE: tl.constexpr,
    K_MULTIPLE: tl.constexpr,
    FEW_ROWS: tl.constexpr,  # every tile has them all
    DESCRIPTORS: tl.constexpr,
    A_ALONG_K: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    SPLIT: tl.constexpr,
    PDL: tl.constexpr,
    PTX: tl.constexpr,
    extras: tl.tuple,
    extra_strides: tl.tuple,
    constants: tl.tuple,
    ROLES: tl.constexpr,
    FORMS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SLICES: tl.constexpr = 1,
    PIECES: tl.constexpr = 1,  # a tile that is written in two leaves shared memory for one more stage
    RESIDENT: tl.constexpr = 0,  # the programs on each multiprocessor of a persistent grid, or 0 for one to a tile
) -> None:
    SWAP: tl.constexpr = FP4_BLOCK > 0 or SLICES > 1 or (BM < 64 and BN >= 64)
    WIDTH: tl.constexpr = BN // PIECES
    # A small tile has the registers to read its scales and bias during its sum, and would notice a wait after it.
    READS_EARLY: tl.constexpr = BM * BN <= 8192 and PIECES == 1
    if PDL:
        gdc_launch_dependents()
    M = M // M_MULTIPLE * M_MULTIPLE  # as it is, but now the compiler knows
    across = tl.cdiv(N, BN)
    down = tl.num_programs(0) // across if GROUP_SLOTS else 1 if FEW_ROWS else tl.cdiv(M, BM)
    if GROUP_SLOTS:
        own_row_tile, own_column_tile = banded(tl.program_id(0), down, across)
        group, group_top, group_end = find_group(offsets, sizes[0], M, own_row_tile, BM, GROUP_SLOTS)
        if (group_top >= group_end) | (group == sizes[0]):  # a spare program, or rows that belong to no group
            spare_rows, spare_columns = group_top + tl.arange(0, BM)[:, None], own_column_tile * BN + tl.arange(0, BN)
            store(out, out_strides, (sizes, group, spare_rows, spare_columns[None, :], group_end, N), 0.0)
            return
    steps = tl.maximum(tl.cdiv(chunk, BK), 1)
    tl.assume(steps > 0)
    turns = tl.cdiv(down * across * batches * splits - tl.program_id(0), tl.num_programs(0)) if RESIDENT else 1
    # Flattened, the loop loads a tile's first steps while the last tile is written.
    for turn in tl.range(turns, flatten=RESIDENT > 0):
        tile, batch, split = tl.program_id(0) + turn * tl.num_programs(0), 0, 0
        if SPLIT or len(sizes) > 0:
            batch, tile = tile // (down * across), tile % (down * across)
        if SPLIT:
            batch, split = batch // splits, batch % splits
        row_tile, column_tile = (0, tile) if FEW_ROWS else banded(tile, down, across)
        top, end, left, start = row_tile * BM, M, column_tile * BN, split * chunk
        if GROUP_SLOTS:
            batch, top, end = group, group_top, group_end
        rows = top + tl.arange(0, BM)[:, None]
        a_first, b_first = batch_offset(batch, sizes, a_strides), batch_offset(batch, sizes, b_strides)
        if READS_EARLY:
            place = sizes, batch, rows, left + tl.arange(0, BN)[None, :], end, N
            values = read_extras(extras, extra_strides, place, FORMS)

        if DESCRIPTORS:
            corners = a_first.to(tl.int32), top, b_first.to(tl.int32), left
            total = sum_by_descriptors(a, b, corners, start, steps, BM, BN, BK, SWAP, A_ALONG_K, B_ALONG_K)
        else:
            b_columns, scale_rows = left + tl.arange(0, BN)[:, None], None
            if FP4_BLOCK:
                scale_row = start_row + (b_first // b_strides[len(sizes) + 1]).to(tl.int32) + b_columns
                scale_rows = block_scales + scale_row_offset(scale_row, scale_width, SCALE_TILE)
            a_rows = a + a_first + rows.to(tl.int64) * a_strides[len(sizes)]
            b_rows = b + b_first + b_columns.to(tl.int64) * b_strides[len(sizes) + 1]
            b_inside = tl.full((BN, 1), True, tl.int1) if N_MULTIPLE % BN == 0 else b_columns < N
            total = sum_by_pointers(
                (a_rows, rows < end, a_strides[len(sizes) + 1], K),
                (b_rows, b_inside, b_strides[len(sizes)], b_length),
                scale_rows,
                scale_width,
                start,
                tl.minimum(chunk, K - start),
                BK,
                SLICES,
                SWAP,
                K_MULTIPLE,
                PRECISION,
                A_FP8,
                B_FP8,
                FP4_BLOCK,
                SCALE_TILE,
                PTX,
            )

        pieces = _side_by_side(total, PIECES)
        for index in tl.static_range(PIECES):
            if not READS_EARLY:
                place = sizes, batch, rows, left + index * WIDTH + tl.arange(0, WIDTH)[None, :], end, N
                values = read_extras(extras, extra_strides, place, FORMS)
            piece = finish(pieces[index], values, constants, ROLES, EPILOGUE)
            if len(out_strides) == len(sizes):
                plane = batch_offset(batch, sizes, out_strides).to(tl.int32) + split
                out.store([plane, top, left + index * WIDTH], piece.to(out.dtype).reshape(1, BM, WIDTH))
            else:
                store(out + tl.cast(split, tl.int64) * M * N, out_strides, place, piece)


@jit(do_not_specialize=["M", "splits"])
def merge_splits(
    parts: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    sizes: tl.tuple,
    out_strides: tl.tuple,
    extras: tl.tuple,
    extra_strides: tl.tuple,
    constants: tl.tuple,
    ROLES: tl.constexpr,
    FORMS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PDL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`parts` is [batches, splits, M, N]. They are added in order, so results repeat."""
    across = tl.cdiv(N, WIDTH)
    line = tl.program_id(0) // across
    batch, rows = line // M, line % M + tl.zeros((1, 1), tl.int32)
    columns = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    at = parts + (batch.to(tl.int64) * splits * M + rows) * N + columns
    place = sizes, batch, rows, columns, M, N
    values = read_extras(extras, extra_strides, place, FORMS)
    if PDL:
        gdc_wait()
    total = tl.zeros((1, WIDTH), tl.float32)
    for first in range(0, splits, 4):
        for index in tl.static_range(4):  # loads that are under way together
            inside = (columns < N) & (first + index < splits)
            total += tl.load(at + tl.cast(first + index, tl.int64) * M * N, inside, 0.0)
    store(out, out_strides, place, finish(total, values, constants, ROLES, EPILOGUE))
