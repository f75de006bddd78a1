"""A captured graph as one node of autograd, in place of AOTAutograd's wrappers."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ferrule.errors import UnsupportedError
from ferrule.fusion import output_nodes
from ferrule.fusion.graph_cache import MOST_BACKWARDS
from ferrule.fusion.tangents import Absent, absence_of
from ferrule.launch.plans import LaunchPlan
from ferrule.op.backward_rules import plain_gradient
from ferrule.torch_api.aot import Boxed, Convention
from ferrule.torch_api.autograd import MATERIALIZE_GRADS, NON_DIFFERENTIABLE, TO_SAVE, bare_apply, function_from
from ferrule.torch_api.dynamo import hidden_from_dynamo
from ferrule.torch_api.modes import disable_autocast, is_any_autocast_enabled
from ferrule.torch_api.tensor_kinds import has_storage, is_zero_tensor

_NO_SECOND_DERIVATIVE = "A fused function has no second derivative. Call the plain function for that."


class Runner(Protocol):
    forward: Boxed

    def backward(self, values: list[Any]) -> list[Any]: ...

    def backward_plan(self, absent: Absent) -> Boxed | None:
        """What `backward` runs for these tangents, once it has been called with them."""


class _FirstDerivative(torch.autograd.Function):
    """Computes gradients under `create_graph=True`, such that differentiating them raises."""

    @staticmethod
    def forward(context: Any, backward: Callable[[], Any], *sources: Any) -> Any:
        return backward()

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        raise UnsupportedError(_NO_SECOND_DERIVATIVE)


def _differentiable_once(backward: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(context: Any, *grads: Any) -> Any:
        ready = output_nodes.ready(context)
        return bare_apply(_FirstDerivative)(lambda: backward(ready, *grads), *ready.saved_tensors, *grads)

    return call


def refuse_create_graph() -> None:
    """For AOTAutograd's node, whose gradients lead back only to the inputs that it saved. `autograd.grad` would leave
    the others' terms out of a second derivative."""
    if torch.is_grad_enabled():
        raise UnsupportedError(_NO_SECOND_DERIVATIVE)


def _without_autocast(run: Boxed) -> Boxed:
    """The graph has autocast's casts already."""

    @hidden_from_dynamo
    def call(values: list[Any]) -> list[Any]:
        with disable_autocast():
            return run(values)

    return call


def inference_function(run: Boxed) -> Callable[..., Any]:
    """Dynamo guards on autocast, so each call finds it as it is now."""
    run = _without_autocast(run) if is_any_autocast_enabled() else run

    def without_grad(*inputs: Any) -> list[Any]:
        if not torch.is_grad_enabled():
            return run([*inputs])
        torch.set_grad_enabled(False)
        try:
            return run([*inputs])
        finally:
            torch.set_grad_enabled(True)

    return without_grad


def _unusual_tangent(grad: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    return plain_gradient(grad).contiguous(memory_format=memory_format)


def _backward_plan(run: Boxed, convention: Convention, has_link: bool, kinds: Sequence[type]) -> Callable[..., Any]:
    """Takes the context and gradients of these types. It has no Python frame, which is slow on autograd's thread."""
    plan = LaunchPlan(1 + len(kinds))
    context, *grads = plan.operands
    values = plan.call(operator.add, *(plan.call(getattr, context, name) for name in ("sizes", "saved_tensors")))
    values = plan.call(list, plan.call(operator.getitem, values, slice(-1)) if has_link else values)
    plan.call(operator.methodcaller("maybe_clear_saved_tensors"), context)

    def tangent(at: int) -> Any:
        if not issubclass(kinds[at], torch.Tensor):
            return grads[at]
        is_usual = plan.call(operator.gt, plan.call(has_storage, grads[at]), plan.call(is_zero_tensor, grads[at]))
        convert: Any = plan.call(operator.getitem, (_unusual_tangent, torch.Tensor.contiguous), is_usual)
        return plan.call(convert, grads[at], memory_format=convention.tangents[at])

    plan.call(list.extend, values, tuple(map(tangent, convention.tangents)))
    plan.result = plan.call(tuple, plan.call(run, values))
    assembled: Callable[..., Any] = plan.assemble()
    return assembled


class _Backwards(dict[tuple[Any, ...], Callable[..., Any]]):
    """By whether grad mode and autocast are on, and then by the types of the gradients."""

    def __init__(self, runner: Runner, convention: Convention, has_link: bool) -> None:
        self._runner, self._convention, self._has_link = runner, convention, has_link

    @hidden_from_dynamo
    def __missing__(self, key: tuple[Any, ...]) -> Callable[..., Any]:
        creates_graph, has_autocast, *kinds = key
        plan = self._runner.backward_plan(absence_of(kinds[at] for at in self._convention.tangents))
        run = plan or self._runner.backward
        found = _backward_plan(_without_autocast(run) if has_autocast else run, self._convention, self._has_link, kinds)
        found = _differentiable_once(found) if creates_graph else found
        if plan and len(self) < MOST_BACKWARDS:
            self[key] = found
        return found if plan else functools.partial(self._first_run, key, found)

    @hidden_from_dynamo
    def _first_run(self, key: tuple[Any, ...], run: Callable[..., Any], *arguments: Any) -> Any:
        gradients = run(*arguments)
        self.__missing__(key)  # now, so that the second call plans nothing
        return gradients


def _forward_plan(run: Boxed, convention: Convention, inputs: int, has_link: bool) -> Callable[..., Any]:
    plan, count, sizes = LaunchPlan(1 + inputs), convention.outputs, convention.sizes
    context, *values = plan.operands
    results = plan.call(tuple, plan.call(run, plan.call(list, tuple(values))))
    link = (plan.call(torch.empty(0, device="cpu").detach),) if has_link else ()

    def part(start: int | None, end: int | None) -> Any:
        found = plan.call(operator.getitem, results, slice(start, end))
        return plan.call(operator.add, found, link) if link else found

    plan.call(setattr, context, TO_SAVE, part(count, -sizes or None))
    plan.call(setattr, context, "sizes", plan.call(operator.getitem, results, slice(-sizes, None)) if sizes else ())
    plan.call(setattr, context, MATERIALIZE_GRADS, False)
    if untracked := tuple(plan.call(operator.getitem, results, at) for at in convention.untracked):
        plan.call(setattr, context, NON_DIFFERENTIABLE, untracked)
    plan.result = part(None, count)
    assembled: Callable[..., Any] = plan.assemble()
    return assembled


def training_function(runner: Runner, convention: Convention, inputs: int, has_link: bool) -> Callable[..., Any]:
    """A link is an empty output that is saved, so that a second derivative finds its way to the inputs."""
    count = convention.outputs
    run = _without_autocast(runner.forward) if is_any_autocast_enabled() else runner.forward
    backward = LaunchPlan(1 + count + has_link)
    modes = backward.call(torch.is_grad_enabled), backward.call(is_any_autocast_enabled)
    key = *modes, *(backward.call(type, each) for each in backward.operands[1:])
    chosen: Any = backward.call(operator.getitem, _Backwards(runner, convention, has_link), key)
    backward.result = backward.call(chosen, *backward.operands)
    apply = function_from("fused", _forward_plan(run, convention, inputs, has_link), assembled := backward.assemble())
    if convention.reaches:
        return output_nodes.with_eagers_edges(apply, assembled, convention, inputs)

    call = LaunchPlan(inputs)
    values = list(call.operands)
    for at in convention.detached:  # or else the backward would go on through whatever made them
        values[at] = call.call(torch.Tensor.detach, values[at])
    call.result = call.call(operator.getitem, call.call(apply, *values), slice(count))
    function: Callable[..., Any] = call.assemble()
    return function
