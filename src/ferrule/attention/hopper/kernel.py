"""The entry point, which has the parameters of the portable kernel."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ferrule.attention import kernel_groups as groups
from ferrule.attention.hopper.consumer import consume
from ferrule.attention.hopper.pipeline import GROUP_ROWS, GROUP_THREADS, STAGES, barriers, buffers
from ferrule.attention.hopper.producer import produce
from ferrule.attention.hopper.tma_producer import produce_by_tma
from ferrule.attention.online_softmax import read_scale
from ferrule.attention.variants import LOG2_E

CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(224), gl.constexpr(56)


@gluon.jit(do_not_specialize=groups.UNSPECIALIZED)
def attend_on_hopper(
    q: tl.tensor, q_rest: tl.tensor, k: tl.tensor, v: tl.tensor,
    scale: tl.tensor, rest_scale: tl.tensor, out_scale: tl.tensor, out: tl.tensor, lse: tl.tensor,
    partials: tl.tensor, table: tl.tensor, mask: tl.tensor,
    sinks: tl.tensor, prefix_out: tl.tensor, prefix_lse: tl.tensor, block_table: tl.tensor, kv_lens: tl.tensor,
    own_table: tl.tensor, score_args: tl.tuple, mask_args: tl.tuple,
    SCORE_MODS: tl.constexpr, MASK_MODS: tl.constexpr, GAP: tl.constexpr,
    q_token: tl.int64, q_head: tl.int64, rest_token: tl.int64, rest_head: tl.int64,
    k_page: tl.int64, k_slot: tl.int64, k_head: tl.int64,
    v_page: tl.int64, v_slot: tl.int64, v_head: tl.int64, v_start: tl.int64,
    out_token: tl.int64, out_head: tl.int64, lse_token: tl.int64, lse_head: tl.int64,
    lse_scale: tl.tensor, stats_at: tl.int64, tile_rows: tl.int32,
    load: tl.int32, constants_at: tl.int32, items_at: tl.int32, pages_at: tl.int32, programs: tl.int32, heads: tl.int32,
    requests: tl.int32, queries: tl.int32, row_stride: tl.int32, capacity: tl.int32, pages: tl.int32,
    share: tl.tensor, shortest: tl.int32, extras: tl.int32, merges_at: tl.int32, merges: tl.int32,
    GROUP: tl.constexpr, PAGE: tl.constexpr, FIRST: tl.constexpr, REST: tl.constexpr, VALUE: tl.constexpr,
    LATENT: tl.constexpr, ROPE: tl.constexpr,
    FP8: tl.constexpr, UNIT: tl.constexpr, WIDE: tl.constexpr, ALIKE: tl.constexpr,
    HALVES: tl.constexpr, PAIRS: tl.constexpr, PTX: tl.constexpr,
    REQUESTS: tl.constexpr, PDL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    k_map: tl.tensor = None, v_map: tl.tensor = None,
) -> None:  # fmt: skip
    dtype: gl.constexpr = q.dtype.element_ty
    MODS: gl.constexpr = groups.Mods(SCORE_MODS, MASK_MODS, GAP)
    SHAPE: gl.constexpr = groups.HeadShape(GROUP, PAGE, FIRST, REST, VALUE, LATENT, ROPE)
    WIDTH: gl.constexpr = FIRST // 2 if LATENT else FIRST  # For MLA, `values` has the second half of the keys.
    q_firsts, k_firsts = buffers(dtype, 2, GROUP_ROWS, WIDTH), buffers(dtype, STAGES, KEYS, WIDTH)
    q_seconds = buffers(dtype, ROWS // GROUP_ROWS, GROUP_ROWS, REST) if REST else q_firsts
    k_seconds = buffers(dtype, STAGES, KEYS, REST) if REST else k_firsts
    values = buffers(dtype, STAGES, KEYS, WIDTH if LATENT else VALUE)
    shared = groups.Shared(q_firsts, q_seconds, k_firsts, k_seconds, values, barriers(GROUP_THREADS), barriers(2))
    if LATENT:
        factors = gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        handover = groups.Handover(buffers(dtype, 1, GROUP_ROWS, KEYS).index(0), factors)
    else:
        handover = groups.Handover((), ())
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    if block_table is not None:  # The schedule was made on the device, and has counted its work items.
        programs = gl.load(table + items_at) * heads
    grid = groups.Grid(table, programs, heads)
    scoring = groups.Scoring(
        table + constants_at, read_scale(scale) * LOG2_E, read_scale(out_scale), score_args, mask_args,
        () if sinks is None else (sinks,), () if prefix_lse is None else (prefix_out, prefix_lse),
    )  # fmt: skip
    q_strides = groups.QueryStrides(q_token, q_head, rest_token, rest_head)
    kv_strides = groups.CacheStrides(k_page, k_slot, k_head, v_page, v_slot, v_head, v_start)
    page_ids = table + pages_at if block_table is None else block_table
    inputs = groups.Inputs(q, q_rest if LATENT else q, q_strides, k, v, page_ids, kv_strides)
    layout = groups.OutputLayout(out_token, out_head, lse_token, lse_head, lse_scale, stats_at, tile_rows)
    outputs = groups.Outputs(out, lse, partials, layout)
    if k_map is None:
        gl.warp_specialize(
            [
                (consume, (shared, handover, grid, scoring, outputs, 0, SHAPE, MODS, UNIT)),
                (consume, (shared, handover, grid, scoring, outputs, 1, SHAPE, MODS, UNIT)),
                (produce, (shared, grid, inputs, SHAPE, GAP, UNIT, WIDE, ALIKE)),
            ],
            [4, 4],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (shared, handover, grid, scoring, outputs, 0, SHAPE, MODS, UNIT)),
                (consume, (shared, handover, grid, scoring, outputs, 1, SHAPE, MODS, UNIT)),
                (produce_by_tma, (shared, grid, inputs, k_map, v_map, SHAPE, UNIT)),
            ],
            [4, 4],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
