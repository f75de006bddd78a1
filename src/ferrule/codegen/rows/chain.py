"""Decoupled look-back: how the programs of a split scan get their exclusive prefix within one launch.

The blocks of a row form groups of SLOTS - 1. Each program posts its block's aggregate in its group's next slot of the
board, an array in scratch memory, and waits for the slots before it. Slot 0 holds the prefix of all earlier groups,
posted by the last program of the previous group. So the order of combining never depends on timing, and results repeat.

A board word packs 32 bits of a state with a ready flag, so no fence is needed. The board starts as zeros. Programs take
their ids from an atomic counter, so none waits for a program that has not started.
"""

import triton
import triton.language as tl

from ferrule.codegen.rows.states import column, from_bits, merged, to_bits

# The counter of programs has a cache line to itself.
HEADER_WORDS = tl.constexpr(16)
_POSTED = tl.constexpr(1 << 32)


def board_words(row_tiles: int, rows: int, blocks: int, slots: int, state_parts: int) -> int:
    """The board's size in words. Each part of a state has room for two."""
    return int(HEADER_WORDS.value + (blocks // (slots - 1) + 1) * row_tiles * 2 * state_parts * slots * rows)


@triton.jit
def claim_program_id(board: tl.tensor) -> tl.tensor:
    return tl.atomic_add(board, 1, sem="relaxed")


@triton.jit
def _post(slot: tl.tensor, state: tl.tuple, PLANE: tl.constexpr) -> None:
    for part in tl.static_range(len(state)):
        bits = to_bits(state[part]).to(tl.int64)
        tl.atomic_or(slot + 2 * part * PLANE, bits & (_POSTED - 1) | _POSTED, sem="relaxed")
        if state[part].dtype.primitive_bitwidth == 64:
            tl.atomic_or(slot + (2 * part + 1) * PLANE, bits >> 32 & (_POSTED - 1) | _POSTED, sem="relaxed")


@triton.jit
def _peek(slots: tl.tensor, wanted: tl.tensor, like: tl.tuple, PLANE: tl.constexpr) -> tl.tuple:
    """The states in the slots, and whether any of them has yet to be posted."""
    state, missing = (), tl.zeros(slots.shape, tl.int1)  # type: tl.tuple, tl.tensor
    for part in tl.static_range(len(like)):
        bits = tl.load(slots + 2 * part * PLANE, wanted, other=_POSTED, volatile=True)
        missing |= bits == 0
        if like[part].dtype.primitive_bitwidth == 64:
            high = tl.load(slots + (2 * part + 1) * PLANE, wanted, other=_POSTED, volatile=True)
            missing |= high == 0
            bits = bits & (_POSTED - 1) | high << 32
        elif like[part].dtype == tl.int1:  # a cast to int1 compares with zero, so it would not drop the flag
            bits &= 1
        state = state + (from_bits(bits, like[part].dtype),)
    return state, tl.max(tl.max(missing.to(tl.int32), 1), 0)


@triton.jit
def look_back(
    pad: tl.constexpr,
    combine: tl.constexpr,
    block_scan: tl.constexpr,
    board: tl.tensor,
    aggregate: tl.tuple,
    step: tl.tensor,
    tile: tl.tensor,
    tiles: tl.tensor,
    SLOTS: tl.constexpr,
) -> tl.tuple:
    """The exclusive prefix: the aggregate of all blocks before this one.

    There must be a slot for each thread. Warps that held copies of one slot could disagree on when the wait is over.
    """
    ROWS: tl.constexpr = aggregate[0].shape[0]
    PLANE: tl.constexpr = SLOTS * ROWS
    GROUP: tl.constexpr = 2 * len(aggregate) * PLANE
    group, mine = step // (SLOTS - 1), step % (SLOTS - 1) + 1
    first = board + HEADER_WORDS + (group.to(tl.int64) * tiles + tile) * GROUP + tl.arange(0, ROWS)[:, None]
    _post(first + mine * ROWS, aggregate, PLANE)

    slot = tl.arange(0, SLOTS)[None, :]
    wanted = (slot < mine) & ((slot > 0) | (group > 0))
    seen, missing = _peek(first + slot * ROWS, wanted, aggregate, PLANE)
    while missing > 0:
        seen, missing = _peek(first + slot * ROWS, wanted, aggregate, PLANE)
    prefix = column(block_scan(pad(seen, wanted), False), SLOTS - 1)
    if mine == SLOTS - 1:
        _post(first + tiles.to(tl.int64) * GROUP, merged(combine, prefix, aggregate), PLANE)
    return prefix
