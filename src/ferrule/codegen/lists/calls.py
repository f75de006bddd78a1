"""A foreach call as one launch plan: a launch for each group of items, and then a call for each other item."""

import functools
from collections.abc import Sequence
from operator import getitem, setitem
from typing import Any

import numpy as np
import torch

from ferrule.codegen.definition import Elementwise, Generated
from ferrule.codegen.list_binding import Lists, bind_lists, in_turn, lists_of, returned, with_python_numbers
from ferrule.codegen.lists.hazards import Hazards, OverlapError
from ferrule.codegen.lists.items import Item, check_items, is_traced
from ferrule.codegen.lists.planner import LaunchGroup, ListPlanner
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.plan_cache import PlanCache, new_plan, state_guards
from ferrule.op.sharding import local_parts
from ferrule.torch_api.autograd import in_forward_mode, increment_versions

# A new plan drops the others if, at its length, they would cover more items than this.
_MAX_ITEMS = 1 << 16


class BaseListCalls(PlanCache):
    """One operator's foreach plans. csrc/lists.c describes their keys and their operands."""

    def __init__(self, definition: Generated) -> None:
        self._definition, self._schema, names = definition, definition.schema, definition.operand_names
        super().__init__(names, {}, definition.kinds, [None] * len(names), len(self._schema.inputs))

    def _groups(self, lists: Lists, items: Sequence[Item]) -> list[LaunchGroup] | None:
        """None if every call must check all its items, and then run them one by one."""
        raise NotImplementedError

    def _add(self, plan: LaunchPlan, lists: Lists, items: Sequence[Item], groups: list[LaunchGroup]) -> list[Value]:
        """Adds the groups' launches. Returns a list for each output, in which the other items' places are open."""
        raise NotImplementedError

    def _on_shards(self, lists: Lists) -> Any:
        """The outputs, if the items are DTensors whose local parts can share launches."""
        return None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(bind_lists(self._schema, args, kwargs))

    def _call(self, lists: Lists) -> Any:
        flags = torch.is_grad_enabled(), not torch.is_inference_mode_enabled()
        try:
            return native.run_lists(self, lists.values, lists.length, *flags)
        except OverlapError:
            pass
        return self._in_turn(lists)

    def _in_turn(self, lists: Lists) -> Any:
        if not is_traced(lists):
            check_items(self._definition, lists)
        elif (outputs := self._on_shards(lists)) is not None:
            return outputs
        return in_turn(self._definition, self._schema, lists)

    def resolve(self, key: bytes | None, values: tuple[Any, ...], addresses: bytes) -> Any:
        guards, lists = (*state_guards(), *self._definition.guards()), lists_of(self._schema, values)
        if key is None and (plain := with_python_numbers(self._schema, lists)):
            return self._call(plain)
        if key is None or in_forward_mode():
            return self._in_turn(lists)

        items = check_items(self._definition, lists)
        if (groups := self._groups(lists, items)) is None:
            return in_turn(self._definition, self._schema, lists)
        if self.size() * lists.length > _MAX_ITEMS:
            self.forget()
        self.remember(key, native.Entry(plan := self._plan(lists, items, groups), guards))
        return plan(*values, addresses)

    trace = resolve  # its items are traced one by one

    def _plan(self, lists: Lists, items: Sequence[Item], groups: list[LaunchGroup]) -> native.Plan:
        plan, count = new_plan(len(lists.values) + 1), len(self._schema.inputs)
        outputs = self._add(plan, lists, items, groups)
        for index in sorted(set(range(lists.length)).difference(*(group.indices for group in groups))):
            pairs = zip(plan.operands, lists.listed, strict=False)
            item = [plan.call(getitem, each, index) if listed else each for each, listed in pairs]
            found = plan.call(self._definition, *item[:count], **{f"out{at}": x for at, x in enumerate(item[count:])})
            for at, tensors in enumerate(outputs):
                plan.call(setitem, tensors, index, plan.call(getitem, found, at) if len(outputs) > 1 else found)
        plan.result = returned(outputs)
        return plan.assemble()


def _with_new_outputs(start: int, indices: list[int], addresses: bytes, tensors: list[Any]) -> Any:
    """The addresses, with those of these items' tensors in the row that begins at `start`."""
    words = np.frombuffer(addresses, np.int64).copy()
    words[start:][indices] = [tensors[index].data_ptr() for index in indices]
    return words


class ListCalls(BaseListCalls):
    """The foreach calls of an elementwise operator."""

    def __init__(self, definition: Elementwise) -> None:
        super().__init__(definition)
        self.planner = ListPlanner(definition.planner)

    def _groups(self, lists: Lists, items: Sequence[Item]) -> list[LaunchGroup] | None:
        if any(item.resizes for item in items):  # which may move the output
            return None
        return [each for each in self.planner.groups(lists, items) if each.loads(lists.values, lists.listed)]

    def _add(self, plan: LaunchPlan, lists: Lists, items: Sequence[Item], groups: list[LaunchGroup]) -> list[Value]:
        (*operands, addresses), count = plan.operands, len(self._schema.inputs)
        plan.call(Hazards(lists, items, count).check, addresses)
        grouped, outputs, written = sorted(index for group in groups for index in group.indices), [], list[Any]()
        for position, given in enumerate(lists.values[count:], count):
            outputs.append(tensors := plan.call(list, operands[position] if given else (None,) * lists.length))
            if new := [index for index in grouped if not given or given[index] is None]:
                for index in new:
                    final: Any = items[index].operands[position]
                    tensor = plan.allocate(final.view.shape, final.view.strides, final.dtype, final.device)
                    plan.call(setitem, tensors, index, tensor)
                update = functools.partial(_with_new_outputs, position * lists.length, new)
                addresses = plan.call(update, addresses, tensors)
            if passed := set(grouped).difference(new):
                is_whole = len(passed) == lists.length
                written.append(tensors if is_whole else tuple(plan.call(getitem, tensors, index) for index in passed))
        for group in groups:
            group.add(plan, operands, lists.listed, addresses)
        for each in written:
            plan.call(increment_versions, each)
        return outputs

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
