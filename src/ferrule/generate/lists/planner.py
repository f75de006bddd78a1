"""Sorts the items into groups that one kernel can serve, and works out each group's launch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ferrule.generate import planner, tiles
from ferrule.generate.emit import Parameter
from ferrule.generate.lists import chunks, kernels
from ferrule.generate.lists.arguments import Lists
from ferrule.generate.lists.hazards import Hazards
from ferrule.generate.lists.items import Item
from ferrule.generate.lists.kernels import Blueprint
from ferrule.generate.lists.table import Words
from ferrule.generate.operands import Strided
from ferrule.generate.schema import Limits
from ferrule.launch import plans
from ferrule.launch.plans import Condition, Slot
from ferrule.settings import current
from ferrule.triton_api import knobs

# A program that reads less than this takes a larger tile, so that finding its item stays a small part of its time.
_READ_BYTES = 16 << 10


class Group(NamedTuple):
    """One launch."""

    device: torch.device
    blueprint: Blueprint
    slots: tuple[Slot, ...]  # what turns each operand into its number, as in a recipe
    indices: list[int]  # of its items, ascending
    header: Words
    cells: Words  # for each further entry of its table, the place among the call's addresses
    launch: Callable[..., Any]
    extents: tuple[int, int, int]  # items, chunks and elements
    tile: tiles.Tile


class Output(NamedTuple):
    """Which of an output's items in the groups are allocated, and how, and which are passed in."""

    allocated: list[int]
    allocators: list[Callable[[], torch.Tensor]]
    passed: list[int]


class Plan(NamedTuple):
    groups: list[Group]
    alone: list[int]  # the items that take the operator's own call
    outputs: list[Output]
    hazards: Hazards
    conditions: tuple[Condition, ...]


def _tile(blueprint: Blueprint, limits: Limits) -> tiles.Tile:
    inputs = len(blueprint.parameters) - len(blueprint.results)
    size = sum(dtype.itemsize for position, dtype in blueprint.walked().items() if position < inputs)
    default, *others = tiles.flat_tiles(blueprint.vector, limits)
    fitting = (each for each in others if each.num_warps == default.num_warps and each.sides[0] * size <= _READ_BYTES)
    return max([default, *fitting])


def _blueprint(plan: planner.Plan, listed: Sequence[bool]) -> Blueprint | None:
    """None unless every tensor lies in the order of the walk or has a single element."""
    parameters, returned, results, form, _ = plan.blueprint
    if form.rank > 1 or any(form.patterns):
        return None
    tensors = [position for position, each in enumerate(parameters) if each.dtype and not each.by_value]
    singles = tuple(position for position, pattern in zip(tensors, form.patterns, strict=True) if pattern == ())
    return Blueprint(parameters, returned, results, tabled_among(parameters, listed), singles)


def tabled_among(parameters: Sequence[Parameter], listed: Sequence[bool]) -> tuple[int, ...]:
    """Tensors, and the numbers that come in lists."""
    return tuple(at for at, each in enumerate(parameters) if each.dtype and (listed[at] or not each.by_value))


def cells_of(blueprint: Blueprint, indices: list[int], length: int) -> Words:
    return np.array(blueprint.tabled, np.int64)[:, None] * length + np.array(indices, np.int64)


def sort_into_groups(
    items: Sequence[Item], blueprint_of: Callable[[Item], Blueprint | None]
) -> list[tuple[Blueprint, list[int]]]:
    """Leaves out the items that have no blueprint or need a gradient, and those that the CPU back end may take."""
    known: dict[Any, Blueprint | None] = {}
    groups: dict[tuple[torch.device, Blueprint], list[int]] = {}
    # With one element, any operand can count as a single. So such items go last, and join whatever group there is.
    for index in sorted(range(len(items)), key=lambda index: math.prod(items[index].results.shape) <= 1):
        operands, results, differentiated, _ = item = items[index]
        if differentiated or (results.device.type == "cpu" and current().cpu_backend != "interpreter"):
            continue
        if operands not in known:
            blueprint = blueprint_of(item)
            if blueprint and math.prod(results.shape) <= 1:
                peers = (each for device, each in groups if device == results.device)
                blueprint = next((each for each in peers if each._replace(singles=()) == blueprint), blueprint)
            known[operands] = blueprint
        if blueprint := known[operands]:
            groups.setdefault((results.device, blueprint), []).append(index)
    return [(blueprint, sorted(indices)) for (_, blueprint), indices in groups.items()]


class ListPlanner:
    def __init__(self, pointwise: planner.Planner) -> None:
        self._pointwise, self._schema = pointwise, pointwise.schema
        self.kernel = functools.cache(functools.partial(kernels.build, pointwise.function))

    def _blueprint(self, listed: Sequence[bool], item: Item) -> Blueprint | None:
        if not item.has_work():
            return None
        return _blueprint(self._pointwise.plan(item.operands, item.results, exact=True), listed)

    def _group(self, blueprint: Blueprint, indices: list[int], items: Sequence[Item]) -> Group:
        operands, results, *_ = items[indices[0]]
        plan, limits = self._pointwise.plan(operands, results, exact=True), self._schema.limits
        slots, most = tuple(map(planner.slot_of, operands, blueprint.parameters)), plan.traversal.max_programs
        widest = max(dtype.itemsize for dtype in blueprint.walked().values())
        blueprint = blueprint._replace(vector=tiles.vector_length(widest, limits))
        counts, tile = [math.prod(items[index].results.shape) for index in indices], _tile(blueprint, limits)
        header, total = chunks.header(counts, tile.sides[0])
        blueprint = blueprint._replace(loops=limits.max_grid_size is not None or total > most)
        cells = cells_of(blueprint, indices, len(items))
        launch, extents = self.kernel(blueprint)[(min(total, most),)], (len(indices), total, sum(counts))
        return Group(results.device, blueprint, slots, indices, header, cells, launch, extents, tile)

    def plan(self, lists: Lists, items: Sequence[Item]) -> Plan | None:
        """None if an output is to be resized, which may move it, or if the operator's own call has to explain."""
        if knobs.runtime.interpret or any(item.resizes for item in items):
            return None
        found = sort_into_groups(items, functools.partial(self._blueprint, lists.listed))
        groups = [self._group(blueprint, indices, items) for blueprint, indices in found]
        grouped = {index for group in groups for index in group.indices}
        inputs = len(self._schema.inputs)
        outputs = [Output([], [], []) for _ in self._schema.outputs]
        conditions: list[Condition] = []
        for index in sorted(grouped):
            finals = items[index].operands[inputs:]
            for output, given, final in zip(outputs, lists.item(index)[inputs:], finals, strict=True):
                if given is None and isinstance(final, Strided):
                    allocate, needs = plans.allocator(*final.view, final.dtype, final.device)
                    output.allocated.append(index)
                    output.allocators.append(allocate)
                    conditions += needs
                else:
                    output.passed.append(index)
        alone = [index for index in range(lists.length) if index not in grouped]
        return Plan(groups, alone, outputs, Hazards(lists, items, inputs), tuple(dict.fromkeys(conditions)))
