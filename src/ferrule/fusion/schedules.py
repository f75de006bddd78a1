"""A graph's steps in their order, as plain data: what a launch plan is made from, and what the disk cache keeps."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ferrule.fusion import combos, explanations, region_kernels, scatters
from ferrule.fusion.explanations import Step
from ferrule.fusion.graph import Graph, Node, Region, nodes_in
from ferrule.fusion.matmul_race import FusedMatmul
from ferrule.launch.plans import LaunchPlan
from ferrule.torch_api.capture import without_python

aten = torch.ops.aten
# These bindings take the operators' arguments, in a third of the time that a call by schema takes.
_BINDINGS: dict[Any, Any] = {
    aten._unsafe_view.default: torch.Tensor.view,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.detach.default: torch.Tensor.detach,
    aten.empty_permuted.default: torch.empty_permuted,
    aten.empty_strided.default: torch.empty_strided,
    aten.expand.default: torch.Tensor.expand,
    aten.mm.default: torch.mm,
    aten.permute.default: torch.permute,
    aten.reshape.default: torch.reshape,
    aten.select.int: torch.select,
    aten.squeeze.dim: torch.squeeze,
    aten.squeeze.dims: torch.squeeze,
    aten.sym_size.int: torch.Tensor.size,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.unflatten.int: torch.unflatten,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.view.default: torch.Tensor.view,
    aten.view.dtype: torch.Tensor.view,
}


@dataclass(frozen=True)
class Slot:
    """Stands for a value. The inputs are numbered first, and then the instructions' results."""

    index: int


class Instruction(NamedTuple):
    target: Any  # a function, or the spec of a region or a scatter
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_region: bool = False

    @property
    def function(self) -> Callable[..., Any]:
        if isinstance(self.target, scatters.ScatterSpec):
            return scatters.function_for(self.target)
        function: Callable[..., Any] = region_kernels.function_for(self.target) if self.is_region else self.target
        return function


class Schedule(NamedTuple):
    inputs: int
    instructions: list[Instruction]
    outputs: list[Any]
    steps: list[Step]  # for `explain`

    def run(self, inputs: Sequence[Any], call: Callable[[Instruction, Any, Any], Any]) -> list[Any]:
        """Interprets it. `call` gets each instruction, with its arguments and its keywords."""
        values = list(inputs)
        for each in self.instructions:
            values.append(call(each, *replaced(Slot, lambda slot: values[slot.index], (each.args, each.kwargs))))
        outputs: list[Any] = replaced(Slot, lambda slot: values[slot.index], self.outputs)
        return outputs


def replaced(kind: type, replace: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with each instance of `kind` replaced."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {name: replaced(kind, replace, each) for name, each in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(replaced(kind, replace, each) for each in value)
    return value


def slots_in(value: Any) -> list[Slot]:
    found = list[Slot]()
    replaced(Slot, found.append, value)
    return found


def _may_be_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return bool(node.args[0].kind == "free")
    return node.kind in ("free", "reduction")


def _is_repeatable(node: Node) -> bool:
    """Views and arithmetic on sizes, which rewriting a graph leaves many copies of."""
    is_view = getattr(node.target, "is_view", False) or node.target is aten.broadcast_tensors.default
    return node.kind == "free" and (is_view or getattr(node.target, "__module__", None) == "_operator")


def schedule_of(graph: Graph, steps: Sequence[Node | Region]) -> Schedule:
    slots, instructions = {node: Slot(at) for at, node in enumerate(graph.inputs)}, list[Instruction]()

    def add(target: Any, args: Any, kwargs: Any = None, is_region: bool = False) -> Slot:
        arguments = replaced(Node, slots.__getitem__, (tuple(args), kwargs or {}))
        instructions.append(Instruction(target, arguments[0], arguments[1], is_region))
        return Slot(len(graph.inputs) + len(instructions) - 1)

    returned, first = set(nodes_in(graph.outputs)), dict[str, Slot]()
    for step in combos.grouped(steps):
        if isinstance(step, list):
            results = add(combos.spec_of_group(step), [x for each in step for x in each.inputs], is_region=True)
            written = (node for each in step for node in each.outputs)
            slots |= {node: add(operator.getitem, (results, at)) for at, node in enumerate(written)}
        elif _is_repeatable(step) and step not in returned:
            key = repr((step.target, replaced(Node, slots.__getitem__, (step.args, step.kwargs))))
            slots[step] = first[key] = first.get(key) or add(step.target, step.args, step.kwargs)
        elif step.kind != "input":
            slots[step] = add(step.target, step.args, step.kwargs)
    # Autograd refuses writes to a view that a custom function made, and in eager this result may be no view.
    viewed = (node for node in dict.fromkeys(nodes_in(graph.outputs)) if node.meta and _may_be_view(node))
    slots |= {node: add(aten.detach.default, [node]) for node in viewed}
    outputs = replaced(Node, slots.__getitem__, list(graph.outputs))
    return Schedule(len(graph.inputs), instructions, outputs, explanations.steps_of(steps))


def unfused(module: torch.fx.GraphModule) -> Schedule:
    """An instruction for each operator of an ATen graph. `traced` gives the graph back."""
    inputs = module.graph.find_nodes(op="placeholder")
    *calls, output = (node for node in module.graph.nodes if node.op != "placeholder")
    slots = {node: Slot(at) for at, node in enumerate([*inputs, *calls])}

    def plain(value: Any) -> Any:
        return replaced(torch.fx.Node, slots.__getitem__, value)

    instructions = [Instruction(node.target, plain(node.args), plain(node.kwargs)) for node in calls]
    return Schedule(len(inputs), instructions, plain(list(output.args[0])), [])


def traced(schedule: Schedule, inputs: Sequence[Any]) -> tuple[torch.fx.GraphModule, list[Any]]:
    """The ATen graph of an unfused schedule, and its results, for these fake inputs."""
    graph = torch.fx.Graph()

    def values(nodes: Any) -> Any:
        return replaced(torch.fx.Node, lambda node: node.meta["val"], nodes)

    def holding(node: torch.fx.Node, value: Any) -> torch.fx.Node:
        node.meta["val"] = value
        return node

    def call(instruction: Instruction, args: Any, kwargs: Any) -> torch.fx.Node:
        value = instruction.target(*values(args), **values(kwargs))
        return holding(graph.call_function(instruction.target, args, kwargs), value)

    outputs = schedule.run([holding(graph.placeholder(f"x{at}"), each) for at, each in enumerate(inputs)], call)
    graph.output(outputs)
    return torch.fx.GraphModule({}, graph), values(outputs)


def _sliced(plan: LaunchPlan, x: Any, dim: int = 0, *bounds: Any) -> Any:
    """`aten.slice` as indexing, which takes half the time."""
    cut, whole = plan.call(slice, *(*bounds, None, None)[: max(len(bounds), 2)]), (slice(None),)
    return plan.call(operator.getitem, x, (*whole * dim, cut) if dim >= 0 else (..., cut, *whole * (-1 - dim)))


def plan_for(schedule: Schedule) -> Callable[[list[Any]], list[Any]]:
    """It takes a list of the inputs and empties it, so that each saved tensor is freed after its last use."""
    plan = LaunchPlan(1)
    values = [plan.call(operator.getitem, plan.operands[0], at) for at in range(schedule.inputs)]
    plan.call(list.clear, plan.operands[0])

    def passed(value: Any) -> Any:
        if isinstance(value, Slot):
            return values[value.index]
        if not slots_in(value):
            return value
        if isinstance(value, dict):
            return plan.call(dict, tuple((key, passed(each)) for key, each in value.items()))
        items = tuple(map(passed, value))
        return plan.call(list, items) if isinstance(value, list) else items

    for each in schedule.instructions:
        function, arguments = each.function, list(map(passed, each.args))
        if isinstance(function, FusedMatmul):
            values.append(function.add_to(plan, *arguments))
        elif function is aten.slice.Tensor and not each.kwargs:
            values.append(_sliced(plan, *arguments))
        else:
            keywords = {name: passed(value) for name, value in each.kwargs.items()}
            values.append(plan.call(_BINDINGS.get(function) or without_python(function), *arguments, **keywords))
    plan.result = plan.call(list, tuple(map(passed, schedule.outputs)))
    assembled: Callable[[list[Any]], list[Any]] = plan.assemble()
    return assembled
