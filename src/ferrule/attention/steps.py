"""The steps of attention that every variant and both GPU back ends share.

A *program* takes one tile of a request's rows, for one KV head, over one stretch of keys. A row is a pair of a query
and one of the GROUP query heads that share the KV head, so decoding fills tiles too. Nothing here makes a tensor from
nothing, which is what lets Gluon call it with layouts of its own.
"""

import triton
import triton.language as tl

from ferrule import math

RECORD = tl.constexpr(16)  # words of the table for each stretch; schedule.py writes them
LOG2_E = tl.constexpr(1.4426950408889634)
# Sizes and places change with every plan, and must not ask for another binary.
UNSPECIALIZED = [
    *("q_token", "q_head", "rest_token", "rest_head", "out_token", "out_head", "lse_token", "lse_head"),
    *("k_page", "k_slot", "k_head", "v_page", "v_slot", "v_head", "v_start"),
    *("window", "heads", "tile_rows", "partial_lses", "constants_at", "items_at", "pages_at", "programs", "load"),
]


@triton.constexpr_function
def padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def read_record(table: tl.tensor, program: tl.tensor, heads: tl.tensor) -> tl.tuple:
    record = table + program // heads * RECORD
    first_query, query_count, key_count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    first_page, first_row, slot = tl.load(record + 3), tl.load(record + 4), tl.load(record + 5)
    low, high, clear_low, clear_high = (
        tl.load(record + 6),
        tl.load(record + 7),
        tl.load(record + 8),
        tl.load(record + 9),
    )
    mask_start, prefix, gap = tl.load(record + 10), tl.load(record + 11), tl.load(record + 12)
    tile = first_query, query_count, key_count, first_row, program % heads, slot
    return tile, (low, high, first_page, prefix, gap), (clear_low, clear_high, mask_start)


@triton.jit
def describe_rows(within: tl.tensor, tile: tl.tuple, GROUP: tl.constexpr) -> tl.tuple:
    """Which rows exist, their queries within the request and the batch, their heads, and their positions."""
    first_query, query_count, key_count, first_row, head, _ = tile
    queries = (first_row + within) // GROUP
    q_heads = head * GROUP + (first_row + within) % GROUP
    tokens = (first_query + queries).to(tl.int64)
    return queries < query_count, queries, tokens, q_heads.to(tl.int64), queries + (key_count - query_count)


@triton.jit
def keys_at(steps: tl.tensor, stretch: tl.tuple, MASK: tl.constexpr) -> tl.tensor:
    """A stretch leaps the gap between the prefix and the first item that its rows can see."""
    return tl.where(steps < stretch[3], steps, steps + stretch[4]) if MASK == "items" else steps


@triton.jit
def find_pages(
    steps: tl.tensor, stretch: tl.tuple, page_ids: tl.tensor, PAGE: tl.constexpr, MASK: tl.constexpr
) -> tl.tensor:
    """Without pages, each key is one."""
    keys = keys_at(steps, stretch, MASK)
    if PAGE == 0:
        return stretch[2] + keys
    else:
        return tl.load(page_ids + stretch[2] + (keys.to(tl.uint32) // PAGE).to(tl.int32), steps < stretch[1], 0)


@triton.jit
def narrowed(page_stride: tl.tensor, slot_stride: tl.tensor, UNIT: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """In elements, and in 32 bits unless the cache is too large for them."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    return page_stride.to(index) * UNIT, slot_stride.to(index) * UNIT


@triton.jit
def find_offsets(
    start: tl.tensor,
    within: tl.tensor,
    pages: tl.tensor,
    stretch: tl.tuple,
    strides: tl.tuple,
    PAGE: tl.constexpr,
    MASK: tl.constexpr,
) -> tl.tensor:
    """In elements, with the strides' integer type."""
    offsets = pages * strides[0]
    if PAGE > 1:
        if within.shape[0] % PAGE == 0 and MASK != "items":  # the same slots in every block
            start = stretch[0]
        offsets += (keys_at(start + within, stretch, MASK).to(tl.uint32) % PAGE).to(tl.int32) * strides[1]
    return offsets


@triton.jit
def _visible(
    start: tl.tensor, context: tl.tuple, lookup: tl.tensor, MASK: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    within, rows, tile, stretch, edges, window, _, _, _ = context
    real, queries, tokens, _, positions = rows
    keys, live = keys_at(start + within, stretch, MASK)[None, :], (start + within < stretch[1])[None, :]
    if MASK == "causal":  # one comparison for each score
        seen = within[None, :] <= (tl.minimum(positions, stretch[1] - 1) - start)[:, None]
    elif MASK == "items":
        firsts = tl.load(lookup + tokens, real, 0)[:, None]
        seen = live & (keys <= positions[:, None]) & ((keys < stretch[3]) | (keys >= firsts))
    elif MASK == "custom":
        bits = queries.to(tl.int64)[:, None] * tile[2] + keys
        packed = tl.load(lookup + edges[2] + (bits >> 3), real[:, None] & live, 0)
        seen = (packed >> (bits & 7).to(tl.uint8)) & 1 != 0
    else:
        seen = live
    if WINDOW:
        seen = seen & (keys >= positions[:, None] - window)
    return seen


@triton.jit
def finite_shift(peak: tl.tensor) -> tl.tensor:
    """What to subtract before an exponential. A row that has seen nothing must not make a NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def read_slopes(constants: tl.tensor, rows: tl.tuple) -> tl.tensor:
    return tl.load(constants + rows[3]).to(tl.float32, bitcast=True) * LOG2_E


@triton.jit
def weigh(
    scores: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    context: tl.tuple,
    lookup: tl.tensor,
    MASK: tl.constexpr,
    POSITIONS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
) -> tl.tuple:
    """One block's step of the online softmax, in base 2: its weights, the earlier blocks' decay, and the new state.

    `lookup` is the packed mask, or the items' starts. In `context` the tuner would take it for written.
    """
    within, rows, _, stretch, edges, _, scale, cap, slopes = context
    if POSITIONS == "ALIBI" or CAP:  # Otherwise the scale waits, to be fused with the subtraction.
        scores, scale = scores * scale, 1.0
    if POSITIONS == "ALIBI":
        # Without a cap, shifting a whole row only moves its LSE, and small biases keep more bits.
        origins = rows[1] if CAP else rows[4]
        scores += slopes[:, None] * (keys_at(start + within, stretch, MASK)[None, :] - origins[:, None])
    if CAP:
        scores = cap * math.tanh(scores * (1 / cap))
    clear_low, clear_high, _ = edges
    if scores.shape[0] < 64 or ((start < clear_low) | (start + within.shape[0] > clear_high)):
        scores = tl.where(_visible(start, context, lookup, MASK, WINDOW), scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    shift = finite_shift(higher)
    weights, decay = tl.exp2(scores * scale - shift[:, None]), tl.exp2(peak - shift)
    return weights, decay, higher, total * decay + tl.sum(weights, 1)


@triton.jit
def conclude(
    peak: tl.tensor,
    total: tl.tensor,
    out_scale: tl.tensor,
    slopes: tl.tensor,
    tile: tl.tuple,
    POSITIONS: tl.constexpr,
    CAP: tl.constexpr,
) -> tl.tuple:
    """What each row's sum is to be multiplied by, and its LSE."""
    logs = peak + tl.log2(total)
    if POSITIONS == "ALIBI" and not CAP:
        logs += slopes * (tile[2] - tile[1])
    return tl.where(total == 0, 0.0, out_scale / total), logs


@triton.jit
def write_rows(values: tl.tensor, starts: tl.tensor, real: tl.tensor, columns: tl.tensor, VALUE: tl.constexpr) -> None:
    tl.store(starts[:, None] + columns, values.to(starts.dtype.element_ty), real[:, None] & (columns < VALUE))


@triton.jit
def partial_places(
    slot: tl.tensor, head: tl.tensor, heads: tl.tensor, tile_rows: tl.tensor, within: tl.tensor
) -> tl.tensor:
    """The workspace holds the parts' rows, and then their LSEs, each by slot, head and row."""
    return (slot.to(tl.int64) * heads + head) * tile_rows + within
