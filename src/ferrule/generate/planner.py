"""From a call's operands to the kernel that serves them, its arguments and the outputs to allocate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule.generate import emit, tiles
from ferrule.generate.buffers import StridedBuffer
from ferrule.generate.dtypes import FP8
from ferrule.generate.emit import Blueprint, Parameter, Result
from ferrule.generate.inspection import counts_booleans
from ferrule.generate.layout import Ints, expanded_strides, normalize
from ferrule.generate.operands import Number, Operand, Strided
from ferrule.generate.promotion import Conversion
from ferrule.generate.results import Results
from ferrule.generate.schema import Schema
from ferrule.generate.traversal import EXTENTS, Traversal, traverse
from ferrule.kernel.decorators import autotune
from ferrule.launch.plans import Recipe
from ferrule.triton_api import Config, JITFunction

# AMD's limit is on threads, not programs.
_MAX_PROGRAMS = 2**32 // 1024 - 1 if torch.version.hip else 2**31 - 1


class Plan(NamedTuple):
    blueprint: Blueprint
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
    return (torch._neg_view(value) if value.is_neg() else value).view(torch.uint8)


def _item(value: torch.Tensor | StridedBuffer | float) -> Any:
    """A list may mix numbers with 0-dim tensors."""
    if isinstance(value, StridedBuffer):
        start = (value.data_ptr() - value.untyped_storage().data_ptr()) // value.element_size()
        element = torch.empty(0, dtype=value.dtype, device="cpu").set_(value.untyped_storage(), start, (), ())
        return -element.item() if value.base.is_neg() else element.item()
    return value.item() if isinstance(value, torch.Tensor) else value


def slot_of(operand: Operand, parameter: Parameter) -> Callable[[Any], Any] | None:
    if isinstance(operand, Number):  # numpy's numbers become Python's
        return float if operand.dtype.is_floating_point else bool if operand.dtype == torch.bool else int
    return _item if parameter.by_value else _as_bytes if parameter.dtype in FP8 else None


def parameters_of(schema: Schema, operands: Sequence[Operand], results: Results) -> tuple[Parameter, ...]:
    """The operands end with the final outputs."""
    count = len(schema.inputs)
    conversions = zip(*(typing.conversions for typing in results.typings), strict=True)
    inputs = (_parameter(each, results.device, steps) for each, steps in zip(operands, conversions, strict=False))
    outputs = (Parameter(each.dtype, negated=each.negated) for each in operands[count:] if isinstance(each, Strided))
    return (*inputs, *outputs)


def computations(
    functions: Sequence[JITFunction], schema: Schema, parameters: Sequence[Parameter], results: Results, exact: bool
) -> tuple[Result, ...]:
    """With `exact`, a value is rounded to its result dtype before it takes that of its output, as in PyTorch."""
    found = []
    for declared, typing, output in zip(schema.outputs, results.typings, parameters[len(schema.inputs) :], strict=True):
        conversions, stored = list(typing.conversions), output.dtype or typing.result
        if all(conversions[at][-1:] == (torch.bool,) for at in declared.inputs) and counts_booleans(functions):
            for position in declared.inputs:
                conversions[position] += (torch.int32,)
        rounding = (typing.result, stored) if exact and typing.result != stored else (stored,)
        whole = declared.assumed and not typing.result.is_floating_point
        found.append(Result(declared.index, tuple(conversions), rounding, whole))
    return tuple(found)


class Planner:
    """Holds the kernels of one scalar function: one for each blueprint, whatever the sizes."""

    def __init__(self, function: JITFunction, schema: Schema) -> None:
        self.function, self.schema = function, schema
        self.kernel = functools.cache(functools.partial(emit.build, function))
        self._tuner = functools.cache(self._make_tuner)

    def plan(self, operands: Sequence[Operand], results: Results, exact: bool) -> Plan:
        parameters = parameters_of(self.schema, operands, results)
        tensors = {
            position: operand
            for position, operand in enumerate(operands)
            if isinstance(operand, Strided) and not parameters[position].by_value
        }
        strides = [expanded_strides(each.view, results.shape) for each in tensors.values()]
        layout = normalize(results.shape, strides, leader=len(tensors) - len(self.schema.outputs))
        widest = max(each.dtype.itemsize for each in tensors.values())
        traversal = traverse(layout, widest, self.schema.limits, _MAX_PROGRAMS)
        computed = computations([self.function], self.schema, parameters, results, exact)
        return Plan(
            Blueprint(parameters, self.schema.returned, computed, traversal.form, tuple(traversal.numbers)),
            traversal,
        )

    def _make_tuner(self, blueprint: Blueprint, choices: tuple[tiles.Tile, ...]) -> Any:
        names = emit.tile_names(blueprint.form)
        configs = [Config(dict(zip(names, tile.sides, strict=True)), num_warps=tile.num_warps) for tile in choices]
        key = [name for name in blueprint.numbers if name in EXTENTS]
        strategy = dict.fromkeys(key, "log")
        key += ["aligned"] * ("aligned" in blueprint.numbers)
        return autotune(configs, key, strategy=strategy)(self.kernel(blueprint))

    def recipe(self, plan: Plan, operands: Sequence[Operand], tuned: bool) -> Recipe:
        """Without allocators and conditions."""
        blueprint, traversal = plan
        slots = tuple(map(slot_of, operands, blueprint.parameters))
        arguments = (*(None for _ in slots), *traversal.numbers.values())
        if tuned and len(traversal.tiles) > 1:
            names: Sequence[str] = emit.tile_names(blueprint.form)

            def grid(meta: dict[str, int]) -> Ints:
                return traversal.grid(tuple(meta[name] for name in names))

            return Recipe(self._tuner(blueprint, traversal.tiles)[grid], arguments, (), slots, (), ())
        sides, num_warps = traversal.tiles[0]
        launch = self.kernel(blueprint)[traversal.grid(sides)]
        return Recipe(launch, (*arguments, *sides, num_warps), ("num_warps",), slots, (), ())
