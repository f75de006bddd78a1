"""Checks a grid against a device's limits."""

import operator
from typing import Any

from ferrule.errors import GridError

Grid = tuple[int, int, int]


def checked_grid(kernel: str, grid: Any, limits: Grid) -> Grid:
    """The grid as three ints. As in Triton, one with a size of zero or less launches nothing."""
    try:
        sizes = [operator.index(grid[axis]) for axis in range(len(grid))]
    except (TypeError, LookupError):
        sizes = []
    if not sizes or any(size != 1 for size in sizes[3:]):
        raise GridError(f"{kernel}: the grid must be a tuple of one to three integers, such as (8,), not {grid!r}.")
    if min(sizes) <= 0:
        return 0, 0, 0
    x, y, z = [*sizes, 1, 1][:3]
    for axis, (size, limit) in enumerate(zip((x, y, z), limits, strict=True)):
        if size > limit:
            advice = "Put the largest size first, or use larger blocks." if axis else "Use larger blocks."
            raise GridError(f"{kernel}: grid[{axis}] is {size}, past the device's limit of {limit}. {advice}")
    return x, y, z


def evaluate_grid(kernel: str, grid: Any, arguments: dict[str, Any], limits: Grid) -> Grid:
    return checked_grid(kernel, grid(dict(arguments)) if callable(grid) else grid, limits)
