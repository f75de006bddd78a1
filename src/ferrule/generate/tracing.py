"""Shows an operator to `torch.compile`, `torch.export` and dispatch modes as one opaque call.

The call states its outputs' layout, so it stays right whatever strides the compiler gives its inputs. Importing this
registers the call, and imports Dynamo.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import compute_elementwise_output_strides
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ferrule.generate import gradients, handles
from ferrule.generate.buffers import StridedBuffer
from ferrule.generate.dtypes import short_name
from ferrule.generate.layout import Ints
from ferrule.generate.operands import Number, Operand, complaint, python_number
from ferrule.generate.results import Results, is_symbolic, new_strides
from ferrule.generate.schema import Schema

_INPUTS = "str handle, str form, Tensor[] tensors, Scalar[] numbers"
_library = torch.library.Library("ferrule", "DEF")
_library.define(f"pointwise({_INPUTS}, SymInt[] shape, SymInt[] strides, str dtypes, Device device) -> Tensor[]")
_library.define(f"pointwise_out({_INPUTS}, int? rank, Tensor(a!)[] outputs) -> ()")


def _constant(value: Any) -> Any:
    if isinstance(value, dict):
        return getattr(torch, value["dtype"])
    return tuple(map(_constant, value)) if isinstance(value, list) else value


def _inputs(form: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """`form` lists them in JSON: "tensor", "number", "boxed" for a number in a tensor, or a constant inside a list."""
    tensor, number = iter(tensors).__next__, iter(numbers).__next__
    sources = {"tensor": tensor, "number": number, "boxed": lambda: tensor().item()}
    return [_constant(item[0]) if isinstance(item, list) else sources[item]() for item in json.loads(form)]


def _fill(handle: str, form: str, tensors: list[Any], numbers: list[Any], rank: int | None, outputs: list[Any]) -> None:
    named = {f"out{index}": output for index, output in enumerate(outputs)}
    handles.find(handle).of_rank(rank)(*_inputs(form, tensors, numbers), **named)


def _allocate(*arguments: Any) -> list[torch.Tensor]:
    """Each dtype has all of the shape and strides, or with a suffix such as ":2:5" that slice of them."""
    shape, strides, dtypes, device = arguments[-4:]
    outputs = []
    for name, *ends in (word.split(":") for word in dtypes.split()):
        axes = slice(*map(int, ends)) if ends else slice(None)
        outputs.append(torch.empty_strided(shape[axes], strides[axes], dtype=getattr(torch, name), device=device))
    return outputs


def _compute(handle: str, form: str, tensors: list[Any], numbers: list[Any], *layout: Any) -> list[torch.Tensor]:
    outputs = _allocate(*layout)
    _fill(handle, form, tensors, numbers, None, outputs)
    return outputs


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.handle, ctx.form, tensors, ctx.numbers = inputs[:4]
    ctx.save_for_backward(*tensors, *gradients.kept_outputs(handles.find(ctx.handle).backward, output))
    # PyTorch takes an empty list for one of tensors, and wants a list of their gradients.
    ctx.no_gradients = [[] if isinstance(each, list) and not each else None for each in inputs[3:]]


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    calls, tensors = handles.find(ctx.handle), ctx.saved_tensors
    positions = [position for position, item in enumerate(json.loads(ctx.form)) if item in ("tensor", "boxed")]
    wanted = tuple(position for position, needed in zip(positions, ctx.needs_input_grad[2], strict=True) if needed)
    backward = gradients.required(calls.schema, calls.backward, wanted[0])
    kept = [*_inputs(ctx.form, tensors, ctx.numbers), *tensors[len(positions) :]]
    found = gradients.input_gradients(backward, grads, kept, wanted)
    return None, None, [found[position] for position in positions], *ctx.no_gradients


_library.impl("pointwise", _compute, "CompositeExplicitAutograd")
_library.impl("pointwise_out", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("ferrule::pointwise", _allocate, lib=_library)
torch.library.register_fake("ferrule::pointwise_out", lambda *arguments: None, lib=_library)
torch.library.register_autograd("ferrule::pointwise", _backward, setup_context=_save, lib=_library)


@torch.compiler.allow_in_graph
def call(handle: str, rank: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo leaves this whole. The stages after it run it on their own kinds of tensor, which lead to `record`."""
    return handles.find(handle).of_rank(rank)(*args, **kwargs)


def _literal(value: Any) -> Any:
    """A constant is compiled in, so the graph is tied to its value. Raises TypeError for what JSON cannot hold."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return guard_scalar(value)
    if isinstance(value, torch.dtype):
        return {"dtype": short_name(value)}
    if isinstance(value, tuple | list):
        return list(map(_literal, value))
    if value is not None and type(value) not in (bool, int, float, str):
        raise TypeError
    return value


def _strides(schema: Schema, values: tuple[Any, ...], operands: tuple[Operand, ...], shape: Ints) -> Ints:
    """PyTorch's traced rule does not branch on sizes, but may differ from eager along axes of size 1."""
    tensors = [value for value in values[: len(schema.inputs)] if isinstance(value, torch.Tensor)]
    if not is_symbolic(operands) or not tensors:
        return new_strides(schema, operands, shape)
    return tuple(
        compute_elementwise_output_strides(*(x.detach().expand(shape) for x in tensors if x.ndim or not shape))
    )


def _split(schema: Schema, values: tuple[Any, ...], operands: tuple[Operand, ...]) -> tuple[str, list[Any], list[Any]]:
    """The inverse of `_inputs`."""
    form: list[Any] = []
    tensors, numbers = [], []
    for position, (value, operand) in enumerate(zip(values[: len(schema.inputs)], operands, strict=False)):
        if operand is None:
            try:
                form.append([_literal(value)])
            except TypeError:
                problem = f"is a {type(value).__name__}. A graph's constants are numbers, strings, None and tuples."
                raise complaint(schema, position, problem) from None
        elif isinstance(value, torch.SymFloat):  # as an argument, each new value would get a new graph
            form.append("boxed")
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu").mul(value))
        elif isinstance(operand, Number):
            form.append("number")
            numbers.append(python_number(value))
        else:
            form.append("tensor")
            tensors.append(value)
    return json.dumps(form), tensors, numbers


def record(calls: Any, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Any:
    schema, outputs = calls.schema, list(values[len(calls.schema.inputs) :])
    for position, value in enumerate(values):
        if isinstance(value, StridedBuffer):
            raise complaint(schema, position, "is a StridedBuffer, which cannot be traced.")
    handles.find(calls.handle)
    inputs = calls.handle, *_split(schema, values, operands)
    dtypes = [short_name(typing.result) for typing in results.typings]
    shape, strides = ((), ()) if results.views else (results.shape, _strides(schema, values, operands, results.shape))
    for index, view in enumerate(results.views or ()):
        dtypes[index] += f":{len(shape)}:{len(shape) + len(view.shape)}"
        shape, strides = shape + view.shape, strides + view.strides
    dtypes = [dtype for dtype, given in zip(dtypes, outputs, strict=True) if given is None]
    layout = shape, strides, " ".join(dtypes), results.device
    if len(dtypes) == len(outputs):
        outputs = torch.ops.ferrule.pointwise.default(*inputs, *layout)
    else:
        fresh = iter(_allocate(*layout))
        outputs = [next(fresh) if given is None else given for given in outputs]
        torch.ops.ferrule.pointwise_out.default(*inputs, calls.rank, outputs)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]
