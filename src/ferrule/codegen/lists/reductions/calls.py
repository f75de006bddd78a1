"""A foreach reduction: each group's results fill one vector, which is then unbound."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ferrule.codegen.definition import Generated
from ferrule.codegen.list_binding import Lists, returned
from ferrule.codegen.lists.calls import BaseListCalls
from ferrule.codegen.lists.items import Item
from ferrule.codegen.lists.reductions.planner import ListReductionPlan, ReductionPlanner
from ferrule.codegen.rows.stages import OPTION_COUNT, Stages
from ferrule.settings import current
from ferrule.torch_api.autograd import below_inplace_or_view


def _elements(vector: torch.Tensor) -> list[torch.Tensor]:
    """Unbinds without view tracking, so each element has its own version counter and can be updated in a graph."""
    with below_inplace_or_view():
        return list(vector.unbind())


class ReductionCalls(BaseListCalls[ListReductionPlan]):
    def __init__(self, definition: Generated, stages: Stages) -> None:
        super().__init__(definition)
        self.planner, self._count = ReductionPlanner(stages), len(stages.inputs)

    def _shares_launches(self, lists: Lists) -> bool:
        dim, keepdim, _, *outputs = lists.values[self._count :]
        whole = dim is None and keepdim is False
        return whole and all(each is None for each in outputs) and not current().batch_invariant

    def _options(self, lists: Lists) -> Hashable:
        dtype = lists.values[self._count + OPTION_COUNT - 1]
        return self._shares_launches(lists), isinstance(dtype, torch.dtype) and dtype

    def _make_plan(self, lists: Lists, items: Sequence[Item]) -> ListReductionPlan | None:
        if self._shares_launches(lists):
            return self.planner.plan(lists, items)
        # With no plan, every call checks all of its items before it writes any.
        writes = any(each is not None for each in lists.values[self._count + OPTION_COUNT :])
        return None if writes else ListReductionPlan([], list(range(lists.length)), ())

    def _follow(self, plan: ListReductionPlan, lists: Lists, read: bytes) -> Any:
        addresses, count = np.frombuffer(read, np.int64), self._count
        outputs: list[list[Any]] = [[None] * lists.length for _ in self._schema.outputs]
        listed = lists.listed[:count] + (False,) * len(outputs)
        alone = plan.alone
        for group, allocators in plan.groups:
            vectors = [allocate() for allocate in allocators]
            if not self._launch(group, Lists((*lists.values[:count], *vectors), listed, lists.length), addresses):
                alone = alone + group.indices
                continue
            if len(group.indices) == lists.length:
                return returned(list(map(_elements, vectors)))
            for tensors, vector in zip(outputs, vectors, strict=True):
                for index, tensor in zip(group.indices, _elements(vector), strict=True):
                    tensors[index] = tensor
        return self._finish(alone, lists, outputs)
