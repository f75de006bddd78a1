"""Work items, and the addresses that they read and write, for both GPU kernels.

A work item is one tile of a request's rows over one KV split, and a program computes it for one KV head. A row pairs a
query with one of the GROUP query heads that share the KV head, so decoding fills tiles too. These functions only derive
tensors from their arguments, so Gluon can call them with explicit layouts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ferrule.attention.kernel_groups import pickle_by_value

RECORD = tl.constexpr(16)  # words of the plan's table for each work item


class WorkItem(NamedTuple):
    """A record of the plan's table. Its KV ranges count the keys that are visited, so they leave out the gap."""

    first_query: tl.tensor  # in the batch
    query_count: tl.tensor  # of the whole request
    key_count: tl.tensor
    first_page: tl.tensor  # an index into the page ids, or the first key if ragged
    first_row: tl.tensor
    slot: tl.tensor  # of the partial result in the workspace, or -1 if the tile is not split
    kv_start: tl.tensor
    kv_end: tl.tensor
    unmasked_start: tl.tensor  # every row sees every key in this range
    unmasked_end: tl.tensor
    mask_start: tl.tensor  # the request's first byte in the custom mask
    prefix: tl.tensor  # after this many keys, `gap` keys are skipped
    gap: tl.tensor
    request: tl.tensor
    part: tl.tensor  # the number of the KV split in its tile
    head: tl.tensor = 0  # the program's KV head, which is not stored


class Rows(NamedTuple):
    valid: tl.tensor
    queries: tl.tensor  # in the request
    tokens: tl.tensor  # in the batch
    q_heads: tl.tensor
    positions: tl.tensor  # the request's last query has the position of its last key


pickle_by_value(WorkItem, Rows)


@triton.jit
def read_work_item(table: tl.tensor, program: tl.tensor, heads: tl.tensor) -> WorkItem:
    record = table + program // heads * RECORD
    words = [tl.load(record + word) for word in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14)]
    return WorkItem(*words, program % heads)  # type: ignore[call-arg]


@triton.jit
def describe_rows(offsets: tl.tensor, work: WorkItem, GROUP: tl.constexpr) -> Rows:
    queries = (work.first_row + offsets) // GROUP
    q_heads = work.head * GROUP + (work.first_row + offsets) % GROUP
    tokens, valid = (work.first_query + queries).to(tl.int64), queries < work.query_count
    return Rows(valid, queries, tokens, q_heads.to(tl.int64), queries + (work.key_count - work.query_count))


@triton.jit
def keys_at(visited: tl.tensor, work: WorkItem, GAP: tl.constexpr) -> tl.tensor:
    """The positions in the request of the keys at these mainloop indices."""
    return tl.where(visited < work.prefix, visited, visited + work.gap) if GAP else visited


@triton.jit
def find_pages(
    visited: tl.tensor, work: WorkItem, page_ids: tl.tensor, PAGE: tl.constexpr, GAP: tl.constexpr
) -> tl.tensor:
    """A ragged key counts as a page of one token."""
    keys = keys_at(visited, work, GAP)
    if PAGE == 0:
        return work.first_page + keys
    else:
        ids = tl.load(page_ids + work.first_page + (keys.to(tl.uint32) // PAGE).to(tl.int32), visited < work.kv_end, 0)
        return ids.to(tl.int32)


@triton.jit
def element_strides(page_stride: tl.tensor, slot_stride: tl.tensor, UNIT: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """A cache's page and slot strides in elements, as 32-bit integers unless the cache is too large."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    return page_stride.to(index) * UNIT, slot_stride.to(index) * UNIT


@triton.jit
def find_offsets(
    start: tl.tensor, columns: tl.tensor, pages: tl.tensor, work: WorkItem, strides: tl.tuple,
    PAGE: tl.constexpr, GAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each key's offset in the cache, in elements."""
    offsets = pages * strides[0]
    if PAGE > 1:
        if columns.shape[0] % PAGE == 0 and not GAP:  # Every block has the same slots, so they can be hoisted.
            start = work.kv_start
        offsets += (keys_at(start + columns, work, GAP).to(tl.uint32) % PAGE).to(tl.int32) * strides[1]
    return offsets


@triton.jit
def write_rows(acc: tl.tensor, starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, VALUE: tl.constexpr) -> None:
    tl.store(starts[:, None] + columns, acc.to(starts.dtype.element_ty), valid[:, None] & (columns < VALUE))


@triton.jit
def partial_rows(slot: tl.tensor, head: tl.tensor, heads: tl.tensor, tile_rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Row numbers in the workspace, which holds partial outputs and then softmax statistics, by slot, head and row."""
    return (slot.to(tl.int64) * heads + head) * tile_rows + row


@triton.jit
def write_stats(stats: tl.tensor, rows: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, valid: tl.tensor) -> None:
    """A KV split stores its maximum and its sum separately: in one LSE, a large maximum would round the sum away."""
    tl.store(stats + 2 * rows, row_max, valid)
    tl.store(stats + 2 * rows + 1, row_sum, valid)
