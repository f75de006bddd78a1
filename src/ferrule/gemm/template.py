"""The GEMM kernel, and the reduction kernel for split-K.

A tensor's strides are a tuple: the batch axes' strides, then the row and column strides. A descriptor has only the
batch strides. `sizes` holds the batch axes' sizes. In a grouped GEMM, the one batch axis indexes the groups.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ferrule.gemm.epilogues import apply_epilogue, read_extras, store
from ferrule.gemm.mainloop import pointer_mainloop, prefetch, repacked_mainloop, tma_mainloop
from ferrule.gemm.tile_scheduler import batch_offset, find_group, swizzle_tile
from ferrule.kernel.decorators import jit
from ferrule.quant.codes import scale_row_offset


@triton.jit
def _subtiles(tile: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    return (tile,) if PIECES == 1 else tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _prefetch_tiles(data: tl.tensor, width: tl.tensor, first: tl.tensor, last: tl.tensor, TILES: tl.constexpr) -> None:
    """The start of some row tiles."""
    line = tl.arange(0, 256)
    tile = tl.minimum(first + line % TILES, last).to(tl.int64)
    prefetch(data + tile * width + tl.minimum(line // TILES * 32, width - 1))


@jit(do_not_specialize=["M", "batches", "splits", "start_row"])
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    block_scales: tl.tensor,
    offsets: tl.tensor,
    block_zeros: tl.tensor,
    block_scales_a: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    batches: tl.tensor,
    splits: tl.tensor,
    chunk: tl.tensor,  # the length of K in each split
    sizes: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    b_length: tl.tensor,  # K, in b's elements
    scale_width: tl.tensor,
    start_row: tl.tensor,
    PRECISION: tl.constexpr,
    PROMOTES: tl.constexpr,  # the mainloop promotes FP8 partial sums to fp32
    A_FP8: tl.constexpr,  # the FP8 format, if the kernel widens it from bytes
    B_FP8: tl.constexpr,
    FP4_BLOCK: tl.constexpr,
    SCALE_TILE: tl.constexpr,
    FORMAT: tl.constexpr,  # of a QuantizedWeight, which has a scale for each BLOCK_ROWS rows and GROUP columns
    BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_SLOTS: tl.constexpr,
    M_MULTIPLE: tl.constexpr,
    N_MULTIPLE: tl.constexpr,
    K_MULTIPLE: tl.constexpr,
    FEW_ROWS: tl.constexpr,  # one tile covers M
    DESCRIPTORS: tl.constexpr,
    A_ALONG_K: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    SPLIT: tl.constexpr,
    PDL: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
    PTX: tl.constexpr,
    prologue_operands: tl.tuple,
    prologue_strides: tl.tuple,
    PROLOGUE_FORMS: tl.constexpr,
    PROLOGUE: tl.constexpr,
    NORM: tl.constexpr,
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
    PIECES: tl.constexpr = 1,  # epilogue subtiles; 2 frees shared memory for one more stage
    RESIDENT: tl.constexpr = 0,  # programs per SM in a persistent kernel, or 0 for one program per tile
) -> None:
    SWAP: tl.constexpr = FP4_BLOCK > 0 or SLICES > 1 or (BM < 64 and BN >= 64) or (FORMAT == "bytes" and not PROMOTES)
    WIDTH: tl.constexpr = BN // PIECES
    # A small tile has the registers to load scales and bias before the mainloop, which hides their latency.
    READS_EARLY: tl.constexpr = BM * BN <= 8192 and PIECES == 1
    if STARTS_EARLY:
        if FEW_ROWS and FORMAT != "bytes" and not SPLIT and len(sizes) == 0:
            _prefetch_tiles(b, b_strides[1], tl.program_id(0) * (BN // 16), (N - 1) // 16, BN // 16)
        gdc_wait()
    if PDL:
        gdc_launch_dependents()
    M = M // M_MULTIPLE * M_MULTIPLE  # a no-op that tells the compiler the divisibility
    tiles_n = tl.cdiv(N, BN)
    tiles_m = tl.num_programs(0) // tiles_n if GROUP_SLOTS else 1 if FEW_ROWS else tl.cdiv(M, BM)
    if GROUP_SLOTS:
        own_tile_m, own_tile_n = swizzle_tile(tl.program_id(0), tiles_m, tiles_n)
        group, group_start, group_end = find_group(offsets, sizes[0], M, own_tile_m, BM, GROUP_SLOTS)
        if (group_start >= group_end) | (group == sizes[0]):  # a spare program, or rows that belong to no group
            spare_rows, spare_columns = group_start + tl.arange(0, BM)[:, None], own_tile_n * BN + tl.arange(0, BN)
            store(out, out_strides, (sizes, group, spare_rows, spare_columns[None, :], group_end, N), 0.0)
            return
    steps = tl.maximum(tl.cdiv(chunk, BK), 1)
    tl.assume(steps > 0)
    iterations = tl.cdiv(tiles_m * tiles_n * batches * splits - tl.program_id(0), tl.num_programs(0)) if RESIDENT else 1
    # Flattening overlaps the next tile's first loads with this tile's epilogue.
    for iteration in tl.range(iterations, flatten=RESIDENT > 0):
        tile, batch, split = tl.program_id(0) + iteration * tl.num_programs(0), 0, 0
        if SPLIT or len(sizes) > 0:
            batch, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
        if SPLIT:
            batch, split = batch // splits, batch % splits
        tile_m, tile_n = (0, tile) if FEW_ROWS else swizzle_tile(tile, tiles_m, tiles_n)
        start_m, end, start_n, start = tile_m * BM, M, tile_n * BN, split * chunk
        if GROUP_SLOTS:
            batch, start_m, end = group, group_start, group_end
        rows = start_m + tl.arange(0, BM)[:, None]
        a_first, b_first = batch_offset(batch, sizes, a_strides), batch_offset(batch, sizes, b_strides)
        if READS_EARLY:
            coords = sizes, batch, rows, start_n + tl.arange(0, BN)[None, :], end, N
            values = read_extras(extras, extra_strides, coords, FORMS)

        prologue = prologue_operands, prologue_strides, sizes, batch, rows, end, K
        if DESCRIPTORS:
            origins = a_first.to(tl.int32), start_m, b_first.to(tl.int32), start_n
            acc = tma_mainloop(
                a, b, origins, start, steps, BM, BN, BK, SWAP, A_ALONG_K, B_ALONG_K,
                prologue, PROLOGUE_FORMS, PROLOGUE, NORM,
            )  # fmt: skip
        elif FORMAT is not None and FORMAT != "bytes":
            a_rows = a + a_first + rows.to(tl.int64) * a_strides[len(sizes)]
            row_tiles = tl.minimum(start_n // 16 + tl.arange(0, BN // 16), (N - 1) // 16)
            acc = repacked_mainloop(
                (a_rows, rows < end, a_strides[len(sizes) + 1], K), (b, block_scales, block_zeros),
                b_first // b_strides[len(sizes) + 1] + row_tiles, start, tl.minimum(chunk, K - start),
                BK, SLICES, K_MULTIPLE, FORMAT, GROUP, PTX, prologue, PROLOGUE_FORMS, PROLOGUE, NORM,
            )  # fmt: skip
        else:
            b_columns, scale_rows, by_block = start_n + tl.arange(0, BN)[:, None], None, None
            if FORMAT is not None and block_scales is not None:
                block_row = b_first // (tl.cast(N, tl.int64) * K) * tl.cdiv(N, BLOCK_ROWS) + b_columns // BLOCK_ROWS
                of_a = () if block_scales_a is None else (block_scales_a + rows, tl.cdiv(M, 4) * 4)
                by_block = block_scales + block_row * tl.cdiv(K, GROUP), of_a
            if FP4_BLOCK:
                scale_row = start_row + (b_first // b_strides[len(sizes) + 1]).to(tl.int32) + b_columns
                scale_rows = block_scales + scale_row_offset(scale_row, scale_width, SCALE_TILE)
            a_rows = a + a_first + rows.to(tl.int64) * a_strides[len(sizes)]
            b_rows = b + b_first + b_columns.to(tl.int64) * b_strides[len(sizes) + 1]
            b_mask = tl.full((BN, 1), True, tl.int1) if N_MULTIPLE % BN == 0 else b_columns < N
            acc = pointer_mainloop(
                (a_rows, rows < end, a_strides[len(sizes) + 1], K),
                (b_rows, b_mask, b_strides[len(sizes)], b_length),
                start, tl.minimum(chunk, K - start), BK, PRECISION, SLICES, SWAP, K_MULTIPLE, PROMOTES, A_FP8, B_FP8,
                scale_rows, scale_width, FP4_BLOCK, SCALE_TILE, PTX, prologue, PROLOGUE_FORMS, PROLOGUE, NORM,
                by_block,
            )  # fmt: skip

        subtiles = _subtiles(acc, PIECES)
        for index in tl.static_range(PIECES):
            if not READS_EARLY:
                coords = sizes, batch, rows, start_n + index * WIDTH + tl.arange(0, WIDTH)[None, :], end, N
                values = read_extras(extras, extra_strides, coords, FORMS)
            subtile = apply_epilogue(subtiles[index], values, constants, ROLES, EPILOGUE)
            if len(out_strides) == len(sizes):
                plane = batch_offset(batch, sizes, out_strides).to(tl.int32) + split
                out.store([plane, start_m, start_n + index * WIDTH], subtile.to(out.dtype).reshape(1, BM, WIDTH))
            else:
                store(out + tl.cast(split, tl.int64) * M * N, out_strides, coords, subtile)


multiply._ferrule_outputs = frozenset({"out"})  # the write analysis would suspect the inline assembly


@jit(do_not_specialize=["M", "splits"])
def merge_splits(
    parts: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    first_column: tl.tensor,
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
    """The split-K reduction and epilogue. `parts` is [batches, splits, M, width], summed in order for determinism."""
    width = N - first_column
    tiles_n = tl.cdiv(width, WIDTH)
    line = tl.program_id(0) // tiles_n
    batch, rows = line // M, line % M + tl.zeros((1, 1), tl.int32)
    columns = first_column + tl.program_id(0) % tiles_n * WIDTH + tl.arange(0, WIDTH)[None, :]
    pointers = parts + (batch.to(tl.int64) * splits * M + rows) * width + (columns - first_column)
    coords = sizes, batch, rows, columns, M, N
    values = read_extras(extras, extra_strides, coords, FORMS)
    if PDL:
        gdc_wait()
    acc = tl.zeros((1, WIDTH), tl.float32)
    for first in range(0, splits, 4):
        for index in tl.static_range(4):  # unrolled, to keep four loads in flight
            mask = (columns < N) & (first + index < splits)
            acc += tl.load(pointers + tl.cast(first + index, tl.int64) * M * width, mask, 0.0)
    store(out, out_strides, coords, apply_epilogue(acc, values, constants, ROLES, EPILOGUE))
