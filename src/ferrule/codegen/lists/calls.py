"""A foreach call: find the plan for these layouts, check that the items are independent, and launch each group."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch

from ferrule.codegen import pdl
from ferrule.codegen.definition import Elementwise, Generated
from ferrule.codegen.dtypes import short_name
from ferrule.codegen.list_binding import Lists, bind_lists, call_item, in_turn, returned, with_python_numbers
from ferrule.codegen.lists import address_table
from ferrule.codegen.lists.address_table import Words
from ferrule.codegen.lists.chunks import HEADER_ROWS
from ferrule.codegen.lists.items import Item, check_items, is_traced
from ferrule.codegen.lists.planner import LaunchGroup, ListPlan, ListPlanner
from ferrule.errors import CompileError, summarize
from ferrule.launch.layers import native
from ferrule.launch.plans import Condition
from ferrule.op.sharding import local_parts
from ferrule.settings import current
from ferrule.torch_api.autograd import in_forward_mode, increment_versions
from ferrule.triton_api import CompilationError, OutOfResources
from ferrule.triton_api.code import code_of
from ferrule.triton_api.guards import Guard, all_hold

# An operator's plan cache is cleared when it covers this many items.
_MAX_ITEMS = 1 << 16


def _words(numbers: Iterable[Any], dtype: torch.dtype) -> Words:
    kind = np.float64 if dtype.is_floating_point else np.uint64 if dtype == torch.uint64 else np.int64
    return np.fromiter(numbers, kind).view(np.int64)


class _Conditional(Protocol):
    @property
    def conditions(self) -> tuple[Condition, ...]: ...


_Plan = TypeVar("_Plan", bound=_Conditional)


class BaseListCalls(Generic[_Plan]):
    """One operator's foreach plans, keyed by the layouts of every operand of every item."""

    def __init__(self, definition: Generated) -> None:
        self._definition, self._schema = definition, definition.schema
        self._constants = [
            position for position, each in enumerate(definition.schema.inputs) if each.role == "constant"
        ]
        self._plans: dict[Any, tuple[_Plan | None, tuple[Guard, ...]]] = {}
        self._planned_items = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(bind_lists(self._schema, args, kwargs))

    def _call(self, lists: Lists) -> Any:
        if reading := self._read(lists):
            key, addresses = reading
            plan = self._plan(key, lists)
            if plan and (outputs := self._follow(plan, lists, addresses)) is not None:
                return outputs
        if not is_traced(lists):
            check_items(self._definition, lists)
        elif (outputs := self._on_shards(lists)) is not None:
            return outputs
        return in_turn(self._definition, self._schema, lists)

    def _on_shards(self, lists: Lists) -> Any:
        """The outputs, if the items are DTensors whose local parts can share launches."""
        return None

    def _options(self, lists: Lists) -> Hashable:
        """The part of a plan's key besides the operands' layouts and the constants' types."""
        return None

    def _make_plan(self, lists: Lists, items: Sequence[Item]) -> _Plan | None:
        raise NotImplementedError

    def _follow(self, plan: _Plan, lists: Lists, read: bytes) -> Any:
        """Runs the plan. Returns None if, at these addresses, the items have to run one by one."""
        raise NotImplementedError

    def _read(self, lists: Lists) -> tuple[Any, bytes] | None:
        """The key and the addresses, unless something is not a plain tensor or number."""
        if in_forward_mode():  # the key does not tell dual tensors from others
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
        items = check_items(self._definition, lists)
        # Only a plan for booleans depends on the functions' code. The kernels have their own guards.
        booleans = any(each and each.dtype == torch.bool for item in items for each in item.operands)
        guards = tuple(guard for each in self._definition.functions if booleans for guard in code_of(each).guards)
        plan = self._make_plan(lists, items)
        if self._planned_items >= _MAX_ITEMS:
            self._plans, self._planned_items = {}, 0
        self._plans[key] = plan, guards
        self._planned_items += lists.length + 16  # 16 for the plan's fixed overhead
        return plan

    def _finish(self, alone: list[int], lists: Lists, outputs: list[list[Any]]) -> Any:
        for index in alone:
            for tensors, tensor in zip(
                outputs, call_item(self._definition, self._schema, lists.item(index)), strict=True
            ):
                tensors[index] = tensor
        return returned(outputs)

    def _launch(self, group: LaunchGroup, lists: Lists, addresses: Words) -> bool:
        """Returns False if the binary does not fit the GPU. A single-tensor call can fall back on smaller tiles."""
        parameters, tabled = group.spec.parameters, group.spec.tabled
        rows, arguments = np.concatenate([group.header, addresses[group.cells]]), []
        for position, (value, slot) in enumerate(zip(lists.values, group.slots, strict=True)):
            dtype, by_value, _ = parameters[position]
            if position not in tabled:
                arguments.append(None if lists.listed[position] else slot(value) if slot else value)
            elif by_value and slot and dtype:
                numbers = value if len(group.indices) == lists.length else map(value.__getitem__, group.indices)
                rows[HEADER_ROWS + tabled.index(position)] = _words(map(slot, numbers), dtype)
        sides, num_warps = group.tile
        arguments = [address_table.upload(rows, group.device), *group.extents, *arguments, *sides]
        try:
            group.launch(*arguments, num_warps=num_warps, enable_fp_fusion=True, **pdl.options(group.device))
        except OutOfResources:
            return False
        except CompilationError as error:
            dtypes = ", ".join(
                short_name(each.dtype) for each in parameters[: -len(self._schema.outputs)] if each.dtype
            )
            raise CompileError(f"{self._schema.name} does not compile for {dtypes}: {summarize(error)}") from error
        return True


class ListCalls(BaseListCalls[ListPlan]):
    """The foreach calls of an elementwise operator."""

    def __init__(self, definition: Elementwise) -> None:
        super().__init__(definition)
        self.planner = ListPlanner(definition.planner)

    def _make_plan(self, lists: Lists, items: Sequence[Item]) -> ListPlan | None:
        return self.planner.plan(lists, items)

    def _on_shards(self, lists: Lists) -> Any:
        """Handles an optimizer step on FSDP2 parameters: in place, with each item's tensors sharded alike."""
        outputs = lists.values[len(self._schema.inputs) :]
        if any(each is None for each in outputs) or not lists.length:
            return None
        items = []
        for index in range(lists.length):
            if (parts := local_parts(lists.item(index))) is None:
                return None
            items.append(parts)
        columns = zip(zip(*items, strict=True), lists.listed, strict=True)
        self._call(lists._replace(values=tuple(column if listed else column[0] for column, listed in columns)))
        increment_versions([tensor for each in outputs for tensor in each])
        return returned(list(map(list, outputs)))

    def _follow(self, plan: ListPlan, lists: Lists, read: bytes) -> Any:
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
        alone = plan.alone
        for group in plan.groups:
            if not self._launch(group, lists, addresses):
                alone = alone + group.indices
        increment_versions(written)
        return self._finish(alone, lists, outputs)
