"""The portable attention kernel.

A head's dims come in two parts, FIRST and REST, each padded to a power of two: the halves that RoPE pairs, the latent
and positional parts of MLA, or 64 and 32 of 96. kernel_groups.py describes the parameters.

A program reads its work item from the table. With `kv_lens`, of at most REQUESTS entries, it finds the item itself,
and writes the merge records to `own_table`. That is the table again, which the tuner then need not copy for a wrapper.
"""

import triton
import triton.language as tl

from ferrule import math
from ferrule.attention import device_schedule, fp8_decode, online_softmax, work_items
from ferrule.attention.kernel_groups import UNSPECIALIZED, Mods, Paging
from ferrule.attention.online_softmax import padded
from ferrule.attention.rotary import rotate
from ferrule.attention.variants import LOG2_E, Context, load_slopes
from ferrule.kernel.decorators import jit


@triton.jit
def _read(starts: tl.tensor, live: tl.tensor, dtype: tl.constexpr, SIZE: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """SIZE elements from each pointer. A row that is not live reads as zero, so that a stale NaN has no effect."""
    columns = tl.arange(0, padded(SIZE))[None, :]
    mask = live[:, None] if padded(SIZE) == SIZE else live[:, None] & (columns < SIZE)
    if FP8 == "":
        return tl.load(starts[:, None] + columns, mask, 0.0).to(dtype)
    else:  # bytes of a format that Triton lacks on this device
        return math.fp8_to_float(tl.load(starts[:, None] + columns, mask, 0), FP8).to(dtype)


@jit(do_not_specialize=UNSPECIALIZED)
def attend(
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
    REQUESTS: tl.constexpr, PDL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    FP8_QUERIES: tl.constexpr = q.dtype.element_ty.primitive_bitwidth == 8
    dtype: tl.constexpr = tl.float16 if HALVES else out.dtype.element_ty if FP8_QUERIES else q.dtype.element_ty
    RESCALED: tl.constexpr = HALVES and q.dtype.element_ty == tl.bfloat16
    MODS: tl.constexpr = Mods(SCORE_MODS, MASK_MODS, GAP)
    if PDL:  # Wait before reading the table: under graph capture, an earlier kernel writes it.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if kv_lens is None:
        work = work_items.read_work_item(table, tl.program_id(0), heads)
    else:
        paging = Paging(requests, queries, row_stride, capacity, pages, share, shortest, extras, merges_at, merges)
        work = device_schedule.find_work_item(own_table, kv_lens, paging, heads, mask_args, MODS, GROUP, ROWS, REQUESTS)
    page_ids = table + pages_at if block_table is None else block_table
    rows, columns = work_items.describe_rows(tl.arange(0, ROWS), work, GROUP), tl.arange(0, KEYS)
    valid, tokens, q_heads = rows.valid, rows.tokens, rows.q_heads
    if AHEAD:  # With the page ids prefetched, Triton gives all its pipeline stages to the keys and values.
        next_ids = work_items.find_pages(work.kv_start + columns, work, page_ids, PAGE, GAP)
    if work.query_count == 0:  # a program that a CUDA graph launches and this plan does not need
        return

    q_rows = q + (tokens * q_token + q_heads * q_head) * UNIT
    if RESCALED:
        q_first, q_factors = fp8_decode.scaled_to_float16(_read(q_rows, valid, tl.bfloat16, FIRST, ""))
    else:
        q_first = _read(q_rows, valid, dtype, FIRST, FP8 if FP8_QUERIES else "")
    if REST:
        rest_rows = q_rest + (tokens * rest_token + q_heads * rest_head) * UNIT if LATENT else q_rows + FIRST
        q_second = _read(rest_rows, valid, dtype, REST, FP8 if FP8_QUERIES else "")
    if kv_lens is not None:
        device_schedule.check_pages(block_table, work, pages, 0, 1, PAGE)
    if ROPE:
        pairs = tl.arange(0, padded(FIRST))
        frequencies = tl.load(table + constants_at + pairs, pairs < FIRST, 0)
        q_first, q_second = rotate(q_first, q_second, rows.positions, frequencies)
    slopes = load_slopes(table + constants_at, rows, MODS)

    k += work.head * k_head * UNIT
    v += (work.head * v_head + v_start) * UNIT
    k_strides = work_items.element_strides(k_page, k_slot, UNIT, WIDE)
    v_strides = work_items.element_strides(v_page, v_slot, UNIT, WIDE)
    scale, out_scale = online_softmax.read_scale(scale), online_softmax.read_scale(out_scale)
    context = Context(work, rows, columns, scale * LOG2_E, slopes, score_args, mask_args)
    mask_data = table + items_at if GAP else mask
    row_max, row_sum = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, VALUE // 2 if PAIRS else padded(VALUE)], tl.float32)
    odd_acc = acc
    for start in range(work.kv_start, work.kv_end, KEYS):
        if AHEAD:
            ids = next_ids
            next_ids = work_items.find_pages(start + KEYS + columns, work, page_ids, PAGE, GAP)
        else:
            ids = work_items.find_pages(start + columns, work, page_ids, PAGE, GAP)
        live = start + columns < work.kv_end
        k_offsets = work_items.find_offsets(start, columns, ids, work, k_strides, PAGE, GAP)
        v_offsets = k_offsets if ALIKE else work_items.find_offsets(start, columns, ids, work, v_strides, PAGE, GAP)
        k_first = _read(k + k_offsets, live, dtype, FIRST, FP8)
        if REST:
            k_second = _read(v + v_offsets if LATENT else k + k_offsets + FIRST, live, dtype, REST, FP8)
        if ROPE:
            k_first, k_second = rotate(k_first, k_second, work_items.keys_at(start + columns, work, GAP), frequencies)
        if REST:
            scores = tl.dot(q_second, k_second.T, input_precision="ieee")
            if rest_scale is not None:
                scores *= rest_scale
            scores = tl.dot(q_first, k_first.T, scores, input_precision="ieee")
        else:
            scores = tl.dot(q_first, k_first.T, input_precision="ieee")
        if RESCALED:
            scores *= q_factors[:, None]
        probs, rescale, row_max, row_sum = online_softmax.update(
            scores, row_max, row_sum, start, context, mask_data, MODS
        )
        if HALVES:
            probs *= fp8_decode.PROBS_SCALE
        if PAIRS:
            values, odd_values = fp8_decode.read_pairs(v + v_offsets, live, VALUE, PTX)
            odd_acc = tl.dot(probs.to(dtype), odd_values, odd_acc * rescale[:, None])
        else:
            values = k_first if LATENT else _read(v + v_offsets, live, dtype, VALUE, FP8)
        acc = tl.dot(probs.to(dtype), values, acc * rescale[:, None], input_precision="ieee")

    if PAIRS:
        acc = tl.interleave(acc, odd_acc)
    if HALVES:
        acc *= 1 / fp8_decode.PROBS_SCALE
    if prefix_lse is not None:
        places, joins = online_softmax.prefix_rows(context, heads, GROUP)
        prefix_logs = tl.load(prefix_lse + places, joins, float("-inf"))
    factors, prefix_factors, row_max, row_sum = online_softmax.finish(
        row_max, row_sum, out_scale, sinks, None if prefix_lse is None else prefix_logs, context, MODS
    )
    acc, dims = acc * factors[:, None], tl.arange(0, padded(VALUE))[None, :]
    if prefix_lse is not None:
        acc += prefix_factors[:, None] * _read(prefix_out + places * VALUE, joins, tl.float32, VALUE, "")
    if work.slot < 0:
        work_items.write_rows(acc, out + (tokens * out_token + q_heads * out_head) * UNIT, valid, dims, VALUE)
        logs = row_max + tl.log2(row_sum)
        tl.store(lse + tokens * lse_token + q_heads * lse_head, logs * lse_scale, valid & (lse_scale != 0))
    else:
        partial = work_items.partial_rows(work.slot, work.head, heads, tile_rows, tl.arange(0, ROWS))
        work_items.write_rows(acc, partials + partial * VALUE, valid, dims, VALUE)
        work_items.write_stats(partials + stats_at, partial, row_max, row_sum, valid)
