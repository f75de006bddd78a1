"""The Hopper kernel for repacked 4-bit weights and for FP8. It is persistent, and written in Gluon.

One warp feeds a pipeline by TMA, and two warpgroups consume it. Each has PIECES blocks of 64 rows of the MMA's left
operand. For FP8 that is a. For 4 bits it is the weights, since only the left operand can come from registers. An FP8
tile of 64 rows is halved along N instead.

Split-K applies only to the columns from `unsplit` tiles on, so that it can fill the last wave alone.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ferrule.gemm import fragments
from ferrule.gemm.epilogues import apply_epilogue, read_extras, store
from ferrule.gemm.tile_scheduler import swizzle_tile
from ferrule.triton_api.gluon_names import thread_barrier, tma_load

STEP = gl.constexpr(128)


def layout_for(dtype: torch.dtype) -> gl.NVMMASharedLayout:
    """Only what the tensor cores read from shared memory is swizzled."""
    is_operand = dtype.is_floating_point and dtype.itemsize < 4
    return gl.NVMMASharedLayout(128 if is_operand else 0, 8 * dtype.itemsize, rank=2)


class Pipeline(NamedTuple):
    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    scales: gl.tuple  # the buffers of any scales and zeros that come by TMA
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Sizes(NamedTuple):
    M: gl.tensor
    N: gl.tensor
    steps: gl.tensor
    splits: gl.tensor
    unsplit: gl.tensor  # the leading tiles along N whose K is not split


@gluon.jit
def _work(index: gl.tensor, sizes: Sizes, BM: gl.constexpr, BN: gl.constexpr) -> gl.tuple:
    """A work item's first row and column, its split, and the bounds of its steps along K."""
    tiles_m, tiles_n, first_n, splits = gl.cdiv(sizes.M, BM), sizes.unsplit, 0, 1
    if index >= tiles_m * sizes.unsplit:
        index -= tiles_m * sizes.unsplit
        tiles_n, first_n, splits = gl.cdiv(sizes.N, BN) - sizes.unsplit, sizes.unsplit, sizes.splits
    tile_m, tile_n = swizzle_tile(index // splits, tiles_m, tiles_n)
    split = index % splits
    first, end = split * sizes.steps // splits, (split + 1) * sizes.steps // splits
    return tile_m * BM, (first_n + tile_n) * BN, split, first, end


@gluon.jit
def _work_count(sizes: Sizes, BM: gl.constexpr, BN: gl.constexpr) -> gl.tensor:
    return gl.cdiv(sizes.M, BM) * (sizes.unsplit + (gl.cdiv(sizes.N, BN) - sizes.unsplit) * sizes.splits)


@gluon.constexpr_function
def _bytes(block: gl.block_type) -> int:
    return int(block.numel * block.element_ty.primitive_bitwidth // 8)


@gluon.jit
def _produce(
    pipeline: Pipeline, a: gl.tensor, b: gl.tensor, scales: gl.tuple, sizes: Sizes, BN: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:  # fmt: skip
    STAGES: gl.constexpr = pipeline.a.shape[0]
    BM: gl.constexpr = pipeline.a.shape[1]
    BYTES: gl.constexpr = (
        _bytes(a.block_type)
        + _bytes(b.block_type)
        + (_bytes(scales[0].block_type) if len(scales) > 0 else 0)
        + (_bytes(scales[1].block_type) if len(scales) > 1 else 0)
    )
    count = 0
    for index in range(gl.program_id(0), _work_count(sizes, BM, BN), gl.num_programs(0)):
        start_m, start_n, _, first, end = _work(index, sizes, BM, BN)
        b_row = start_n // (BN // b.block_shape[0])
        for step in range(first, end):
            stage = count % STAGES
            full = pipeline.full.index(stage)
            mbarrier.wait(pipeline.empty.index(stage), count // STAGES & 1 ^ 1)
            mbarrier.expect(full, BYTES)
            tma_load(b, [b_row, step * b.block_shape[1]], full, pipeline.b.index(stage))
            tma_load(a, [start_m, step * STEP], full, pipeline.a.index(stage))
            for at in gl.static_range(len(scales)):
                origin = [step, start_m] if FORMAT == "fp8" else [b_row, step * scales[at].block_shape[1]]
                tma_load(scales[at], origin, full, pipeline.scales[at].index(stage))
            count += 1


@gluon.constexpr_function
def _mma_layout(columns: int, depth: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.constexpr_function
def _by_rows(width: int) -> gl.DistributedLinearLayout:
    """For a step's scales, [4, width]. A warp has a row tile, and four threads share each r."""
    groups = max(width // 16, 1)
    registers = [[0, 1 << bit] for bit in range(groups.bit_length() - 1)] + [[0, width // 2]] * (width > 8)
    lanes = [[0, 0], [0, 0], [0, groups], [0, 2 * groups], [0, 4 * groups]]
    return gl.DistributedLinearLayout(registers, lanes, [[1, 0], [2, 0]], [], [4, width])


@gluon.jit
def _halves(values: gl.tensor, LANES: gl.constexpr, GROUPS: gl.constexpr, EACH: gl.constexpr) -> gl.tuple:
    """A step's words, scales or zeros, as `fragments.dequantize` takes them for each half of the step."""
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, GROUPS, 4 // GROUPS], [1, 8, 4, 1, 1], [4, 1, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    if values.shape[1] == 8:
        first = values.reshape(4, 8, 1, 1, 1)
        second = first
    else:
        first, second = values.reshape(4, 2, 8, LANES, GROUPS, EACH).permute(0, 2, 3, 4, 5, 1).split()
    return gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True)


@gluon.jit
def _await(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> None:
    """`count` numbers the steps across all of a program's work items."""
    STAGES: gl.constexpr = pipeline.a.shape[0]
    mbarrier.wait(pipeline.full.index(count % STAGES), count // STAGES & 1, pred)


@gluon.jit
def _release(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> None:
    thread_barrier()  # one thread arrives for the warpgroup
    mbarrier.arrive(pipeline.empty.index(count % pipeline.a.shape[0]), pred=pred)


@gluon.jit
def _repacked_mainloop(
    pipeline: Pipeline, count: gl.tensor, steps: gl.tensor, FIRST_PIECE: gl.constexpr, PIECES: gl.constexpr,
    FORMAT: gl.constexpr, SCALE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Within a step, the MMAs of 64 columns run while the next 64 are dequantized."""
    STAGES: gl.constexpr = pipeline.a.shape[0]
    BM: gl.constexpr = pipeline.a.shape[1]
    WIDTH: gl.constexpr = pipeline.scales[0].shape[2]
    GROUPS: gl.constexpr = max(WIDTH // 16, 1)
    dtype: gl.constexpr = pipeline.a.dtype
    layout: gl.constexpr = _mma_layout(BM, 16)
    accs = (gl.zeros([64, BM], gl.float32, layout),) * PIECES
    # Triton 3.6 would drop `count` from the caller's loop if only the bounds of this one used it.
    for step in range(steps):
        stage, updated = (count + step) % STAGES, ()  # type: gl.tensor, gl.tuple
        _await(pipeline, count + step)
        for piece in gl.static_range(PIECES):
            words = pipeline.b.index(stage).slice(4 * (FIRST_PIECE + piece), 4)
            words = _halves(words.load(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])), 4, GROUPS, 4 // GROUPS)
            by_group = ()  # type: gl.tuple
            for at in gl.static_range(len(pipeline.scales)):
                loaded = pipeline.scales[at].index(stage).slice(4 * (FIRST_PIECE + piece), 4).load(_by_rows(WIDTH))
                by_group += (_halves(loaded, 1, GROUPS, 1),)
            acc = accs[piece]
            for half in gl.static_range(2):
                if piece > 0:
                    warpgroup_mma_wait(1, (by_group[0][half],))
                # Impure, so that it stays below the wait for the MMA that last read these registers.
                weights = fragments.dequantize(
                    words[half], by_group[0][half], by_group[1][half] if len(by_group) > 1 else None,
                    dtype, FORMAT, SCALE, 90, False,
                )  # fmt: skip
                weights = gl.convert_layout(weights, gl.DotOperandLayout(0, layout, 2), True)
                x = pipeline.a.index(stage).slice(64 * half, 64, 1)
                acc = warpgroup_mma(weights, x.permute((1, 0)), acc, is_async=True)
            updated += (acc,)
        done = warpgroup_mma_wait(0, updated)
        accs = (done,) if PIECES == 1 else done
        _release(pipeline, count + step)
    return accs


@gluon.jit
def _fp8_mainloop(
    pipeline: Pipeline, count: gl.tensor, steps: gl.tensor, b_scales: gl.tensor, FIRST_PIECE: gl.constexpr,
    PIECES: gl.constexpr, FIRST_COLUMN: gl.constexpr, COLUMNS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each step's sum is promoted to fp32, and scaled by its blocks, while the other warpgroup has the tensor cores."""
    STAGES: gl.constexpr = pipeline.a.shape[0]
    layout: gl.constexpr = _mma_layout(COLUMNS, 32)
    accs = (gl.zeros([64, COLUMNS], gl.float32, layout),) * PIECES
    _await(pipeline, count)
    for step in range(steps):
        stage, updated = (count + step) % STAGES, ()  # type: gl.tensor, gl.tuple
        if b_scales is not None:
            b_scale = gl.load(b_scales + step)
        for piece in gl.static_range(PIECES):
            if piece > 0:  # It returns at once, but its loop keeps ptxas from starting an MMA before `partial` is free.
                _await(pipeline, count + step)
            x = pipeline.a.index(stage).slice(64 * (FIRST_PIECE + piece), 64)
            w = pipeline.b.index(stage).slice(FIRST_COLUMN, COLUMNS)
            blank = gl.zeros([64, COLUMNS], gl.float32, layout)
            partial = warpgroup_mma(x, w.permute((1, 0)), blank, use_acc=False, is_async=True)
            # The barriers' latencies pass while the MMA runs.
            if b_scales is not None:
                rows = pipeline.scales[0].index(stage).slice(64 * (FIRST_PIECE + piece), 64, 1)
                scales = rows.permute((1, 0)).load(layout) * b_scale
            if piece == 0:
                _release(pipeline, count + step + STAGES - 1, step > 0)
                _await(pipeline, count + gl.minimum(step + 1, steps - 1))
            partial = warpgroup_mma_wait(0, (partial,))
            acc = accs[piece] + (partial if b_scales is None else partial * scales)
            updated += (warpgroup_mma_wait(0, (acc,)),)  # keeps LLVM from moving the sum down
        accs = updated
    _release(pipeline, count + steps - 1)
    return accs


@gluon.jit
def _consume(
    pipeline: Pipeline, sizes: Sizes, b_scales: gl.tuple, parts: gl.tuple, out: gl.tensor, out_strides: gl.tuple,
    extras: gl.tuple, extra_strides: gl.tuple, constants: gl.tuple, ROLES: gl.constexpr, FORMS: gl.constexpr,
    EPILOGUE: gl.constexpr, BN: gl.constexpr, FORMAT: gl.constexpr, SCALE: gl.constexpr, PART: gl.constexpr,
) -> None:  # fmt: skip
    BM: gl.constexpr = pipeline.a.shape[1]
    HALVES_N: gl.constexpr = FORMAT == "fp8" and BM == 64
    PIECES: gl.constexpr = 1 if HALVES_N else (BM if FORMAT == "fp8" else BN) // 128
    FIRST_PIECE: gl.constexpr = 0 if HALVES_N else PART * PIECES
    COLUMNS: gl.constexpr = BN // 2 if HALVES_N else BN
    FIRST_COLUMN: gl.constexpr = PART * COLUMNS if HALVES_N else 0
    count = 0
    for index in range(gl.program_id(0), _work_count(sizes, BM, BN), gl.num_programs(0)):
        start_m, start_n, split, first, end = _work(index, sizes, BM, BN)
        gl.assume(end - first > 0)
        if FORMAT == "fp8":
            block = gl.minimum(start_n + FIRST_COLUMN, sizes.N - 1) // 128
            of_tile = b_scales[0] + block * sizes.steps + first if len(b_scales) > 0 else None
            accs = _fp8_mainloop(pipeline, count, end - first, of_tile, FIRST_PIECE, PIECES, FIRST_COLUMN, COLUMNS)
        else:
            accs = _repacked_mainloop(pipeline, count, end - first, FIRST_PIECE, PIECES, FORMAT, SCALE)
        count += end - first
        for piece in gl.static_range(PIECES):
            if FORMAT == "fp8":
                acc, row, column = accs[piece], start_m + 64 * (FIRST_PIECE + piece), start_n + FIRST_COLUMN
            else:
                acc = accs[piece].permute(1, 0) * fragments.residual_scale(FORMAT, pipeline.a.dtype, 90)
                row, column = start_m, start_n + 64 * (FIRST_PIECE + piece)
            coords = _coords(acc, row, column, sizes)
            if len(parts) > 0 and start_n >= sizes.unsplit * BN:
                width = sizes.N - sizes.unsplit * BN
                store(parts[0] + split.to(gl.int64) * sizes.M * width - sizes.unsplit * BN, (width, 1), coords, acc)
            else:
                values = read_extras(extras, extra_strides, coords, FORMS)
                tile = apply_epilogue(acc, values, constants, ROLES, EPILOGUE).to(out.dtype.element_ty)
                if tile.dtype != gl.float32:
                    tile = gl.convert_layout(tile, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
                store(out, out_strides, _coords(tile, row, column, sizes), tile)


@gluon.jit
def _coords(tile: gl.tensor, row: gl.tensor, column: gl.tensor, sizes: Sizes) -> gl.tuple:
    """As `read_extras` and `store` take them, in the tile's layout."""
    rows = row + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return (), 0, rows[:, None], columns[None, :], sizes.M, sizes.N


@gluon.jit
def _buffers(matrix: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        matrix.dtype, [STAGES, matrix.block_shape[0], matrix.block_shape[1]], matrix.layout
    )


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    array = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(array.index(stage), count=ARRIVALS)
    return array


@gluon.jit(do_not_specialize=["M", "steps", "splits", "unsplit"])
def multiply_on_hopper(
    a: tl.tensor, b: tl.tensor, scales: tl.tensor, zeros: tl.tensor, b_scales: tl.tensor, parts: tl.tensor,
    out: tl.tensor, M: tl.int32, N: tl.int32, steps: tl.int32, splits: tl.int32, unsplit: tl.int32,
    out_strides: tl.tuple,
    extras: tl.tuple, extra_strides: tl.tuple, constants: tl.tuple,
    ROLES: tl.constexpr, FORMS: tl.constexpr, EPILOGUE: tl.constexpr,
    FORMAT: tl.constexpr, SCALE: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr, REGISTERS: tl.constexpr,
) -> None:  # fmt: skip
    """The first four are descriptors. For FP8 in blocks, `scales` has a's as [steps, M], and `b_scales` b's."""
    by_tma = () if scales is None else (scales,) if zeros is None else (scales, zeros)
    buffers = ()  # type: gl.tuple
    for at in gl.static_range(len(by_tma)):
        buffers += (_buffers(by_tma[at], STAGES),)
    pipeline = Pipeline(_buffers(a, STAGES), _buffers(b, STAGES), buffers, _barriers(STAGES, 1), _barriers(STAGES, 2))
    sizes = Sizes(M, N, steps, splits, unsplit)
    of_b, of_splits = () if b_scales is None else (b_scales,), () if parts is None else (parts,)
    gdc_wait()
    gdc_launch_dependents()
    gl.warp_specialize(
        [
            (_produce, (pipeline, a, b, by_tma, sizes, BN, FORMAT)),
            (_consume, (pipeline, sizes, of_b, of_splits, out, out_strides, extras, extra_strides, constants, ROLES,
                        FORMS, EPILOGUE, BN, FORMAT, SCALE, 0)),
            (_consume, (pipeline, sizes, of_b, of_splits, out, out_strides, extras, extra_strides, constants, ROLES,
                        FORMS, EPILOGUE, BN, FORMAT, SCALE, 1)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )  # fmt: skip
