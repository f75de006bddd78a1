"""Records an eager call for autograd, in less host time than the custom op takes.

For a recordable rule, the autograd function's forward and backward are launch plans, so that neither runs Python.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.launch import signature
from ferrule.launch.plans import LaunchPlan
from ferrule.op.backward_rules import Backward, Differentiable, Unsaved, plain_gradient
from ferrule.op.plan_cache import RecordedFunction
from ferrule.torch_api.autograd import MATERIALIZE_GRADS, TO_SAVE, bare_apply, function_from

# The attribute of autograd's context that holds the saved non-tensor values.
_OTHERS = "others"
# How a value is kept for the backward: saved by autograd, or held by the context. For a tensor whose shape alone is
# kept, the mark is its dtype. Any other mark is itself what the rule gets.
_TENSOR, _OTHER = "tensor", "other"


def function_for(definition: Any, backward: Backward, inputs: Sequence[Any], outputs: int) -> Callable[..., Any]:
    """A function that calls the operator under autograd, for inputs like these."""
    if not backward.recordable:
        return functools.partial(bare_apply(Differentiable), definition, backward)
    wanted = tuple(at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and each.requires_grad)
    count = len(inputs) + outputs * backward.with_outputs
    read = range(count) if backward.saves is None else backward.saves(wanted)

    def kept(position: int) -> Any:
        if position >= len(inputs):
            return _TENSOR if position in read else None
        if not isinstance(value := inputs[position], torch.Tensor):
            return _OTHER
        if position in read:
            return _TENSOR
        return value.dtype if position in backward.measured else Unsaved(None, value.dtype, value.device)

    key = backward, wanted, tuple(map(kept, range(count)))
    if key not in (functions := definition.autograd_functions):
        forward = _forward(definition, backward, key[2], len(inputs), outputs)
        functions[key] = function_from(definition.name, forward, _backward(definition, *key, len(inputs), outputs))
    function: Callable[..., Any] = functions[key]
    return function


def _places(kept: Sequence[Any]) -> tuple[list[int], list[int]]:
    """The positions of the values that autograd saves, and of those that the context holds."""
    others = [at for at, each in enumerate(kept) if each is _OTHER or isinstance(each, torch.dtype)]
    return [at for at, each in enumerate(kept) if each is _TENSOR], others


def _forward(definition: Any, backward: Backward, kept: Sequence[Any], count: int, outputs: int) -> Callable[..., Any]:
    plan = LaunchPlan(1 + count)
    context, *values = plan.operands
    plan.result = result = plan.call(definition, *values)
    values += [plan.call(operator.getitem, result, at) for at in range(outputs)] if outputs > 1 else [result]
    for at, each in enumerate(kept):
        if isinstance(each, torch.dtype):  # one element, expanded, so that the backward's plan can read the sizes
            element = torch.empty((), dtype=each, device="cpu")
            values[at] = plan.call(element.expand, plan.call(getattr, values[at], "shape"))
    for attribute, places in zip((TO_SAVE, _OTHERS), _places(kept), strict=True):
        plan.call(setattr, context, attribute, tuple(values[at] for at in places))
    if backward.first_gradient_only:  # autograd would launch a kernel to make zeros for each of the others
        plan.call(setattr, context, MATERIALIZE_GRADS, False)
    return plan.assemble()


def _backward(
    definition: Any, backward: Backward, wanted: tuple[int, ...], kept: Sequence[Any], count: int, outputs: int
) -> Callable[..., Any]:
    """Autograd itself sums a gradient over the axes that were broadcast, and converts it to the input's dtype."""
    plan = LaunchPlan(1 + outputs)
    context, *operands = plan.operands[: 2 if backward.first_gradient_only else None]
    grads, positions = len(operands), list[int]()
    for attribute, places in zip(("saved_tensors", _OTHERS), _places(kept), strict=True):
        saved = plan.call(getattr, context, attribute)
        operands += [plan.call(operator.getitem, saved, at) for at in range(len(places))]
        positions += places

    def gradients(*given: Any) -> tuple[Any, ...]:
        if given[0] is None:
            return (None,) * count
        restored = dict(zip(positions, given[grads:], strict=True))
        values = [restored.get(at, each) for at, each in enumerate(kept)]
        found = dict(zip(wanted, backward.rule(list(map(plain_gradient, given[:grads])), values, wanted), strict=True))
        return tuple(map(found.get, range(count)))

    constants = [at for at, each in enumerate(positions, grads) if definition.kinds[each] == signature.CONSTEXPR]
    recorded = RecordedFunction(f"The backward of {definition.name}", gradients, len(operands), constants)
    plan.result = plan.call(recorded, *operands)
    return plan.assemble()
