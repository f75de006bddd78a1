"""Backward rules from the functions that users give."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.codegen.schema import Input, Output, Promotion, Schema, output_count
from ferrule.errors import OperandError, SettingError
from ferrule.op.backward_rules import Backward
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING


def tensor_positions(schema: Schema) -> list[int]:
    """The positions of the inputs that can be tensors. A backward returns one gradient for each."""
    return [position for position, each in enumerate(schema.inputs) if each.role in ("any", "tensor")]


def backward_schema(schema: Schema, backward: JITFunction) -> Schema:
    """The schema of a scalar backward function, with every gradient wanted."""
    grads, returned = len(schema.outputs), len(tensor_positions(schema))
    try:
        if len(backward.params) != grads + len(schema.inputs):
            raise ValueError(f"it takes {len(backward.params)} parameters.")
        output_count(backward, {"the inputs that can be tensors": returned})
    except ValueError as error:
        raise SettingError(
            f"{schema.name}: the backward must take {grads} gradient(s) and then the {len(schema.inputs)} input(s), "
            f"and return {returned} gradient(s), but {error}"
        ) from None
    inputs = (*(Input(name, "any", None, MISSING) for name in backward.arg_names[:grads]), *schema.inputs)
    promoted = sorted({grads + position for output in schema.outputs for position in output.inputs})
    conditions = tuple(grads + position for position in schema.outputs[0].conditions)
    outputs = tuple(
        Output(index, (*range(grads), *promoted), Promotion.DEFAULT, False, conditions) for index in range(returned)
    )
    return Schema(backward.__name__, inputs, outputs, returned, schema.limits)


def scalar_backward(schema: Schema, backward: JITFunction, make: Callable[[JITFunction, Schema], Any]) -> Backward:
    """Generates one operator per set of wanted gradients, so that the others are neither computed nor stored."""
    whole, positions = backward_schema(schema, backward), tensor_positions(schema)
    operators: dict[tuple[int, ...], Any] = {}

    def run(grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        if torch.is_grad_enabled():
            raise OperandError(
                f"{schema.name}: a scalar backward cannot be differentiated again, which create_graph=True asks for. "
                "Write the backward as a Python function of tensors."
            )
        if wanted not in operators:
            outputs = tuple(whole.outputs[positions.index(position)] for position in wanted)
            operators[wanted] = make(backward, dataclasses.replace(whole, outputs=outputs))
        found = operators[wanted](*grads, *inputs)
        return found if len(wanted) > 1 else [found]

    return Backward(run, recordable=True)


def python_backward(schema: Schema, backward: Callable[..., Any]) -> Backward:
    positions = tensor_positions(schema)

    def run(grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        found = backward(*grads, *inputs)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(positions):
            names = ", ".join(schema.inputs[position].name for position in positions)
            raise OperandError(f"{schema.name}: the backward returned {len(found)} gradient(s) for {names}.")
        return [found[positions.index(position)] for position in wanted]

    return Backward(run)
