"""The two consumer warpgroups.

Each has 64 rows, and issues a block's QK MMA before the previous block's PV MMA. Both visit the same blocks, and in the
mainloop they alternate in issuing these two MMAs. MLA's accumulator of 512 columns does not fit one warpgroup's
registers, so there the first computes the softmax for both, and each accumulates half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ferrule.attention import online_softmax, work_items
from ferrule.attention.hopper import pipeline
from ferrule.attention.hopper.pipeline import BY_ROWS, GROUP_ROWS, KEYS_AT, PROBS, QUERIES, STAGES, VALUES_AT, release
from ferrule.attention.kernel_groups import Grid, Handover, Outputs, Scoring, Shared
from ferrule.attention.variants import Context, load_slopes
from ferrule.attention.work_items import WorkItem


@gluon.constexpr_function
def _mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _sector_layout(columns: int) -> gl.DistributedLinearLayout:
    """One warp shuffle away from the MMA's layout. Four threads have 16 adjacent columns, a whole memory sector."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    lanes, warps = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, columns])


@gluon.jit
def _scaled(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _packed(probs: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    """Each pair of probabilities as one word and a dummy. A loop carries 16-bit elements singly, and repacks them.

    With values of 256 dims this would make ptxas spill and serialize the MMAs.
    """
    if values.shape[2] <= 128:
        probs = gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [probs], gl.int32, True, 2)
    return probs


@gluon.jit
def _unpacked(packed: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    if packed.dtype != values.dtype:
        packed = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], values.dtype, True, 2)
    return packed


@gluon.jit
def _read_like(acc: gl.tensor, starts: gl.tensor, live: gl.tensor) -> gl.tensor:
    """A row from each pointer, in the accumulator's shape and layout."""
    per_row: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
    starts, live = gl.convert_layout(starts, per_row), gl.convert_layout(live, per_row)
    return gl.load(starts[:, None] + columns[None, :], live[:, None], 0.0).to(gl.float32)


@gluon.jit
def _start_scores(shared: Shared, count: gl.tensor, PART: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    KEYS: gl.constexpr = shared.k_first.shape[1]
    blank, stage = gl.zeros([GROUP_ROWS, KEYS], gl.float32, _mma_layout(KEYS)), count % STAGES
    q, k = shared.q_first.index(PART), shared.k_first.index(stage)
    scores = warpgroup_mma(q, k.permute((1, 0)), blank, use_acc=False, is_async=True)
    if SHAPE.LATENT:
        scores = warpgroup_mma(shared.q_first.index(1), shared.v.index(stage).permute((1, 0)), scores, is_async=True)
    if SHAPE.REST:
        q_second, k_second = shared.q_second.index(PART), shared.k_second.index(stage)
        scores = warpgroup_mma(q_second, k_second.permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _hand_over(shared: Shared, handover: Handover, handed: gl.tensor, factors: gl.tensor, probs: gl.tensor) -> None:
    """Gives MLA's second consumer the factors for its accumulator and, in the mainloop, a block's probabilities."""
    mbarrier.wait(shared.empty.index(PROBS), handed & 1 ^ 1)
    handover.factors.store(factors)
    if probs is not None:
        handover.probs.store(probs)
        fence_async_shared()
    release(shared.full.index(PROBS), pipeline.GROUP_THREADS)


@gluon.jit
def _epilogue(
    acc: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, work: WorkItem, heads: gl.tensor, outputs: Outputs,
    FIRST_ROW: gl.constexpr, FIRST_COLUMN: gl.constexpr, SHAPE: gl.constexpr, UNIT: gl.constexpr,
) -> None:  # fmt: skip
    """MLA's second consumer has no softmax statistics, and passes None for them."""
    WIDTH: gl.constexpr = acc.shape[1]
    acc_layout: gl.constexpr = acc.type.layout
    layout, offsets = outputs.layout, FIRST_ROW + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, acc_layout))
    rows = work_items.describe_rows(offsets, work, SHAPE.GROUP)
    if row_max is not None:
        row_max = gl.convert_layout(row_max, offsets.type.layout)
        row_sum = gl.convert_layout(row_sum, offsets.type.layout)
    if work.slot < 0:
        # MLA has no shared memory left for the conversion to BY_ROWS.
        wide: gl.constexpr = _sector_layout(WIDTH) if SHAPE.LATENT else BY_ROWS
        wide_offsets = FIRST_ROW + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, wide))
        stored = work_items.describe_rows(wide_offsets, work, SHAPE.GROUP)
        out = outputs.out + (stored.tokens * layout.out_token + stored.q_heads * layout.out_head) * UNIT + FIRST_COLUMN
        rounded = gl.convert_layout(acc.to(out.dtype.element_ty), wide)
        work_items.write_rows(rounded, out, stored.valid, gl.arange(0, WIDTH, gl.SliceLayout(0, wide))[None, :], WIDTH)
        if row_max is not None:
            logs = row_max + gl.log2(row_sum)
            lse = outputs.lse + rows.tokens * layout.lse_token + rows.q_heads * layout.lse_head
            gl.store(lse, logs * layout.lse_scale, rows.valid & (layout.lse_scale != 0))
    else:
        partial = work_items.partial_rows(work.slot, work.head, heads, layout.tile_rows, offsets)
        dims = gl.arange(0, WIDTH, gl.SliceLayout(0, acc_layout))[None, :]
        work_items.write_rows(acc, outputs.partials + partial * SHAPE.VALUE + FIRST_COLUMN, rows.valid, dims, WIDTH)
        if row_max is not None:
            work_items.write_stats(outputs.partials + layout.stats_at, partial, row_max, row_sum, rows.valid)


@gluon.jit
def _follow(
    shared: Shared, handover: Handover, grid: Grid, outputs: Outputs, SHAPE: gl.constexpr, UNIT: gl.constexpr
) -> None:
    """MLA's second consumer."""
    values, full, empty = shared.v, shared.full, shared.empty
    KEYS: gl.constexpr = values.shape[1]
    WIDTH: gl.constexpr = values.shape[2]
    per_row: gl.constexpr = gl.SliceLayout(1, _mma_layout(WIDTH))
    count, handed = 0, 0
    for turn in range(pipeline.turns(grid.programs)):
        work = work_items.read_work_item(grid.table, pipeline.program_of(turn), grid.heads)
        acc = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, _mma_layout(WIDTH))
        for _ in range(work.kv_start, work.kv_end, KEYS):
            mbarrier.wait(full.index(PROBS), handed & 1)
            v = values.index(count % STAGES)
            acc = warpgroup_mma(handover.probs, v, _scaled(acc, handover.factors.load(per_row)))
            release(empty.index(KEYS_AT + count % STAGES))
            mbarrier.arrive(empty.index(PROBS), count=2)
            count, handed = count + 1, handed + 1
        mbarrier.wait(full.index(PROBS), handed & 1)
        acc = _scaled(acc, handover.factors.load(per_row))
        release(empty.index(PROBS), 2)
        handed += 1
        _epilogue(acc, None, None, work, grid.heads, outputs, 0, WIDTH, SHAPE, UNIT)


@gluon.jit
def _lead(
    shared: Shared, handover: Handover, grid: Grid, scoring: Scoring, outputs: Outputs,
    PART: gl.constexpr, SHAPE: gl.constexpr, MODS: gl.constexpr, UNIT: gl.constexpr,
) -> None:  # fmt: skip
    values, full, empty = shared.v, shared.full, shared.empty
    KEYS: gl.constexpr = values.shape[1]
    WIDTH: gl.constexpr = values.shape[2]
    per_row: gl.constexpr = gl.SliceLayout(1, _mma_layout(KEYS))
    probs_layout: gl.constexpr = gl.DotOperandLayout(0, _mma_layout(WIDTH), 2)
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, _mma_layout(KEYS)))
    count, tiles = 0, 0
    for turn in range(pipeline.turns(grid.programs)):
        work = work_items.read_work_item(grid.table, pipeline.program_of(turn), grid.heads)
        low, high = work.kv_start, work.kv_end
        rows = work_items.describe_rows(PART * GROUP_ROWS + gl.arange(0, GROUP_ROWS, per_row), work, SHAPE.GROUP)
        slopes = load_slopes(scoring.constants, rows, MODS)
        context = Context(work, rows, columns, scoring.scale, slopes, scoring.score_args, scoring.mask_args)
        row_max = gl.full([GROUP_ROWS], float("-inf"), gl.float32, per_row)
        row_sum = gl.zeros([GROUP_ROWS], gl.float32, per_row)
        acc = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, _mma_layout(WIDTH))
        if low < high:
            mbarrier.wait(full.index(QUERIES), tiles & 1)
            tiles += 1
        if SHAPE.LATENT:
            for start in range(low, high, KEYS):
                pipeline.await_block(full, KEYS_AT, count)
                scores = warpgroup_mma_wait(0, (_start_scores(shared, count, PART, SHAPE),))
                exact, rescale, row_max, row_sum = online_softmax.update(
                    scores, row_max, row_sum, start, context, None, MODS
                )
                rounded = exact.to(values.dtype)
                probs, v = gl.convert_layout(rounded, probs_layout), shared.k_first.index(count % STAGES)
                next_acc = warpgroup_mma(probs, v, _scaled(acc, rescale), is_async=True)
                _hand_over(shared, handover, count + turn, rescale, rounded)
                mbarrier.arrive(empty.index(QUERIES), count=2, pred=start + KEYS >= high)
                acc, probs = warpgroup_mma_wait(0, (next_acc, probs))
                release(empty.index(KEYS_AT + count % STAGES))
                count += 1
        elif low < high:
            pipeline.await_block(full, KEYS_AT, count)
            scores = warpgroup_mma_wait(0, (_start_scores(shared, count, PART, SHAPE),))
            release(empty.index(KEYS_AT + count % STAGES))
            mbarrier.arrive(empty.index(QUERIES), pred=low + KEYS >= high)
            exact, rescale, row_max, row_sum = online_softmax.update(scores, row_max, row_sum, low, context, None, MODS)
            packed = _packed(gl.convert_layout(exact.to(values.dtype), probs_layout), values)
            for start in range(low + KEYS, high, KEYS):
                probs = _unpacked(packed, values)
                pipeline.await_block(full, KEYS_AT, count + 1)
                pipeline.await_tensor_cores(PART)
                next_scores = _start_scores(shared, count + 1, PART, SHAPE)
                acc = _scaled(acc, rescale)
                pipeline.await_block(full, VALUES_AT, count)
                next_acc = warpgroup_mma(probs, values.index(count % STAGES), acc, is_async=True)
                pipeline.yield_tensor_cores(PART)
                scores = warpgroup_mma_wait(1, (next_scores,))
                release(empty.index(KEYS_AT + (count + 1) % STAGES))
                mbarrier.arrive(empty.index(QUERIES), pred=start + KEYS >= high)
                exact, rescale, row_max, row_sum = online_softmax.update(
                    scores, row_max, row_sum, start, context, None, MODS
                )
                # This returns at once, but its loop keeps ptxas from waiting for the PV MMA before the softmax.
                pipeline.await_block(full, VALUES_AT, count)
                acc, probs, exact = warpgroup_mma_wait(0, (next_acc, probs, exact))
                release(empty.index(VALUES_AT + count % STAGES))
                packed = _packed(gl.convert_layout(exact.to(values.dtype), probs_layout), values)
                count += 1
            acc = _scaled(acc, rescale)
            pipeline.await_block(full, VALUES_AT, count)
            acc = warpgroup_mma(_unpacked(packed, values), values.index(count % STAGES), acc)
            release(empty.index(VALUES_AT + count % STAGES))
            count += 1

        if len(scoring.prefix) > 0:
            places, joins = online_softmax.prefix_rows(context, grid.heads, SHAPE.GROUP)
            prefix_logs = gl.load(scoring.prefix[1] + places, joins, float("-inf"))
        factors, prefix_factors, row_max, row_sum = online_softmax.finish(
            row_max, row_sum, scoring.out_scale, scoring.sinks[0] if len(scoring.sinks) > 0 else None,
            prefix_logs if len(scoring.prefix) > 0 else None, context, MODS,
        )  # fmt: skip
        if SHAPE.LATENT:
            _hand_over(shared, handover, count + turn, factors, None)
        acc = _scaled(acc, factors)
        if len(scoring.prefix) > 0:
            acc += _scaled(_read_like(acc, scoring.prefix[0] + places * WIDTH, joins), prefix_factors)
        _epilogue(acc, row_max, row_sum, work, grid.heads, outputs, PART * GROUP_ROWS, 0, SHAPE, UNIT)


@gluon.jit
def consume(
    shared: Shared, handover: Handover, grid: Grid, scoring: Scoring, outputs: Outputs,
    PART: gl.constexpr, SHAPE: gl.constexpr, MODS: gl.constexpr, UNIT: gl.constexpr,
) -> None:  # fmt: skip
    if SHAPE.LATENT and PART == 1:
        _follow(shared, handover, grid, outputs, SHAPE, UNIT)
    else:
        if PART == 1:  # The first consumer starts the ping-pong.
            pipeline.yield_tensor_cores(PART)
        _lead(shared, handover, grid, scoring, outputs, PART, SHAPE, MODS, UNIT)
        if PART == 0 and not SHAPE.LATENT:  # It also takes the last yield, which leaves both barriers idle.
            pipeline.await_tensor_cores(PART)
