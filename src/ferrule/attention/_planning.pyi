import numpy as np
from numpy.typing import NDArray

_Ints = NDArray[np.int64]

def ascends(starts: _Ints, limit: int, /) -> bool:
    """Whether the entries lie from 0 to `limit`, and none is less than the one before."""

def count_keys(starts: _Ints, last: _Ints, page_size: int, out: _Ints, /) -> int:
    """Writes each request's keys to `out`. Gives the first request whose last page is impossible, or -1."""

def measure(query_starts: _Ints, key_counts: _Ints, /) -> tuple[int, int, int]:
    """The most queries of a request; the sum of the queries, each request's weighted by its keys + 1; the weights'."""

def cut_tiles(query_starts: _Ints, key_counts: _Ints, first_pages: _Ints, group: int, rows: int, /) -> bytearray:
    """The fields of `Tiles` for each tile, as int32."""

def schedule(
    tiles: bytearray,
    split: int,
    shares: bytes,
    width: float,
    room: float,
    tile_rows: int,
    shortest: int,
    grain: int,
    start_keys: int,
    merge_keys: int,
    /,
) -> tuple[bytes, bytes, int, int, int, int, int]:
    """The fields of `Schedule`. A `split` of 0 balances the load, with the best of the float64 `shares` if any."""
