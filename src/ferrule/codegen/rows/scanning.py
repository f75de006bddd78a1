"""The loop of a scan. The functions that it takes are written for each operator by `steps.py.jinja`."""

import triton
import triton.language as tl

from ferrule.codegen.rows.places import inside, run_from
from ferrule.codegen.rows.shifting import apply_shifted, completed, covering, padded_state
from ferrule.codegen.rows.states import column, identity_state, with_prefix


@triton.jit
def block_number(step: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """A step's block. Blocks are aligned in either direction, so that they hold whole vectors."""
    return tl.cdiv(length, BLOCK) - 1 - step if REVERSE else step


@triton.jit
def aggregate_of(state: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """The aggregate of a scanned block: its last column in scan order."""
    return column(state, 0 if REVERSE else state[0].shape[1] - 1)


@triton.jit
def _loaded(row: tl.tensor, at: tl.tensor, ends: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    return inside(row, at, ends[0], ends[1]) if VECTOR == 1 else covering(row, at, ends, VECTOR)


@triton.jit
def scan_loop(
    fetch: tl.constexpr,
    begin: tl.constexpr,
    pad: tl.constexpr,
    combine: tl.constexpr,
    block_scan: tl.constexpr,
    apply: tl.constexpr,
    arguments: tl.tuple,
    like: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    REVERSE: tl.constexpr,
    head: tl.tensor = 0,
    has_last: tl.tensor = False,
    VECTOR: tl.constexpr = 1,
    SLACK: tl.constexpr = 0,
) -> None:
    """Prefetches each block while the previous one is scanned, which hides the latency at low occupancy.

    The parameters with defaults are for shifted rows.
    """
    ends, span = (rows, length, head), length + SLACK
    blocks, prefix = tl.cdiv(span, BLOCK), identity_state(pad, like, row.shape[0], 1)
    opening = run_from(block_number(blocks * 0, span, BLOCK, REVERSE), BLOCK)
    coming = fetch(row, opening, _loaded(row, opening, ends, VECTOR), None, *arguments)
    for step in tl.range(0, blocks, num_stages=1):
        block = block_number(step, span, BLOCK, REVERSE)
        values, at, is_end = coming, run_from(block, BLOCK), block * BLOCK + BLOCK > length
        has_ends = is_end | (block == 0)
        if VECTOR > 1:
            values = completed(fetch, arguments, values, row, at, ends, has_last & is_end)
        ahead = run_from(block_number(step + 1, span, BLOCK, REVERSE), BLOCK)
        coming = fetch(row, ahead, _loaded(row, ahead, ends, VECTOR) & (step + 1 < blocks), None, *arguments)
        if VECTOR == 1:
            mask = inside(row, at, rows, length)
            state = pad(begin(values, mask, *arguments), mask)
        else:
            state = padded_state(begin, pad, arguments, values, at, ends, has_ends)
        state = with_prefix(combine, prefix, block_scan(state, REVERSE))
        if VECTOR == 1:
            apply(state, values, row, at, mask, *arguments)
        else:
            apply_shifted(apply, arguments, state, values, row, at, ends, has_ends, VECTOR)
        prefix = aggregate_of(state, REVERSE)
