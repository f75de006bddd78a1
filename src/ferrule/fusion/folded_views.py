"""Moves the views that a one-pass region reads into its launch plan, where a kernel needs only their addresses.

As a call to PyTorch each view costs more than a microsecond of host time, and RoPE's halves need some twenty.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ferrule.fusion import region_kernels
from ferrule.fusion.region_specs import RegionSpec
from ferrule.fusion.schedules import Instruction, Schedule, Slot, replaced, slots_in
from ferrule.op.layout import broadcast
from ferrule.op.plan_cache import RecordedFunction
from ferrule.op.recording import FunctionRecording
from ferrule.symbolic.symbols import is_symbol
from ferrule.symbolic.trace import active

aten = torch.ops.aten
# Views, each as a function and its arguments. The slots number the operands, and then these views.
Views = tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...]
_DROPPED = Instruction(tuple, (), {})  # it keeps the later slots' numbers


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None) -> Any:
    whole = (slice(None),) * (dim % x.ndim)
    if not is_symbol(start) and not start:
        return x[*whole, :end]
    if not isinstance(recording := active(), FunctionRecording):
        return x[*whole, start:end]
    return recording.shifted(x[*whole, start:end], x, x[*whole, :start].shape[dim] * x.stride(dim))


def _unsqueeze(x: Any, dim: int) -> Any:
    return x.unsqueeze(dim)


def _broadcast(tensors: tuple[Any, ...]) -> list[Any]:
    shape = functools.reduce(broadcast, (tuple(each.shape) for each in tensors))  # type: ignore[arg-type]
    return [each.expand(shape) for each in tensors]


# These take symbolic tensors as well as real ones.
_VIEWS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: operator.methodcaller("detach"),
    aten.broadcast_tensors.default: _broadcast,
    aten.slice.Tensor: _slice,
    aten.unsqueeze.default: _unsqueeze,
}


@functools.lru_cache(maxsize=4096)
def _function_for(spec: RegionSpec, views: Views, inputs: tuple[Slot, ...], count: int, sizes: int) -> RecordedFunction:
    """Its `count` operands end with the slices' bounds. It returns None for an output that was written into a view."""
    schedule = Schedule(count, [Instruction(*each, {}) for each in views], list(inputs), [])

    def run(*operands: Any) -> tuple[Any, ...]:
        values = schedule.run(operands, lambda each, args, _: each.target(*args))
        return tuple(None if any(x is y for y in values) else x for x in region_kernels.run(spec, *values))

    return RecordedFunction(spec.in_turn[-1].name, run, count, constants=(), sizes=range(count - sizes, count))


def _views_in(schedule: Schedule) -> dict[Slot, Instruction]:
    views: dict[Slot, Instruction] = {}
    for at, (target, args, kwargs, is_region) in enumerate(schedule.instructions, schedule.inputs):
        if target is operator.getitem and isinstance(args[0], Slot) and args[0] in views and type(args[1]) is int:
            views[Slot(at)] = Instruction(target, args, {})
        elif not (is_region or kwargs) and target in _VIEWS and len(args) <= 4:  # a slice's fifth is its step
            views[Slot(at)] = Instruction(_VIEWS[target], tuple(tuple(x) if type(x) is list else x for x in args), {})
    return views


def _with_views(region: Instruction, views: dict[Slot, Instruction]) -> Instruction:
    needed, bounds = set(region.args), dict[Slot, None]()
    for slot in reversed(views):
        if slot in needed:
            needed.update(slots_in(views[slot].args[0]))
            bounds |= dict.fromkeys(slots_in(views[slot].args[1:]))
    own = [slot for slot in views if slot in needed]
    operands = sorted(needed.difference(own), key=lambda slot: slot.index)
    count = len(operands) + len(bounds)
    places = {slot: Slot(at) for at, slot in (*enumerate(operands), *enumerate(own, count))}
    sizes = {slot: Slot(at) for at, slot in enumerate(bounds, len(operands))}

    def renumbered(source: Any, *options: Any) -> tuple[Any, ...]:
        return replaced(Slot, places.__getitem__, source), *replaced(Slot, sizes.__getitem__, options)

    steps = tuple((views[slot].target, renumbered(*views[slot].args)) for slot in own)
    function = _function_for(region.target, steps, tuple(map(places.__getitem__, region.args)), count, len(bounds))
    return Instruction(function, (*operands, *bounds), {})


def fold(schedule: Schedule) -> Schedule:
    """A schedule with the same results, for `plan_for`."""
    views, instructions, read = _views_in(schedule), [], set(slots_in(schedule.outputs))
    for at, each in reversed(list(enumerate(schedule.instructions, schedule.inputs))):
        if Slot(at) in views and Slot(at) not in read:
            each = _DROPPED
        elif each.is_region and each.target.at_once and not views.keys().isdisjoint(each.args):
            each = _with_views(each, views)
        read.update(slots_in((each.args, each.kwargs)))
        instructions.append(each)
    return schedule._replace(instructions=instructions[::-1])
