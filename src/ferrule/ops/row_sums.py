"""`embedding`'s backward for wide, contiguous rows: `table[index] += rows` in a fixed order, rounded once.

The indices are sorted, and a run of equal ones is a segment. Each program of `sum_chunks` takes CHUNK sorted rows,
so the work is balanced however often an index repeats. A segment that crosses chunks leaves a partial sum in
each, and `sum_partials` adds those up. `codegen.indexed.scattering` serves every other layout, and batch invariance.
"""

import math

import torch
import triton
import triton.language as tl

from ferrule.codegen.indexed.accesses import Access, integer, scratch
from ferrule.codegen.indexed.planner import Transfer, add_transfer
from ferrule.codegen.indexed.segments import NO_KEY
from ferrule.codegen.operands import Strided
from ferrule.kernel.decorators import jit
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.math import cast
from ferrule.op.layout import View, contiguous_strides
from ferrule.op.recording import is_exporting
from ferrule.ops.sorting.planner import MAX_LENGTH, Rows, SortPlanner
from ferrule.settings import current
from ferrule.triton_api.host_math import cdiv

FEWEST_COLUMNS = 64
# A thread has four columns in any dtype. With more, the float32 partial sums would need another layout.
_CHUNK, _ROWS_IN_FLIGHT, _BLOCK = 64, 16, 128
# Triton 3.6 fails to compile `sum_partials` with some other tiles, such as this one on one warp.
_PARTIALS_TILE, _PARTIALS_WARPS = (32, 64), 2
_FILLED_BYTES = 16384


@triton.jit
def _key(keys: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(keys + at, (at >= 0) & (at < count), NO_KEY)


@triton.jit
def _tile(columns: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The program's chunk and columns."""
    across = tl.cdiv(columns, BLOCK)
    return tl.program_id(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)


@jit(do_not_specialize=["count"])
def sum_chunks(
    table: tl.tensor, heads: tl.tensor, tails: tl.tensor, keys: tl.tensor, count: tl.tensor, columns: tl.tensor,
    source: tl.tensor, order: tl.tensor,
    ZEROED: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A chunk's head sums the segment that began before it, and its tail one that begins in it and ends later."""
    chunk, column = _tile(columns, BLOCK)
    start, exists, partial = chunk * CHUNK, column < columns, chunk.to(tl.int64) * columns + column
    before, last = _key(keys, start - 1, count), _key(keys, start + CHUNK - 1, count)
    total = tl.zeros((BLOCK,), heads.dtype.element_ty)
    for first in tl.range(start, tl.minimum(start + CHUNK, count), ROWS, num_stages=1):
        found, rows, terms = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
        for at in tl.static_range(ROWS + 1):
            found += (_key(keys, first + at, count),)
            rows += (tl.load(order + first + at, first + at < count, 0),)
        for at in tl.static_range(ROWS):
            is_whole = exists & (found[at] != NO_KEY) & (found[at] != before) & (found[at] != found[at + 1])
            target = table + found[at].to(tl.int64) * columns + column
            value = tl.load(source + rows[at].to(tl.int64) * columns + column, exists & (found[at] != NO_KEY), 0.0)
            terms += ((value, target, is_whole, value if ZEROED else tl.load(target, is_whole, 0.0)),)
        for at in tl.static_range(ROWS):
            value, target, is_whole, old = terms[at]
            total += cast(value, total.dtype)
            result, ends = total if ZEROED else total + cast(old, total.dtype), found[at] != found[at + 1]
            tl.store(target, cast(result, table.dtype.element_ty), is_whole)
            tl.store(heads + partial, total, exists & ends & (found[at] == before))
            total = tl.where(ends, 0.0, total)
    continues = exists & (last == _key(keys, start + CHUNK, count))
    tl.store(heads + partial, total, continues & (last == before))
    tl.store(tails + partial, total, continues & (last != before))


@jit(do_not_specialize=["count"])
def sum_partials(
    table: tl.tensor, heads: tl.tensor, tails: tl.tensor, keys: tl.tensor, count: tl.tensor, columns: tl.tensor,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the chunk's tail, if it has one, and the heads that continue it to the table."""
    chunk, column = _tile(columns, BLOCK)
    key, last = _key(keys, (chunk + 1) * CHUNK, count), _key(keys, (chunk + 1) * CHUNK - 1, count)
    if (key != NO_KEY) & (key == last) & (key != _key(keys, chunk * CHUNK - 1, count)):
        target, exists = table + key.to(tl.int64) * columns + column, column < columns
        total = tl.load(tails + chunk.to(tl.int64) * columns + column, exists)
        total += cast(tl.load(target, exists), total.dtype)
        sums, first, rows = tl.zeros((ROWS, BLOCK), total.dtype), chunk + 1, tl.arange(0, ROWS)[:, None]
        later_keys = _key(keys, (first + rows) * CHUNK, count)
        while last == key:  # Keys are loaded an iteration ahead.
            mask = (later_keys == key) & exists[None, :]
            terms = tl.load(heads + (first + rows).to(tl.int64) * columns + column[None, :], mask, 0.0)
            first += ROWS
            later_keys, last = _key(keys, (first + rows) * CHUNK, count), _key(keys, first * CHUNK, count)
            sums += terms
        tl.store(target, cast(total + tl.sum(sums, 0), table.dtype.element_ty), exists)


@jit
def fill_zeros(table: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(table + at, tl.zeros((BLOCK,), table.dtype.element_ty), at < count)


def _suits(transfer: Transfer) -> bool:
    source, table = transfer.loads[0].operand, transfer.stored
    if is_exporting() or current().batch_invariant or not isinstance(source, Strided) or source.negated:
        return False
    return bool(
        table.dtype.is_floating_point
        and transfer.shape[-1] >= FEWEST_COLUMNS
        and source.view.strides == contiguous_strides(transfer.shape)
        and table.view.strides == contiguous_strides(table.view.shape)
        and table.view.shape[0] < 2**31
        and math.prod(transfer.shape[:-1]) <= MAX_LENGTH
    )


def add_row_sums(plan: LaunchPlan, transfer: Transfer, from_zeros: bool) -> bool:
    """Adds the launches, if these kernels suit the transfer. With `from_zeros`, they first clear the table."""
    if not _suits(transfer):
        return False
    [source], [lookup], table = transfer.loads, transfer.store.lookups, transfer.stored
    shape, columns, device = (*transfer.shape[:-1], 1), transfer.shape[-1], table.device
    count = math.prod(shape)
    indices = scratch(plan, View(shape, contiguous_strides(shape)), torch.int32, device)
    checked = Access(None, None, (0,) * len(shape), (lookup._replace(stride=1),), integer(NO_KEY.value))
    add_transfer(plan, Transfer(shape, [checked], indices))
    assert isinstance(indices.value, Value)
    order, keys = (plan.allocate((count,), (1,), torch.int32, device) for _ in range(2))
    vectors = tuple(Rows(each, (1, 0)) for each in (indices.value, order, keys))
    SortPlanner(plan, device, (1,), count).add(vectors, torch.int32.itemsize, count, descending=False)

    if from_zeros:
        size, block = math.prod(table.view.shape), _FILLED_BYTES // table.dtype.itemsize
        plan.launch(fill_zeros, (cdiv(size, block),), transfer.store.value, size, block, enable_fp_fusion=False)
    chunks, wide = cdiv(count, _CHUNK), torch.promote_types(table.dtype, torch.float32)
    partials = [plan.allocate((chunks, columns), (columns, 1), wide, device) for _ in range(2)]
    shared = transfer.store.value, *partials, keys, count, columns
    arguments = *shared, source.value, order, from_zeros, _CHUNK, _ROWS_IN_FLIGHT, _BLOCK
    plan.launch(sum_chunks, (chunks * cdiv(columns, _BLOCK),), *arguments, num_warps=1, enable_fp_fusion=False)
    if chunks > 1:
        grid, arguments = ((chunks - 1) * cdiv(columns, _PARTIALS_TILE[1]),), (*shared, _CHUNK, *_PARTIALS_TILE)
        plan.launch(sum_partials, grid, *arguments, num_warps=_PARTIALS_WARPS, enable_fp_fusion=False)
    return True
