"""Binds a call's arguments, and reduces each to the facts that planning needs."""

import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from ferrule.codegen.dtypes import STORABLE
from ferrule.codegen.schema import Input, Schema
from ferrule.errors import ArgumentError, OperandError, suggest
from ferrule.launch.spans import span_of
from ferrule.launch.tensors import is_intercepted
from ferrule.op.buffers import StridedBuffer, check_bounds
from ferrule.op.layout import View
from ferrule.symbolic.symbols import is_symbol
from ferrule.triton_api.guards import MISSING

_NUMBER_TYPES = (bool, int, float)  # each type accepts the ones before it


class Strided(NamedTuple):
    view: View
    dtype: torch.dtype
    device: torch.device
    negated: bool


class Number(NamedTuple):
    dtype: torch.dtype  # bool, int64, uint64 or float64


# None stands for a constant, or for an output that is to be allocated.
Operand = Strided | Number | None


def keyword_positions(schema: Schema) -> dict[str, int]:
    """The position of each keyword. An output's keyword shadows an input of the same name."""
    first = len(schema.inputs)
    positions = {each.name: position for position, each in enumerate(schema.inputs) if each.name != "out"}
    positions |= {f"out{index}": first + index for index in range(len(schema.outputs))}
    return {**positions, "out": first} if len(schema.outputs) == 1 else positions


def spread_outputs(schema: Schema, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Replaces `out=` with `out0=`, `out1=`, and so on."""
    kwargs = dict(kwargs)
    given, count = kwargs.pop("out"), len(schema.outputs)
    if given is None:
        return kwargs
    outputs = given if isinstance(given, tuple | list) else (given,)
    if len(outputs) != count:
        raise ArgumentError(f"{schema.name} has {count} output(s), but out= gives {len(outputs)}.")
    for index, output in enumerate(outputs):
        if kwargs.get(f"out{index}") is not None:
            raise ArgumentError(f"{schema.name} got both out= and out{index}=. Pass one of them.")
        kwargs[f"out{index}"] = output
    return kwargs


def bind(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The inputs, then each output or None."""
    inputs = schema.inputs
    if len(args) > len(inputs):
        raise ArgumentError(
            f"{schema.name} takes {len(inputs)} input(s) ({', '.join(each.name for each in inputs)}), but got "
            f"{len(args)}. Pass outputs by keyword, as in out0=."
        )
    values = [*args, *(each.default for each in inputs[len(args) :]), *(None for _ in schema.outputs)]
    if kwargs:
        positions = keyword_positions(schema)
        for name, value in (spread_outputs(schema, kwargs) if "out" in kwargs else kwargs).items():
            if name not in positions:
                raise ArgumentError(f"{schema.name} has no argument {name!r}. {suggest(name, positions)}")
            if positions[name] < len(args):
                raise ArgumentError(f"{schema.name} got {name!r} both by position and by keyword.")
            values[positions[name]] = value
    for each, value in zip(inputs, values, strict=False):
        if value is MISSING:
            raise ArgumentError(f"{schema.name} is missing the input {each.name!r}.")
    return tuple(values)


def number_type(value: Any) -> type | None:
    if isinstance(value, bool | np.bool_ | torch.SymBool):
        return bool
    if isinstance(value, numbers.Integral | torch.SymInt):
        return int
    return float if isinstance(value, numbers.Real | torch.SymFloat) else None


def python_number(value: Any) -> Any:
    """numpy's numbers become Python's, and symbolic ones stay."""
    kind = number_type(value)
    return value if kind is None or isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else kind(value)


def _number(operator: str, declared: Input, value: Any) -> Number:
    kind = number_type(value)
    if kind is None and isinstance(value, numbers.Complex):
        raise OperandError(f"{operator}: {declared.name!r} is complex, which is not supported.")
    if kind is None or declared.role == "tensor":
        wanted = {"tensor": "a tensor", "number": "a number", "any": "a tensor or a number"}[declared.role]
        advice = " Annotate it as tl.constexpr to compile it in." * isinstance(value, str | None)
        raise ArgumentError(f"{operator}: {declared.name!r} must be {wanted}, not {type(value).__name__}.{advice}")
    wanted_type = declared.number_type or kind
    if _NUMBER_TYPES.index(kind) > _NUMBER_TYPES.index(wanted_type):
        raise ArgumentError(f"{operator}: {declared.name!r} is declared {wanted_type.__name__}, but is {value!r}.")
    if kind is not int or isinstance(value, torch.SymInt) or is_symbol(value) or -(2**63) <= int(value) < 2**63:
        return Number({bool: torch.bool, int: torch.int64, float: torch.float64}[wanted_type])
    if not 0 <= int(value) < 2**64:
        raise OperandError(f"{operator}: {declared.name!r} is an int that does not fit in 64 bits. Pass a float.")
    return Number(torch.float64 if wanted_type is float else torch.uint64)


def strided(operator: str, name: str, value: torch.Tensor | StridedBuffer) -> Strided:
    if isinstance(value, StridedBuffer):
        check_bounds(value)
        tensor = value.base
    else:
        tensor = value
    problem = None
    if value.dtype.is_complex:
        problem = f"has the complex dtype {value.dtype}, which is not supported. Pass its real and imaginary parts."
    elif value.dtype not in STORABLE:
        problem = f"has the dtype {value.dtype}, which is not supported."
    elif tensor.layout != torch.strided or tensor.is_nested:
        problem = f"is {'nested' if tensor.is_nested else tensor.layout}, but only strided tensors are supported."
    elif tensor.device.type not in ("cuda", "cpu", "meta"):
        problem = f"is on {tensor.device}, but only CUDA, ROCm and CPU tensors are supported."
    elif tensor.is_neg() and value.dtype != tensor.dtype:
        problem = "changes the dtype of a lazily negated tensor. Call resolve_neg() on the base."
    if problem:
        raise OperandError(f"{operator}: {name!r} {problem}")
    return Strided(View(tuple(value.shape), value.stride()), value.dtype, value.device, tensor.is_neg())


def describe(schema: Schema, values: tuple[Any, ...]) -> tuple[Operand, ...]:
    operands: list[Operand] = []
    for declared, value in zip(schema.inputs, values, strict=False):
        if declared.role == "constant" or (value is None and declared.default is None):
            if isinstance(value, torch.Tensor | StridedBuffer):
                raise ArgumentError(f"{schema.name}: {declared.name!r} is a tl.constexpr, so it cannot be a tensor.")
            operands.append(None)
        elif declared.role != "number" and isinstance(value, torch.Tensor | StridedBuffer):
            operands.append(strided(schema.name, declared.name, value))
        else:
            operands.append(_number(schema.name, declared, value))
    for index, value in enumerate(values[len(schema.inputs) :]):
        if not isinstance(value, torch.Tensor | StridedBuffer | None):
            raise ArgumentError(f"{schema.name}: 'out{index}' must be a tensor, not {type(value).__name__}.")
        operands.append(None if value is None else strided(schema.name, f"out{index}", value))
    return tuple(operands)


def fingerprint(value: Any) -> tuple[tuple[Any, ...], int, int] | None:
    """For an operand that the C extension cannot read: its part of the cache key, and its address range."""
    if not isinstance(value, StridedBuffer):
        return ((str(type(value)),), 0, 0) if isinstance(value, np.generic) and value.dtype != np.uint64 else None
    if is_intercepted(value.base):
        return None
    check_bounds(value)
    base, start, size = value.base, value.data_ptr(), value.element_size()
    flags = base.requires_grad, base.is_neg(), base.is_inference(), value.dtype == base.dtype
    first, end = span_of(start, value.shape, value.stride(), size) if value.numel() else (start, start)
    facts = tuple(value.shape), value.stride(), str(value.dtype), str(value.device), flags
    return facts, first, end
