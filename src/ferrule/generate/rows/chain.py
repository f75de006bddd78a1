"""How the programs of a split scan learn, within one launch, what comes before their blocks.

The blocks of a row form groups of SLOTS - 1. Each program posts its block's total on a board, in its group's next
slot, and waits for the slots before it. Slot 0 holds the total of all earlier groups, posted by the last program of
the group before. So what is combined with what never depends on timing, and results repeat.

A word on the board has 32 bits of a state and a bit that says it is there, so no fence is needed. The board starts as
zeros. Programs number themselves in the order in which they start, so none waits for one that has not started.
"""

import triton
import triton.language as tl

from ferrule.generate.rows.states import column, from_bits, merged, to_bits

# The counter of programs has a cache line to itself.
HEADER_WORDS = tl.constexpr(16)
_POSTED = tl.constexpr(1 << 32)


def board_words(row_tiles: int, rows: int, blocks: int, slots: int, state_parts: int) -> int:
    """Each part of a state has room for two words."""
    return int(HEADER_WORDS.value + (blocks // (slots - 1) + 1) * row_tiles * 2 * state_parts * slots * rows)


@triton.jit
def take_number(board: tl.tensor) -> tl.tensor:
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
        elif like[part].dtype == tl.int1:  # a cast to it compares with zero, where others drop the mark
            bits &= 1
        state = state + (from_bits(bits, like[part].dtype),)
    return state, tl.max(tl.max(missing.to(tl.int32), 1), 0)


@triton.jit
def look_back(
    pad: tl.constexpr,
    combine: tl.constexpr,
    sweep: tl.constexpr,
    board: tl.tensor,
    total: tl.tuple,
    step: tl.tensor,
    tile: tl.tensor,
    tiles: tl.tensor,
    SLOTS: tl.constexpr,
) -> tl.tuple:
    """The total of the blocks before this one.

    There must be a slot for each thread. Warps that held copies of one slot could disagree on when the wait is over.
    """
    ROWS: tl.constexpr = total[0].shape[0]
    PLANE: tl.constexpr = SLOTS * ROWS
    GROUP: tl.constexpr = 2 * len(total) * PLANE
    group, mine = step // (SLOTS - 1), step % (SLOTS - 1) + 1
    first = board + HEADER_WORDS + (group.to(tl.int64) * tiles + tile) * GROUP + tl.arange(0, ROWS)[:, None]
    _post(first + mine * ROWS, total, PLANE)

    slot = tl.arange(0, SLOTS)[None, :]
    wanted = (slot < mine) & ((slot > 0) | (group > 0))
    seen, missing = _peek(first + slot * ROWS, wanted, total, PLANE)
    while missing > 0:
        seen, missing = _peek(first + slot * ROWS, wanted, total, PLANE)
    before = column(sweep(pad(seen, wanted), False), SLOTS - 1)
    if mine == SLOTS - 1:
        _post(first + tiles.to(tl.int64) * GROUP, merged(combine, before, total), PLANE)
    return before
