"""The attention kernel for Hopper, in Gluon, Triton's dialect with explicit layouts and asynchrony.

Four warps only copy: they gather pages into a ring of buffers in shared memory. Eight compute. With 128 rows they are
two groups that go at their own pace, so that one's softmax runs beside the other's products, and each group also starts
a block's scores before the previous block's values. MLA's 512 columns need both groups for one tile of 64 rows.

The parameters are those of the portable kernel. A block of the grid takes several programs in turn.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ferrule.attention import steps

STAGES = gl.constexpr(2)
GROUP_ROWS = gl.constexpr(64)
COPIER_REGISTERS, COMPUTING_REGISTERS = gl.constexpr(56), gl.constexpr(224)
# Places in the arrays of barriers: the queries, then each stage of the keys and of the values.
QUERIES, KEYS_AT, VALUES_AT = gl.constexpr(0), gl.constexpr(1), gl.constexpr(3)


@gluon.constexpr_function
def _rows_layout(warps: int) -> gl.BlockedLayout:
    """Each thread has 16 bytes of a row, and eight of them a cache line."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _product_layout(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, columns * 4 // warps, 16])


@gluon.jit
def _buffers(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], layout)


@gluon.jit
def _turn(round):
    """Programs are sorted by length, so going back and forth over the blocks evens out their shares."""
    block, blocks = gl.program_id(0), gl.num_programs(0)
    return round * blocks + gl.where(round % 2 == 0, block, blocks - 1 - block)


@gluon.jit
def _rounds(programs):
    whole = programs // gl.num_programs(0)
    return whole + (_turn(whole) < programs).to(gl.int32)


@gluon.jit
def _copy(buffer, starts, live):
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, starts.type.layout.parent))
    async_copy.async_copy_global_to_shared(buffer, starts[:, None] + columns[None, :], live[:, None])


@gluon.jit
def _gather(
    shared,
    work,
    queries,
    cache,
    GROUP: gl.constexpr,
    PAGE: gl.constexpr,
    REST: gl.constexpr,
    LATENT: gl.constexpr,
    MASK: gl.constexpr,
    UNIT: gl.constexpr,
    WIDE: gl.constexpr,
    ALIKE: gl.constexpr,
):
    q_firsts, q_seconds, k_firsts, k_seconds, values, filled, freed = shared
    table, programs, heads = work
    q, q_rest, q_token, q_head, rest_token, rest_head = queries
    k, v, page_ids, k_page, k_slot, k_head, v_page, v_slot, v_head, v_start = cache
    KEYS: gl.constexpr = k_firsts.shape[1]
    FIRST: gl.constexpr = k_firsts.shape[2]
    GROUPS: gl.constexpr = q_firsts.shape[0]
    index: gl.constexpr = gl.int64 if WIDE else gl.int32
    across: gl.constexpr = gl.SliceLayout(1, _rows_layout(4))
    within = gl.arange(0, KEYS, across)
    k_strides, v_strides = (
        (k_page.to(index) * UNIT, k_slot.to(index) * UNIT),
        (v_page.to(index) * UNIT, v_slot.to(index) * UNIT),
    )
    count, tiles = 0, 0
    for round in range(_rounds(programs)):
        tile, stretch, _ = steps.read_record(table, _turn(round), heads)
        low, high = stretch[0], stretch[1]
        pages = steps.find_pages(low + within, stretch, page_ids, PAGE, MASK)
        k_base, v_base = k + tile[4] * k_head * UNIT, v + (tile[4] * v_head + v_start) * UNIT
        if low < high:
            mbarrier.wait(freed.index(QUERIES), tiles & 1 ^ 1)
            for group in gl.static_range(GROUPS):
                rows = steps.describe_rows(group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, across), tile, GROUP)
                q_rows = q + (rows[2] * q_token + rows[3] * q_head) * UNIT
                _copy(q_firsts.index(group), q_rows, rows[0])
                if REST:
                    rests = q_rest + (rows[2] * rest_token + rows[3] * rest_head) * UNIT if LATENT else q_rows + FIRST
                    _copy(q_seconds.index(group), rests, rows[0])
            async_copy.mbarrier_arrive(filled.index(QUERIES), increment_count=False)
            tiles += 1
        for start in range(low, high, KEYS):
            stage, phase, live = count % STAGES, count // STAGES & 1 ^ 1, start + within < high
            k_offsets = steps.find_offsets(start, within, pages, stretch, k_strides, PAGE, MASK)
            v_offsets = k_offsets if ALIKE else steps.find_offsets(start, within, pages, stretch, v_strides, PAGE, MASK)
            pages = steps.find_pages(start + KEYS + within, stretch, page_ids, PAGE, MASK)
            mbarrier.wait(freed.index(KEYS_AT + stage), phase)
            _copy(k_firsts.index(stage), k_base + k_offsets, live)
            if REST:
                _copy(k_seconds.index(stage), v_base + v_offsets if LATENT else k_base + k_offsets + FIRST, live)
            async_copy.mbarrier_arrive(filled.index(KEYS_AT + stage), increment_count=False)
            if not LATENT:
                mbarrier.wait(freed.index(VALUES_AT + stage), phase)
                _copy(values.index(stage), v_base + v_offsets, live)
                async_copy.mbarrier_arrive(filled.index(VALUES_AT + stage), increment_count=False)
            count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _await(filled, at: gl.constexpr, count):
    mbarrier.wait(filled.index(at + count % STAGES), count // STAGES & 1)


@gluon.jit
def _release(barrier):
    gl.thread_barrier()  # one thread arrives for the group
    mbarrier.arrive(barrier)


@gluon.jit
def _start_scores(shared, count, PART: gl.constexpr, REST: gl.constexpr, layout: gl.constexpr):
    q_firsts, q_seconds, k_firsts, k_seconds, _, filled, _ = shared
    _await(filled, KEYS_AT, count)
    blank = gl.full([GROUP_ROWS, k_firsts.shape[1]], 0.0, gl.float32, layout)
    keys = k_firsts.index(count % STAGES).permute((1, 0))
    scores = warpgroup_mma(q_firsts.index(PART), keys, blank, use_acc=False, is_async=True)
    if REST:
        scores = warpgroup_mma(
            q_seconds.index(PART), k_seconds.index(count % STAGES).permute((1, 0)), scores, is_async=True
        )
    return scores


@gluon.jit
def _compute(
    shared,
    work,
    variant,
    results,
    PART: gl.constexpr,
    GROUP: gl.constexpr,
    REST: gl.constexpr,
    LATENT: gl.constexpr,
    MASK: gl.constexpr,
    POSITIONS: gl.constexpr,
    WINDOW: gl.constexpr,
    CAP: gl.constexpr,
    UNIT: gl.constexpr,
):
    k_firsts, values, filled, freed = shared[2], shared[4], shared[5], shared[6]
    table, programs, heads = work
    window, constants, scale, cap, out_scale = variant
    out, lse, partials, out_token, out_head, lse_token, lse_head, lse_scale, tile_rows, partial_lses = results
    KEYS: gl.constexpr = k_firsts.shape[1]
    VALUE: gl.constexpr = k_firsts.shape[2] if LATENT else values.shape[2]
    of_scores: gl.constexpr = _product_layout(KEYS, gl.num_warps())
    of_mixed: gl.constexpr = _product_layout(VALUE, gl.num_warps())
    of_weights: gl.constexpr = gl.DotOperandLayout(0, of_mixed, 2)
    per_row: gl.constexpr = gl.SliceLayout(1, of_scores)
    per_mixed_row: gl.constexpr = gl.SliceLayout(1, of_mixed)
    own_rows = PART * GROUP_ROWS + gl.arange(0, GROUP_ROWS, per_row)
    within = gl.arange(0, KEYS, gl.SliceLayout(0, of_scores))
    count, tiles = 0, 0
    for round in range(_rounds(programs)):
        tile, stretch, edges = steps.read_record(table, _turn(round), heads)
        low, high = stretch[0], stretch[1]
        rows = steps.describe_rows(own_rows, tile, GROUP)
        slopes = steps.read_slopes(constants, rows) if POSITIONS == "ALIBI" else 0.0
        context, shaping = (tile, stretch, edges, table, table, window), (scale, cap, slopes)
        peak = gl.full([GROUP_ROWS], float("-inf"), gl.float32, per_row)
        total = gl.zeros([GROUP_ROWS], gl.float32, per_row)
        mixed = gl.zeros([GROUP_ROWS, VALUE], gl.float32, of_mixed)
        if low < high:
            mbarrier.wait(filled.index(QUERIES), tiles & 1)
            tiles += 1
        if LATENT:
            for start in range(low, high, KEYS):
                scores = warpgroup_mma_wait(0, (_start_scores(shared, count, PART, REST, of_scores),))
                exact, decay, peak, total = steps.weigh(
                    scores, peak, total, start, within, rows, context, shaping, MASK, POSITIONS, WINDOW, CAP
                )
                values.index(0).store(exact.to(values.dtype))  # Each group has half of the weights, and needs all.
                fence_async_shared()
                gl.thread_barrier()
                mbarrier.arrive(freed.index(QUERIES), pred=start + KEYS >= high)
                mixed *= gl.convert_layout(decay, per_mixed_row)[:, None]
                mixed = warpgroup_mma(values.index(0), k_firsts.index(count % STAGES), mixed)
                _release(freed.index(KEYS_AT + count % STAGES))
                count += 1
        elif low < high:
            scores = warpgroup_mma_wait(0, (_start_scores(shared, count, PART, REST, of_scores),))
            _release(freed.index(KEYS_AT + count % STAGES))
            mbarrier.arrive(freed.index(QUERIES), pred=low + KEYS >= high)
            exact, decay, peak, total = steps.weigh(
                scores, peak, total, low, within, rows, context, shaping, MASK, POSITIONS, WINDOW, CAP
            )
            weights = gl.convert_layout(exact.to(values.dtype), of_weights)
            for start in range(low + KEYS, high, KEYS):
                coming = _start_scores(shared, count + 1, PART, REST, of_scores)
                mixed *= gl.convert_layout(decay, per_mixed_row)[:, None]
                _await(filled, VALUES_AT, count)
                mixing = warpgroup_mma(weights, values.index(count % STAGES), mixed, is_async=True)
                scores = warpgroup_mma_wait(1, (coming,))
                _release(freed.index(KEYS_AT + (count + 1) % STAGES))
                mbarrier.arrive(freed.index(QUERIES), pred=start + KEYS >= high)
                exact, decay, peak, total = steps.weigh(
                    scores, peak, total, start, within, rows, context, shaping, MASK, POSITIONS, WINDOW, CAP
                )
                # This returns at once, but its loop keeps ptxas from waiting for the product before the softmax.
                _await(filled, VALUES_AT, count)
                mixed, weights, exact = warpgroup_mma_wait(0, (mixing, weights, exact))
                _release(freed.index(VALUES_AT + count % STAGES))
                weights = gl.convert_layout(exact.to(values.dtype), of_weights)
                count += 1
            mixed *= gl.convert_layout(decay, per_mixed_row)[:, None]
            _await(filled, VALUES_AT, count)
            mixed = warpgroup_mma(weights, values.index(count % STAGES), mixed)
            _release(freed.index(VALUES_AT + count % STAGES))
            count += 1

        factors, logs = steps.conclude(peak, total, out_scale, slopes, tile, POSITIONS, CAP)
        mixed *= gl.convert_layout(factors, per_mixed_row)[:, None]
        if tile[5] < 0:
            of_rows: gl.constexpr = of_mixed if LATENT else _rows_layout(gl.num_warps())
            moved = steps.describe_rows(
                PART * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, of_rows)), tile, GROUP
            )
            starts = out + (moved[2] * out_token + moved[3] * out_head) * UNIT
            columns = gl.arange(0, VALUE, gl.SliceLayout(0, of_rows))[None, :]
            steps.write_rows(
                gl.convert_layout(mixed.to(out.dtype.element_ty), of_rows), starts, moved[0], columns, VALUE
            )
            gl.store(lse + rows[2] * lse_token + rows[3] * lse_head, logs * lse_scale, rows[0] & (lse_scale != 0))
        else:
            places = steps.partial_places(tile[5], tile[4], heads, tile_rows, own_rows)
            part_starts = gl.convert_layout(partials + places * VALUE, per_mixed_row)
            part_columns = gl.arange(0, VALUE, gl.SliceLayout(0, of_mixed))[None, :]
            steps.write_rows(mixed, part_starts, gl.convert_layout(rows[0], per_mixed_row), part_columns, VALUE)
            gl.store(partials + partial_lses + places, logs, rows[0])


@gluon.jit(do_not_specialize=steps.UNSPECIALIZED)
def attend_on_hopper(
    q,
    q_rest,
    k,
    v,
    out,
    lse,
    partials,
    table,
    mask,
    q_token: tl.int64,
    q_head: tl.int64,
    rest_token: tl.int64,
    rest_head: tl.int64,
    out_token: tl.int64,
    out_head: tl.int64,
    k_page: tl.int64,
    k_slot: tl.int64,
    k_head: tl.int64,
    v_page: tl.int64,
    v_slot: tl.int64,
    v_head: tl.int64,
    v_start: tl.int64,
    lse_token: tl.int64,
    lse_head: tl.int64,
    scale,
    rest_scale,
    out_scale,
    lse_scale,
    cap,
    window: tl.int32,
    heads: tl.int32,
    tile_rows: tl.int32,
    partial_lses: tl.int64,
    constants_at: tl.int32,
    items_at: tl.int32,
    pages_at: tl.int32,
    programs: tl.int32,
    load: tl.int32,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    FIRST: tl.constexpr,
    REST: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    MASK: tl.constexpr,
    POSITIONS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    FP8: tl.constexpr,
    UNIT: tl.constexpr,
    WIDE: tl.constexpr,
    ALIKE: tl.constexpr,
    PDL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    dtype: gl.constexpr = q.dtype.element_ty
    GROUPS: gl.constexpr = ROWS // GROUP_ROWS
    q_firsts, k_firsts = _buffers(dtype, GROUPS, GROUP_ROWS, FIRST), _buffers(dtype, STAGES, KEYS, FIRST)
    q_seconds = _buffers(dtype, GROUPS, GROUP_ROWS, REST) if REST else q_firsts
    k_seconds = _buffers(dtype, STAGES, KEYS, REST) if REST else k_firsts
    values = _buffers(dtype, 1, GROUP_ROWS, KEYS) if LATENT else _buffers(dtype, STAGES, KEYS, VALUE)
    filled = gl.allocate_shared_memory(gl.int64, [1 + 2 * STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [1 + 2 * STAGES, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(1 + 2 * STAGES):
        mbarrier.init(filled.index(each), count=128)
        mbarrier.init(freed.index(each), count=GROUPS)
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    shared, work = (q_firsts, q_seconds, k_firsts, k_seconds, values, filled, freed), (table, programs, heads)
    queries = q, q_rest if LATENT else q, q_token, q_head, rest_token, rest_head
    cache = k, v, table + pages_at, k_page, k_slot, k_head, v_page, v_slot, v_head, v_start
    variant = window, table + constants_at, scale, cap, out_scale
    results = out, lse, partials, out_token, out_head, lse_token, lse_head, lse_scale, tile_rows, partial_lses
    if LATENT:
        gl.warp_specialize(
            [
                (
                    _compute,
                    (shared, work, variant, results, 0, GROUP, REST, LATENT, MASK, POSITIONS, WINDOW, CAP, UNIT),
                ),
                (_gather, (shared, work, queries, cache, GROUP, PAGE, REST, LATENT, MASK, UNIT, WIDE, ALIKE)),
            ],
            [4],
            [COPIER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _compute,
                    (shared, work, variant, results, 0, GROUP, REST, LATENT, MASK, POSITIONS, WINDOW, CAP, UNIT),
                ),
                (
                    _compute,
                    (shared, work, variant, results, 1, GROUP, REST, LATENT, MASK, POSITIONS, WINDOW, CAP, UNIT),
                ),
                (_gather, (shared, work, queries, cache, GROUP, PAGE, REST, LATENT, MASK, UNIT, WIDE, ALIKE)),
            ],
            [4, 4],
            [COMPUTING_REGISTERS, COPIER_REGISTERS],
        )
