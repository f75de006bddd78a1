"""Refuses outputs whose elements share memory with each other, or with elements that another thread reads."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import OperandError
from ferrule.generate.layout import Ints, View, expanded_strides
from ferrule.launch.spans import Span, overlaps, span_of

# The question is NP-hard in general. This many steps take a few milliseconds.
_MAX_WORK = 100_000


class Region(NamedTuple):
    name: str
    address: int
    itemsize: int
    view: View

    def span(self) -> Span:
        return span_of(self.address, *self.view, self.itemsize)

    def outline(self) -> Any:
        """An array at the same addresses, for numpy to reason about. Nothing reads it."""
        axes = [(size, stride * self.itemsize) for size, stride in zip(*self.view, strict=True) if size != 1]
        shape, strides = zip(*axes or [(1, 0)], strict=True)
        interface = {"data": (self.address, True), "shape": shape, "strides": strides, "typestr": f"|V{self.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3}))


def _share_memory(one: Any, other: Any) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(region: Region) -> bool:
    covered = 0
    for stride, size in sorted((abs(stride), size) for size, stride in zip(*region.view, strict=True) if size > 1):
        if stride <= covered:
            break
        covered += stride * (size - 1)
    else:
        return False
    # Two indices of one address first differ along some axis, and can be shifted until the lower is 0 there.
    array = region.outline()
    slabs = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_share_memory(slab[:1], slab[1:]) for slab in slabs)


def _coincide(output: Region, other: Region, shape: Ints) -> bool:
    """An output of another shape is reduced, and an input that lies on it is read at other places too."""
    if output.view.shape != shape:
        return False
    steps = zip(shape, output.view.strides, expanded_strides(other.view, shape), strict=True)
    same_start = (output.address, output.itemsize) == (other.address, other.itemsize)
    return same_start and all(size == 1 or one == two for size, one, two in steps)


def _intersect(one: Region, other: Region) -> bool:
    return overlaps(one.span(), [other.span()]) and _share_memory(one.outline(), other.outline())


def check_overlap(operator: str, inputs: Sequence[Region], outputs: Sequence[Region], shape: Ints) -> None:
    """All have elements and lie on one device. An output of the inputs' `shape` may be one, element for element."""
    for position, output in enumerate(outputs):
        if _overlaps_itself(output):
            raise OperandError(
                f"{operator}: more than one element of {output.name!r} refers to a single memory location: it has the "
                f"shape {output.view.shape} and the strides {output.view.strides}. Write to a clone of it."
            )
        for other in (*(each for each in inputs if not _coincide(output, each, shape)), *outputs[:position]):
            if _intersect(output, other):
                raise OperandError(
                    f"{operator}: some elements of {output.name!r} and {other.name!r} refer to a single memory "
                    f"location, so the result would depend on the order of writing. Clone {other.name!r} first."
                )
