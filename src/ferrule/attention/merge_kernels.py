"""Kernels that merge attention states: outputs over disjoint sets of keys, each with its LSE in base 2."""

import triton
import triton.language as tl

from ferrule.attention.kernel_groups import OutputLayout
from ferrule.attention.online_softmax import finite_shift
from ferrule.attention.work_items import WorkItem, partial_rows
from ferrule.kernel.decorators import jit

MERGE_RECORD = tl.constexpr(8)  # words of the table for each tile that was split


@triton.jit
def _weighted(values: tl.tensor, weights: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """A fully masked part is ignored, whatever its values."""
    return tl.where(logs[:, None] == float("-inf"), 0.0, weights[:, None] * values.to(tl.float32))


@triton.jit
def _merged(
    values: tl.tensor, maxima: tl.tensor, sums: tl.tensor, value_part: tl.tensor, stats_part: tl.tensor,
    parts: tl.tensor, wanted: tl.tensor, PARTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`values` points at a row of the first part. A part's weight is its sum times 2 ** its maximum.

    Without `sums`, the maxima are whole LSEs.
    """
    row_max, row_sum = float("-inf"), 0.0
    acc = tl.zeros(values.shape, tl.float32)
    for start in range(0, parts, PARTS):
        each = start + tl.arange(0, PARTS).to(tl.int64)
        logs = tl.load(maxima + each * stats_part, each < parts, float("-inf")).to(tl.float32)
        block = tl.load(values[None, :] + each[:, None] * value_part, (each < parts)[:, None] & wanted[None, :], 0.0)
        new_max = tl.maximum(row_max, tl.max(logs, 0))
        shift = finite_shift(new_max)
        weights, rescale = tl.exp2(logs - shift), tl.exp2(row_max - shift)
        if sums is not None:
            weights *= tl.load(sums + each * stats_part, each < parts, 0.0)
        weighted = _weighted(block, weights, logs)
        row_max, row_sum, acc = new_max, row_sum * rescale + tl.sum(weights, 0), acc * rescale + tl.sum(weighted, 0)
    return acc * tl.where(row_sum == 0, 0.0, 1 / row_sum), row_max + tl.log2(row_sum)


@triton.jit
def write_merge(record: tl.tensor, tile: WorkItem, first_slot: tl.tensor, parts: tl.tensor, mask: tl.tensor) -> None:
    words = tile.first_query, tile.query_count, tile.first_row, first_slot, parts
    for word in tl.static_range(len(words)):
        tl.store(record + word, words[word], mask)


@triton.jit
def _read_merge(record: tl.tensor) -> tl.tuple:
    return [tl.load(record + word) for word in (0, 1, 2, 3, 4)]


@triton.jit
def _merge_row(
    out: tl.tensor, lse: tl.tensor, partials: tl.tensor, record: tl.tuple, layout: OutputLayout,
    GROUP: tl.constexpr, VALUE: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first_query, query_count, first_row, first_slot, parts = record
    out_token, out_head, lse_token, lse_head, lse_scale, stats_at, tile_rows = layout
    within, head, heads = tl.program_id(0) % tile_rows, tl.program_id(1).to(tl.int64), tl.num_programs(1)
    query, q_head = (first_row + within) // GROUP, head * GROUP + (first_row + within) % GROUP
    if query < query_count:
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        place, step = partial_rows(first_slot, head, heads, tile_rows, within), heads * tile_rows
        values, stats = partials + place * VALUE + columns, partials + stats_at + 2 * place
        acc, logs = _merged(values, stats, stats + 1, step * VALUE, 2 * step, parts, columns < VALUE, PARTS)
        token = (first_query + query).to(tl.int64)
        tl.store(out + token * out_token + q_head * out_head + columns, acc.to(out.dtype.element_ty), columns < VALUE)
        tl.store(
            lse + token * lse_token + q_head * lse_head, logs * lse_scale, (tl.program_id(2) == 0) & (lse_scale != 0)
        )


@jit(do_not_specialize=[*OutputLayout._fields, "merges_at", "merges"])
def merge_splits(
    out: tl.tensor, lse: tl.tensor, partials: tl.tensor, table: tl.tensor,
    out_token: tl.int64, out_head: tl.int64, lse_token: tl.int64, lse_head: tl.int64,
    lse_scale: tl.tensor, tile_rows: tl.int32, stats_at: tl.int64, merges_at: tl.int32, merges: tl.int32,
    GROUP: tl.constexpr, VALUE: tl.constexpr, PDL: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
    ON_DEVICE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is each split tile's rows, by KV heads, by blocks of columns.

    The records of a schedule made ON_DEVICE may come from the attention kernel, and most are usually empty. So the
    grid covers only a few, and its programs go on until they meet an empty one.
    """
    layout = OutputLayout(out_token, out_head, lse_token, lse_head, lse_scale, stats_at, tile_rows)
    at = tl.program_id(0) // tile_rows
    if not ON_DEVICE:
        record = _read_merge(table + merges_at + at * MERGE_RECORD)
    if PDL:  # Even a program with no work waits, or the next kernel could overtake the attention kernel.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if ON_DEVICE:
        while at < merges:
            record = _read_merge(table + merges_at + at * MERGE_RECORD)
            _merge_row(out, lse, partials, record, layout, GROUP, VALUE, PARTS, COLUMNS)
            at = tl.where(record[1] == 0, merges, at + tl.num_programs(0) // tile_rows)
    else:
        _merge_row(out, lse, partials, record, layout, GROUP, VALUE, PARTS, COLUMNS)


@jit(do_not_specialize=["parts", "heads"])
def merge_stack(
    out: tl.tensor, lse: tl.tensor, v: tl.tensor, s: tl.tensor, parts: tl.int32, heads: tl.int32,
    VALUE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """v is [tokens, parts, heads, VALUE] and dense. The grid is tokens times heads, by blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    first = row // heads * parts * heads + row % heads
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = v + first * VALUE + columns
    acc, logs = _merged(values, s + first, None, heads * VALUE, heads, parts, columns < VALUE, 8)
    tl.store(out + row * VALUE + columns, acc.to(out.dtype.element_ty), columns < VALUE)
    tl.store(lse + row, logs, tl.program_id(1) == 0)


@jit(do_not_specialize=["rows", "heads"])
def merge_pair(
    out: tl.tensor, lse: tl.tensor, v_a: tl.tensor, s_a: tl.tensor, v_b: tl.tensor, s_b: tl.tensor, mask: tl.tensor,
    rows: tl.int64, heads: tl.int32, VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """All tensors are dense. The outputs may alias the first state. Tokens whose `mask` is false are not written."""
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    valid = row < rows
    if mask is not None:
        valid &= tl.load(mask + row // heads, valid, 0) != 0
    places, inside = row[:, None] * VALUE + columns, valid[:, None] & (columns < VALUE)
    log_a, log_b = tl.load(s_a + row, valid, 0.0), tl.load(s_b + row, valid, 0.0)
    shift = finite_shift(tl.maximum(log_a, log_b))
    weight_a, weight_b = tl.exp2(log_a - shift), tl.exp2(log_b - shift)
    row_sum = weight_a + weight_b
    acc = _weighted(tl.load(v_a + places, inside, 0.0), weight_a, log_a)
    acc += _weighted(tl.load(v_b + places, inside, 0.0), weight_b, log_b)
    tl.store(out + places, (acc * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]).to(out.dtype.element_ty), inside)
    tl.debug_barrier()  # Every thread that holds a row has read its LSE before one writes over it.
    tl.store(lse + row, shift + tl.log2(row_sum), valid)


# Never tuned, so a workload need not keep its merge records. The usage analysis alone would keep some page ids.
merge_splits._ferrule_schedule = "table", "merges_at"
