"""Cuts a batch into work items on the device, from its block table and lengths, as schedule.py does on the host.

A launch has a work item for each tile that the batch could have, and `extras` more for the KV splits. Those that the
batch does not need are empty. kernel_groups.py describes `Paging`.
"""

import triton
import triton.language as tl

from ferrule.attention import schedule
from ferrule.attention.kernel_groups import Paging
from ferrule.attention.merge_kernels import MERGE_RECORD, write_merge
from ferrule.attention.variants import bound_on_device
from ferrule.attention.work_items import RECORD, WorkItem
from ferrule.kernel.decorators import jit

# Launch options. Without `debug` Triton drops assertions, and with it alone Triton also tests each sum for overflow.
ASSERTIONS = {"debug": True, "sanitize_overflow": False}
OWN_TILES = tl.constexpr(32)  # of each program that writes work items
CHECKED_PAGES = tl.constexpr(1024)
_BLOCK = tl.constexpr(256)
_GRAIN, _SHARES = tl.constexpr(schedule.GRAIN), tl.constexpr(schedule.SHARES[::-1])
_START_KEYS, _MERGE_KEYS = tl.constexpr(schedule.START_KEYS), tl.constexpr(schedule.MERGE_KEYS)
# Three counts share a word, so that one reduction sums them all: added work items, split tiles and tiles. There are
# fewer added items than three times a device's processors, and a reduction covers at most 256 tiles.
_EXTRA_BITS, _SPLIT_BITS = tl.constexpr(12), tl.constexpr(9)


@triton.jit
def _clamped(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A bad length fails an assertion. Until then, it must not lead outside the table."""
    return tl.minimum(tl.maximum(x, 0), most).to(tl.int32)


@triton.jit
def _query_start(q_indptr: tl.tensor, request: tl.tensor, paging: Paging) -> tl.tensor:
    """The rows of q past the last request count as one more request, which has no keys."""
    return _clamped(tl.load(q_indptr + request, request <= paging.requests, paging.queries), paging.queries)


@triton.jit
def _tile(
    request: tl.tensor, first_query: tl.tensor, queries: tl.tensor, first_row: tl.tensor, kv_lens: tl.tensor,
    paging: Paging, mask_args: tl.tuple, MASK_MODS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> WorkItem:  # fmt: skip
    """The work item for a whole tile. It is empty if the request has no such row."""
    queries = tl.where(first_row < queries * GROUP, queries, 0)
    keys = _clamped(tl.load(kv_lens + request, (request < paging.requests) & (queries > 0), 0), paging.capacity)
    first, last = first_row // GROUP, tl.minimum((first_row + (ROWS - 1)) // GROUP, queries - 1)
    start, end, unmasked_start, unmasked_end = bound_on_device(
        first + keys - queries, last + keys - queries, keys, mask_args, MASK_MODS
    )
    first_page, zero = tl.where(keys > 0, request * paging.row_stride, 0), 0 * keys
    return WorkItem(
        first_query, queries, keys, first_page, first_row, zero - 1, tl.minimum(start, end), end,
        unmasked_start, unmasked_end, zero, zero, zero, request, zero, 0,
    )  # fmt: skip


@triton.jit
def _tile_at(
    index: tl.tensor, q_indptr: tl.tensor, kv_lens: tl.tensor, paging: Paging, mask_args: tl.tuple,
    MASK_MODS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> WorkItem:  # fmt: skip
    """Request r's tiles start at q_indptr[r] * GROUP // ROWS + r. That needs no scan, and leaves at most one empty."""
    if q_indptr is None:
        each = tl.cdiv(paging.queries * GROUP, ROWS)
        request, number = index // each, index % each
        first_query, queries = request * paging.queries, tl.where(request < paging.requests, paging.queries, 0)
    else:
        request, span = 0 * index, paging.requests + 1
        while span > 1:
            later = request + span // 2
            request = tl.where(_query_start(q_indptr, later, paging) * GROUP // ROWS + later <= index, later, request)
            span -= span // 2
        first_query = _query_start(q_indptr, request, paging)
        queries = tl.maximum(_query_start(q_indptr, request + 1, paging) - first_query, 0)
        number = tl.maximum(index - (first_query * GROUP // ROWS + request), 0)
    return _tile(request, first_query, queries, number * ROWS, kv_lens, paging, mask_args, MASK_MODS, GROUP, ROWS)  # type: ignore[no-any-return]


@triton.jit
def _longest(keys: tl.tensor, paging: Paging) -> tl.tensor:
    """The longest KV split, for a float number of keys that would balance the load."""
    return tl.cdiv(tl.maximum(tl.ceil(tl.minimum(keys, 2.0**30)).to(tl.int32), paging.shortest), _GRAIN) * _GRAIN


@triton.jit
def _parts(tile: WorkItem, longest: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(tile.kv_end - tile.kv_start, longest), 1)


@triton.jit
def _split_size(tile: WorkItem, parts: tl.tensor) -> tl.tensor:
    return tl.cdiv(tl.cdiv(tile.kv_end - tile.kv_start, parts), _GRAIN) * _GRAIN


@triton.jit
def _split(tile: WorkItem, part: tl.tensor, parts: tl.tensor, first_slot: tl.tensor, head: tl.tensor) -> WorkItem:
    size = _split_size(tile, parts)
    start = tile.kv_start + part * size
    end = start + tl.minimum(size, tile.kv_end - start)
    return WorkItem(
        tile.first_query, tile.query_count, tile.key_count, tile.first_page, tile.first_row,
        tl.where(parts > 1, first_slot + part, -1), start, end, tile.unmasked_start,
        tl.minimum(tile.unmasked_end, end), tile.mask_start, tile.prefix, tile.gap, tile.request, part, head,
    )  # fmt: skip


@triton.jit
def _clear(records: tl.tensor, start: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr) -> None:
    for first in range(start * WIDTH, end * WIDTH, _BLOCK):
        words = first + tl.arange(0, _BLOCK)
        tl.store(records + words, 0, words < end * WIDTH)


@triton.jit
def _check_length(kv_lens: tl.tensor, request: tl.tensor, paging: Paging) -> None:
    keys = tl.load(kv_lens + request, request < paging.requests, 0)
    tl.device_assert(
        (keys >= 0) & (keys <= paging.capacity), "attention.paged: a length is negative, or more than its pages hold"
    )


@triton.jit
def check_pages(
    block_table: tl.tensor, work: WorkItem, pages: tl.tensor, lane: tl.tensor, lanes: tl.tensor, PAGE: tl.constexpr
) -> None:
    """Asserts that the pages of the work item's keys are in the cache. `lanes` programs share the work."""
    BLOCK: tl.constexpr = CHECKED_PAGES if PAGE < 8 else CHECKED_PAGES // 8
    end = tl.where(work.kv_start < work.kv_end, tl.cdiv(work.kv_end, PAGE), 0)
    strays = tl.zeros([BLOCK], tl.int1)
    for start in range(work.kv_start // PAGE + lane * BLOCK, end, lanes * BLOCK):
        entries = start + tl.arange(0, BLOCK)
        ids = tl.load(block_table + work.first_page + entries, entries < end, 0)
        strays |= (entries < end) & ((ids < 0) | (ids >= pages))
    # Reduced, so that no warp goes on to the cache while another has found a stray id.
    tl.device_assert(tl.max(strays.to(tl.int32), 0) == 0, "attention.paged: a page id is out of range")


@triton.jit
def _counts(packed: tl.tensor) -> tl.tuple:
    extras, splits = packed & (1 << _EXTRA_BITS) - 1, packed >> _EXTRA_BITS & (1 << _SPLIT_BITS) - 1
    return extras, splits, packed >> _EXTRA_BITS + _SPLIT_BITS


@triton.jit
def find_work_item(
    table: tl.tensor, kv_lens: tl.tensor, paging: Paging, heads: tl.tensor, mask_args: tl.tuple,
    MODS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, REQUESTS: tl.constexpr,
) -> WorkItem:  # fmt: skip
    """This program's work item, where each request is one tile. It also writes its share of the merge records.

    The added splits come first, as they belong to the longest requests. Each request's first split follows.
    """
    item, head, each = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, REQUESTS)
    queries = tl.where(each < paging.requests, paging.queries, 0)
    tiles = _tile(each, each, queries, 0 * each, kv_lens, paging, mask_args, MODS.MASK_MODS, GROUP, ROWS)
    longest = _longest(tl.sum((tiles.kv_end - tiles.kv_start).to(tl.float32), 0) * paging.share, paging)
    added = _parts(tiles, longest) - 1
    packed = added + (tl.minimum(added, 1) << _EXTRA_BITS) + (1 << _EXTRA_BITS + _SPLIT_BITS)
    all_extras, all_splits, _ = _counts(tl.sum(packed, 0))
    earlier = tl.where(item < all_extras, tl.cumsum(added, 0) <= item, each < item - all_extras)
    extras, splits, request = _counts(tl.sum(tl.where(earlier, packed, 0), 0))

    _check_length(kv_lens, request, paging)
    count = tl.where(request < paging.requests, paging.queries, 0)
    tile = _tile(request, request * count, count, 0 * request, kv_lens, paging, mask_args, MODS.MASK_MODS, GROUP, ROWS)
    part, parts = tl.where(item < all_extras, item - extras + 1, 0), _parts(tile, longest)
    records, writes = table + paging.merges_at, (part == 0) & (parts > 1) & (head == 0)
    write_merge(records + splits * MERGE_RECORD, tile, extras + splits, parts, writes)
    if tl.program_id(0) == 0:
        _clear(records, all_splits, paging.merges, MERGE_RECORD)
    return _split(tile, part, parts, extras + splits, head)  # type: ignore[no-any-return]


@triton.jit
def _quickest(
    share: tl.tensor, most: tl.tensor, tiles: tl.tensor, q_indptr: tl.tensor, kv_lens: tl.tensor, paging: Paging,
    mask_args: tl.tuple, MASK_MODS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of several limits for a KV split, the one with the least estimated time where programs run in waves."""
    choice, factors = tl.arange(0, 8), tl.full([8], _SHARES[0], tl.float32)
    for i in tl.static_range(1, len(_SHARES)):
        factors = tl.where(choice == i, _SHARES[i], factors)
    limits = _longest(share * factors, paging)
    total, long_total = tl.zeros([8], tl.float32), tl.zeros([8], tl.float32)
    long_count = tl.zeros([8], tl.float32)
    for start in range(0, tiles, _BLOCK // 2):
        index = start + tl.arange(0, _BLOCK // 2)[None, :]
        tile = _tile_at(index, q_indptr, kv_lens, paging, mask_args, MASK_MODS, GROUP, ROWS)
        parts = _parts(tile, limits[:, None])
        size, count = _split_size(tile, parts), tl.where(tile.query_count > 0, parts, 0).to(tl.float32)
        times = count * (size + _START_KEYS + tl.where(parts > 1, 3 * ROWS, 0))
        is_long = size > tl.minimum(limits, most)[:, None] // 2
        total += tl.sum(times, 1)
        long_total += tl.sum(tl.where(is_long, times, 0.0), 1)
        long_count += tl.sum(tl.where(is_long, count, 0.0), 1)
    # The long work items take whole waves, and the short ones fill the gaps.
    waves = tl.ceil(long_count * paging.share - 1e-4) * long_total / tl.maximum(long_count, 1.0)
    times = tl.maximum(waves, total * paging.share) + tl.where(limits < most, _MERGE_KEYS, 0)
    return tl.max(tl.where(times == tl.min(times, 0), limits, 0), 0)


@triton.jit
def _order(tile: WorkItem, parts: tl.tensor) -> tl.tensor:
    return tl.where(tile.query_count > 0, _split_size(tile, parts), -1)


@triton.jit
def _write_work_items(
    table: tl.tensor, count_at: tl.tensor, tiles: tl.tensor, q_indptr: tl.tensor, kv_lens: tl.tensor, paging: Paging,
    mask_args: tl.tuple, MASK_MODS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, IN_WAVES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program surveys all tiles, and so learns where its own belong when the longest go first."""
    total, most = 0.0, 0
    for start in range(0, tl.where(paging.extras > 0, tiles, 0), _BLOCK):
        tile = _tile_at(start + tl.arange(0, _BLOCK), q_indptr, kv_lens, paging, mask_args, MASK_MODS, GROUP, ROWS)
        total += tl.sum((tile.kv_end - tile.kv_start).to(tl.float32), 0)
        most = tl.maximum(most, tl.max(tile.kv_end - tile.kv_start, 0))
    share = total * paging.share
    longest = _longest(tl.where(paging.extras > 0, share, 2.0**30), paging)
    if IN_WAVES:  # noqa: SIM102
        if most > _longest(share * _SHARES[-1], paging):
            longest = _quickest(share, most, tiles, q_indptr, kv_lens, paging, mask_args, MASK_MODS, GROUP, ROWS)

    index = tl.program_id(0) * OWN_TILES + tl.arange(0, OWN_TILES)
    own = _tile_at(index, q_indptr, kv_lens, paging, mask_args, MASK_MODS, GROUP, ROWS)
    own_parts = _parts(own, longest)
    own_order = _order(own, own_parts)[:, None]
    places, splits, extras = 0 * index, 0 * index, 0 * index
    all_items, all_splits = 0, 0
    for start in range(0, tiles, _BLOCK):
        others = start + tl.arange(0, _BLOCK)
        tile = _tile_at(others, q_indptr, kv_lens, paging, mask_args, MASK_MODS, GROUP, ROWS)
        parts = _parts(tile, longest)
        order = _order(tile, parts)[None, :]
        packed = parts - 1 + ((parts > 1).to(tl.int32) << _EXTRA_BITS) + (1 << _EXTRA_BITS + _SPLIT_BITS)
        packed = tl.where(tile.query_count > 0, packed, 0)
        earlier = (order > own_order) | ((order == own_order) & (others[None, :] < index[:, None]))
        more_extras, more_splits, more_tiles = _counts(tl.sum(tl.where(earlier, packed[None, :], 0), 1))
        places, splits, extras = places + more_tiles + more_extras, splits + more_splits, extras + more_extras
        block_extras, block_splits, block_tiles = _counts(tl.sum(packed, 0))
        all_items, all_splits = all_items + block_tiles + block_extras, all_splits + block_splits

    write_merge(table + paging.merges_at + splits * MERGE_RECORD, own, extras + splits, own_parts, own_parts > 1)
    for part in range(tl.max(own_parts, 0)):
        work = _split(own, part, own_parts, extras + splits, 0)
        for word in tl.static_range(len(work) - 1):
            tl.store(table + (places + part) * RECORD + word, work[word], (own.query_count > 0) & (part < own_parts))
    if tl.program_id(0) == 0:
        tl.store(table + count_at, all_items)
        _clear(table, all_items, tiles + paging.extras, RECORD)
        _clear(table + paging.merges_at, all_splits, paging.merges, MERGE_RECORD)


@jit(do_not_specialize=[*Paging._fields, "tiles", "count_at", "lanes"])
def schedule_batch(
    table: tl.tensor, block_table: tl.tensor, kv_lens: tl.tensor, q_indptr: tl.tensor, mask_args: tl.tuple,
    requests: tl.int32, queries: tl.int32, row_stride: tl.int32, capacity: tl.int32, pages: tl.int32,
    share: tl.tensor, shortest: tl.int32, extras: tl.int32, merges_at: tl.int32, merges: tl.int32,
    tiles: tl.int32, count_at: tl.int32, lanes: tl.int32,
    MASK_MODS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, PAGE: tl.constexpr,
    IN_WAVES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs write the table. After them, `lanes` programs for each request check its entries."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    paging = Paging(requests, queries, row_stride, capacity, pages, share, shortest, extras, merges_at, merges)
    checker = tl.program_id(0) - tl.cdiv(tiles, OWN_TILES)
    if checker < 0:
        _write_work_items(
            table, count_at, tiles, q_indptr, kv_lens, paging, mask_args, MASK_MODS, GROUP, ROWS, IN_WAVES
        )
    else:
        request, count = checker // lanes, queries
        if q_indptr is not None:
            start, end = tl.load(q_indptr + request), tl.load(q_indptr + request + 1)
            rises = (start <= end) & (end <= queries) & ((request > 0) | (start == 0))
            tl.device_assert(rises, "attention.paged: q_indptr must rise from 0 to at most the rows of q")
            count = _clamped(end - start, queries)
        _check_length(kv_lens, request, paging)
        whole = _tile(request, request, count, 0 * request, kv_lens, paging, mask_args, MASK_MODS, 1, 2**30)
        check_pages(block_table, whole, pages, checker % lanes, lanes, PAGE)
