"""Cuts the items into chunks of one tile, numbered through the whole list, and finds the item that a chunk is in.

The first `HEADER_ROWS` rows of the table hold the index of each item's first chunk, and its element count.
"""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from ferrule.codegen.lists.address_table import Words, cell

HEADER_ROWS = 2


def header(counts: Sequence[int], tile: int) -> tuple[Words, int]:
    """The header rows, and the total number of chunks. An empty item has no chunk."""
    elements = np.array(counts, np.int64)
    chunks = -(-elements // tile)
    return np.stack([np.cumsum(chunks) - chunks, elements]), int(chunks.sum())


@triton.jit
def locate(table: tl.tensor, items: tl.tensor, chunk: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The chunk's item, start offset and length. All programs binary-search the same row, so it stays cached."""
    item, remaining = tl.zeros_like(items), items
    while remaining > 1:
        half = remaining >> 1
        item += tl.where(cell(table, items, 0, item + half) <= chunk, half, 0)
        remaining -= half
    start = (chunk - cell(table, items, 0, item)) * TILE
    return item, start, tl.minimum(cell(table, items, 1, item) - start, TILE).to(tl.int32)
