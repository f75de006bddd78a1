"""Refuses outputs whose elements share memory with each other, or with elements that another thread reads."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import OperandError
from ferrule.launch.spans import Span, overlaps, span_of
from ferrule.op.layout import View, expanded_strides
from ferrule.symbolic.symbols import is_symbol, select
from ferrule.symbolic.trace import Inexpressible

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
        """A NumPy array at the same addresses, for `np.shares_memory`. Nothing reads it."""
        if is_symbol(self.address):
            raise Inexpressible("its operands interleave")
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
    # Two indices with the same address first differ along some axis, and can be shifted until the lower is 0 there.
    array = region.outline()
    slabs = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_share_memory(slab[:1], slab[1:]) for slab in slabs)


def _coincide(output: Region, other: Region) -> bool:
    shape = output.view.shape
    steps = zip(shape, output.view.strides, expanded_strides(other.view, shape), strict=True)
    same_start = (output.address, output.itemsize) == (other.address, other.itemsize)
    return same_start and all(size == 1 or one == two for size, one, two in steps)


def alternate(one: Region, other: Region, period: int) -> Any:
    """Whether they take separate parts of each row, as slices of a fused QKV do. Unlike NumPy, this takes symbols."""

    def within_a_period(region: Region) -> Span:
        shape = [
            select(stride * region.itemsize % period == 0, 1, size) for size, stride in zip(*region.view, strict=True)
        ]
        return span_of(region.address, shape, region.view.strides, region.itemsize)

    (start, end), (other_start, other_end) = within_a_period(one), within_a_period(other)
    distance = (other_start - start) % period
    return (end - start <= distance) & (distance + other_end - other_start <= period)


def _intersect(one: Region, other: Region) -> bool:
    periods = (abs(stride) * one.itemsize for size, stride in zip(*one.view, strict=True) if size > 1 and stride != 0)
    if not overlaps(one.span(), [other.span()]) or any(alternate(one, other, each) for each in periods):
        return False
    return _share_memory(one.outline(), other.outline())


def check_output(operator: str, output: Region, others: Iterable[tuple[Region, bool]]) -> None:
    """All regions are non-empty and on one device. One paired with True may alias the output element for element."""
    if _overlaps_itself(output):
        raise OperandError(
            f"{operator}: more than one element of {output.name!r} refers to a single memory location: it has the "
            f"shape {output.view.shape} and the strides {output.view.strides}. Write to a clone of it."
        )
    for other, may_coincide in others:
        if not (may_coincide and _coincide(output, other)) and _intersect(output, other):
            raise OperandError(
                f"{operator}: some elements of {output.name!r} and {other.name!r} refer to a single memory "
                f"location, so the result would depend on the order of writing. Clone {other.name!r} first."
            )
