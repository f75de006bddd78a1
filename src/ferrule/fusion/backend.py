"""The back end for `torch.compile`: each ATen graph becomes one launch plan."""

import functools
import operator
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.fusion import decompositions, explanations, importer, region_kernels, regions, rewrites
from ferrule.fusion.explanations import FusionExplanation, Step
from ferrule.fusion.graph import Graph, Node, nodes_in
from ferrule.fusion.regions import Region
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.torch_api import capture

_ALIASED = FusionExplanation([Step("torch", ("Python",), reason="it writes a tensor that shares memory with another")])


def _scheduled(module: torch.fx.GraphModule) -> tuple[Graph, list[Node | Region]]:
    rewrites.simplify(graph := importer.read(module))
    return graph, regions.schedule(graph)


def _plan(graph: Graph, steps: Sequence[Node | Region], explanation: FusionExplanation | None) -> Callable[..., Any]:
    """It takes a list of the inputs and empties it, so that each saved tensor is freed after its last use."""
    plan, values = LaunchPlan(1), dict[Node, Value]()

    def passed(value: Any) -> Any:
        if isinstance(value, Node):
            return values[value]
        if not any(nodes_in(value)):
            return value
        if isinstance(value, dict):
            return plan.call(dict, tuple((key, passed(each)) for key, each in value.items()))
        items = tuple(map(passed, value))
        return plan.call(list, items) if isinstance(value, list) else items

    if explanation:
        plan.call(deque.append, plan.call(getattr, explanations.recent, "graphs"), explanation)
    values |= {node: plan.call(operator.getitem, plan.operands[0], at) for at, node in enumerate(graph.inputs)}
    plan.call(list.clear, plan.operands[0])
    for step in steps:
        if isinstance(step, Region):
            results = plan.call(region_kernels.function_for(region_kernels.spec_of(step)), *map(passed, step.inputs))
            values |= {node: plan.call(operator.getitem, results, at) for at, node in enumerate(step.outputs)}
        elif step.kind != "input":
            keywords = {name: passed(each) for name, each in step.kwargs.items()}
            values[step] = plan.call(capture.without_python(step.target), *map(passed, step.args), **keywords)
    # Autograd refuses writes to a view that a custom function made, and in eager this result may be no view.
    viewed = (x for x in dict.fromkeys(nodes_in(graph.outputs)) if x.meta and x.kind in ("free", "reduction"))
    values |= {x: plan.call(torch.Tensor.detach, values[x]) for x in viewed}
    plan.result = plan.call(list, passed(graph.outputs))
    return capture.boxed(functools.partial(plan.assemble()))


def _is_aliased(values: Sequence[Any], positions: Sequence[int]) -> bool:
    """Whether a tensor at one of the positions shares its storage with another."""
    tensors = {at: x for at, x in enumerate(values) if isinstance(x, torch.Tensor) and x.layout == torch.strided}
    storages = {at: x.untyped_storage() for at, x in tensors.items()}
    counts = Counter(map(id, storages.values()))
    return any(counts[id(storages[at])] > 1 for at in positions if at in storages)


def compile_graph(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """What `torch.compile(backend="ferrule")` calls for each graph that Dynamo captures."""
    explanation, reason = FusionExplanation(), capture.graph_break_of(module)

    def forward(aten: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph, steps = _scheduled(aten)
        explanation.forward = explanations.steps_of(steps)
        explanation.forward += [Step("torch", ("Python",), reason=reason.partition("\n")[0])] if reason else []
        return _plan(graph, steps, explanation)

    def backward(aten: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _plan(*_scheduled(aten), None)

    def describe_backward(aten: torch.fx.GraphModule) -> None:
        explanation.backward = explanations.steps_of(_scheduled(aten)[1])

    table = decompositions.table()
    compiled, written = capture.compile_aten(module, inputs, table, (forward, backward), describe_backward)
    if not written:
        return compiled

    def unless_aliased(*values: Any) -> Any:
        """A functional graph has lost the order of writes, and Dynamo does not guard on what its inputs share."""
        if not _is_aliased(values, written):
            return compiled(*values)
        explanations.recent.graphs.append(_ALIASED)
        return module(*values)

    return torch.compiler.disable(unless_aliased)
