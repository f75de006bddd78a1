"""Splits an example's arguments into the parameters of a C++ function and the constants that are compiled in."""

import copy
import numbers
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ferrule.attention.wrapper import Wrapper
from ferrule.bundles.parameters import ELEMENTS, MAX_RANK, Parameter
from ferrule.bytecode import closure_of
from ferrule.codegen.dtypes import short_name
from ferrule.errors import ExportError
from ferrule.launch.arguments import is_descriptor
from ferrule.quant.tensor import FP4Tensor
from ferrule.symbolic.expressions import INT64, Node, Values, evaluate, variable, word_of
from ferrule.symbolic.proxies import SymbolicTensor, lies_as, row_major
from ferrule.symbolic.symbols import Symbol, Unsigned, every, is_symbol, require
from ferrule.triton_api import TensorWrapper, sources
from ferrule.triton_api.code import MAX_NESTING, describe

# An example's tensors lie this far apart. Only their alignment is kept.
_SPACING = 1 << 48
_KINDS = {"bool": bool, "int": int, "uint": int, "float": float}
Build = Callable[[Iterator[Any]], Any]


def inputs_of(parameter: Parameter) -> list[Node]:
    name, axes = parameter.name, range(parameter.rank)
    if not parameter.is_tensor:
        return [variable(name, _KINDS[parameter.type])]
    names = f"{name}.data_ptr()", *(f"{name}.shape[{n}]" for n in axes), *(f"{name}.stride({n})" for n in axes)
    return list(map(variable, names))


def symbolic(parameter: Parameter) -> Any:
    first, *rest = nodes = list(map(Symbol, inputs_of(parameter)))
    if parameter.is_tensor:
        return SymbolicTensor(first, rest[: parameter.rank], rest[parameter.rank :], getattr(torch, parameter.type))
    return Unsigned(nodes[0].node) if parameter.type == "uint" else first


def concrete(parameter: Parameter, example: Values) -> Any:
    """The parameter's value in the example. A tensor's address stays a symbol."""
    nodes = inputs_of(parameter)
    first, *rest = (example[node] for node in nodes)
    if parameter.is_tensor:
        shape, strides = rest[: parameter.rank], rest[parameter.rank :]
        return SymbolicTensor(Symbol(nodes[0]), shape, strides, getattr(torch, parameter.type))
    return symbolic(parameter) if parameter.type == "uint" else first


def evaluated(value: Any, example: Values) -> Any:
    """The numbers and strings inside `value`, evaluated for the example, in a form that can be compared."""
    if isinstance(value, SymbolicTensor):
        value = value._address, value.shape, value.stride(), str(value.dtype)
    elif is_descriptor(value):
        value = value.base, value.shape, value.strides, value.block_shape
    elif isinstance(value, FunctionType):  # a grid
        value = [each for each in closure_of(value).values() if isinstance(each, numbers.Real)]
    if isinstance(value, tuple | list | dict):
        return [evaluated(each, example) for each in (value.items() if isinstance(value, dict) else value)]
    value = evaluate(value.node, example) if is_symbol(value) else value
    return value if isinstance(value, numbers.Real | str) and value == value else None


def _changed(model: Any, **fields: Any) -> Any:
    twin = copy.copy(model)
    vars(twin).update(fields)
    return twin


def _as_fixed(name: str, given: Any, shape: tuple[int, ...]) -> Any:
    """Requires a weight to be contiguous and of this shape, which is compiled in."""
    if not isinstance(given, SymbolicTensor):
        return given
    fits = every(a == b for a, b in zip(given.shape, shape, strict=True)) & lies_as(
        shape, given.stride(), row_major(shape)
    )
    require(fits, f"{name} must be contiguous, with the shape {shape}")
    return SymbolicTensor(given.data_ptr(), shape, row_major(shape), given.dtype)


class Inputs:
    """An example's inputs. `unsigned` names the arguments that are uint64, whatever their values."""

    def __init__(self, arguments: dict[str, Any], unsigned: frozenset[str] = frozenset()) -> None:
        self.parameters: list[Parameter] = []
        self.values: Values = {}
        self.constants: dict[str, str] = {}
        self._unsigned = unsigned
        self._builds = {name: self._split(name, value, 0) for name, value in arguments.items()}

    def arguments(self, given: list[Any]) -> dict[str, Any]:
        """The example's arguments, with `given` in place of the parameters."""
        remaining = iter(given)
        return {name: build(remaining) for name, build in self._builds.items()}

    def add_tensor(self, name: str, dtype: torch.dtype, address: int, shape: Any, strides: Any) -> Build:
        if short_name(dtype) not in ELEMENTS or len(shape) > MAX_RANK:
            problem = f"{len(shape)} dimensions, past the limit of {MAX_RANK}" if len(shape) > MAX_RANK else dtype
            raise ExportError(f"the tensor {name!r} has {problem}, which C++ cannot pass")
        place = _SPACING * (len(self.parameters) + 1) + address % 256
        return self._add(Parameter(name, short_name(dtype), True, len(shape)), place, *shape, *strides)

    def _add(self, parameter: Parameter, *values: Any) -> Build:
        self.parameters.append(parameter)
        self.values.update(zip(inputs_of(parameter), values, strict=True))
        return next

    def _number(self, name: str, value: Any) -> Build:
        if isinstance(value, bool | np.bool_):
            return self._add(Parameter(name, "bool"), bool(value))
        if not isinstance(value, numbers.Integral):
            return self._add(Parameter(name, "float"), float(value))
        if not INT64.start <= (value := int(value)) < 2**64:
            raise ExportError(f"{name!r} is {value}, which does not fit in 64 bits")
        kind = "uint" if name in self._unsigned or value not in INT64 else "int"
        return self._add(Parameter(name, kind), word_of(value))

    def _descriptor(self, name: str, model: Any) -> Build:
        base = model.base
        self.constants[name] = describe(
            [(k, v) for k, v in vars(model).items() if k not in ("base", "shape", "strides")]
        )
        self.add_tensor(name, base.dtype, base.data_ptr(), model.shape, model.strides)

        def build(given: Iterator[Any]) -> Any:
            x = next(given)
            return _changed(
                model, base=x, shape=list(x.shape), strides=list(x.stride()), block_shape=list(model.block_shape)
            )

        model = _changed(model, base=None)
        return build

    def _weight(self, name: str, model: FP4Tensor, depth: int) -> Build:
        fields = {key: getattr(model, key) for key in ("data", "scales", "global_scale")}
        shapes = {key: tuple(getattr(value, "shape", ())) for key, value in fields.items()}
        self.constants[name] = describe((shapes, model.start_row, model.original_shape, model.layout, model.transposed))
        builds = {key: self._split(f"{name}.{key}", value, depth + 1) for key, value in fields.items()}
        return lambda given: _changed(
            model, **{k: _as_fixed(f"{name}.{k}", b(given), shapes[k]) for k, b in builds.items()}
        )

    def _wrapper(self, name: str, model: Wrapper) -> Build:
        plan = model._planned()
        self.constants[name] = repr((plan.problem, plan.frame, model.is_cuda_graph_enabled))
        tensors = dict(zip((f"{name}.table", f"{name}.mask"), model.plan_tensors, strict=False))
        builds = {key: self._split(key, each, 0) for key, each in tensors.items()}
        shapes = {key: tuple(each.shape) for key, each in tensors.items()}
        return lambda given: model._over([_as_fixed(key, build(given), shapes[key]) for key, build in builds.items()])

    def _split(self, name: str, value: Any, depth: int) -> Build:
        if depth > MAX_NESTING:
            raise ExportError(f"{name.partition('[')[0]!r} is nested more than {MAX_NESTING} deep")
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested or value.is_neg():
                raise ExportError(f"{name!r} is sparse, nested or lazily negated. Pass a plain tensor")
            return self.add_tensor(name, value.dtype, value.data_ptr(), value.shape, value.stride())
        if isinstance(value, numbers.Real | np.bool_) and not hasattr(value, "name"):  # an enum's member has one
            return self._number(name, value)
        if isinstance(value, tuple | list | dict):
            kind: Any = tuple if isinstance(value, torch.Size) else type(value)
            keys = list(value) if isinstance(value, dict) else range(len(value))
            self.constants[name] = describe((kind.__name__, list(keys)))
            builds = [self._split(f"{name}[{key!r}]", value[key], depth + 1) for key in keys]
            if isinstance(value, dict):
                return lambda given: kind(zip(keys, [build(given) for build in builds], strict=True))
            return lambda given: getattr(kind, "_make", kind)([build(given) for build in builds])
        if is_descriptor(value):
            return self._descriptor(name, value)
        if isinstance(value, FP4Tensor):
            return self._weight(name, value, depth)
        if isinstance(value, Wrapper):
            return self._wrapper(name, value)
        if isinstance(value, TensorWrapper):
            base, dtype, self.constants[name] = self._split(name, value.base, depth + 1), value.dtype, str(value.dtype)
            return lambda given: TensorWrapper(base(given), dtype)
        if hasattr(value, "data_ptr") and not isinstance(value, type | sources.constexpr):
            raise ExportError(f"{name!r} is a {type(value).__name__}, which C++ cannot pass. Give a tensor")
        self.constants[name] = describe(value)
        return lambda given: value
