"""Gives a graph with several differentiable outputs the edges that autograd has in eager.

With one node for the graph, an unused output would lead to its inputs' nodes, and no output would lead to another.
So each output gets a node, with edges to the outputs that it was computed from, and to *gates*. A gate stands before
the inputs that the same outputs reach.

An output's node only notes its tangent. The first gate runs the fused backward for all of them, and each gate hands on
its inputs' gradients. But if someone watches the gradient of an output that others were computed from, each node runs
its part of the backward at once, and passes that gradient along its edge.
"""

import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ferrule.fusion.tangents import STOP
from ferrule.torch_api import autograd
from ferrule.torch_api.aot import Convention
from ferrule.torch_api.dynamo import hidden_from_dynamo


class _Layout:
    """What all calls of a graph share."""

    def __init__(self, convention: Convention, backward: Callable[..., Any]) -> None:
        self.count, self.backward, reaches = convention.outputs, backward, convention.reaches
        self.repeats = {at: each.first for at, each in reaches.items() if each.first != at}
        order = sorted(reaches.keys() - self.repeats.keys(), key=lambda at: len(reaches[at].outputs))
        gates: dict[tuple[int, ...], list[int]] = {}
        for position in sorted({x for each in reaches.values() for x in each.inputs}):
            gates.setdefault(tuple(at for at in order if position in reaches[at].inputs), []).append(position)
        self.gates = list(gates.values())
        # By output, the gates and the outputs that its node has edges to.
        self.edges = {at: ([x for x, users in enumerate(gates) if at in users], reaches[at].outputs) for at in order}
        self.inner = {at for each in reaches.values() for at in each.outputs}


class _Pass:
    """One backward pass through one call."""

    def __init__(self, is_watched: bool) -> None:
        self.is_watched = is_watched
        self.tangents: dict[int, Any] = {}  # that no backward has taken yet
        self.arrived: set[int] = set()
        self.gradients: dict[int, torch.Tensor] = {}  # that no gate has taken yet
        self.ready: Any = None  # if the backward runs in parts: a context with the saved tensors


class _Call:
    """The nodes' contexts hold this, so it refers to them weakly."""

    def __init__(self, layout: _Layout, link: torch.Tensor) -> None:
        self.layout, self._link = layout, link  # whose node has the saved tensors, and is never run by autograd
        self.nodes: dict[int, Any] = {}
        self.inner: list[Any] = []
        self.has_hooks = False
        self._passes: dict[int, _Pass] = {}

    def _is_watched(self) -> bool:
        if self.has_hooks or any((tensor := each()) is not None and tensor.retains_grad for each in self.inner):
            return True
        return bool(self.inner) and autograd.may_be_requested([self.nodes[at]() for at in self.layout.inner])

    def _pass(self) -> _Pass:
        if (found := self._passes.get(task := autograd.graph_task())) is None:
            found = self._passes[task] = _Pass(self._is_watched())
            autograd.after_backward(lambda: self._end(task))
        return found

    def _end(self, task: int) -> None:
        del self._passes[task]

    def _run(self, current: _Pass, tangents: dict[int, Any]) -> Sequence[Any]:
        """Keeps the inputs' gradients, and returns those of the outputs at which it stops."""
        context: Any = self._link.grad_fn
        others = (each() for at, each in self.nodes.items() if at not in current.arrived)
        if current.ready is None and (current.is_watched or any(x and autograd.will_run(x) for x in others)):
            current.ready = ready(context)
            context.maybe_clear_saved_tensors()
        found = self.layout.backward(current.ready or context, *map(tangents.get, range(self.layout.count + 1)))
        count = len(context.needs_input_grad)
        for at, gradient in enumerate(found[:count]):
            if gradient is not None:
                current.gradients[at] = current.gradients[at] + gradient if at in current.gradients else gradient
        stops: Sequence[Any] = found[count:]
        return stops

    def through_output(self, at: int, tangent: Any) -> tuple[Any, ...]:
        current, (gates, inner) = self._pass(), self.layout.edges[at]
        current.arrived.add(at)
        if tangent is not None and inner and current.is_watched:
            return *[None] * len(gates), *self._run(current, {at: tangent} | dict.fromkeys(inner, STOP))
        if tangent is not None:
            current.tangents[at] = tangent
        return (None,) * (len(gates) + len(inner))

    def through_gate(self, at: int) -> list[Any]:
        if (current := self._pass()).tangents:
            tangents, current.tangents = current.tangents, {}
            self._run(current, tangents)
        return [current.gradients.pop(each, None) for each in self.layout.gates[at]]


def ready(context: Any) -> Any:
    """A checkpoint lets saved tensors be read only once. This stands in for the context, and has them read."""
    return SimpleNamespace(sizes=context.sizes, saved_tensors=context.saved_tensors, maybe_clear_saved_tensors=int)


def _attach(context: Any, place: tuple[_Call, int, torch.Tensor], *edges: torch.Tensor) -> torch.Tensor:
    context.call, context.at, value = place
    context.set_materialize_grads(False)
    return value.detach()


@hidden_from_dynamo
def _output_backward(context: Any, tangent: Any) -> tuple[Any, ...]:
    return None, *context.call.through_output(context.at, tangent)


@hidden_from_dynamo
def _gate_backward(context: Any, _: Any) -> tuple[Any, ...]:
    return None, *context.call.through_gate(context.at)


def _note_hook(context: Any) -> None:
    context.call.has_hooks |= context.at in context.call.layout.inner


_output = autograd.function_from("fused_output", _attach, _output_backward, on_hook=_note_hook)
_gate = autograd.function_from("fused_gate", _attach, _gate_backward)


def with_eagers_edges(apply: Callable[..., Any], backward: Callable[..., Any], convention: Convention) -> Any:
    """`apply` returns the outputs and a link. `backward` takes its context and a gradient for each of those."""
    layout = _Layout(convention, backward)
    nothing: dict[torch.device, torch.Tensor] = {}

    def call(*inputs: Any) -> list[Any]:
        *outputs, link = apply(*inputs)
        state, gates = _Call(layout, link), []
        # A gate's result is on the outputs' device, so that autograd runs it on their thread and stream.
        if (empty := nothing.get(device := outputs[next(iter(layout.edges))].device)) is None:
            empty = nothing[device] = torch.empty(0, device=device)
        for at, positions in enumerate(layout.gates):
            gates.append(_gate((state, at, empty), *[inputs[each] for each in positions]))
        for at, (own, inner) in layout.edges.items():
            outputs[at] = _output((state, at, outputs[at]), *[gates[x] for x in own], *[outputs[x] for x in inner])
            state.nodes[at] = weakref.ref(outputs[at].grad_fn)
        state.inner = [weakref.ref(outputs[at]) for at in layout.inner]
        for at, first in layout.repeats.items():
            outputs[at] = outputs[first]
        return outputs

    return call
