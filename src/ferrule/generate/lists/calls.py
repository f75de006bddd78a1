"""A call over lists: find the plan for these layouts, see that the items are independent, and launch each group."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch.autograd import forward_ad

from ferrule.errors import CompileError, summarize
from ferrule.generate.calls import BaseCalls, Calls
from ferrule.generate.dtypes import short_name
from ferrule.generate.lists import table
from ferrule.generate.lists.arguments import Lists, bind_lists, call_item, in_turn, returned, with_python_numbers
from ferrule.generate.lists.chunks import HEADER_ROWS
from ferrule.generate.lists.items import Item, check_items, is_traced
from ferrule.generate.lists.planner import Group, ListPlanner, Plan
from ferrule.generate.lists.table import Words
from ferrule.launch.layers import native
from ferrule.launch.plans import Condition
from ferrule.settings import current
from ferrule.triton_api import CompilationError
from ferrule.triton_api.code import code_of
from ferrule.triton_api.guards import Guard, all_hold

# An operator whose plans cover this many items starts again.
_MAX_ITEMS = 1 << 16


def _words(numbers: Iterable[Any], dtype: torch.dtype) -> Words:
    kind = np.float64 if dtype.is_floating_point else np.uint64 if dtype == torch.uint64 else np.int64
    return np.fromiter(numbers, kind).view(np.int64)


class _Conditional(Protocol):
    @property
    def conditions(self) -> tuple[Condition, ...]: ...


_Plan = TypeVar("_Plan", bound=_Conditional)


class BaseListCalls(Generic[_Plan]):
    """The plans of one operator, by the layouts of all the operands of all the items."""

    def __init__(self, calls: BaseCalls) -> None:
        self._calls, self._schema = calls, calls.schema
        self._constants = [position for position, each in enumerate(calls.schema.inputs) if each.role == "constant"]
        self._plans: dict[Any, tuple[_Plan | None, tuple[Guard, ...]]] = {}
        self._planned_items = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lists = bind_lists(self._schema, args, kwargs)
        if reading := self._read(lists):
            key, addresses = reading
            plan = self._plan(key, lists)
            if plan and (outputs := self._follow(plan, lists, addresses)) is not None:
                return outputs
        if not is_traced(lists):
            check_items(self._calls, lists)
        return in_turn(self._calls, self._schema, lists)

    def _options(self, lists: Lists) -> Hashable:
        """What a plan depends on besides the operands' layouts and the constants' types."""
        return None

    def _make_plan(self, lists: Lists, items: Sequence[Item]) -> _Plan | None:
        raise NotImplementedError

    def _follow(self, plan: _Plan, lists: Lists, read: bytes) -> Any:
        """None if, at these addresses, the items have to run in turn."""
        raise NotImplementedError

    def _read(self, lists: Lists) -> tuple[Any, bytes] | None:
        """The key and the addresses, unless something is not a plain tensor or number."""
        if forward_ad._current_level >= 0:  # the key does not tell dual tensors from others
            return None
        values, inference = list(lists.values), torch.is_inference_mode_enabled()
        for position in self._constants:
            values[position] = None
        options = len(self._schema.inputs), lists.length, torch.is_grad_enabled(), not inference
        found = native.read_lists(tuple(values), *options) or native.read_lists(with_python_numbers(values), *options)
        if found is None:
            return None
        constants = (type(lists.values[position]) for position in self._constants)
        return (found[0], torch.get_default_dtype(), current().cpu_backend, self._options(lists), *constants), found[1]

    def _plan(self, key: Any, lists: Lists) -> _Plan | None:
        if known := self._plans.get(key):
            plan, guards = known
            if all_hold(guards) and (plan is None or all(ask() == answer for ask, answer in plan.conditions)):
                return plan
        items = check_items(self._calls, lists)
        # Only the plan for booleans depends on the functions' code. The kernels watch it for themselves.
        booleans = any(each and each.dtype == torch.bool for item in items for each in item.operands)
        guards = tuple(guard for each in self._calls.functions if booleans for guard in code_of(each).guards)
        plan = self._make_plan(lists, items)
        if self._planned_items >= _MAX_ITEMS:
            self._plans, self._planned_items = {}, 0
        self._plans[key] = plan, guards
        self._planned_items += lists.length + 16  # a plan has a size of its own
        return plan

    def _finish(self, alone: list[int], lists: Lists, outputs: list[list[Any]]) -> Any:
        for index in alone:
            for tensors, tensor in zip(outputs, call_item(self._calls, self._schema, lists.item(index)), strict=True):
                tensors[index] = tensor
        return returned(outputs)

    def _launch(self, group: Group, lists: Lists, addresses: Words) -> None:
        parameters, tabled = group.blueprint.parameters, group.blueprint.tabled
        rows, arguments = np.concatenate([group.header, addresses[group.cells]]), []
        for position, (value, slot) in enumerate(zip(lists.values, group.slots, strict=True)):
            dtype, by_value, _ = parameters[position]
            if position not in tabled:
                arguments.append(None if lists.listed[position] else slot(value) if slot else value)
            elif by_value and slot and dtype:
                numbers = value if len(group.indices) == lists.length else map(value.__getitem__, group.indices)
                rows[HEADER_ROWS + tabled.index(position)] = _words(map(slot, numbers), dtype)
        sides, num_warps = group.tile
        try:
            group.launch(table.upload(rows, group.device), *group.extents, *arguments, *sides, num_warps=num_warps)
        except CompilationError as error:
            dtypes = ", ".join(
                short_name(each.dtype) for each in parameters[: -len(self._schema.outputs)] if each.dtype
            )
            raise CompileError(f"{self._schema.name} does not compile for {dtypes}: {summarize(error)}") from error


class ListCalls(BaseListCalls[Plan]):
    """Those of an elementwise operator."""

    def __init__(self, calls: Calls) -> None:
        super().__init__(calls)
        self.planner = ListPlanner(calls.planner)

    def _make_plan(self, lists: Lists, items: Sequence[Item]) -> Plan | None:
        return self.planner.plan(lists, items)

    def _follow(self, plan: Plan, lists: Lists, read: bytes) -> Any:
        if plan.hazards.found(read):
            return None
        addresses = np.frombuffer(read, np.int64)
        count, outputs, written = len(self._schema.inputs), [], []
        for position, output in enumerate(plan.outputs, count):
            tensors: list[Any] = list(lists.values[position] or [None] * lists.length)
            outputs.append(tensors)
            written += tensors if len(output.passed) == lists.length else [tensors[index] for index in output.passed]
            if output.allocated:
                for index, allocate in zip(output.allocated, output.allocators, strict=True):
                    tensors[index] = allocate()
                addresses = addresses.copy()
                row = addresses[position * lists.length :]
                row[output.allocated] = [tensors[index].data_ptr() for index in output.allocated]
        for group in plan.groups:
            self._launch(group, lists, addresses)
        torch._C._increment_version(written)
        return self._finish(plan.alone, lists, outputs)
