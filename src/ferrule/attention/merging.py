"""Kernels that merge attention states: outputs over disjoint sets of keys, each with its LSE in base 2."""

import triton
import triton.language as tl

from ferrule.attention.steps import finite_shift, partial_places
from ferrule.kernel.decorators import jit

STRIDES = ["out_token", "out_head", "lse_token", "lse_head"]
MERGE_RECORD = tl.constexpr(8)  # words of the table for each tile that was split


@triton.jit
def _shares(values: tl.tensor, weights: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """A part that saw nothing is ignored, whatever its values."""
    return tl.where(logs[:, None] == float("-inf"), 0.0, weights[:, None] * values.to(tl.float32))


@triton.jit
def _merged(
    values: tl.tensor,
    lses: tl.tensor,
    value_part: tl.tensor,
    lse_part: tl.tensor,
    parts: tl.tensor,
    wanted: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """`values` points at a row of the first part."""
    peak, total = float("-inf"), 0.0
    mixed = tl.zeros(values.shape, tl.float32)
    for start in range(0, parts, PARTS):
        each = start + tl.arange(0, PARTS).to(tl.int64)
        logs = tl.load(lses + each * lse_part, each < parts, float("-inf")).to(tl.float32)
        block = tl.load(values[None, :] + each[:, None] * value_part, (each < parts)[:, None] & wanted[None, :], 0.0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        shift = finite_shift(higher)
        weights, decay = tl.exp2(logs - shift), tl.exp2(peak - shift)
        shares = _shares(block, weights, logs)
        peak, total, mixed = higher, total * decay + tl.sum(weights, 0), mixed * decay + tl.sum(shares, 0)
    return mixed * tl.where(total == 0, 0.0, 1 / total), peak + tl.log2(total)


@jit(do_not_specialize=[*STRIDES, "tile_rows", "partial_lses", "merges_at"])
def merge_splits(
    out: tl.tensor,
    lse: tl.tensor,
    partials: tl.tensor,
    table: tl.tensor,
    out_token: tl.int64,
    out_head: tl.int64,
    lse_token: tl.int64,
    lse_head: tl.int64,
    lse_scale: tl.tensor,
    tile_rows: tl.int32,
    partial_lses: tl.int64,
    merges_at: tl.int32,
    GROUP: tl.constexpr,
    VALUE: tl.constexpr,
    PDL: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is each split tile's rows, by KV heads, by blocks of columns."""
    record = table + merges_at + tl.program_id(0) // tile_rows * MERGE_RECORD
    first_query, query_count, first_row = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    first_slot, parts = tl.load(record + 3), tl.load(record + 4)
    if PDL:  # Even a program with no work waits, or the next kernel could overtake the attention kernel.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    within, head, heads = tl.program_id(0) % tile_rows, tl.program_id(1).to(tl.int64), tl.num_programs(1)
    query, q_head = (first_row + within) // GROUP, head * GROUP + (first_row + within) % GROUP
    if query < query_count:
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        place, step = partial_places(first_slot, head, heads, tile_rows, within), heads * tile_rows
        values, lses = partials + place * VALUE + columns, partials + partial_lses + place
        mixed, logs = _merged(values, lses, step * VALUE, step, parts, columns < VALUE, PARTS)
        token = (first_query + query).to(tl.int64)
        tl.store(out + token * out_token + q_head * out_head + columns, mixed.to(out.dtype.element_ty), columns < VALUE)
        tl.store(
            lse + token * lse_token + q_head * lse_head, logs * lse_scale, (tl.program_id(2) == 0) & (lse_scale != 0)
        )


@jit(do_not_specialize=["parts", "heads"])
def merge_stack(
    out: tl.tensor,
    lse: tl.tensor,
    v: tl.tensor,
    s: tl.tensor,
    parts: tl.int32,
    heads: tl.int32,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """v is [tokens, parts, heads, VALUE] and dense. The grid is tokens times heads, by blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    first = row // heads * parts * heads + row % heads
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mixed, logs = _merged(v + first * VALUE + columns, s + first, heads * VALUE, heads, parts, columns < VALUE, 8)
    tl.store(out + row * VALUE + columns, mixed.to(out.dtype.element_ty), columns < VALUE)
    tl.store(lse + row, logs, tl.program_id(1) == 0)


@jit(do_not_specialize=["rows", "heads"])
def merge_pair(
    out: tl.tensor,
    lse: tl.tensor,
    v_a: tl.tensor,
    s_a: tl.tensor,
    v_b: tl.tensor,
    s_b: tl.tensor,
    mask: tl.tensor,
    rows: tl.int64,
    heads: tl.int32,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """All are dense. The outputs may be the first state, which a token's false `mask` leaves as it is."""
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    real = row < rows
    if mask is not None:
        real &= tl.load(mask + row // heads, real, 0) != 0
    places, inside = row[:, None] * VALUE + columns, real[:, None] & (columns < VALUE)
    log_a, log_b = tl.load(s_a + row, real, 0.0), tl.load(s_b + row, real, 0.0)
    shift = finite_shift(tl.maximum(log_a, log_b))
    weight_a, weight_b = tl.exp2(log_a - shift), tl.exp2(log_b - shift)
    total = weight_a + weight_b
    mixed = _shares(tl.load(v_a + places, inside, 0.0), weight_a, log_a)
    mixed += _shares(tl.load(v_b + places, inside, 0.0), weight_b, log_b)
    tl.store(out + places, (mixed * tl.where(total == 0, 0.0, 1 / total)[:, None]).to(out.dtype.element_ty), inside)
    tl.debug_barrier()  # Every thread that holds a row has read its LSE before one writes over it.
    tl.store(lse + row, shift + tl.log2(total), real)
