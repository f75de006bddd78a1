"""The two groups of warps that compute.

Each has 64 rows, and starts a block's scores before the previous block's values. The sums of MLA's 512 columns fit no
one group, so there the first finds the weights for both, and each sums half of the columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ferrule.attention import steps
from ferrule.attention.hopper.rings import (
    BY_ROWS,
    GROUP_ROWS,
    GROUP_THREADS,
    KEYS_AT,
    QUERIES,
    STAGES,
    VALUES_AT,
    WEIGHTS,
    await_block,
    program_of,
    release,
    turns,
)


@gluon.constexpr_function
def _of_product(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _scaled(mixed: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return mixed * gl.convert_layout(factors, gl.SliceLayout(1, mixed.type.layout))[:, None]


@gluon.jit
def _start_scores(
    shared: gl.tuple, count: gl.tensor, PART: gl.constexpr, REST: gl.constexpr, LATENT: gl.constexpr
) -> gl.tensor:
    q_firsts, q_seconds, k_firsts, k_seconds, values, filled, _ = shared
    KEYS: gl.constexpr = k_firsts.shape[1]
    await_block(filled, KEYS_AT, count)
    blank, stage = gl.zeros([GROUP_ROWS, KEYS], gl.float32, _of_product(KEYS)), count % STAGES
    scores = warpgroup_mma(
        q_firsts.index(PART), k_firsts.index(stage).permute((1, 0)), blank, use_acc=False, is_async=True
    )
    if LATENT:
        scores = warpgroup_mma(q_firsts.index(1), values.index(stage).permute((1, 0)), scores, is_async=True)
    if REST:
        scores = warpgroup_mma(q_seconds.index(PART), k_seconds.index(stage).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _offer(
    handover: gl.tuple,
    filled: gl.shared_memory_descriptor,
    freed: gl.shared_memory_descriptor,
    handed: gl.tensor,
    factors: gl.tensor,
    weights: gl.tensor,
) -> None:
    """Gives the second group what to multiply its sums by, and the weights of a block if there is one."""
    mbarrier.wait(freed.index(WEIGHTS), handed & 1 ^ 1)
    handover[1].store(factors)
    if weights is not None:
        handover[0].store(weights)
        fence_async_shared()
    release(filled.index(WEIGHTS), GROUP_THREADS)


@gluon.jit
def _write(
    mixed: gl.tensor,
    logs: gl.tensor,
    tile: gl.tuple,
    heads: gl.tensor,
    results: gl.tuple,
    FIRST_ROW: gl.constexpr,
    FIRST_COLUMN: gl.constexpr,
    VALUE: gl.constexpr,
    GROUP: gl.constexpr,
    UNIT: gl.constexpr,
) -> None:
    out, lse, partials, out_token, out_head, lse_token, lse_head, lse_scale, tile_rows, partial_lses = results
    WIDTH: gl.constexpr = mixed.shape[1]
    of_mixed: gl.constexpr = mixed.type.layout
    within = FIRST_ROW + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, of_mixed))
    real, _, tokens, q_heads, _ = steps.describe_rows(within, tile, GROUP)
    if logs is not None:
        logs = gl.convert_layout(logs, within.type.layout)
    if tile[5] < 0:
        wide: gl.constexpr = BY_ROWS if WIDTH == VALUE else of_mixed  # MLA has no shared memory left to convert in
        rows = steps.describe_rows(FIRST_ROW + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, wide)), tile, GROUP)
        starts = out + (rows[2] * out_token + rows[3] * out_head) * UNIT + FIRST_COLUMN
        rounded = gl.convert_layout(mixed.to(out.dtype.element_ty), wide)
        steps.write_rows(rounded, starts, rows[0], gl.arange(0, WIDTH, gl.SliceLayout(0, wide))[None, :], WIDTH)
        if logs is not None:
            gl.store(lse + tokens * lse_token + q_heads * lse_head, logs * lse_scale, real & (lse_scale != 0))
    else:
        places = steps.partial_places(tile[5], tile[4], heads, tile_rows, within)
        columns = gl.arange(0, WIDTH, gl.SliceLayout(0, of_mixed))[None, :]
        steps.write_rows(mixed, partials + places * VALUE + FIRST_COLUMN, real, columns, WIDTH)
        if logs is not None:
            gl.store(partials + partial_lses + places, logs, real)


@gluon.jit
def _follow(
    shared: gl.tuple, handover: gl.tuple, work: gl.tuple, results: gl.tuple, GROUP: gl.constexpr, UNIT: gl.constexpr
) -> None:
    """MLA's second group."""
    values, filled, freed = shared[4], shared[5], shared[6]
    table, programs, heads = work
    KEYS: gl.constexpr = values.shape[1]
    WIDTH: gl.constexpr = values.shape[2]
    per_row: gl.constexpr = gl.SliceLayout(1, _of_product(WIDTH))
    count, handed = 0, 0
    for turn in range(turns(programs)):
        tile, stretch = steps.read_record(table, program_of(turn), heads)[:2]
        mixed = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, _of_product(WIDTH))
        for _ in range(stretch[0], stretch[1], KEYS):
            mbarrier.wait(filled.index(WEIGHTS), handed & 1)
            mixed = warpgroup_mma(handover[0], values.index(count % STAGES), _scaled(mixed, handover[1].load(per_row)))
            release(freed.index(KEYS_AT + count % STAGES))
            mbarrier.arrive(freed.index(WEIGHTS), count=2)
            count, handed = count + 1, handed + 1
        mbarrier.wait(filled.index(WEIGHTS), handed & 1)
        mixed = _scaled(mixed, handover[1].load(per_row))
        release(freed.index(WEIGHTS), 2)
        handed += 1
        _write(mixed, None, tile, heads, results, 0, WIDTH, 2 * WIDTH, GROUP, UNIT)


@gluon.jit
def _lead(
    shared: gl.tuple,
    handover: gl.tuple,
    work: gl.tuple,
    variant: gl.tuple,
    results: gl.tuple,
    PART: gl.constexpr,
    GROUP: gl.constexpr,
    REST: gl.constexpr,
    LATENT: gl.constexpr,
    MASK: gl.constexpr,
    POSITIONS: gl.constexpr,
    WINDOW: gl.constexpr,
    CAP: gl.constexpr,
    UNIT: gl.constexpr,
) -> None:
    k_firsts, values, filled, freed = shared[2], shared[4], shared[5], shared[6]
    table, programs, heads = work
    window, constants, scale, cap, out_scale = variant
    KEYS: gl.constexpr = values.shape[1]
    WIDTH: gl.constexpr = values.shape[2]
    per_row: gl.constexpr = gl.SliceLayout(1, _of_product(KEYS))
    of_weights: gl.constexpr = gl.DotOperandLayout(0, _of_product(WIDTH), 2)
    within = gl.arange(0, KEYS, gl.SliceLayout(0, _of_product(KEYS)))
    count, tiles = 0, 0
    for turn in range(turns(programs)):
        tile, stretch, edges = steps.read_record(table, program_of(turn), heads)
        low, high = stretch[0], stretch[1]
        rows = steps.describe_rows(PART * GROUP_ROWS + gl.arange(0, GROUP_ROWS, per_row), tile, GROUP)
        slopes = steps.read_slopes(constants, rows) if POSITIONS == "ALIBI" else 0.0
        context = within, rows, tile, stretch, edges, window, scale, cap, slopes
        peak = gl.full([GROUP_ROWS], float("-inf"), gl.float32, per_row)
        total = gl.zeros([GROUP_ROWS], gl.float32, per_row)
        mixed = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, _of_product(WIDTH))
        if low < high:
            mbarrier.wait(filled.index(QUERIES), tiles & 1)
            tiles += 1
        if LATENT:
            for start in range(low, high, KEYS):
                scores = warpgroup_mma_wait(0, (_start_scores(shared, count, PART, REST, LATENT),))
                exact, decay, peak, total = steps.weigh(
                    scores, peak, total, start, context, None, MASK, POSITIONS, WINDOW, CAP
                )
                rounded = exact.to(values.dtype)
                _offer(handover, filled, freed, count + turn, decay, rounded)
                mbarrier.arrive(freed.index(QUERIES), count=2, pred=start + KEYS >= high)
                mixed = warpgroup_mma(
                    gl.convert_layout(rounded, of_weights), k_firsts.index(count % STAGES), _scaled(mixed, decay)
                )
                release(freed.index(KEYS_AT + count % STAGES))
                count += 1
        elif low < high:
            scores = warpgroup_mma_wait(0, (_start_scores(shared, count, PART, REST, LATENT),))
            release(freed.index(KEYS_AT + count % STAGES))
            mbarrier.arrive(freed.index(QUERIES), pred=low + KEYS >= high)
            exact, decay, peak, total = steps.weigh(
                scores, peak, total, low, context, None, MASK, POSITIONS, WINDOW, CAP
            )
            weights = gl.convert_layout(exact.to(values.dtype), of_weights)
            for start in range(low + KEYS, high, KEYS):
                coming = _start_scores(shared, count + 1, PART, REST, LATENT)
                mixed = _scaled(mixed, decay)
                await_block(filled, VALUES_AT, count)
                mixing = warpgroup_mma(weights, values.index(count % STAGES), mixed, is_async=True)
                scores = warpgroup_mma_wait(1, (coming,))
                release(freed.index(KEYS_AT + (count + 1) % STAGES))
                mbarrier.arrive(freed.index(QUERIES), pred=start + KEYS >= high)
                exact, decay, peak, total = steps.weigh(
                    scores, peak, total, start, context, None, MASK, POSITIONS, WINDOW, CAP
                )
                # This returns at once, but its loop keeps ptxas from waiting for the product before the softmax.
                await_block(filled, VALUES_AT, count)
                mixed, weights, exact = warpgroup_mma_wait(0, (mixing, weights, exact))
                release(freed.index(VALUES_AT + count % STAGES))
                weights = gl.convert_layout(exact.to(values.dtype), of_weights)
                count += 1
            mixed = _scaled(mixed, decay)
            await_block(filled, VALUES_AT, count)
            mixed = warpgroup_mma(weights, values.index(count % STAGES), mixed)
            release(freed.index(VALUES_AT + count % STAGES))
            count += 1

        factors, logs = steps.conclude(peak, total, out_scale, slopes, tile, POSITIONS, CAP)
        if LATENT:
            _offer(handover, filled, freed, count + turn, factors, None)
        _write(
            _scaled(mixed, factors), logs, tile, heads, results, PART * GROUP_ROWS, 0, WIDTH * (1 + LATENT), GROUP, UNIT
        )


@gluon.jit
def compute(
    state: gl.tuple,
    PART: gl.constexpr,
    GROUP: gl.constexpr,
    REST: gl.constexpr,
    LATENT: gl.constexpr,
    MASK: gl.constexpr,
    POSITIONS: gl.constexpr,
    WINDOW: gl.constexpr,
    CAP: gl.constexpr,
    UNIT: gl.constexpr,
) -> None:
    shared, handover, work, variant, results = state
    if LATENT and PART == 1:
        _follow(shared, handover, work, results, GROUP, UNIT)
    else:
        _lead(shared, handover, work, variant, results, PART, GROUP, REST, LATENT, MASK, POSITIONS, WINDOW, CAP, UNIT)
