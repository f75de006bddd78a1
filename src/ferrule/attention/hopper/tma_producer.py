"""The producer warpgroup with TMA. It gathers a partial block as producer.py does, which fills the rest with zeros."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ferrule.attention import work_items
from ferrule.attention.hopper import pipeline
from ferrule.attention.hopper.pipeline import BOX, GROUP_THREADS, KEYS_AT, STAGES, VALUES_AT
from ferrule.attention.hopper.producer import copy_rows, find_rows, produce_queries
from ferrule.attention.kernel_groups import CacheMap, Grid, Inputs, Shared
from ferrule.attention.work_items import WorkItem
from ferrule.triton_api.gluon_names import tma_load


@gluon.jit
def _map_of(
    descriptor: gl.tensor, base: gl.tensor, page: gl.tensor, slot: gl.tensor, start: gl.tensor, UNIT: gl.constexpr
) -> CacheMap:
    """The strides, and the head's offset `start`, count UNITs."""
    corner = (start // slot).to(gl.int32), (start % slot * UNIT).to(gl.int32)
    return CacheMap(descriptor, base + start * UNIT, (page, slot), (page // slot).to(gl.int32), corner)


@gluon.jit
def _copy_block(
    buffers: gl.shared_memory_descriptor, shared: Shared, AT: gl.constexpr, count: gl.tensor, cache: CacheMap,
    start: gl.tensor, work: WorkItem, page_ids: gl.tensor, PAGE: gl.constexpr, UNIT: gl.constexpr,
) -> None:  # fmt: skip
    KEYS: gl.constexpr = buffers.shape[1]
    WIDTH: gl.constexpr = buffers.shape[2]
    stage, phase = count % STAGES, count // STAGES & 1 ^ 1
    buffer, full, empty = buffers.index(stage), shared.full.index(AT + stage), shared.empty.index(AT + stage)
    # A box is copied whole, so it must lie in one page and hold only keys of the request: other slots may hold NaN.
    if (start + KEYS <= work.kv_end) & (start % BOX == 0):
        rows = ()
        for first in gl.static_range(0, KEYS, BOX):
            key = (start + first).to(gl.uint32)
            page = gl.load(page_ids + work.first_page + (key // PAGE).to(gl.int32)).to(gl.int32)
            rows = rows + (cache.corner[0] + page * cache.page_rows + (key % PAGE).to(gl.int32),)  # type: ignore[assignment]  # noqa: RUF005
        mbarrier.wait(empty, phase)
        # The barrier counts every thread's arrival, as a gather needs. `expect` is the last.
        pipeline.release(full, GROUP_THREADS - 1)
        mbarrier.expect(full, 2 * KEYS * WIDTH)
        for box in gl.static_range(KEYS // BOX):
            for column in gl.static_range(0, WIDTH, BOX):
                target = buffer.slice(box * BOX, BOX).slice(column, BOX, dim=1)
                tma_load(cache.descriptor, [rows[box], cache.corner[1] + column], full, target)
    else:
        columns = gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
        pages = work_items.find_pages(start + columns, work, page_ids, PAGE, False)
        offsets = find_rows(start, columns, pages, work, cache.strides, PAGE, False)
        mbarrier.wait(empty, phase)
        copy_rows(buffer, cache.head + offsets * UNIT, offsets >= 0)
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def produce_by_tma(
    shared: Shared,
    grid: Grid,
    inputs: Inputs,
    k_map: gl.tensor,
    v_map: gl.tensor,
    SHAPE: gl.constexpr,
    UNIT: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.k_first.shape[1]
    strides, page_ids = inputs.kv_strides, inputs.page_ids
    count, tiles = 0, 0
    for turn in range(pipeline.turns(grid.programs)):
        work = work_items.read_work_item(grid.table, pipeline.program_of(turn), grid.heads)
        k = _map_of(k_map, inputs.k, strides.k_page, strides.k_slot, work.head * strides.k_head, UNIT)
        v = _map_of(v_map, inputs.v, strides.v_page, strides.v_slot, work.head * strides.v_head + strides.v_start, UNIT)
        if work.kv_start < work.kv_end:
            produce_queries(shared, inputs, work, tiles, SHAPE, UNIT)
            tiles += 1
            _copy_block(shared.k_first, shared, KEYS_AT, count, k, work.kv_start, work, page_ids, SHAPE.PAGE, UNIT)
        for start in range(work.kv_start, work.kv_end, KEYS):
            if start + KEYS < work.kv_end:
                _copy_block(
                    shared.k_first, shared, KEYS_AT, count + 1, k, start + KEYS, work, page_ids, SHAPE.PAGE, UNIT
                )
            _copy_block(shared.v, shared, VALUES_AT, count, v, start, work, page_ids, SHAPE.PAGE, UNIT)
            count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
