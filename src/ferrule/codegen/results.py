"""The shape, device and dtypes of a call's results, with PyTorch's checks. Nothing here depends on addresses."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ferrule.codegen.operands import Operand, Strided
from ferrule.codegen.promotion import Typing, promote
from ferrule.codegen.schema import Schema
from ferrule.errors import OperandError
from ferrule.op.layout import Ints, View, broadcast, contiguous_strides, output_strides

_CPU = torch.device("cpu")


class Results(NamedTuple):
    shape: Ints
    device: torch.device
    typings: tuple[Typing, ...]
    shapes: tuple[Ints, ...] | None = None  # of the outputs, unless the operator is elementwise

    def output_shapes(self) -> list[Ints]:
        return list(self.shapes) if self.shapes else [self.shape] * len(self.typings)


def _strided(operands: Sequence[Operand], start: int = 0) -> dict[int, Strided]:
    return {position: each for position, each in enumerate(operands, start) if isinstance(each, Strided)}


def is_symbolic(operands: Iterable[Operand]) -> bool:
    views = (each.view for each in operands if isinstance(each, Strided))
    return any(isinstance(number, torch.SymInt) for view in views for number in view.shape + view.strides)


def _device(schema: Schema, tensors: dict[int, Strided]) -> torch.device:
    """A 0-dim input on the CPU goes with any device."""
    placed = [
        (position, each.device)
        for position, each in tensors.items()
        if each.view.shape or each.device != _CPU or position >= len(schema.inputs)
    ]
    for position, device in placed:
        if device != placed[0][1]:
            raise OperandError(
                f"{schema.name}: {schema.operand_name(position)!r} is on {device}, but "
                f"{schema.operand_name(placed[0][0])!r} is on {placed[0][1]}. Move all tensors to the same device."
            )
    return placed[0][1] if placed else _CPU


def _broadcast_shape(schema: Schema, tensors: dict[int, Strided]) -> Ints:
    if is_symbolic(tensors.values()):  # PyTorch's rule can do without knowing the sizes
        with contextlib.suppress(RuntimeError):
            return tuple(torch.broadcast_shapes(*(each.view.shape for each in tensors.values())))
    shape: Ints = ()
    for position, each in tensors.items():
        if (wider := broadcast(shape, each.view.shape)) is None:
            *earlier, last = (at for at in tensors if at < position)
            other = next((at for at in earlier if broadcast(tensors[at].view.shape, each.view.shape) is None), last)
            raise OperandError(
                f"{schema.name}: the shape {each.view.shape} of {schema.operand_name(position)!r} does not broadcast "
                f"with the shape {tensors[other].view.shape} of {schema.operand_name(other)!r}."
            )
        shape = wider
    return shape


def _exact_shape(schema: Schema, operands: Sequence[Operand], rank: int) -> Ints:
    """The common shape under `instantiate`, which neither broadcasts nor allocates."""
    for position, output in enumerate(operands[len(schema.inputs) :], len(schema.inputs)):
        if output is None:
            raise OperandError(
                f"{schema.name}: instantiate() allocates nothing. Pass {schema.operand_name(position)}=."
            )
    tensors = _strided(operands)
    shape = tensors[len(schema.inputs)].view.shape
    for position, each in tensors.items():
        if len(each.view.shape) != rank or each.view.shape != shape:
            wanted = f"the shape {shape} of 'out0'" if len(each.view.shape) == rank else f"{rank} dimension(s)"
            raise OperandError(
                f"{schema.name}: {schema.operand_name(position)!r} has the shape {each.view.shape}, "
                f"but instantiate({rank}) needs {wanted}."
            )
    return shape


def infer(schema: Schema, operands: Sequence[Operand], default: torch.dtype, rank: int | None) -> Results:
    """`rank` is the argument of `instantiate`, if that was used. It also allows any cast to the outputs."""
    count = len(schema.inputs)
    inputs, outputs = _strided(operands[:count]), _strided(operands[count:], count)
    device = _device(schema, inputs | outputs)
    typings = promote(schema, operands, default)
    if rank is not None:
        return Results(_exact_shape(schema, operands, rank), device, typings)
    for position, output in outputs.items():
        if not torch.can_cast(result := typings[position - count].result, output.dtype):
            raise OperandError(
                f"{schema.name}: result type {result} can't be cast to the desired output type {output.dtype} "
                f"of {schema.operand_name(position)!r}."
            )
    # If every input is a number, the outputs give the shape.
    return Results(_broadcast_shape(schema, inputs or outputs), device, typings)


def _new_strides(schema: Schema, operands: Sequence[Operand], shape: Ints) -> Ints:
    """The strides of the outputs that get allocated or resized."""
    count = len(schema.inputs)
    views = [each.view for each in _strided(operands[count:]).values() if each.view.shape == shape]
    for declared, operand in zip(schema.inputs, operands, strict=False):
        if isinstance(operand, Strided):
            views.append(operand.view)
        elif declared.role == "any":
            views.append(View((), ()))  # PyTorch makes a tensor of it
    return output_strides(shape, views)


def final_outputs(schema: Schema, operands: Sequence[Operand], results: Results) -> list[Strided]:
    """Each output as it will be once it has been allocated or resized."""
    found: list[Strided] = []
    strides: Ints | None = None
    for index, (typing, shape) in enumerate(zip(results.typings, results.output_shapes(), strict=True)):
        given = operands[len(schema.inputs) + index]
        output = given if isinstance(given, Strided) else None
        if output is None or output.view.shape != shape:
            strides = contiguous_strides(shape) if results.shapes else strides or _new_strides(schema, operands, shape)
            view = View(shape, strides)
            output = output._replace(view=view) if output else Strided(view, typing.result, results.device, False)
        found.append(output)
    return found
