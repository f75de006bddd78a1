"""A batch's tiles, as mask mods see them."""

from typing import Any

import numpy as np

from ferrule.attention.batch import Batch, Ints
from ferrule.attention.work_items import WorkItem

# In the order of `enum Field` in csrc/planning.c. The last four are of a tile's first and last query.
_FIELDS = *WorkItem._fields[:-1], "first_token", "last_token", "first_position", "last_position"
_AT = {name: at for at, name in enumerate(_FIELDS)}


def _column(name: str) -> Any:
    def write(tiles: "Tiles", values: Ints) -> None:
        tiles.columns[_AT[name]] = values

    return property(lambda tiles: tiles.columns[_AT[name]], write)


class Tiles:
    """A view of the result of `cut_tiles`. Each field has an entry for each tile. Mask mods narrow the KV ranges."""

    request, mask_start, prefix, gap = map(_column, ("request", "mask_start", "prefix", "gap"))
    kv_start, kv_end = map(_column, ("kv_start", "kv_end"))
    first_token, last_token, first_position, last_position = map(_column, _FIELDS[-4:])

    def __init__(self, batch: Batch, tiles: bytearray) -> None:
        self.batch, self.columns = batch, np.frombuffer(tiles, np.int32).reshape(-1, len(_FIELDS)).T

    def narrow(self, **limits: Ints | int) -> None:
        """No row sees a key outside `kv_start:kv_end`, and every row sees `unmasked_start:unmasked_end`."""
        for name, limit in limits.items():
            column = self.columns[_AT[name]]
            (np.maximum if name.endswith("start") else np.minimum)(column, limit, out=column)
