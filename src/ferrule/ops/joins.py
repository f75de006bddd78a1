"""`cat` and `stack`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.codegen.indexed.concatenate import Part, add_copies
from ferrule.codegen.operands import Strided
from ferrule.codegen.rows.axes import axis_of
from ferrule.codegen.schema import Input
from ferrule.errors import ArgumentError, OperandError
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.backward_rules import Backward, Rule
from ferrule.op.inference import New
from ferrule.op.layout import Ints, View, channels_last_strides
from ferrule.op.sharding import Axes
from ferrule.ops.copies import _to_copy
from ferrule.ops.scatter_gather import group
from ferrule.ops.variadic import DescribedCall, FixedArity, Variadic
from ferrule.triton_api.guards import MISSING

# The native cache key holds no more. A longer list is joined in two rounds.
_MOST_TENSORS = 128


@dataclasses.dataclass
class JoinCall(DescribedCall):
    dim: int
    parts: dict[int, Strided]  # by position among the values, each with the result's rank


def _is_skipped(shape: Sequence[int]) -> bool:
    """`cat` takes an empty vector beside tensors of any shape."""
    return len(shape) == 1 and shape[0] == 0


def _common_dtype(name: str, dtypes: list[torch.dtype]) -> torch.dtype:
    try:
        return functools.reduce(torch.promote_types, dtypes)
    except RuntimeError:
        raise OperandError(f"{name}: {set(dtypes)} have no common dtype. Convert the tensors.") from None


def _catenated(dim: Any, tensors: dict[int, Strided]) -> tuple[int, dict[int, Strided], Ints]:
    for at, each in tensors.items():
        if not each.view.shape:
            raise OperandError(f"cat: tensor {at - 1} has no dimensions, and so cannot be concatenated. Use stack.")
    parts = {at: each for at, each in tensors.items() if not _is_skipped(each.view.shape)}
    if not parts:
        return 0, {}, (0,)
    first = next(iter(parts.values())).view.shape
    dim = axis_of("cat", dim, len(first))
    for at, ((shape, _), *_) in parts.items():
        if len(shape) != len(first) or any(shape[axis] != size for axis, size in enumerate(first) if axis != dim):
            raise OperandError(
                f"cat: sizes must match except in dimension {dim}, but tensor {at - 1} has {shape}, not {first}."
            )
    return dim, parts, (*first[:dim], sum(each.view.shape[dim] for each in parts.values()), *first[dim + 1 :])


def _stacked(dim: Any, tensors: dict[int, Strided]) -> tuple[int, dict[int, Strided], Ints]:
    first, parts = tensors[1].view.shape, {}
    dim = axis_of("stack", dim, len(first) + 1)
    for at, each in tensors.items():
        if each.view.shape != first:
            raise OperandError(f"stack: shapes must match, but tensor {at - 1} has {each.view.shape}, not {first}.")
        parts[at] = each._replace(view=View(*((*x[:dim], 1, *x[dim:]) for x in each.view)))
    return dim, parts, (*first[:dim], len(tensors), *first[dim:])


class _Join(FixedArity[JoinCall]):
    """Takes the dimension, and then the tensors."""

    def infer(self, values: tuple[Any, ...]) -> JoinCall:
        described, device = self.describe(values)
        tensors = {at: each for at, each in enumerate(described[:-1]) if isinstance(each, Strided)}
        dim, parts, shape = (_stacked if self.name == "stack" else _catenated)(values[0], tensors)
        dtype = _common_dtype(self.name, [each.dtype for each in tensors.values()])
        if (out := described[-1]) and not torch.can_cast(dtype, out.dtype):
            raise ArgumentError(f"{self.name}: a result of the dtype {dtype} cannot be cast to 'out', of {out.dtype}.")
        outputs = [New(shape, out.dtype if out else dtype)]
        return JoinCall(self.name, self.operand_names, values, device, outputs, described, dim, parts)

    def layouts(self, call: JoinCall) -> list[New]:
        [new], views = call.outputs, [each.view for each in call.parts.values()]
        return [new._replace(strides=channels_last_strides(tuple(new.shape), views)).with_strides()]

    def launches(self, call: JoinCall, plan: LaunchPlan, values: list[Value], any_sizes: bool = False) -> None:
        out, parts, start = self.output(call), [], 0
        for at, each in call.parts.items():
            if any_sizes or 0 not in each.view.shape:
                parts.append(Part(values[at], each, start * out.view.strides[call.dim]))
            start += each.view.shape[call.dim]
        add_copies(plan, values[-1], out, parts, any_sizes=any_sizes)

    def axes(self, call: JoinCall) -> Axes:
        shape = call.outputs[0].shape
        labels = tuple(None if axis == call.dim else axis for axis in range(len(shape)))
        each = labels[: call.dim] + labels[call.dim + 1 :] if self.name == "stack" else labels
        inputs = [each if at in call.parts else (None,) for at in range(1, len(call.inputs))]
        return Axes([(), *inputs], [labels], [shape])

    def in_pytorch(self, call: JoinCall, *values: Any) -> None:
        dim, *tensors, out = values
        getattr(torch, self.name)([each.to(out.dtype) for each in tensors], dim, out=out.data)


def _cat_backward(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
    [grad], (dim, *tensors) = grads, saved
    lengths = {at: each.shape[dim] for at, each in enumerate(tensors, 1) if not _is_skipped(each.shape)}
    pieces = dict(zip(lengths, grad.split(list(lengths.values()), dim), strict=True)) if lengths else {}
    return [pieces[at] if at in pieces else grad.new_zeros(0) for at in wanted]


def _stack_backward(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
    pieces = grads[0].unbind(saved[0])
    return [pieces[at - 1] for at in wanted]


def _operator(name: str, rule: Rule) -> Variadic:
    backward = Backward(rule, lambda wanted: (), recordable=True, measured=range(1, 1 + _MOST_TENSORS))
    dim, tensor = Input("dim", "constant", None, MISSING), Input("tensors[{}]", "tensor", None, MISSING)
    return Variadic(name, f"ops.{name}", _Join, [dim], tensor, backward)


_CAT, _STACK = _operator("cat", _cat_backward), _operator("stack", _stack_backward)


def _join(operator: Variadic, tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Any:
    if not isinstance(tensors, list | tuple):
        raise ArgumentError(f"{operator.name}: 'tensors' must be a list or a tuple, not {type(tensors).__name__}.")
    if not tensors:
        raise OperandError(f"{operator.name} needs at least one tensor.")
    if len(tensors) <= _MOST_TENSORS:
        return operator(dim, *tensors, out=out)
    if all(isinstance(each, Tensor) for each in tensors):  # or a group's own dtype could round them
        dtype = _common_dtype(operator.name, [each.dtype for each in tensors])
        tensors = [each if each.dtype == dtype else _to_copy(each, dtype=dtype) for each in tensors]
    groups = [tensors[at : at + _MOST_TENSORS] for at in range(0, len(tensors), _MOST_TENSORS)]
    return _join(_CAT, [operator(dim, *each) for each in groups], dim, out)


@group.function()
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Any:
    return _join(_CAT, tensors, dim, out)


@group.function()
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Any:
    return _join(_STACK, tensors, dim, out)
