"""The loop of a scan. The functions that it takes are written for each operator by `steps.py.jinja`."""

import triton
import triton.language as tl

from ferrule.generate.rows.places import inside, run_from
from ferrule.generate.rows.states import column, continued, emptied


@triton.jit
def places_of(step: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """Blocks start at multiples of their length in either direction, so that they hold whole vectors."""
    return run_from(tl.cdiv(length, BLOCK) - 1 - step if REVERSE else step, BLOCK)


@triton.jit
def total_of(state: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """The column at which a scanned block ends."""
    return column(state, 0 if REVERSE else state[0].shape[1] - 1)


@triton.jit
def scan_in_turn(
    fetch: tl.constexpr,
    begin: tl.constexpr,
    pad: tl.constexpr,
    combine: tl.constexpr,
    sweep: tl.constexpr,
    apply: tl.constexpr,
    arguments: tl.tuple,
    like: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Each block is asked for while the one before it is scanned, which hides the wait when programs are few."""
    blocks, before = tl.cdiv(length, BLOCK), emptied(pad, like, row.shape[0], 1)
    opening = places_of(blocks * 0, length, BLOCK, REVERSE)
    coming = fetch(row, opening, inside(row, opening, rows, length), None, *arguments)
    for step in tl.range(0, blocks, num_stages=1):
        values, ahead = coming, places_of(step + 1, length, BLOCK, REVERSE)
        coming = fetch(row, ahead, inside(row, ahead, rows, length) & (step + 1 < blocks), None, *arguments)
        at = places_of(step, length, BLOCK, REVERSE)
        mask = inside(row, at, rows, length)
        state = sweep(pad(begin(values, mask, *arguments), mask), REVERSE)
        state = continued(combine, before, state)
        apply(state, values, row, at, mask, *arguments)
        before = total_of(state, REVERSE)
