"""Sorts the items into groups that one kernel can serve, and works out each group's launch."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ferrule.codegen import pdl, planner, tiles
from ferrule.codegen.emit import Parameter
from ferrule.codegen.list_binding import Lists
from ferrule.codegen.lists import address_table, chunks, kernels
from ferrule.codegen.lists.address_table import Words
from ferrule.codegen.lists.items import Item
from ferrule.codegen.lists.kernels import ListSpec
from ferrule.codegen.planner import Slot
from ferrule.codegen.schema import Limits
from ferrule.hardware.runtime import gpu
from ferrule.launch import layers
from ferrule.launch.launcher import make_request
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.settings import current
from ferrule.triton_api import CompilationError, JITFunction, MockTensor, OutOfResources, binary_loader, knobs

# A program that would read less than this takes a larger tile, to amortize the search for its item.
_READ_BYTES = 16 << 10


def _words(numbers: Iterable[Any], dtype: torch.dtype) -> Words:
    kind = np.float64 if dtype.is_floating_point else np.uint64 if dtype == torch.uint64 else np.int64
    return np.fromiter(numbers, kind).view(np.int64)


class LaunchGroup(NamedTuple):
    """Items that share a table, and the launches over it."""

    device: torch.device
    spec: ListSpec
    slots: tuple[Slot, ...]  # the conversion of each operand to a kernel argument
    indices: list[int]  # of its items, ascending
    header: Words
    cells: Words  # for each table entry after the header, an index into the call's addresses
    launches: list[tuple[JITFunction, int]]  # each kernel, and its number of programs
    extents: tuple[int, int, int]  # items, chunks and elements
    tile: tiles.Tile

    def _table(self, addresses: Any, *operands: Any) -> torch.Tensor:
        rows = np.concatenate([self.header, np.frombuffer(addresses, np.int64)[self.cells]])
        for row, at in enumerate(self.spec.tabled, chunks.HEADER_ROWS):
            (dtype, by_value, _), slot, value = self.spec.parameters[at], self.slots[at], operands[at]
            if by_value and slot and dtype:
                numbers = value if len(self.indices) == len(value) else map(value.__getitem__, self.indices)
                rows[row] = _words(map(slot, numbers), dtype)
        return address_table.upload(rows, self.device)

    def _arguments(self, call: Callable[..., Any], operands: Sequence[Any], listed: Sequence[bool]) -> list[Any]:
        """The kernels' arguments after the table."""
        shared = [
            None if listed[at] else call(slot, each) if slot else each
            for at, (each, slot) in enumerate(zip(operands, self.slots, strict=True))
            if at not in self.spec.tabled
        ]
        return [*self.extents, *shared, *self.tile.sides]

    def _options(self) -> dict[str, Any]:
        return {"num_warps": self.tile.num_warps, "enable_fp_fusion": True, **pdl.options(self.device)}

    def loads(self, operands: Sequence[Any], listed: Sequence[bool], *scratch: Any) -> bool:
        """Whether the binaries compile and fit the GPU. That must be known before any group writes."""
        if self.device.type != "cuda":
            return True
        arguments = *scratch, MockTensor(torch.int64), *self._arguments(operator.call, operands, listed)
        with (device := gpu(self.device.index)).made_current():
            for kernel, _ in self.launches:
                request = make_request(kernel, arguments, self._options(), device)
                try:
                    if binary := layers.node_of(kernel, layers.JIT).obtain(request):
                        binary_loader.load(binary, device.index)
                except (OutOfResources, CompilationError):  # an item's own call takes a smaller tile, or raises
                    return False
        return True

    def add(
        self, plan: LaunchPlan, operands: Sequence[Value], listed: Sequence[bool], addresses: Value, *scratch: Value
    ) -> None:
        table, others = plan.call(self._table, addresses, *operands), self._arguments(plan.call, operands, listed)
        for kernel, programs in self.launches:
            plan.launch(kernel, (programs,), *scratch, table, *others, **self._options())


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
        if not item.has_work() or knobs.runtime.interpret:  # a single-tensor call raises that error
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
        launches, extents = [(self.kernel(spec), min(total, most))], (len(indices), total, sum(counts))
        return LaunchGroup(results.device, spec, slots, indices, header, cells, launches, extents, tile)

    def groups(self, lists: Lists, items: Sequence[Item]) -> list[LaunchGroup]:
        found = sort_into_groups(items, functools.partial(self._spec, lists.listed))
        return [self._group(spec, indices, items) for spec, indices in found]
