"""The entry point, which has the parameters of the portable kernel."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ferrule.attention import steps
from ferrule.attention.hopper.computing import compute
from ferrule.attention.hopper.gathering import gather
from ferrule.attention.hopper.rings import GROUP_ROWS, GROUP_THREADS, STAGES, barriers, buffers

COMPUTING_REGISTERS, COPYING_REGISTERS = gl.constexpr(224), gl.constexpr(56)


@gluon.jit(do_not_specialize=steps.UNSPECIALIZED)
def attend_on_hopper(
    q: tl.tensor,
    q_rest: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    scale: tl.tensor,
    rest_scale: tl.tensor,
    out_scale: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    partials: tl.tensor,
    table: tl.tensor,
    mask: tl.tensor,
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
    lse_scale: tl.tensor,
    cap: tl.tensor,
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
) -> None:
    dtype: gl.constexpr = q.dtype.element_ty
    WIDTH: gl.constexpr = FIRST // 2 if LATENT else FIRST  # For MLA, `values` has the second half of the keys.
    q_firsts, k_firsts = buffers(dtype, 2, GROUP_ROWS, WIDTH), buffers(dtype, STAGES, KEYS, WIDTH)
    q_seconds = buffers(dtype, ROWS // GROUP_ROWS, GROUP_ROWS, REST) if REST else q_firsts
    k_seconds = buffers(dtype, STAGES, KEYS, REST) if REST else k_firsts
    values = buffers(dtype, STAGES, KEYS, WIDTH if LATENT else VALUE)
    shared = q_firsts, q_seconds, k_firsts, k_seconds, values, barriers(GROUP_THREADS), barriers(2)
    if LATENT:
        factors = gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        handover = buffers(dtype, 1, GROUP_ROWS, KEYS).index(0), factors
    else:
        handover = programs
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    work, variant = (table, programs, heads), (window, table + constants_at, scale * steps.LOG2_E, cap, out_scale)
    queries = q, q_rest if LATENT else q, q_token, q_head, rest_token, rest_head
    cache = k, v, table + pages_at, k_page, k_slot, k_head, v_page, v_slot, v_head, v_start
    results = out, lse, partials, out_token, out_head, lse_token, lse_head, lse_scale, tile_rows, partial_lses
    state = shared, handover, work, variant, results
    gl.warp_specialize(
        [
            (compute, (state, 0, GROUP, REST, LATENT, MASK, POSITIONS, WINDOW, CAP, UNIT)),
            (compute, (state, 1, GROUP, REST, LATENT, MASK, POSITIONS, WINDOW, CAP, UNIT)),
            (gather, (shared, work, queries, cache, GROUP, PAGE, REST, LATENT, MASK, UNIT, WIDE, ALIKE)),
        ],
        [4, 4],
        [COMPUTING_REGISTERS, COPYING_REGISTERS],
    )
