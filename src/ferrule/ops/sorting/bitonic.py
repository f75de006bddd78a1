"""A bitonic network that leaves the first KEPT records of each row of a tile, in order.

It sorts runs of KEPT records, and then halves the row until one run is left: of an ascending and a descending run, the
elementwise minimum is the better half, and is bitonic. That takes O(log² KEPT) steps a record, whatever the width.
`tl.sort` and `tl.topk` cannot serve, since a 64-bit key needs a second word for its position.
"""

from typing import Any

import triton
import triton.language as tl

from ferrule.ops.sorting.sort_records import precedes


@triton.constexpr_function
def _log2(size: int) -> Any:
    return size.bit_length() - 1


@triton.jit
def _partners(word: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """For each position, the word at that position xor STRIDE."""
    pairs = tl.reshape(word, (word.numel // (2 * STRIDE), 2, STRIDE))
    return tl.reshape(pairs ^ tl.xor_sum(pairs, 1, keep_dims=True), word.shape)


@triton.jit
def _merge(records: tl.tuple, RUN: tl.constexpr, DESCENDING: tl.constexpr) -> tl.tuple:
    """Sorts each bitonic run. Those whose positions have the bit DESCENDING descend."""
    at = tl.arange(0, records[0].shape[1])[None, :]
    for step in tl.static_range(_log2(RUN)):
        partners = [_partners(word, RUN >> step + 1) for word in records]
        swaps = precedes(partners, records) ^ ((at & (RUN >> step + 1)) != 0) ^ ((at & DESCENDING) != 0)
        chosen = ()  # type: tl.tuple
        for word in tl.static_range(len(records)):
            chosen = chosen + (tl.where(swaps, partners[word], records[word]),)
        records = chosen
    return records


@triton.jit
def _earlier(key: tl.tensor, position: tl.tensor, other_key: tl.tensor, other_position: tl.tensor) -> tl.tuple:
    first = precedes((key, position), (other_key, other_position))
    return tl.where(first, key, other_key), tl.where(first, position, other_position)


@triton.jit
def _halve(records: tl.tuple) -> tl.tuple:
    halves = [tl.reshape(word, (word.shape[0], 2, word.shape[1] // 2)) for word in records]
    if len(records) == 1:
        return (tl.min(halves[0], 1),)
    else:
        key, position = tl.reduce((halves[0], halves[1]), 1, _earlier)
        return key, position


@triton.constexpr_function
def _descending_bit(run: int, kept: int, width: int) -> Any:
    """Short runs alternate, to be merged with a neighbour. Whole ones meet the run in the other half of the row."""
    return run if run < kept or width == kept else width // 2


@triton.jit
def first_in_order(records: tl.tuple, KEPT: tl.constexpr) -> tl.tuple:
    WIDTH: tl.constexpr = records[0].shape[1]
    for level in tl.static_range(1, _log2(KEPT) + 1):
        records = _merge(records, 1 << level, _descending_bit(1 << level, KEPT, WIDTH))
    for level in tl.static_range(1, _log2(WIDTH // KEPT) + 1):
        records = _merge(_halve(records), KEPT, _descending_bit(KEPT, KEPT, WIDTH >> level))
    return records
