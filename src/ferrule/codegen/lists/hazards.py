"""Detects overlap between items: they may share a launch only if none writes memory that another reads or writes."""

from collections.abc import Hashable, Sequence

import numpy as np

from ferrule.codegen.list_binding import Lists
from ferrule.codegen.lists.items import Item
from ferrule.codegen.operands import Strided
from ferrule.launch.spans import span_of


class OverlapError(Exception):
    """The items have to run one by one. Nothing has been written."""


class Hazards:
    """Keeps the tensors' extents. Addresses come with each call, since gradients' addresses change at every step."""

    def __init__(self, lists: Lists, items: Sequence[Item], inputs: int) -> None:
        # For each tensor: its index among the addresses, its size in bytes, and an id for its item and layout.
        read: list[tuple[int, int, int]] = []
        written: list[tuple[int, int, int]] = []
        numbers: dict[Hashable, int] = {}
        for index, item in enumerate(items):
            values = lists.item(index)
            for position, (value, operand) in enumerate(zip(values, item.operands, strict=True)):
                in_place = position < inputs and any(value is output for output in values[inputs:])
                if value is None or in_place or not isinstance(operand, Strided) or not item.has_work():
                    continue
                _, size = span_of(0, *operand.view, operand.dtype.itemsize)
                number = numbers.setdefault((index, operand.view, operand.dtype.itemsize), len(numbers))
                (read if position < inputs else written).append((position * lists.length + index, size, number))
        self._read, self._written = (np.array(each, np.int64).reshape(-1, 3).T.copy() for each in (read, written))
        self._cleared = b""

    def check(self, addresses: bytes) -> None:
        """Raises if items overlap. It compares address ranges, so interleaved tensors count as overlapping."""
        if addresses == self._cleared or not self._written.size:
            return
        words = np.frombuffer(addresses, np.int64)
        starts = words[self._written[0]]
        order = starts.argsort()
        starts = starts[order]
        ends = starts + self._written[1][order]
        if (starts[1:] < ends[:-1]).any():
            raise OverlapError
        cells, sizes, numbers = self._read
        first = words[cells]
        nearest = np.minimum(ends.searchsorted(first, "right"), ends.size - 1)
        meets = (starts[nearest] < first + sizes) & (first < ends[nearest])
        if meets.any():
            # An input may be its own item's output, element for element.
            coincides = (starts[nearest] == first) & (self._written[2][order[nearest]] == numbers)
            if (meets & ~coincides).any():
                raise OverlapError
        self._cleared = addresses
