"""Stores and sums through indices that may repeat: by atomics, or in a fixed order by sorting the targets."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ferrule.codegen import tiles
from ferrule.codegen.indexed import segments
from ferrule.codegen.indexed.accesses import Access, integer, scratch
from ferrule.codegen.indexed.planner import FLAT, Transfer, add_transfer, identity
from ferrule.codegen.operands import Number, Strided
from ferrule.launch.plans import LaunchPlan
from ferrule.launch.spans import reach
from ferrule.op.layout import Ints, View, contiguous_strides, normalize, packed_strides
from ferrule.settings import current
from ferrule.symbolic.symbols import every, is_symbol, select
from ferrule.torch_api import modes
from ferrule.triton_api.host_math import cdiv
from ferrule.tune.selector import is_deterministic

_THREADS = segments.THREADS.value
Sort = Callable[..., Any]  # with the signature of `torch.sort`


def _needs_sorting(plan: LaunchPlan, transfer: Transfer, adds: bool, always_ordered: bool) -> bool:
    dtype = transfer.stored.dtype
    if adds and not dtype.is_floating_point:
        return dtype.itemsize < 4  # Their order does not matter, but narrow ones have no atomics.
    if not adds and all(isinstance(each.operand, Number) for each in transfer.loads):
        return False
    plan.conditions.append((modes.is_deterministic, modes.is_deterministic()))
    return (adds and always_ordered) or is_deterministic() or current().batch_invariant


def _is_always_zero(stride: Any) -> bool:
    return not is_symbol(stride) and stride == 0


def _column_axes(shape: Ints, store: Access, any_sizes: bool) -> list[int]:
    """The innermost axes that no index varies along, as far as the output holds them as one. Innermost first."""
    indices = [each for each in store.with_nested() if each is not store and each.strides]
    if any_sizes:
        return [axis for axis in range(len(shape)) if all(_is_always_zero(x.strides[axis]) for x in indices)][-1:]
    free = [axis for axis, size in enumerate(shape) if size != 1 and store.strides[axis]]
    free = sorted((axis for axis in free if not any(x.strides[axis] for x in indices)), key=store.strides.__getitem__)
    axes = free[:1]
    for axis in free[1:]:
        if store.strides[axis] == store.strides[axes[-1]] * shape[axes[-1]]:
            axes.append(axis)
    return axes


def _matrix(
    plan: LaunchPlan, transfer: Transfer, rows: Ints, columns: list[int], any_sizes: bool
) -> tuple[Access, int, int]:
    """The values, with their row and column strides. They are computed into scratch unless a tensor holds them so."""
    shape, source = transfer.shape, transfer.loads[0]
    strides = packed_strides(shape, [*columns, *(axis for axis in reversed(range(len(shape))) if axis not in columns)])
    is_plain = isinstance(source.operand, Strided) and not (source.operand.negated or source.lookups)
    if transfer.function is identity and is_plain and not any_sizes:
        row = tuple(size if axis in columns else 1 for axis, size in enumerate(shape))
        down, across = (normalize(each, [source.strides, strides], leader=1) for each in (rows, row))
        if len(down.sizes) == len(across.sizes) == 1:
            return source, select(math.prod(rows) == 1, 0, down.strides[0][0]), across.strides[0][0]
    values = scratch(plan, View(shape, strides), transfer.stored.dtype, transfer.stored.device)
    add_transfer(plan, transfer._replace(store=values), any_sizes=any_sizes)
    return values, math.prod(shape[axis] for axis in columns), 1


def _sorted_keys(plan: LaunchPlan, transfer: Transfer, rows: Ints, sort: Sort, any_sizes: bool) -> list[Any]:
    """The offset of each row's target in ascending order, and each one's row."""
    out = transfer.stored
    dtype = torch.int32 if not any_sizes and reach(*out.view)[1] < 2**31 else torch.int64
    keys = scratch(plan, View(rows, contiguous_strides(rows)), dtype, out.device)
    offsets = transfer.store._replace(value=None, operand=None, other=integer(segments.NO_KEY.value))
    add_transfer(plan, Transfer(rows, [offsets], keys), any_sizes=any_sizes)
    found = plan.call(sort, plan.call(operator.methodcaller("view", -1), keys.value), stable=True)
    return [plan.call(operator.getitem, found, at) for at in range(2)]


def _add_sorted(plan: LaunchPlan, transfer: Transfer, adds: bool, sort: Sort, any_sizes: bool) -> None:
    shape, store, out = transfer.shape, transfer.store, transfer.stored
    axes = _column_axes(shape, store, any_sizes)
    rows = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    count, columns = math.prod(rows), math.prod(shape[axis] for axis in axes)
    source, row_stride, column_stride = _matrix(plan, transfer, rows, axes, any_sizes)
    keys, out_stride = _sorted_keys(plan, transfer, rows, sort, any_sizes), store.strides[axes[0]] if axes else 1

    vector = tiles.vector_length(out.dtype.itemsize, FLAT)
    steps = [columns, row_stride, *(each.stride for each in store.lookups)]
    steps += [stride for axis, stride in enumerate(store.strides) if not any_sizes and rows[axis] != 1]
    if any_sizes or not (column_stride == 1) & (out_stride == 1) & every(each % vector == 0 for each in steps):
        vector = 1
    shift = (select(columns < _THREADS * vector, columns // vector, _THREADS) - 1).bit_length()
    height, across = _THREADS >> shift, cdiv(columns, vector << shift)
    matrix, options = (
        (columns, row_stride, column_stride),
        {"shift": shift, "VECTOR": vector, "num_warps": _THREADS // 32, "enable_fp_fusion": False},
    )
    grid = (cdiv(count, height) * across,)
    if not adds:
        plan.launch(
            segments.store_last_rows, grid, store.value, source.value, *keys, count, *matrix, out_stride, **options
        )
        return

    # Near the square root, which balances a chunk's rows against the carries. With one chunk every sum is serial, and
    # so does not depend on the other keys.
    bits = count.bit_length()
    chunk = 1 << (bits if current().batch_invariant else select(bits < 10, 5, bits // 2))
    chunks = cdiv(count, chunk)
    dtype = torch.promote_types(out.dtype, torch.float32 if out.dtype.is_floating_point else torch.int32)
    carries = plan.allocate((chunks, columns), (columns, 1), dtype, out.device)
    arguments = carries, source.value, *keys, count, chunk, *matrix
    if chunks > 1:
        plan.launch(segments.sum_carries, (cdiv(chunks, height) * across,), *arguments, **options)
    plan.launch(segments.sum_segments, grid, store.value, *arguments, out_stride, **options)


def add_scatter(
    plan: LaunchPlan,
    transfer: Transfer,
    sort: Sort,
    *,
    adds: bool,
    always_ordered: bool = False,
    any_sizes: bool = False,
) -> None:
    """In a deterministic mode the last point wins a store, and sums are taken in a fixed order, in at least fp32.

    With `always_ordered`, sums are taken so in every mode. The output must not be lazily negated.
    """
    if not _needs_sorting(plan, transfer, adds, always_ordered):
        add_transfer(plan, transfer, adds=adds, any_sizes=any_sizes)
    else:
        _add_sorted(plan, transfer, adds, sort, any_sizes)
