"""Makes backward rules from formulas. A kernel without any reruns PyTorch's operator for its gradient.

A formula takes `grad`, and by name the values that it reads: inputs, the `result` and its `indices`. For the input
being differentiated, it may take just the `layout` or, as `typed`, just the dtype. Only values that the wanted formulas
read are saved.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.op.backward_rules import Backward
from ferrule.ops.elementwise import Function

_UNSAVED = ("layout", "typed")


def define(*kernels: Any, first_order: bool = False, every_gradient: bool = False, **formulas: Function) -> None:
    """`formulas` are keyed by input name. With `first_order`, `create_graph=True` uses PyTorch's derivative.

    With `every_gradient`, `grad` is a list with a gradient for each output.
    """
    for kernel in kernels:
        definition = kernel._definition
        names = [each.name for each in definition.schema.inputs]
        definition.backward = backward_from(names, formulas, first_order and definition.backward, every_gradient)


def _parameters(formula: Function) -> list[str]:
    """Without `grad`, and without the `out=` of a formula that is an operator."""
    return [name for name in inspect.signature(formula).parameters if name != "out"][1:]


def backward_from(
    names: Sequence[str], formulas: dict[str, Function], second_order: Any = None, every_gradient: bool = False
) -> Backward:
    positions = {name: position for position, name in enumerate([*names, "result", "indices"])}
    by_input = {positions[name]: formula for name, formula in formulas.items()}
    parameters = {position: _parameters(each) for position, each in by_input.items()}
    reads = {at: [at if name in _UNSAVED else positions[name] for name in each] for at, each in parameters.items()}

    def saves(wanted: tuple[int, ...]) -> set[int]:
        return {positions[name] for position in wanted for name in parameters[position] if name not in _UNSAVED}

    def rule(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        if second_order and torch.is_grad_enabled():
            found: Sequence[Any] = second_order.rule(grads, saved[: len(names)], wanted)
            return found
        grad = grads if every_gradient else grads[0]
        return [by_input[position](grad, *[saved[each] for each in reads[position]]) for position in wanted]

    measured = tuple(position for position, each in parameters.items() if "layout" in each)
    return Backward(
        rule, saves, with_outputs=True, recordable=True, measured=measured, first_gradient_only=not every_gradient
    )
