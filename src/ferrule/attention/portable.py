"""The portable attention kernel.

A head's dims come in two parts, FIRST and REST, each padded to a power of two: the halves that RoPE pairs, the latent
and positional parts of MLA, or 64 and 32 of 96. Strides are given in multiples of UNIT elements.
"""

import triton
import triton.language as tl

from ferrule import math
from ferrule.attention import steps
from ferrule.attention.steps import padded
from ferrule.attention.turning import turned
from ferrule.kernel.decorators import jit


@triton.jit
def _read(starts: tl.tensor, live: tl.tensor, dtype: tl.constexpr, SIZE: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """SIZE elements from each pointer. What is not live reads as zero, so that a stale NaN has no effect."""
    columns = tl.arange(0, padded(SIZE))[None, :]
    mask = live[:, None] if padded(SIZE) == SIZE else live[:, None] & (columns < SIZE)
    if FP8 == "":
        return tl.load(starts[:, None] + columns, mask, 0.0).to(dtype)
    else:  # bytes of a format that Triton lacks on this device
        return math.fp8_to_float(tl.load(starts[:, None] + columns, mask, 0), FP8).to(dtype)


@jit(do_not_specialize=steps.UNSPECIALIZED)
def attend(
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
    AHEAD: tl.constexpr,
) -> None:
    dtype: tl.constexpr = q.dtype.element_ty
    if PDL:  # before the table is read: under capture, a kernel writes that too
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    tile, stretch, edges = steps.read_record(table, tl.program_id(0), heads)
    low, high, head = stretch[0], stretch[1], tile[4]
    rows, within = steps.describe_rows(tl.arange(0, ROWS), tile, GROUP), tl.arange(0, KEYS)
    real, _, tokens, q_heads, positions = rows
    if AHEAD:  # With the page ids in hand, Triton gives all its stages to the keys and values.
        next_pages = steps.find_pages(low + within, stretch, table + pages_at, PAGE, MASK)
    if tile[1] == 0:  # a graph's spare program
        return

    q_rows = q + (tokens * q_token + q_heads * q_head) * UNIT
    q_first = _read(q_rows, real, dtype, FIRST, "")
    if REST:
        rest_rows = q_rest + (tokens * rest_token + q_heads * rest_head) * UNIT if LATENT else q_rows + FIRST
        q_second = _read(rest_rows, real, dtype, REST, "")
    if POSITIONS == "ROPE_LLAMA":
        pairs = tl.arange(0, padded(FIRST))
        frequencies = tl.load(table + constants_at + pairs, pairs < FIRST, 0)
        q_first, q_second = turned(q_first, q_second, positions, frequencies)
    slopes = steps.read_slopes(table + constants_at, rows) if POSITIONS == "ALIBI" else 0.0

    k += head * k_head * UNIT
    v += (head * v_head + v_start) * UNIT
    k_strides, v_strides = steps.narrowed(k_page, k_slot, UNIT, WIDE), steps.narrowed(v_page, v_slot, UNIT, WIDE)
    context = within, rows, tile, stretch, edges, window, scale * steps.LOG2_E, cap, slopes
    lookup = mask if MASK == "custom" else table + items_at
    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, padded(VALUE)], tl.float32)
    for start in range(low, high, KEYS):
        if AHEAD:
            pages = next_pages
            next_pages = steps.find_pages(start + KEYS + within, stretch, table + pages_at, PAGE, MASK)
        else:
            pages = steps.find_pages(start + within, stretch, table + pages_at, PAGE, MASK)
        live = start + within < high
        k_offsets = steps.find_offsets(start, within, pages, stretch, k_strides, PAGE, MASK)
        v_offsets = k_offsets if ALIKE else steps.find_offsets(start, within, pages, stretch, v_strides, PAGE, MASK)
        k_first = _read(k + k_offsets, live, dtype, FIRST, FP8)
        if REST:
            k_second = _read(v + v_offsets if LATENT else k + k_offsets + FIRST, live, dtype, REST, FP8)
        if POSITIONS == "ROPE_LLAMA":
            k_first, k_second = turned(k_first, k_second, steps.keys_at(start + within, stretch, MASK), frequencies)
        if REST:
            scores = tl.dot(q_second, k_second.T, input_precision="ieee")
            if rest_scale is not None:
                scores *= rest_scale
            scores = tl.dot(q_first, k_first.T, scores, input_precision="ieee")
        else:
            scores = tl.dot(q_first, k_first.T, input_precision="ieee")
        weights, decay, peak, total = steps.weigh(
            scores, peak, total, start, context, lookup, MASK, POSITIONS, WINDOW, CAP
        )
        values = k_first if LATENT else _read(v + v_offsets, live, dtype, VALUE, FP8)
        mixed = tl.dot(weights.to(dtype), values, mixed * decay[:, None], input_precision="ieee")

    factors, logs = steps.conclude(peak, total, out_scale, slopes, tile, POSITIONS, CAP)
    mixed, columns = mixed * factors[:, None], tl.arange(0, padded(VALUE))[None, :]
    if tile[5] < 0:
        steps.write_rows(mixed, out + (tokens * out_token + q_heads * out_head) * UNIT, real, columns, VALUE)
        tl.store(lse + tokens * lse_token + q_heads * lse_head, logs * lse_scale, real & (lse_scale != 0))
    else:
        places = steps.partial_places(tile[5], head, heads, tile_rows, tl.arange(0, ROWS))
        steps.write_rows(mixed, partials + places * VALUE, real, columns, VALUE)
        tl.store(partials + partial_lses + places, logs, real)
