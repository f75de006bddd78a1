"""Where each point of an iteration space reads or writes: at its strided offset, plus a term for each index."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from ferrule.codegen.operands import Number, Strided
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.layout import Ints, View, spread_strides

# What becomes of an index outside [0, size):
#   "assert"  the point is masked, and fails a device assertion
#   "wrap"    likewise, after a negative index has had the size added
#   "skip"    as "assert", and the index that equals the lookup's `number` is masked without an assertion
# The others first subtract `number` from the index:
#   "constant"  the point is masked
#   "reflect", "replicate", "circular"  it is brought into range as by `pad`. The caller checks that one step suffices
Bounds = Literal["assert", "wrap", "skip", "constant", "reflect", "replicate", "circular"]
ASSERTING = ("assert", "wrap", "skip")


class Lookup(NamedTuple):
    """An axis of a tensor along which an index gives the position."""

    source: "Access"  # of the index
    size: int
    stride: int
    bounds: Bounds
    number: int = 0


class Access(NamedTuple):
    """An operand, as the iteration space sees it.

    With no operand, it yields the offset that it would load from. So a unit stride along one axis gives the coordinate.
    """

    value: Value | int | None  # in the launch plan
    operand: Strided | Number | None
    strides: Ints = ()  # along the iteration space. A number has none
    lookups: tuple[Lookup, ...] = ()
    other: "Access | None" = None  # yields the value of a load at a masked point, which is otherwise 0

    def with_nested(self) -> Iterator["Access"]:
        """The accesses that this one depends on, and then itself."""
        for each in (*(lookup.source for lookup in self.lookups), *filter(None, [self.other])):
            yield from each.with_nested()
        yield self


def direct(value: Value, operand: Strided | Number, rank: int) -> Access:
    """A number, or a tensor that is broadcast to the iteration space."""
    return Access(value, operand, spread_strides(operand.view, rank) if isinstance(operand, Strided) else ())


def coordinate(axis: int, rank: int) -> Access:
    return Access(None, None, tuple(int(each == axis) for each in range(rank)))


def integer(number: int) -> Access:
    return Access(number, Number(torch.int64))


def scratch(plan: LaunchPlan, view: View, dtype: torch.dtype, device: torch.device) -> Access:
    """A new tensor in the shape of the iteration space."""
    return Access(plan.allocate(*view, dtype, device), Strided(view, dtype, device, False), view.strides)
