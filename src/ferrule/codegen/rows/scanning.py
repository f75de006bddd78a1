"""The loop of a scan. The functions that it takes are written for each operator by `steps.py.jinja`."""

import triton
import triton.language as tl

from ferrule.codegen.rows.places import inside, run_from
from ferrule.codegen.rows.states import column, identity_state, with_prefix


@triton.jit
def block_indices(step: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """The indices of a step's block. Blocks are aligned in either direction, so that they hold whole vectors."""
    return run_from(tl.cdiv(length, BLOCK) - 1 - step if REVERSE else step, BLOCK)


@triton.jit
def aggregate_of(state: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """The aggregate of a scanned block: its last column in scan order."""
    return column(state, 0 if REVERSE else state[0].shape[1] - 1)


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
) -> None:
    """Prefetches each block while the previous one is scanned, which hides the latency at low occupancy."""
    blocks, prefix = tl.cdiv(length, BLOCK), identity_state(pad, like, row.shape[0], 1)
    opening = block_indices(blocks * 0, length, BLOCK, REVERSE)
    coming = fetch(row, opening, inside(row, opening, rows, length), None, *arguments)
    for step in tl.range(0, blocks, num_stages=1):
        values, ahead = coming, block_indices(step + 1, length, BLOCK, REVERSE)
        coming = fetch(row, ahead, inside(row, ahead, rows, length) & (step + 1 < blocks), None, *arguments)
        at = block_indices(step, length, BLOCK, REVERSE)
        mask = inside(row, at, rows, length)
        state = block_scan(pad(begin(values, mask, *arguments), mask), REVERSE)
        state = with_prefix(combine, prefix, state)
        apply(state, values, row, at, mask, *arguments)
        prefix = aggregate_of(state, REVERSE)
