"""Makes an operator differentiable, given its backward."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.errors import OperandError, SettingError
from ferrule.generate.operands import complaint
from ferrule.generate.results import Results
from ferrule.generate.schema import Input, Output, Promotion, Schema, output_count
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING

# Takes the outputs' gradients, the inputs, and the positions of the inputs that need a gradient. Returns those.
Backward = Callable[[Sequence[Any], Sequence[Any], tuple[int, ...]], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class WithOutputs:
    """A backward that gets the outputs too, after the inputs."""

    run: Backward

    def __call__(self, grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        return self.run(grads, inputs, wanted)


def kept_outputs(backward: Backward | None, outputs: Any) -> Sequence[torch.Tensor]:
    if not isinstance(backward, WithOutputs):
        return ()
    return outputs if isinstance(outputs, tuple | list) else (outputs,)


def tensor_positions(schema: Schema) -> list[int]:
    """A backward returns one gradient for each of these inputs."""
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
    """Each set of wanted gradients gets an operator of its own, which neither computes nor stores the others."""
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

    return run


def python_backward(schema: Schema, backward: Callable[..., Any]) -> Backward:
    positions = tensor_positions(schema)

    def run(grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        found = backward(*grads, *inputs)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(positions):
            names = ", ".join(schema.inputs[position].name for position in positions)
            raise OperandError(f"{schema.name}: the backward returned {len(found)} gradient(s) for {names}.")
        return [found[positions.index(position)] for position in wanted]

    return run


def needs_graph(schema: Schema, values: Sequence[Any], tracked: Sequence[int], results: Results) -> bool:
    """`tracked` has the positions of the operands that require grad."""
    count = len(schema.inputs)
    if tracked[-1] < count and not any(typing.result.is_floating_point for typing in results.typings):
        return False
    if any(output is not None for output in values[count:]):
        problem = "requires grad, but calls with out= do not support automatic differentiation."
        raise complaint(schema, tracked[0], f"{problem} Let the operator allocate, or use torch.no_grad().")
    for position in tracked:
        if not isinstance(values[position], torch.Tensor):
            raise complaint(schema, position, "is a StridedBuffer of a tensor that requires grad. Detach its base.")
    return True


def required(schema: Schema, backward: Backward | None, tracked: int) -> Backward:
    if backward is None:
        problem = "requires grad, but the operator has no backward."
        raise complaint(schema, tracked, f"{problem} Give it one with backward=, or use torch.no_grad().")
    return backward


def input_gradients(
    backward: Backward, grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]
) -> list[torch.Tensor | None]:
    """One for each input, in its shape, dtype and device."""
    gradients: list[torch.Tensor | None] = [None] * len(inputs)
    for position, gradient in zip(wanted, backward(grads, inputs, wanted), strict=True):
        if gradient is not None:
            like = inputs[position]
            gradients[position] = gradient.sum_to_size(like.shape).to(like.device, like.dtype)
    return gradients


class PointwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Callable[..., Any], backward: Backward, *inputs: Any) -> Any:
        ctx.run_backward = backward
        outputs = operator(*inputs)
        kept = *inputs, *kept_outputs(backward, outputs)
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in kept]
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in kept))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        inputs = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = tuple(position for position, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        return None, None, *input_gradients(ctx.run_backward, grads, inputs, wanted)[: len(ctx.needs_input_grad) - 2]
