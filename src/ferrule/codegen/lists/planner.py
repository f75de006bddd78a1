"""Sorts the items into groups that one kernel can serve, and works out each group's launch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ferrule.codegen import planner, tiles
from ferrule.codegen.emit import Parameter
from ferrule.codegen.list_binding import Lists
from ferrule.codegen.lists import chunks, kernels
from ferrule.codegen.lists.address_table import Words
from ferrule.codegen.lists.hazards import Hazards
from ferrule.codegen.lists.items import Item
from ferrule.codegen.lists.kernels import ListSpec
from ferrule.codegen.operands import Strided
from ferrule.codegen.planner import Slot
from ferrule.codegen.schema import Limits
from ferrule.launch import plans
from ferrule.launch.plans import Condition
from ferrule.settings import current
from ferrule.triton_api import knobs

# A program that would read less than this takes a larger tile, to amortize the search for its item.
_READ_BYTES = 16 << 10


class LaunchGroup(NamedTuple):
    """One launch."""

    device: torch.device
    spec: ListSpec
    slots: tuple[Slot, ...]  # the conversion of each operand to a kernel argument
    indices: list[int]  # of its items, ascending
    header: Words
    cells: Words  # for each table entry after the header, an index into the call's addresses
    launch: Callable[..., Any]
    extents: tuple[int, int, int]  # items, chunks and elements
    tile: tiles.Tile


class OutputPlan(NamedTuple):
    """For one output, the grouped items that are allocated, their allocators, and the items that are passed in."""

    allocated: list[int]
    allocators: list[Callable[[], torch.Tensor]]
    passed: list[int]


class ListPlan(NamedTuple):
    groups: list[LaunchGroup]
    alone: list[int]  # the items that are launched one by one
    outputs: list[OutputPlan]
    hazards: Hazards
    conditions: tuple[Condition, ...]


def _tile(spec: ListSpec, limits: Limits) -> tiles.Tile:
    inputs = len(spec.parameters) - len(spec.results)
    size = sum(dtype.itemsize for position, dtype in spec.walked().items() if position < inputs)
    default, *others = tiles.flat_tiles(spec.vector, limits)
    fitting = (each for each in others if each.num_warps == default.num_warps and each.sides[0] * size <= _READ_BYTES)
    return max([default, *fitting])


def _spec(plan: planner.PointwisePlan, listed: Sequence[bool]) -> ListSpec | None:
    """None unless every tensor is dense in traversal order or has a single element."""
    parameters, returned, results, form, *_ = plan.spec
    if form.rank > 1 or any(form.patterns):
        return None
    tensors = [position for position, each in enumerate(parameters) if each.dtype and not each.by_value]
    singles = tuple(position for position, pattern in zip(tensors, form.patterns, strict=True) if pattern == ())
    return ListSpec(parameters, returned, results, tabled_among(parameters, listed), singles)


def tabled_among(parameters: Sequence[Parameter], listed: Sequence[bool]) -> tuple[int, ...]:
    """The operands that get a table row: tensors, and numbers that come in lists."""
    return tuple(at for at, each in enumerate(parameters) if each.dtype and (listed[at] or not each.by_value))


def cells_of(spec: ListSpec, indices: list[int], length: int) -> Words:
    return np.array(spec.tabled, np.int64)[:, None] * length + np.array(indices, np.int64)


def sort_into_groups(
    items: Sequence[Item], spec_of: Callable[[Item], ListSpec | None]
) -> list[tuple[ListSpec, list[int]]]:
    """Skips items that have no spec or need a gradient, and items that the CPU back end may take."""
    known: dict[Any, ListSpec | None] = {}
    groups: dict[tuple[torch.device, ListSpec], list[int]] = {}
    # In a one-element item any operand can count as broadcast, so such items go last and join an existing group.
    for index in sorted(range(len(items)), key=lambda index: math.prod(items[index].results.shape) <= 1):
        operands, results, differentiated, _ = item = items[index]
        if differentiated or (results.device.type == "cpu" and current().cpu_backend != "interpreter"):
            continue
        if operands not in known:
            spec = spec_of(item)
            if spec and math.prod(results.shape) <= 1:
                peers = (each for device, each in groups if device == results.device)
                spec = next((each for each in peers if each._replace(singles=()) == spec), spec)
            known[operands] = spec
        if spec := known[operands]:
            groups.setdefault((results.device, spec), []).append(index)
    return [(spec, sorted(indices)) for (_, spec), indices in groups.items()]


class ListPlanner:
    def __init__(self, pointwise: planner.Planner) -> None:
        self._pointwise, self._schema = pointwise, pointwise.schema
        self.kernel = functools.cache(functools.partial(kernels.build, pointwise.function))

    def _spec(self, listed: Sequence[bool], item: Item) -> ListSpec | None:
        if not item.has_work():
            return None
        return _spec(self._pointwise.plan(item.operands, item.results, exact=True), listed)

    def _group(self, spec: ListSpec, indices: list[int], items: Sequence[Item]) -> LaunchGroup:
        operands, results, *_ = items[indices[0]]
        plan, limits = self._pointwise.plan(operands, results, exact=True), self._schema.limits
        slots, most = tuple(map(planner.slot_of, operands, spec.parameters)), plan.traversal.max_programs
        widest = max(dtype.itemsize for dtype in spec.walked().values())
        spec = spec._replace(vector=tiles.vector_length(widest, limits))
        counts, tile = [math.prod(items[index].results.shape) for index in indices], _tile(spec, limits)
        header, total = chunks.header(counts, tile.sides[0])
        spec = spec._replace(loops=limits.max_grid_size is not None or total > most)
        cells = cells_of(spec, indices, len(items))
        launch, extents = self.kernel(spec)[(min(total, most),)], (len(indices), total, sum(counts))
        return LaunchGroup(results.device, spec, slots, indices, header, cells, launch, extents, tile)

    def plan(self, lists: Lists, items: Sequence[Item]) -> ListPlan | None:
        """None if an output needs a resize, which may move it, or if a single-tensor call must raise the error."""
        if knobs.runtime.interpret or any(item.resizes for item in items):
            return None
        found = sort_into_groups(items, functools.partial(self._spec, lists.listed))
        groups = [self._group(spec, indices, items) for spec, indices in found]
        grouped = {index for group in groups for index in group.indices}
        inputs = len(self._schema.inputs)
        outputs = [OutputPlan([], [], []) for _ in self._schema.outputs]
        conditions: list[Condition] = []
        for index in sorted(grouped):
            planned_outputs = items[index].operands[inputs:]
            for output, given, final in zip(outputs, lists.item(index)[inputs:], planned_outputs, strict=True):
                if given is None and isinstance(final, Strided):
                    allocate, needs = plans.allocator(final.device)
                    output.allocated.append(index)
                    output.allocators.append(functools.partial(allocate, *final.view, final.dtype))
                    conditions += needs
                else:
                    output.passed.append(index)
        alone = [index for index in range(lists.length) if index not in grouped]
        return ListPlan(groups, alone, outputs, Hazards(lists, items, inputs), tuple(dict.fromkeys(conditions)))
