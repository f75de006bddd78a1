"""The warps that copy queries, keys and values into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ferrule.attention import steps
from ferrule.attention.hopper.rings import BY_ROWS, GROUP_ROWS, KEYS_AT, QUERIES, STAGES, VALUES_AT, program_of, turns


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, starts: gl.tensor, live: gl.tensor) -> None:
    """What is not live is filled with zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, BY_ROWS))
    async_copy.async_copy_global_to_shared(buffer, starts[:, None] + columns[None, :], live[:, None])


@gluon.jit
def _copy_queries(
    shared: gl.tuple,
    queries: gl.tuple,
    tile: gl.tuple,
    GROUP: gl.constexpr,
    REST: gl.constexpr,
    LATENT: gl.constexpr,
    UNIT: gl.constexpr,
) -> None:
    """Each group has rows of its own. For MLA there is one tile, in two halves of the columns."""
    q, q_rest, q_token, q_head, rest_token, rest_head = queries
    WIDTH: gl.constexpr = shared[0].shape[2]
    within = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, BY_ROWS))
    for part in gl.static_range(2):
        real, _, tokens, q_heads, _ = steps.describe_rows(within if LATENT else part * GROUP_ROWS + within, tile, GROUP)
        starts = q + (tokens * q_token + q_heads * q_head) * UNIT
        _copy(shared[0].index(part), starts + part * WIDTH if LATENT else starts, real)
        if REST and not LATENT:
            _copy(shared[1].index(part), starts + WIDTH, real)
    if LATENT:
        _copy(shared[1].index(0), q_rest + (tokens * rest_token + q_heads * rest_head) * UNIT, real)


@gluon.jit
def gather(
    shared: gl.tuple,
    work: gl.tuple,
    queries: gl.tuple,
    cache: gl.tuple,
    GROUP: gl.constexpr,
    PAGE: gl.constexpr,
    REST: gl.constexpr,
    LATENT: gl.constexpr,
    MASK: gl.constexpr,
    UNIT: gl.constexpr,
    WIDE: gl.constexpr,
    ALIKE: gl.constexpr,
) -> None:
    _, _, k_firsts, k_seconds, values, filled, freed = shared
    table, programs, heads = work
    k, v, page_ids, k_page, k_slot, k_head, v_page, v_slot, v_head, v_start = cache
    KEYS: gl.constexpr = k_firsts.shape[1]
    WIDTH: gl.constexpr = k_firsts.shape[2]
    k_strides, v_strides = steps.narrowed(k_page, k_slot, UNIT, WIDE), steps.narrowed(v_page, v_slot, UNIT, WIDE)
    within = gl.arange(0, KEYS, gl.SliceLayout(1, BY_ROWS))
    count, tiles = 0, 0
    for turn in range(turns(programs)):
        tile, stretch = steps.read_record(table, program_of(turn), heads)[:2]
        low, high = stretch[0], stretch[1]
        pages = steps.find_pages(low + within, stretch, page_ids, PAGE, MASK)
        k_base, v_base = k + tile[4] * k_head * UNIT, v + (tile[4] * v_head + v_start) * UNIT
        if low < high:
            mbarrier.wait(freed.index(QUERIES), tiles & 1 ^ 1)
            _copy_queries(shared, queries, tile, GROUP, REST, LATENT, UNIT)
            async_copy.mbarrier_arrive(filled.index(QUERIES), increment_count=False)
            tiles += 1
        for start in range(low, high, KEYS):
            stage, phase, live = count % STAGES, count // STAGES & 1 ^ 1, start + within < high
            k_offsets = steps.find_offsets(start, within, pages, stretch, k_strides, PAGE, MASK)
            v_offsets = k_offsets if ALIKE else steps.find_offsets(start, within, pages, stretch, v_strides, PAGE, MASK)
            pages = steps.find_pages(start + KEYS + within, stretch, page_ids, PAGE, MASK)
            mbarrier.wait(freed.index(KEYS_AT + stage), phase)
            _copy(k_firsts.index(stage), k_base + k_offsets, live)
            if LATENT:
                _copy(values.index(stage), k_base + k_offsets + WIDTH, live)
            if REST:
                _copy(k_seconds.index(stage), v_base + v_offsets if LATENT else k_base + k_offsets + WIDTH, live)
            async_copy.mbarrier_arrive(filled.index(KEYS_AT + stage), increment_count=False)
            if not LATENT:
                mbarrier.wait(freed.index(VALUES_AT + stage), phase)
                _copy(values.index(stage), v_base + v_offsets, live)
                async_copy.mbarrier_arrive(filled.index(VALUES_AT + stage), increment_count=False)
            count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
