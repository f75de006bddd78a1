"""An elementwise operator's call on symbols."""

import itertools
import math
from typing import Any

import torch

from ferrule.bundles.tracing.expressions import apply
from ferrule.bundles.tracing.launches import pinned
from ferrule.bundles.tracing.operands import (
    broadcast,
    like_examples_or_else,
    require_apart,
    require_fit,
    spread_strides,
)
from ferrule.bundles.tracing.paths import Inexpressible, current
from ferrule.bundles.tracing.symbols import every, is_symbol, node_of, require, value_of
from ferrule.bundles.tracing.tensors import Numbers, SymbolicTensor, allocate
from ferrule.generate import tiles
from ferrule.generate.buffers import StridedBuffer
from ferrule.generate.calls import Calls
from ferrule.generate.layout import View
from ferrule.generate.operands import Operand, Strided, bind, describe
from ferrule.generate.planner import Plan
from ferrule.generate.results import Results
from ferrule.generate.traversal import Form, Traversal
from ferrule.settings import current as settings

# Well within the 32 bits that the contiguous kernel counts in.
_MOST_CONTIGUOUS = 2**29
_MOST_PROGRAMS = 2**31 - 1


def _multiplier(size: Any) -> Any:
    """Its formula passes 64 bits on the way."""
    return value_of(apply("reciprocal", node_of(size)))


def _with_views(operands: tuple[Operand, ...], change: Any) -> tuple[Operand, ...]:
    return tuple(each._replace(view=change(each.view)) if isinstance(each, Strided) else each for each in operands)


def _suggests_row_major(x: SymbolicTensor) -> Any:
    """PyTorch lays out a result as its operands lie."""
    pairs = itertools.combinations(spread_strides(View(x.shape, x.stride()), x.ndim), 2)
    return x.as_in_python & every((outer > inner) | (outer == 0) for outer, inner in pairs)


class _Call:
    """The values and operands end with the outputs."""

    def __init__(self, calls: Calls, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> None:
        self._planner, self._exact = calls.planner, calls.rank is None
        self._values, self._operands, self._results = values, operands, results
        self._tensors = [value for value in values if isinstance(value, SymbolicTensor)]

    def _run(self, plan: Plan, tuned: bool = False) -> None:
        plan = plan._replace(blueprint=pinned("the kernel's form", plan.blueprint))
        recipe = self._planner.recipe(plan, self._operands, tuned)
        given = zip(recipe.slots, self._values, strict=True)
        values = [slot(value) if slot and isinstance(value, SymbolicTensor) else value for slot, value in given]
        values = [
            float(v) if slot is float and not is_symbol(v) else v for slot, v in zip(recipe.slots, values, strict=True)
        ]
        arguments, end = (*values, *recipe.arguments[len(values) :]), len(recipe.arguments) - len(recipe.keywords)
        assert recipe.launch
        recipe.launch(*arguments[:end], **dict(zip(recipe.keywords, arguments[end:], strict=True)))

    def _flat(self, count: Any) -> Plan:
        operands = _with_views(self._operands, lambda view: View((count,), (1,)) if view.shape else view)
        return self._planner.plan(operands, self._results._replace(shape=(count,)), self._exact)

    def as_planned(self) -> None:
        plan = self._planner.plan(self._operands, self._results, self._exact)
        numbers = plan.traversal.numbers
        for name in numbers if plan.blueprint.form.index_bits == 64 else ():
            if name.startswith("multiplier"):
                numbers[name] = _multiplier(numbers[name.replace("multiplier", "size")])
        self._run(plan, settings().tune_generated)

    def contiguous(self) -> None:
        count = math.prod(self._results.shape)
        require(every(each.contiguity() & (each.numel() == count) for each in self._tensors if each.ndim))
        require((count > 1) & (count < _MOST_CONTIGUOUS))
        self._run(self._flat(count))

    def strided(self) -> None:
        """Any layout: no axis is merged, and every stride is an argument."""
        blueprint, limits = self._flat(2).blueprint, self._planner.schema.limits
        sizes: Numbers = tuple(reversed(self._results.shape)) or (1,)
        strides = tuple(spread_strides(View(each.shape, each.stride()), len(sizes))[::-1] for each in self._tensors)
        patterns = tuple((None,) * len(sizes) if each.ndim else () for each in self._tensors)
        form = Form(False, len(sizes), patterns, blueprint.form.vector, 64, True)
        numbers = {"count": math.prod(sizes)}
        for axis, size in enumerate(sizes[:-1]):
            numbers |= {
                f"size{axis}": size,
                f"multiplier{axis}": _multiplier(size),
                f"shift{axis}": (size - 1).bit_length(),
            }
        for tensor, pattern in enumerate(patterns):
            numbers |= {f"stride{tensor}_{axis}": strides[tensor][axis] for axis in range(len(pattern))}
        numbers |= {"aligned": 0} if form.rank > 1 else {}
        most = min(limits.max_grid_size or _MOST_PROGRAMS, _MOST_PROGRAMS)
        traversal = Traversal(form, numbers, tiles.flat_tiles(form.vector, limits), sizes, most, strides)
        self._run(Plan(blueprint._replace(form=form, numbers=tuple(numbers)), traversal))


def call_pointwise(calls: Calls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    schema = calls.schema
    values, count = bind(schema, args, kwargs), len(schema.inputs)
    names = list(map(schema.operand_name, range(len(values))))
    for name, value in zip(names, values, strict=True):
        if isinstance(value, torch.Tensor | StridedBuffer) and not isinstance(value, SymbolicTensor):
            raise Inexpressible(f"{name!r} of {schema.name} is from elsewhere. Pass it to the function as a tensor")
    inputs = [pinned(i.name, v) if i.role == "constant" else v for i, v in zip(schema.inputs, values, strict=False)]

    def described(given: list[Any]) -> tuple[Operand, ...]:
        return describe(schema, tuple(each.node.kind(0) if is_symbol(each) else each for each in given))

    def tensors(given: list[Any], start: int) -> dict[str, Any]:
        return {names[at]: each for at, each in enumerate(given, start) if isinstance(each, SymbolicTensor)}

    outputs = list(values[count:])
    ones = _with_views(described(inputs + outputs), lambda view: View(*[(1,) * len(view.shape)] * 2))
    results = calls.infer(values, ones, torch.get_default_dtype())
    read = tensors(inputs, 0)
    shape = broadcast(schema.name, {name: x.shape for name, x in (read or tensors(outputs, count)).items()})
    row_major = every(map(_suggests_row_major, (read | tensors(outputs, count)).values()))
    for at, typing in enumerate(results.typings):
        if outputs[at] is None:
            outputs[at] = allocate(shape, typing.result)
            outputs[at].as_in_python = row_major
    for name, out in tensors(outputs, count).items():
        require_fit(schema.name, name, out.shape, shape, exact=True)

    def launch() -> None:
        if math.prod(shape) != 0:
            require_apart(schema.name, tensors(outputs, count), read, in_place=list(read))
            call = _Call(calls, (*inputs, *outputs), described(inputs + outputs), results._replace(shape=shape))
            like_examples_or_else(call.as_planned, *([call.contiguous] if shape else []), call.strided)

    current().aside(launch)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
