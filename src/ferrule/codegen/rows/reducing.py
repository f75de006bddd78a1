"""The loops of a reduction, and the scratch memory that holds the partial states of a split row.

`steps.py.jinja` generates `fetch`, `begin`, `begin_vectors`, `pad`, `fold` and `apply` for each operator.
"""

import triton
import triton.language as tl

from ferrule.codegen.rows.places import inside, run_from
from ferrule.codegen.rows.states import from_bits, identity_state, in_strides, merged, to_bits


@triton.jit
def vectors_in_row(start: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Which of a block's COUNT vectors lie before `length`, a multiple of LANES."""
    return (start + tl.arange(0, COUNT) * LANES)[None, :] < length


@triton.jit
def block_state(
    pad: tl.constexpr, state: tl.tuple, start: tl.tensor, length: tl.tensor, LANES: tl.constexpr
) -> tl.tuple:
    """Pads a block's state past `length`. Rows past the last need none, as they are not stored."""
    return pad(state, vectors_in_row(start, length, state[0].shape[1], LANES))


@triton.jit
def reduce_loop(
    fetch: tl.constexpr,
    begin_vectors: tl.constexpr,
    pad: tl.constexpr,
    combine: tl.constexpr,
    arguments: tl.tuple,
    like: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tuple:
    """Combines the blocks from `first` up to `end` elementwise, into one block of states."""
    state = identity_state(pad, like, row.shape[0], BLOCK // LANES)
    for step in tl.range(first, end, num_stages=1):
        at = run_from(step, BLOCK)
        mask = inside(row, at, rows, length)
        fresh = begin_vectors(fetch(row, at, mask, EVICTION, *arguments), mask, LANES, *arguments)
        state = merged(combine, state, block_state(pad, fresh, step * BLOCK, length, LANES))
    return state


@triton.jit
def reduce_in_strides(
    fetch: tl.constexpr, begin: tl.constexpr, begin_vectors: tl.constexpr, pad: tl.constexpr, combine: tl.constexpr,
    fold: tl.constexpr, arguments: tl.tuple, like: tl.tuple, row: tl.tensor, rows: tl.tensor, length: tl.tensor,
    first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, LANES: tl.constexpr, EVICTION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `reduce_loop`, for an outer reduction. A partial last block is padded by elements, before they are folded."""
    state, whole = identity_state(pad, like, row.shape[0], BLOCK // LANES), tl.minimum(end, length // BLOCK)
    if whole < end:
        at = run_from(whole, BLOCK)
        mask = inside(row, at, rows, length)
        fresh = pad(begin(fetch(row, at, mask, EVICTION, *arguments), mask, *arguments), mask)
        state = fold(in_strides(fresh, LANES), 2, False)
    for step in tl.range(first, whole, num_stages=1):
        is_row = (row < rows)[:, None].broadcast_to(row.shape[0], BLOCK)
        values = fetch(row, run_from(step, BLOCK), is_row, EVICTION, *arguments)
        state = merged(combine, state, begin_vectors(values, is_row, LANES, *arguments))
    return state


@triton.jit
def partial_row(
    fetch: tl.constexpr, begin: tl.constexpr, pad: tl.constexpr, arguments: tl.tuple, row: tl.tensor,
    length: tl.tensor, count: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The states of the `count` elements that remain after a matrix's `length` joined rows."""
    mask = (row < count)[:, None]
    return pad(begin(fetch(row, length + tl.arange(0, 1), mask, None, *arguments), mask, *arguments), mask)


@triton.jit
def map_loop(
    fetch: tl.constexpr,
    apply: tl.constexpr,
    arguments: tl.tuple,
    reduced: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The second pass over a row. It runs backwards, to start with the blocks most likely still in the cache."""
    for step in tl.range(0, end - first, num_stages=1):
        at = run_from(end - 1 - step, BLOCK)
        mask = inside(row, at, rows, length)
        apply(reduced, fetch(row, at, mask, "evict_first", *arguments), row, at, mask, *arguments)


@triton.jit
def _words(
    scratch: tl.tensor, PIECE: tl.constexpr, row: tl.tensor, rows: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> tl.tensor:
    return scratch + (PIECE * parts + part) * rows + row[:, None]


@triton.jit
def save_part(
    scratch: tl.tensor, state: tl.tuple, row: tl.tensor, rows: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> None:
    for piece in tl.static_range(len(state)):
        tl.store(_words(scratch, piece, row, rows, part, parts), to_bits(state[piece]), (row < rows)[:, None])


@triton.jit
def arrive(counter: tl.tensor) -> None:
    """Tells the row's other programs that this one's part is saved."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def await_arrivals(counter: tl.tensor, parts: tl.tensor) -> None:
    """Cannot deadlock: the row's parts were claimed no later than this program, and each is saved before a wait."""
    arrived = tl.atomic_add(counter, 0, sem="acquire")
    while arrived < parts:
        arrived = tl.atomic_add(counter, 0, sem="acquire")


@triton.jit
def load_parts(
    pad: tl.constexpr,
    scratch: tl.tensor,
    like: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
) -> tl.tuple:
    mask = inside(row, part, rows, parts)
    state = ()  # type: tl.tuple
    for piece in tl.static_range(len(like)):
        bits = tl.load(_words(scratch, piece, row, rows, part[None, :], parts), mask, cache_modifier=".cg")
        state = state + (from_bits(bits, like[piece].dtype),)
    return pad(state, mask)
