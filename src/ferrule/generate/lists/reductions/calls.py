"""A reduction's call over lists: each group's results fill one tensor, which is then taken apart."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ferrule.generate.calls import BaseCalls
from ferrule.generate.lists.arguments import Lists, returned
from ferrule.generate.lists.calls import BaseListCalls
from ferrule.generate.lists.items import Item
from ferrule.generate.lists.reductions.planner import Plan, ReductionPlanner
from ferrule.generate.rows.stages import OPTION_COUNT, Stages
from ferrule.settings import current


def _elements(vector: torch.Tensor) -> list[torch.Tensor]:
    """Autograd does not take them for views, so each has its own version and may be updated in a graph."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return list(vector.unbind())


class ReductionCalls(BaseListCalls[Plan]):
    def __init__(self, calls: BaseCalls, stages: Stages) -> None:
        super().__init__(calls)
        self.planner, self._count = ReductionPlanner(stages), len(stages.inputs)

    def _shares_launches(self, lists: Lists) -> bool:
        dim, keepdim, _, *outputs = lists.values[self._count :]
        whole = dim is None and keepdim is False
        return whole and all(each is None for each in outputs) and not current().batch_invariant

    def _options(self, lists: Lists) -> Hashable:
        dtype = lists.values[self._count + OPTION_COUNT - 1]
        return self._shares_launches(lists), isinstance(dtype, torch.dtype) and dtype

    def _make_plan(self, lists: Lists, items: Sequence[Item]) -> Plan | None:
        if self._shares_launches(lists):
            return self.planner.plan(lists, items)
        # With no plan, every call checks all of its items before it writes any.
        writes = any(each is not None for each in lists.values[self._count + OPTION_COUNT :])
        return None if writes else Plan([], list(range(lists.length)), ())

    def _follow(self, plan: Plan, lists: Lists, read: bytes) -> Any:
        addresses, count = np.frombuffer(read, np.int64), self._count
        outputs: list[list[Any]] = [[None] * lists.length for _ in self._schema.outputs]
        listed = lists.listed[:count] + (False,) * len(outputs)
        for group, allocators in plan.groups:
            vectors = [allocate() for allocate in allocators]
            self._launch(group, Lists((*lists.values[:count], *vectors), listed, lists.length), addresses)
            if len(group.indices) == lists.length:
                return returned(list(map(_elements, vectors)))
            for tensors, vector in zip(outputs, vectors, strict=True):
                for index, tensor in zip(group.indices, _elements(vector), strict=True):
                    tensors[index] = tensor
        return self._finish(plan.alone, lists, outputs)
