"""The producer warpgroup, which copies queries, keys and values into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ferrule.attention import work_items
from ferrule.attention.hopper import pipeline
from ferrule.attention.hopper.pipeline import BY_ROWS, GROUP_ROWS, KEYS_AT, QUERIES, STAGES, VALUES_AT
from ferrule.attention.kernel_groups import Grid, Inputs, Shared
from ferrule.attention.work_items import WorkItem
from ferrule.triton_api.gluon_names import async_load


@gluon.jit
def copy_rows(buffer: gl.shared_memory_descriptor, starts: gl.tensor, live: gl.tensor) -> None:
    """Rows that are not live are filled with zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, BY_ROWS))
    async_load(buffer, starts[:, None] + columns[None, :], live[:, None])


@gluon.jit
def produce_queries(
    shared: Shared, inputs: Inputs, work: WorkItem, tiles: gl.tensor, SHAPE: gl.constexpr, UNIT: gl.constexpr
) -> None:
    """Each consumer has 64 rows. For MLA both have the same rows, stored as two halves of the columns."""
    WIDTH: gl.constexpr = shared.q_first.shape[2]
    strides, offsets = inputs.q_strides, gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, BY_ROWS))
    mbarrier.wait(shared.empty.index(QUERIES), tiles & 1 ^ 1)
    for part in gl.static_range(2):
        rows = work_items.describe_rows(offsets if SHAPE.LATENT else part * GROUP_ROWS + offsets, work, SHAPE.GROUP)
        starts = inputs.q + (rows.tokens * strides.q_token + rows.q_heads * strides.q_head) * UNIT
        copy_rows(shared.q_first.index(part), starts + part * WIDTH if SHAPE.LATENT else starts, rows.valid)
        if SHAPE.REST and not SHAPE.LATENT:
            copy_rows(shared.q_second.index(part), starts + WIDTH, rows.valid)
    if SHAPE.LATENT:
        starts = inputs.q_rest + (rows.tokens * strides.rest_token + rows.q_heads * strides.rest_head) * UNIT
        copy_rows(shared.q_second.index(0), starts, rows.valid)
    async_copy.mbarrier_arrive(shared.full.index(QUERIES), increment_count=False)


@gluon.jit
def find_rows(
    start: gl.tensor, columns: gl.tensor, pages: gl.tensor, work: WorkItem, strides: gl.tuple,
    PAGE: gl.constexpr, GAP: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Each key's offset, or -1 past the KV split. One thread computes it, and passes it to the eight that copy."""
    offsets = work_items.find_offsets(start, columns, pages, work, strides, PAGE, GAP)
    return gl.convert_layout(gl.where(start + columns < work.kv_end, offsets, -1), gl.SliceLayout(1, BY_ROWS))


@gluon.jit
def _copy_values(shared: Shared, count: gl.tensor, starts: gl.tensor, live: gl.tensor) -> None:
    stage = count % STAGES
    mbarrier.wait(shared.empty.index(VALUES_AT + stage), count // STAGES & 1 ^ 1)
    copy_rows(shared.v.index(stage), starts, live)
    async_copy.mbarrier_arrive(shared.full.index(VALUES_AT + stage), increment_count=False)


@gluon.jit
def produce(
    shared: Shared, grid: Grid, inputs: Inputs,
    SHAPE: gl.constexpr, GAP: gl.constexpr, UNIT: gl.constexpr, WIDE: gl.constexpr, ALIKE: gl.constexpr,
) -> None:  # fmt: skip
    """A block's values are copied after the next block's keys, which is the order in which the consumers need them."""
    full, empty, strides = shared.full, shared.empty, inputs.kv_strides
    KEYS: gl.constexpr = shared.k_first.shape[1]
    WIDTH: gl.constexpr = shared.k_first.shape[2]
    PAGE: gl.constexpr = SHAPE.PAGE
    per_row: gl.constexpr = gl.SliceLayout(1, BY_ROWS)
    # Triton 3.9 loses the alignment of the offsets from `find_rows`, so they count UNITs and not elements.
    k_strides = work_items.element_strides(strides.k_page, strides.k_slot, UNIT if SHAPE.LATENT else 1, WIDE)
    v_strides = work_items.element_strides(strides.v_page, strides.v_slot, UNIT if SHAPE.LATENT else 1, WIDE)
    # MLA has no shared memory left for the conversion in `find_rows`.
    columns = gl.arange(0, KEYS, per_row if SHAPE.LATENT else gl.BlockedLayout([1], [32], [4], [0]))
    count, tiles = 0, 0
    for turn in range(pipeline.turns(grid.programs)):
        work = work_items.read_work_item(grid.table, pipeline.program_of(turn), grid.heads)
        pages = work_items.find_pages(work.kv_start + columns, work, inputs.page_ids, PAGE, GAP)
        k = inputs.k + work.head * strides.k_head * UNIT
        v = inputs.v + (work.head * strides.v_head + strides.v_start) * UNIT
        if work.kv_start < work.kv_end:
            produce_queries(shared, inputs, work, tiles, SHAPE, UNIT)
            tiles += 1
        if SHAPE.LATENT:
            for start in range(work.kv_start, work.kv_end, KEYS):
                stage, phase, live = count % STAGES, count // STAGES & 1 ^ 1, start + columns < work.kv_end
                k_rows = work_items.find_offsets(start, columns, pages, work, k_strides, PAGE, GAP)
                v_rows = k_rows if ALIKE else work_items.find_offsets(start, columns, pages, work, v_strides, PAGE, GAP)
                pages = work_items.find_pages(start + KEYS + columns, work, inputs.page_ids, PAGE, GAP)
                mbarrier.wait(empty.index(KEYS_AT + stage), phase)
                copy_rows(shared.k_first.index(stage), k + k_rows, live)
                copy_rows(shared.v.index(stage), k + k_rows + WIDTH, live)
                copy_rows(shared.k_second.index(stage), v + v_rows, live)
                async_copy.mbarrier_arrive(full.index(KEYS_AT + stage), increment_count=False)
                count += 1
        else:
            pending = gl.full([KEYS], -1, v_strides[0].dtype, per_row)
            for start in range(work.kv_start, work.kv_end, KEYS):
                stage, phase = count % STAGES, count // STAGES & 1 ^ 1
                k_rows = find_rows(start, columns, pages, work, k_strides, PAGE, GAP)
                v_rows = k_rows if ALIKE else find_rows(start, columns, pages, work, v_strides, PAGE, GAP)
                pages = work_items.find_pages(start + KEYS + columns, work, inputs.page_ids, PAGE, GAP)
                mbarrier.wait(empty.index(KEYS_AT + stage), phase)
                copy_rows(shared.k_first.index(stage), k + k_rows * UNIT, k_rows >= 0)
                if SHAPE.REST:
                    copy_rows(shared.k_second.index(stage), k + k_rows * UNIT + WIDTH, k_rows >= 0)
                async_copy.mbarrier_arrive(full.index(KEYS_AT + stage), increment_count=False)
                if start > work.kv_start:  # Only the last block can be partial.
                    _copy_values(shared, count - 1, v + pending * UNIT, gl.full([KEYS], True, gl.int1, per_row))
                pending = v_rows
                count += 1
            if work.kv_start < work.kv_end:
                _copy_values(shared, count - 1, v + pending * UNIT, pending >= 0)
    async_copy.commit_group()
    async_copy.wait_group(0)
