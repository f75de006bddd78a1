"""Turns a region into generated operators.

Where it can, one persistent reduction computes the whole region. Otherwise each reduction is a kernel, and then the
outputs of each shape are one. Those recompute the elementwise work that they need, so only reductions reach memory.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule.codegen.definition import Elementwise
from ferrule.codegen.dtypes import triton_name
from ferrule.codegen.planner import Planner
from ferrule.codegen.reduction import OverRows
from ferrule.codegen.rows.persistent import Domain, PersistentReduction
from ferrule.codegen.rows.stages import make_stages
from ferrule.codegen.schema import Input, Limits, Output, Promotion, Schema
from ferrule.fusion import scalars
from ferrule.fusion.graph import Node, in_dependency_order
from ferrule.fusion.regions import Region
from ferrule.math.arithmetic import larger, smaller
from ferrule.op.layout import broadcast, packed_strides
from ferrule.op.plan_cache import RecordedFunction
from ferrule.ops.combines import add
from ferrule.settings import current
from ferrule.symbolic.proxies import allocate
from ferrule.symbolic.trace import active
from ferrule.triton_api.guards import MISSING

_COMBINES = {"sum": (add, 0), "amax": (larger, -math.inf), "amin": (smaller, math.inf)}
_IN_BLOCKS = {"sum": "row_sum({}, mask)", "amax": "row_max({}, mask)", "amin": "row_max({} * -1.0, mask) * -1.0"}
_NAMED_OPERATORS = 4


class KernelSpec(NamedTuple):
    """One kernel, with no reference to its graph, so that equal layers of a model share it."""

    name: str
    reads: tuple[int, ...]  # positions among the region's values: its inputs, then what its kernels wrote
    first_tensor: int  # among the reads
    statements: tuple[str, ...]
    writes: tuple[tuple[torch.dtype, tuple[int, ...]], ...]  # each result's dtype and order of axes
    reduction: str = ""
    dims: tuple[int, ...] = ()

    @property
    def parameters(self) -> list[str]:
        return [f"x{at}" for at in range(len(self.reads))]


class RegionSpec(NamedTuple):
    inputs: int
    in_turn: tuple[KernelSpec, ...]
    outputs: tuple[int, ...]  # among the values
    at_once: KernelSpec | None
    domains: tuple[Domain, ...]
    row_rank: int


def _accumulated(node: Node, operand: str) -> str:
    dtype = node.tensor.dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return scalars.converted(scalars.converted(operand, dtype), wide)


def _constant(node: Node) -> str:
    """A block promotes as a tensor with axes does, and a scalar as one without."""
    value = scalars.converted(node.expression, node.tensor.dtype)
    return f"tl.full((1,), {value}, {triton_name(node.tensor.dtype)})" if node.tensor.shape else value


def _kernel(targets: Sequence[Node], values: list[Node], row_dims: tuple[int, ...] | None = None) -> KernelSpec:
    """Computes `targets` from `values`. Only with `row_dims` does the function itself reduce."""
    needed = in_dependency_order(targets, lambda node: () if node in values else node.inputs())
    read, computed = [x for x in needed if x in values], [x for x in needed if x not in values]
    names = {node: f"x{at}" for at, node in enumerate(read)}
    # The generator may widen its inputs, but each operator must see its operands' own dtypes.
    statements = [f"{names[x]} = {scalars.converted(names[x], scalars.held_as(x.meta.dtype))}" for x in read if x.meta]
    for node in computed:
        operands = [_constant(x) if x.kind == "constant" else names[x] for x in node.operands]
        if node.kind == "pointwise":
            text = node.expression.format(*operands)
        elif node.dims == row_dims:
            text = scalars.converted(_IN_BLOCKS[node.name].format(_accumulated(node, *operands)), node.tensor.dtype)
        else:
            text = _accumulated(node, *operands)
        names[node] = f"v{len(names)}"
        statements.append(f"{names[node]} = {text}")
    statements.append(f"return {', '.join(names[node] for node in targets)}")
    operators = list(dict.fromkeys(node.name.strip("_") for node in computed))
    return KernelSpec(
        "_".join(["fused", *operators[-_NAMED_OPERATORS:]]),
        tuple(map(values.index, read)),
        next(at for at, node in enumerate(read) if node.meta),
        tuple(statements),
        tuple((node.tensor.dtype, node.tensor.order) for node in targets),
    )


def _at_once(region: Region) -> tuple[KernelSpec | None, tuple[Domain, ...]]:
    rank, outputs = len(region.shape), region.outputs
    is_contiguous = all(node.tensor.order == tuple(reversed(range(rank))) for node in outputs)
    is_one_reduction = len(outputs) == sum(node.kind == "reduction" for node in region.nodes) == 1
    if not region.row_rank or not is_contiguous or (is_one_reduction and outputs[0].kind == "reduction"):
        return None, ()
    row_dims = tuple(range(rank - region.row_rank, rank))

    def domain(node: Node) -> Domain:
        if node.kind == "reduction":
            return "rows" if node.dims == row_dims else "columns"
        return "elements" if node.tensor.shape == region.shape else "rows"

    return _kernel(outputs, list(region.inputs), row_dims), tuple(map(domain, outputs))


def spec_of(region: Region) -> RegionSpec:
    values, in_turn = list(region.inputs), []
    for node in (each for each in region.nodes if each.kind == "reduction"):
        in_turn.append(_kernel([node], values)._replace(reduction=node.name, dims=node.dims))
        values.append(node)
    elementwise = [node for node in region.outputs if node.kind == "pointwise"]
    for shape in dict.fromkeys(node.tensor.shape for node in elementwise):
        targets = [node for node in elementwise if node.tensor.shape == shape]
        in_turn.append(_kernel(targets, values))
        values += targets
    outputs = tuple(map(values.index, region.outputs))
    return RegionSpec(len(region.inputs), tuple(in_turn), outputs, *_at_once(region), region.row_rank)


@functools.lru_cache(maxsize=4096)
def _operator(spec: KernelSpec) -> Any:
    """Nothing is promoted, and no multiplication is fused with an addition, so that a recomputed value has its bits."""
    function = scalars.define(spec.name, spec.parameters, list(spec.statements))
    inputs = tuple(Input(name, "any", None, MISSING) for name in spec.parameters)
    outputs = tuple(
        Output(index, (spec.first_tensor,), Promotion.NO_OPMATH, dtype=dtype)
        for index, (dtype, _) in enumerate(spec.writes)
    )
    if not spec.reduction:
        return Elementwise(
            Planner(function, Schema(spec.name, inputs, outputs, len(outputs), Limits(), fp_fusion=False)), None
        )
    stages = make_stages(spec.name, False, *_COMBINES[spec.reduction], None, map=function, finalize=None, then=None)
    return OverRows(
        dataclasses.replace(stages, schema=dataclasses.replace(stages.schema, outputs=outputs, fp_fusion=False)), None
    )


def _shape_of(values: Sequence[Any]) -> tuple[int, ...]:
    shape: Any = ()
    for each in values:
        shape = broadcast(shape, tuple(each.shape)) if isinstance(each, torch.Tensor) else shape
    return tuple(shape)


def _launch(spec: KernelSpec, arguments: Sequence[Any]) -> list[torch.Tensor]:
    if spec.reduction:
        return [_operator(spec)(*arguments, spec.dims, True)]
    shape, device = _shape_of(arguments), arguments[spec.first_tensor].device
    outputs = {}
    for index, (dtype, order) in enumerate(spec.writes):
        strides = packed_strides(shape, order, least=1)
        new = (
            allocate(shape, dtype, strides, device)
            if active()
            else torch.empty_strided(shape, strides, dtype=dtype, device=device)
        )
        outputs[f"out{index}"] = new
    _operator(spec)(*arguments, **outputs)
    return list(outputs.values())


class _RegionFunction:
    def __init__(self, spec: RegionSpec) -> None:
        self._spec, self._persistent = spec, None
        if kernel := spec.at_once:
            # The first input only gives the shape.
            function = scalars.define(
                kernel.name, ["mask", "length", "whole", *kernel.parameters], list(kernel.statements)
            )
            self._persistent = PersistentReduction(f"fusion:{kernel.name}", function, spec.domains, fp_fusion=False)

    def _in_one_pass(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor] | None:
        kernel, rank, shape = self._spec.at_once, self._spec.row_rank, _shape_of(inputs)
        if not (kernel and self._persistent) or current().batch_invariant:
            return None
        whole = next((x for x in inputs if isinstance(x, torch.Tensor) and tuple(x.shape) == shape), None)
        if whole is None or (whole.is_cpu and current().cpu_backend != "interpreter"):
            return None
        if (
            not (math.prod(shape) > 0)
            & (math.prod(shape[-rank:]) <= self._persistent.longest)
            & (whole.stride(-1) <= 1)
        ):
            return None
        dtypes = [dtype for dtype, _ in kernel.writes]
        found = self._persistent(dtypes, rank, whole, *(inputs[at] for at in kernel.reads))
        return [x[(None,) * (len(shape) - x.ndim)] if x.ndim < len(shape) else x for x in found]

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        if (found := self._in_one_pass(inputs)) is not None:
            return tuple(found)
        values = list(inputs)
        for kernel in self._spec.in_turn:
            values += _launch(kernel, [values[at] for at in kernel.reads])
        return tuple(values[at] for at in self._spec.outputs)


@functools.lru_cache(maxsize=4096)
def function_for(spec: RegionSpec) -> RecordedFunction:
    """Takes the region's inputs, and returns a tuple of its outputs."""
    return RecordedFunction(spec.in_turn[-1].name, _RegionFunction(spec), spec.inputs, constants=())
