"""`sort` and `topk`, as definitions for the operator layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ferrule.codegen.operands import Strided, number_type, python_number, strided
from ferrule.codegen.results import is_symbolic
from ferrule.codegen.rows.axes import axis_of, rows_of
from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.launch import signature
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op import registry
from ferrule.op.definition import Definition, Planning
from ferrule.op.inference import Inferred, New
from ferrule.op.layout import Ints, output_strides
from ferrule.op.recording import is_exporting
from ferrule.op.sharding import Axes
from ferrule.ops.checks import check_is_tensor
from ferrule.ops.elementwise import USUAL
from ferrule.ops.sorting.planner import FEW_RECORDS, MAX_LENGTH, TILE, Rows, SortPlanner
from ferrule.settings import current

TOO_LONG = f"Rows have at most {MAX_LENGTH:,} elements."
_INPUT, _DIM, _VALUES, _INDICES = 0, 2, 4, 5
_TENSORS = _INPUT, _INDICES, _VALUES  # in the kernels' order
# Between these two ranges of lengths, PyTorch takes a segmented sort that is slower than merging.
_RADIX_LENGTHS = (TILE, 4096), (32768, MAX_LENGTH)


@dataclass
class SortCall(Inferred):
    input: Strided
    axis: int
    length: int
    k: int


def _with_pytorch(input: Tensor, k: int | None, dim: int, descending: bool, values: Tensor, indices: Tensor) -> None:
    """It writes through `.data`, since the plan advances the versions of the given outputs, and of no others."""
    dtype = torch.uint8 if input.dtype == torch.bool else input.dtype  # PyTorch's topk takes no bools
    input, out = input.data.view(dtype), (values.data.view(dtype), indices.data)
    if k is None:
        torch.sort(input, dim=dim, descending=descending, stable=True, out=out)
    else:
        torch.topk(input, k, dim, descending, out=out)


def _with_one_nan(input: Tensor) -> Tensor:
    """PyTorch's radix sort orders NaNs by their bits, and so puts a negative one first."""
    return input.data.nan_to_num(math.nan, math.inf, -math.inf)


def _suits_radix_sort(call: SortCall, rows: int) -> bool:
    """Merging takes O(n log n), and loses to PyTorch's radix sorts unless there are few records."""
    if call.inputs[1] is not None or call.device.type != "cuda" or is_exporting():
        return False
    return rows * call.length > FEW_RECORDS and any(low < call.length <= high for low, high in _RADIX_LENGTHS)


def _add_launches(
    call: SortCall, across: Ints, strides: Sequence[Ints], any_sizes: bool, plan: LaunchPlan, operands: list[Value]
) -> None:
    tensors = tuple(Rows(operands[at], each) for at, each in zip(_TENSORS, strides, strict=True))
    k = call.k if call.input.view.shape else 1  # as in PyTorch, even for k=0
    planner = SortPlanner(plan, call.device, across, k, any_sizes)
    if not _suits_radix_sort(call, math.prod(across)):
        planner.add(tensors, call.input.dtype.itemsize, call.length, call.inputs[3])
    elif call.input.dtype.is_floating_point:
        plan.call(_with_pytorch, plan.call(_with_one_nan, operands[_INPUT]), *operands[1:])
        planner.add_nan_restoring(tensors)
    else:
        plan.call(_with_pytorch, *operands)


class Sorting(Definition[SortCall]):
    """Takes the input, k, dim, whether to descend, and the two outputs. A k of None is the row's length."""

    def __init__(self, name: str, direction: str) -> None:
        self.name, self.handle = name, registry.register(f"ops.{name}", self)
        names = ("input", "k", "dim", direction, "values", "indices")
        kinds = bytes([signature.INFERRED, *[signature.CONSTEXPR] * 3, signature.INFERRED, signature.INFERRED])
        super().__init__(names, {"values": _VALUES, "indices": _INDICES}, kinds, (None,) * len(names), _VALUES)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return *args, kwargs.get("values"), kwargs.get("indices")

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        return self(*arguments, values=outputs[0], indices=outputs[1])

    def _tensor(self, position: int, value: Any) -> Strided:
        check_is_tensor(self.name, name := self.operand_names[position], value)
        if (operand := strided(self.name, name, value)).negated:
            raise OperandError(f"{self.name}: {name!r} is lazily negated. Call resolve_neg() on it.")
        return operand

    def infer(self, values: tuple[Any, ...]) -> SortCall:
        name, (_, k, dim, descending, *given) = self.name, values
        (shape, _), dtype, device, _ = input = self._tensor(_INPUT, values[_INPUT])
        if dtype not in USUAL:
            raise UnsupportedError(f"{name} is not implemented for {dtype}. Convert it.")
        if type(descending) is not bool:
            raise ArgumentError(f"{name}: {self.operand_names[3]} must be True or False, not {descending!r}.")
        if number_type(dim) is not int:  # a tensor's value is in no cache key
            raise ArgumentError(f"{name}: dim must be a whole number, not {dim!r}.")
        axis = axis_of(name, dim, len(shape))
        length = shape[axis] if shape else 1
        if length > MAX_LENGTH:
            raise UnsupportedError(f"{name}: dimension {axis} has {length}. {TOO_LONG} Use torch.{name}.")
        if k is not None and number_type(k) is not int:
            raise ArgumentError(f"{name}: k must be a whole number, not {k!r}.")
        if k is not None and not 0 <= k <= length:
            raise OperandError(f"{name}: k is {k}, which is out of range for a dimension of {length} elements.")
        k = length if k is None else python_number(k)
        shape = tuple(k if at == axis else size for at, size in enumerate(shape))
        outputs = [New(shape, dtype), New(shape, torch.int64)]
        call = SortCall(name, self.operand_names, values, device, outputs, input, axis, length, k)
        for position, (value, new) in enumerate(zip(given, outputs, strict=True), _VALUES):
            if value is not None and (found := self._tensor(position, value)[1:3]) != (new.dtype, device):
                raise call.complaint(position, f"must be {new.dtype} on {device}, not {found[0]} on {found[1]}.")
        return call

    def layouts(self, call: SortCall) -> list[New]:
        """As in PyTorch, a sort's results lie in memory as its input does."""
        if call.inputs[1] is not None:
            return super().layouts(call)
        strides = output_strides(call.input.view.shape, [call.input.view])
        return [each._replace(strides=strides) for each in call.outputs]

    def graph_layouts(self, call: SortCall) -> list[New]:
        return call.outputs if is_symbolic([call.input]) else self.layouts(call)

    def check_tracked_write(self, call: SortCall, tracked: Sequence[int]) -> None:
        raise call.complaint(tracked[0], "requires grad, but calls with out= do not support automatic differentiation.")

    def axes(self, call: SortCall) -> Axes:
        labels = tuple(None if axis == call.axis else axis for axis in range(len(call.input.view.shape)))
        return Axes([labels, (), (), ()], [labels, labels], [each.shape for each in call.outputs])

    def plan(self, call: SortCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        if call.device.type == "cpu" and current().cpu_backend != "interpreter":
            plan.call(_with_pytorch, *operands)
            return
        shape, strides = call.input.view
        values, indices = (
            out.stride() if out is not None and tuple(out.shape) == tuple(new.shape) else tuple(new.strides or ())
            for out, new in zip(call.given, self.layouts(call), strict=True)
        )
        views = [each or (0,) for each in (strides, indices, values)]
        across = rows_of(shape or (1,), views, (call.axis,), 0, by_index=False).across
        rows = [(view[call.axis], *others) for view, others in zip(views, across.strides, strict=True)]
        _add_launches(call, across.sizes, rows, False, plan, operands)

    def fallback_plans(self, call: SortCall) -> list[list[Planning]]:
        """No axes are merged."""
        shape, tensors = call.input.view.shape, (call.values[at] for at in _TENSORS)
        others = [axis for axis in reversed(range(len(shape))) if axis != call.axis]
        rows = [(x.stride(call.axis) if shape else 0, *([x.stride(axis) for axis in others] or [0])) for x in tensors]
        return [[partial(_add_launches, call, tuple(shape[axis] for axis in others) or (1,), rows, True)]]
