"""The reductions that a persistent reduction's function may call. Each takes a [rows, length] block."""

import triton
import triton.language as tl

from ferrule.codegen.indexed.lookups import assert_in_range
from ferrule.codegen.rows.places import run_from
from ferrule.codegen.walks import round_down
from ferrule.math.arithmetic import larger


@triton.jit
def row_sum(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, x, 0), 1, keep_dims=True)


@triton.jit
def row_max(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Of floats. A NaN wins."""
    return tl.reduce(tl.where(mask, x, float("-inf")), 1, larger, keep_dims=True)


@triton.jit
def chunks_sum(chunks: tl.tuple, masks: tl.tuple) -> tl.tensor:
    """As `row_sum`, for a row that is held in several blocks."""
    total = tl.where(masks[len(chunks) - 1], chunks[len(chunks) - 1], 0)
    for at in tl.static_range(len(chunks) - 1):
        total += tl.where(masks[at], chunks[at], 0)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def chunks_max(chunks: tl.tuple, masks: tl.tuple) -> tl.tensor:
    peak = tl.where(masks[len(chunks) - 1], chunks[len(chunks) - 1], float("-inf"))
    for at in tl.static_range(len(chunks) - 1):
        peak = larger(peak, tl.where(masks[at], chunks[at], float("-inf")))
    return tl.reduce(peak, 1, larger, keep_dims=True)


@triton.jit
def group_sum(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """[rows, length / SIZE]. No mask is needed, since a group lies wholly inside its row or wholly outside."""
    return tl.sum(x.reshape(x.shape[0], x.shape[1] // SIZE, SIZE), 2)


@triton.jit
def group_max(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.reduce(x.reshape(x.shape[0], x.shape[1] // SIZE, SIZE), 2, larger)


@triton.jit
def look_up(
    table: tl.tuple, index: tl.tensor, size: tl.tensor, stride: tl.tensor, mask: tl.tensor, MULTIPLE: tl.constexpr
) -> tl.tensor:
    """A table's elements at `index` along an axis of this size, whose stride is a multiple of MULTIPLE."""
    pointers, is_row = table
    pointers += index.to(tl.int64) * round_down(stride, MULTIPLE)
    live = is_row if pointers.shape[1] == 1 else mask & is_row
    in_range = (index >= 0) & (index < size)
    x = tl.load(pointers, live & in_range)
    assert_in_range(in_range, live)
    return x


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32 else x


@triton.jit
def sum_partials(
    partials: tl.tensor, programs: tl.tensor, length: tl.tensor, at: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tensor:
    """Adds up the columns `at` of a [programs, length] matrix, in an order that its height fixes."""
    total = tl.zeros((HEIGHT, at.shape[0]), partials.dtype.element_ty)
    for step in range(tl.cdiv(programs, HEIGHT)):
        program = run_from(step, HEIGHT)[:, None]
        total += tl.load(partials + program * length + at[None, :], (program < programs) & (at < length)[None, :], 0)
    return tl.sum(total, 0)
