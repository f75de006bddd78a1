"""From a call's operands to the kernel that serves them, its arguments and the outputs to allocate."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch

from ferrule.codegen import booleans, emit, pdl, tiles
from ferrule.codegen.dtypes import FP8
from ferrule.codegen.emit import OutputSpec, Parameter, PointwiseSpec
from ferrule.codegen.operands import Number, Operand, Strided
from ferrule.codegen.promotion import Conversion
from ferrule.codegen.results import Results
from ferrule.codegen.schema import Schema
from ferrule.codegen.traversal import EXTENTS, Traversal, traverse_elementwise, traverse_with_index
from ferrule.kernel.decorators import autotune
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.buffers import StridedBuffer
from ferrule.op.layout import Ints, contiguous_strides, expanded_strides, normalize
from ferrule.symbolic.symbols import pinned
from ferrule.torch_api.tensor_kinds import neg_view
from ferrule.triton_api import Config, JITFunction
from ferrule.triton_api.code import code_of

# AMD's limit is on threads, not programs.
MAX_PROGRAMS = 2**32 // 1024 - 1 if torch.version.hip else 2**31 - 1

# Converts an operand to a kernel argument. None passes it unchanged.
Slot = Callable[[Any], Any] | None


class PointwisePlan(NamedTuple):
    spec: PointwiseSpec
    traversal: Traversal


def _parameter(operand: Operand, device: torch.device, conversions: Sequence[Conversion]) -> Parameter:
    if operand is None:
        return Parameter(None)
    if isinstance(operand, Strided) and operand.device == device:
        return Parameter(operand.dtype, negated=operand.negated)
    dtype = operand.dtype
    if dtype.is_floating_point:
        dtype = torch.float64 if any(steps[0] == torch.float64 for steps in conversions) else torch.float32
    return Parameter(dtype, by_value=True)


def _as_bytes(value: torch.Tensor | StridedBuffer) -> StridedBuffer | torch.Tensor:
    if isinstance(value, StridedBuffer):
        return StridedBuffer(value.base, value.shape, value.stride(), torch.uint8, value.offset)
    return (neg_view(value) if value.is_neg() else value).view(torch.uint8)


def _item(value: torch.Tensor | StridedBuffer | float) -> Any:
    """The value of a scalar operand. A list may mix numbers with 0-dim tensors."""
    if isinstance(value, StridedBuffer):
        start = (value.data_ptr() - value.untyped_storage().data_ptr()) // value.element_size()
        element = torch.empty(0, dtype=value.dtype, device="cpu").set_(value.untyped_storage(), start, (), ())
        return -element.item() if value.base.is_neg() else element.item()
    return value.item() if isinstance(value, torch.Tensor) else value


def slot_of(operand: Operand, parameter: Parameter) -> Slot:
    if isinstance(operand, Number):  # numpy's numbers become Python's
        return float if operand.dtype.is_floating_point else bool if operand.dtype == torch.bool else int
    return _item if parameter.by_value else _as_bytes if parameter.dtype in FP8 else None


def converted(plan: LaunchPlan, slots: Iterable[Slot], operands: Sequence[Value]) -> list[Value]:
    return [plan.call(slot, each) if slot else each for slot, each in zip(slots, operands, strict=True)]


def parameters_of(schema: Schema, operands: Sequence[Operand], results: Results) -> tuple[Parameter, ...]:
    """How each operand reaches the kernel. `operands` ends with the outputs, as allocated or resized."""
    count = len(schema.inputs)
    conversions = zip(*(typing.conversions for typing in results.typings), strict=True)
    inputs = (_parameter(each, results.device, steps) for each, steps in zip(operands, conversions, strict=False))
    outputs = (Parameter(each.dtype, negated=each.negated) for each in operands[count:] if isinstance(each, Strided))
    return (*inputs, *outputs)


def computations(
    functions: Sequence[JITFunction], schema: Schema, parameters: Sequence[Parameter], results: Results, exact: bool
) -> tuple[OutputSpec, ...]:
    """With `exact`, a value is rounded to the result dtype before its cast to the output's, as in PyTorch."""
    found = []
    for declared, typing, output in zip(schema.outputs, results.typings, parameters[len(schema.inputs) :], strict=True):
        conversions, stored = list(typing.conversions), output.dtype or typing.result
        is_boolean = all(conversions[at][-1:] == (torch.bool,) for at in declared.inputs)
        remedy = booleans.remedy(functions) if is_boolean else None
        for position in declared.inputs if remedy == "widen" else ():
            conversions[position] += (torch.int32,)
        rewritten = tuple(code_of(each).digest for each in functions if remedy == "rewrite")
        rounding = (typing.result, stored) if exact and typing.result != stored else (stored,)
        whole = declared.assumed and not typing.result.is_floating_point
        found.append(OutputSpec(declared.index, tuple(conversions), rounding, whole, rewritten))
    return tuple(found)


class Planner:
    """Holds the kernels of one scalar function: one for each spec, whatever the sizes."""

    def __init__(self, function: JITFunction, schema: Schema) -> None:
        self.function, self.schema = function, schema
        self.kernel = functools.cache(lambda spec: emit.build(booleans.as_called(function, spec.results), spec))
        self._tuner = functools.cache(self._make_tuner)

    def plan(self, operands: Sequence[Operand], results: Results, exact: bool, shrink: int = 1) -> PointwisePlan:
        parameters = parameters_of(self.schema, operands, results)
        tensors = {
            position: operand
            for position, operand in enumerate(operands)
            if isinstance(operand, Strided) and not parameters[position].by_value
        }
        strides = [expanded_strides(each.view, results.shape) for each in tensors.values()]
        if self.schema.indexed:  # the index is the offset into a contiguous tensor that is never read
            strides.append(contiguous_strides(results.shape))
        layout = normalize(results.shape, strides, leader=len(tensors) - len(self.schema.outputs))
        # An operand that is the same along a vector, such as a row's scale, must not shorten it.
        sizes = [(each.dtype.itemsize, along[0]) for each, along in zip(tensors.values(), layout.strides, strict=False)]
        widest = max([size for size, stride in sizes if stride] or [size for size, _ in sizes])
        walk = traverse_with_index if self.schema.indexed else traverse_elementwise
        traversal = walk(layout, widest, tiles.shrunk(self.schema.limits, shrink), MAX_PROGRAMS)
        computed = computations([self.function], self.schema, parameters, results, exact)
        form = pinned("the kernel's form", traversal.form)
        spec = PointwiseSpec(
            parameters, self.schema.returned, computed, form, tuple(traversal.numbers), self.schema.indexed
        )
        return PointwisePlan(spec, traversal)

    def _make_tuner(self, spec: PointwiseSpec, choices: tuple[tiles.Tile, ...]) -> Any:
        names = emit.tile_names(spec.form)
        configs = [Config(dict(zip(names, tile.sides, strict=True)), num_warps=tile.num_warps) for tile in choices]
        key = [name for name in spec.numbers if name in EXTENTS]
        strategy = dict.fromkeys(key, "log")
        key += ["aligned"] * ("aligned" in spec.numbers)
        return autotune(configs, key, strategy=strategy)(self.kernel(spec))

    def add(
        self,
        planned: PointwisePlan,
        described: Sequence[Operand],
        plan: LaunchPlan,
        operands: list[Value],
        tuned: bool = False,
    ) -> None:
        spec, traversal = planned
        arguments = (
            *converted(plan, map(slot_of, described, spec.parameters), operands),
            *traversal.numbers.values(),
        )
        options = {"enable_fp_fusion": self.schema.fp_fusion, **pdl.options(cast(Strided, described[-1]).device)}
        if tuned and len(traversal.tiles) > 1:
            names: Sequence[str] = emit.tile_names(spec.form)

            def grid(meta: dict[str, int]) -> Ints:
                return traversal.grid(tuple(meta[name] for name in names))

            plan.launch(self._tuner(spec, pinned("the tiles", traversal.tiles)), grid, *arguments, **options)
        else:
            kernel, (sides, warps) = self.kernel(spec), traversal.tiles[0]
            plan.launch(kernel, traversal.grid(sides), *arguments, *sides, num_warps=warps, **options)
