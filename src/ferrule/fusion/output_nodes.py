"""Gives a graph with several differentiable outputs the edges that autograd has in eager.

With one node for the graph, an unused output would lead to its inputs' nodes, and no output would lead to another.
So each output gets a node, with edges to the outputs that it was computed from, and to *gates*. A gate stands before
the inputs that the same outputs reach.

An output's node only notes its tangent. The first gate runs the fused backward for all of them, and each gate hands on
its inputs' gradients. But if someone watches the gradient of an output that others were computed from, each node runs
its part of the backward at once, and passes that gradient along its edge.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ferrule.fusion.tangents import STOP
from ferrule.launch.plans import LaunchPlan
from ferrule.torch_api import autograd
from ferrule.torch_api.aot import Convention
from ferrule.torch_api.dynamo import hidden_from_dynamo


class _Layout:
    """What all calls of a graph share."""

    def __init__(self, convention: Convention, backward: Callable[..., Any], inputs: int) -> None:
        self.inputs, self.count, self.backward, reaches = inputs, convention.outputs, backward, convention.reaches
        self.repeats = {at: each.first for at, each in reaches.items() if each.first != at}
        order = sorted(reaches.keys() - self.repeats.keys(), key=lambda at: len(reaches[at].outputs))
        gates: dict[tuple[int, ...], list[int]] = {}
        for position in sorted({x for each in reaches.values() for x in each.inputs}):
            gates.setdefault(tuple(at for at in order if position in reaches[at].inputs), []).append(position)
        self.gates = list(gates.values())
        # By output, the gates and the outputs that its node has edges to.
        self.edges = {at: ([x for x, users in enumerate(gates) if at in users], reaches[at].outputs) for at in order}
        self.apart = {at: set(reaches[at].apart) for at in order}
        self.inner = {at for each in reaches.values() for at in each.outputs}


class _Pass:
    """One backward pass through one call."""

    def __init__(self, call: "_Call") -> None:
        self.tangents: dict[int, Any] = {}  # that no backward has taken yet
        self.awaited = dict(call.nodes)
        self.gradients: dict[int, torch.Tensor] = {}  # that no gate has taken yet
        self.ready: Any = None  # if the backward runs in parts: a context with the saved tensors
        self.is_watched = call.has_hooks
        for at, reference in call.inner.items():
            self.is_watched |= (tensor := reference()) is not None and tensor.retains_grad
            self.is_watched = self.is_watched or autograd.may_be_requested(call.nodes[at]())


class _Call(dict[int, _Pass]):
    """By graph task, the running passes through one call. The nodes hold this, so it refers to them weakly."""

    layout: _Layout
    link: torch.Tensor  # whose node has the saved tensors, and is never run by autograd
    nodes: dict[int, Any]
    inner: dict[int, Any]  # the outputs that others were computed from
    used = frozenset[int]()  # the outputs whose part of the graph eager would have freed
    has_hooks = False

    def __missing__(self, task: int) -> _Pass:
        autograd.after_backward(functools.partial(self.pop, task))
        return self.setdefault(task, _Pass(self))

    def _keep_saved_tensors(self, current: _Pass, context: Any) -> None:
        """For the rest of this pass if it needs them again, and beyond it for an output that has had no part in any."""
        nodes = {at: node for at, each in current.awaited.items() if (node := each()) is not None}
        if not autograd.retains_graph():
            self.used = self.used | (self.nodes.keys() - current.awaited.keys())
        will_run = {at for at, node in nodes.items() if autograd.will_run(node)}
        is_needed_later = any(self.used | will_run <= self.layout.apart[at] for at in nodes)
        if current.is_watched or will_run or is_needed_later:
            current.ready = ready(context)
            if not is_needed_later:
                context.maybe_clear_saved_tensors()

    def run(self, current: _Pass, tangents: dict[int, Any]) -> Sequence[Any]:
        """Keeps the inputs' gradients, and returns those of the outputs at which it stops."""
        context: Any = self.link.grad_fn
        if current.ready is None and (current.is_watched or current.awaited):
            self._keep_saved_tensors(current, context)
        layout, gradients = self.layout, current.gradients
        found: Sequence[Any] = layout.backward(current.ready or context, *map(tangents.get, range(layout.count + 1)))
        for at, gradient in enumerate(found[: layout.inputs]):
            if gradient is not None:
                gradients[at] = gradients[at] + gradient if at in gradients else gradient
        return found[layout.inputs :]


def ready(context: Any) -> Any:
    """A checkpoint lets saved tensors be read only once. This stands in for the context, and has them read."""
    return SimpleNamespace(sizes=context.sizes, saved_tensors=context.saved_tensors, maybe_clear_saved_tensors=int)


@hidden_from_dynamo
def _output_backward(context: Any, tangent: Any) -> tuple[Any, ...]:
    call, at = context.place
    current, (gates, inner) = call[autograd.graph_task()], call.layout.edges[at]
    del current.awaited[at]
    if tangent is not None and inner and current.is_watched:
        return None, *[None] * len(gates), *call.run(current, {at: tangent} | dict.fromkeys(inner, STOP))
    if tangent is not None:
        current.tangents[at] = tangent
    return (None,) * (1 + len(gates) + len(inner))


@hidden_from_dynamo
def _gate_backward(context: Any, _: Any) -> tuple[Any, ...]:
    call, at = context.place
    if tangents := (current := call[autograd.graph_task()]).tangents:
        current.tangents = {}
        call.run(current, tangents)
    return None, *map(current.gradients.pop, call.layout.gates[at], itertools.repeat(None))


def _note_hook(context: Any) -> None:
    call, at = context.place
    call.has_hooks |= at in call.inner


@functools.lru_cache(maxsize=256)
def _node(is_gate: bool, edges: int) -> Callable[..., Any]:
    """Takes ((the call, the node's number), its result), and then the tensors that it has edges to."""
    plan = LaunchPlan(2 + edges)
    context, given = plan.operands[:2]
    plan.call(setattr, context, "place", plan.call(operator.getitem, given, 0))
    plan.call(setattr, context, autograd.MATERIALIZE_GRADS, False)
    plan.result = plan.call(torch.Tensor.detach, plan.call(operator.getitem, given, 1))
    if is_gate:
        return autograd.function_from("fused_gate", plan.assemble(), _gate_backward)
    return autograd.function_from("fused_output", plan.assemble(), _output_backward, on_hook=_note_hook)


def with_eagers_edges(
    apply: Callable[..., Any], backward: Callable[..., Any], convention: Convention, inputs: int
) -> Callable[..., Any]:
    """`apply` returns the outputs and a link. `backward` takes its context and a gradient for each of those."""
    layout, plan = _Layout(convention, backward, inputs), LaunchPlan(inputs)
    call, results = plan.call(_Call), plan.call(apply, *plan.operands)
    *outputs, link = (plan.call(operator.getitem, results, at) for at in range(layout.count + 1))
    # A gate's result is on the outputs' device, so that autograd runs it on their thread and stream.
    empty = plan.call(_nothing_on, plan.call(getattr, outputs[next(iter(layout.edges))], "device"))
    gates = [
        plan.call(_node(True, len(each)), ((call, at), empty), *map(plan.operands.__getitem__, each))
        for at, each in enumerate(layout.gates)
    ]
    for at, (own, inner) in layout.edges.items():
        edges = [*(gates[each] for each in own), *(outputs[each] for each in inner)]
        outputs[at] = plan.call(_node(False, len(edges)), ((call, at), outputs[at]), *edges)
    nodes = tuple((at, plan.call(weakref.ref, plan.call(getattr, outputs[at], "grad_fn"))) for at in layout.edges)
    watched = tuple((at, plan.call(weakref.ref, outputs[at])) for at in layout.inner)
    fields = {"layout": layout, "link": link, "nodes": plan.call(dict, nodes), "inner": plan.call(dict, watched)}
    for name, value in fields.items():
        plan.call(setattr, call, name, value)
    plan.result = tuple(outputs[layout.repeats.get(at, at)] for at in range(layout.count))
    function: Callable[..., Any] = plan.assemble()
    return function


@functools.cache
def _nothing_on(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device)
