"""A foreach reduction: each group's results fill one vector, which is then unbound."""

from collections.abc import Sequence
from operator import getitem, setitem

import torch

from ferrule.codegen.definition import Generated
from ferrule.codegen.list_binding import Lists
from ferrule.codegen.lists.calls import BaseListCalls
from ferrule.codegen.lists.items import Item
from ferrule.codegen.lists.planner import LaunchGroup
from ferrule.codegen.lists.reductions.planner import ReductionPlanner
from ferrule.codegen.rows.stages import Stages
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.settings import current
from ferrule.torch_api.autograd import below_inplace_or_view
from ferrule.triton_api import MockTensor


def _elements(vector: torch.Tensor) -> list[torch.Tensor]:
    """Unbinds without view tracking, so each element has its own version counter and can be updated in a graph."""
    with below_inplace_or_view():
        return list(vector.unbind())


class ReductionCalls(BaseListCalls):
    def __init__(self, definition: Generated, stages: Stages) -> None:
        super().__init__(definition)
        self.planner, self._count, self._state_size = ReductionPlanner(stages), len(stages.inputs), len(stages.identity)

    def _groups(self, lists: Lists, items: Sequence[Item]) -> list[LaunchGroup] | None:
        dim, keepdim, _, *outputs = lists.values[self._count :]
        if any(each is not None for each in outputs):
            return None
        if dim is not None or keepdim is not False or current().batch_invariant:
            return []

        def loads(group: LaunchGroup) -> bool:
            vectors = (torch.empty(0, dtype=each.rounding[-1], device="cpu") for each in group.spec.results)
            return group.loads([*lists.values[: self._count], *vectors], self._listed(lists), MockTensor(torch.int64))

        return list(filter(loads, self.planner.groups(lists, items)))

    def _listed(self, lists: Lists) -> tuple[bool, ...]:
        """For the kernels' operands: the inputs, and a vector for each output."""
        return lists.listed[: self._count] + (False,) * len(self._schema.outputs)

    def _add(self, plan: LaunchPlan, lists: Lists, items: Sequence[Item], groups: list[LaunchGroup]) -> list[Value]:
        outputs = [plan.call(list, (None,) * lists.length) for _ in self._schema.outputs]
        for group in groups:
            count, chunks, _ = group.extents
            vectors = [plan.allocate((count,), (1,), each.rounding[-1], group.device) for each in group.spec.results]
            scratch = plan.allocate((self._state_size * max(chunks, 1),), (1,), torch.int64, group.device)
            group.add(plan, [*plan.operands[: self._count], *vectors], self._listed(lists), plan.operands[-1], scratch)
            if count == lists.length:
                return [plan.call(_elements, each) for each in vectors]
            for tensors, vector in zip(outputs, vectors, strict=True):
                elements = plan.call(_elements, vector)
                for at, index in enumerate(group.indices):
                    plan.call(setitem, tensors, index, plan.call(getitem, elements, at))
        return outputs
