"""Runs a region's spec on generated operators: in one pass where the call's sizes allow it, or else in turn."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.codegen.combo import sharing_a_launch
from ferrule.codegen.definition import Elementwise
from ferrule.codegen.planner import Planner
from ferrule.codegen.reduction import OverRows
from ferrule.codegen.rows.persistent import PersistentReduction
from ferrule.codegen.rows.stages import make_stages, vector_map_of
from ferrule.codegen.rows.tiling import CUT_BLOCK
from ferrule.codegen.schema import Input, Limits, Output, Promotion, Schema
from ferrule.codegen.tiles import VECTOR_BYTES
from ferrule.fusion import scalars
from ferrule.fusion.matmul_race import FusedMatmul
from ferrule.fusion.quick_math import peak_and_total
from ferrule.fusion.region_specs import KernelSpec, PassSpec, RegionSpec, Result
from ferrule.math.arithmetic import larger, smaller
from ferrule.op.layout import broadcast, packed_strides
from ferrule.op.plan_cache import RecordedFunction
from ferrule.ops import combines
from ferrule.ops.scatter_gather import embedding, gather
from ferrule.quant.codes import converts_fp8
from ferrule.settings import current
from ferrule.symbolic.proxies import allocate
from ferrule.symbolic.trace import active
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING

# With no reduction, a shorter last axis is no row of its own.
_SHORTEST = 32


# The function that combines, its identity, and what finalizes.
_REDUCTIONS = {
    "sum": (combines.add, 0, None),
    "amax": (larger, -math.inf, None),
    "amin": (smaller, math.inf, None),
    "softmax": (combines.add_exponentials, combines.NO_EXPONENTIALS, peak_and_total),
}


def _mapped_by(spec: KernelSpec, helper: str) -> JITFunction:
    """The kernel's function, which returns the two parts of the state that `helper` makes of its result."""
    *statements, result = spec.statements
    state = f"peak, total = {helper}({result.removeprefix('return ')})"
    return scalars.define(spec.name, spec.parameters, [*statements, state, "return peak, total"])


@functools.lru_cache(maxsize=4096)
def _operator(spec: KernelSpec) -> Any:
    """Nothing is promoted, and no multiplication is fused with an addition, so that a recomputed value has its bits."""
    indexed = spec.kind == "indexed"
    if spec.kind == "softmax":
        function = _mapped_by(spec, "one_exponential")
        vector_map_of(function)(_mapped_by(spec, "exponentials_of_vectors"))
    else:
        function = scalars.define(spec.name, [*spec.parameters, *["index"] * indexed], list(spec.statements))
    inputs = tuple(Input(name, "any", None, MISSING) for name in spec.parameters)
    # The statements undo any promotion. Booleans that stayed so would draw a warning about their sums.
    promotion = Promotion.BOOL_TO_LONG if spec.is_first_bool else Promotion.NO_OPMATH
    outputs = tuple(
        Output(index, (spec.first_tensor,), promotion, dtype=each.dtype) for index, each in enumerate(spec.writes)
    )
    if spec.kind not in _REDUCTIONS:
        limits = Limits(prefer_flat=indexed)
        schema = Schema(spec.name, inputs, outputs, len(outputs), limits, indexed, fp_fusion=False)
        return Elementwise(Planner(function, schema), None)
    combine, identity, finalize = _REDUCTIONS[spec.kind]
    stages = make_stages(spec.name, False, combine, identity, None, map=function, finalize=finalize, then=None)
    return OverRows(
        dataclasses.replace(stages, schema=dataclasses.replace(stages.schema, outputs=outputs, fp_fusion=False)), None
    )


def _for_device(spec: KernelSpec, device: torch.device) -> KernelSpec:
    """A spec serves every target, as an export needs."""
    if not any("IN_HARDWARE" in each for each in spec.statements):
        return spec
    return spec._replace(statements=tuple(x.replace("IN_HARDWARE", str(converts_fp8(device))) for x in spec.statements))


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor)]


def _shape_of(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(functools.reduce(broadcast, (tuple(each.shape) for each in _tensors(values)), ()))  # type: ignore[arg-type]


def _output(result: Result, whole: Sequence[int], device: torch.device, values: Sequence[Any]) -> Any:
    if result.into is not None:
        return values[result.into]
    shape = tuple(size if spans else 1 for size, spans in zip(whole, result.spans, strict=True))
    strides = packed_strides(shape, result.order, least=1)
    if active():
        return allocate(shape, result.dtype, strides, device)
    return torch.empty_strided(shape, strides, dtype=result.dtype, device=device)


def _first_entries(table: torch.Tensor, dim: int) -> torch.Tensor:
    return table[(*[slice(None)] * dim, 0, None)]


def _looked_up(result: Result, dim: int, table: torch.Tensor, index: torch.Tensor) -> Any:
    """On the CPU, an embedding copies whole rows several times faster than a gather does."""
    shape, is_contiguous = _shape_of([_first_entries(table, dim), index]), result.order == tuple(range(dim + 2))[::-1]
    if is_contiguous and index.shape[-1] == 1 and math.prod(table.shape[:dim]) == 1:
        return embedding(index[..., 0], table[(0,) * dim])
    table = table.expand(*shape[:dim], table.shape[dim], *shape[dim + 1 :])
    return gather(table, dim, index.expand(shape), out=_output(result, shape, table.device, ()))


def _launch(spec: KernelSpec, values: Sequence[Any], call: Callable[..., Any]) -> list[torch.Tensor]:
    arguments = [values[at] for at in spec.reads]
    device = arguments[spec.first_tensor].device
    if spec.kind == "lookup":
        return [_looked_up(spec.writes[0], spec.dims[0], *arguments)]
    outputs = [_output(each, _shape_of(arguments), device, values) for each in spec.writes]
    options = (spec.dims, True) if spec.kind in _REDUCTIONS else ()
    named = {f"out{at}": each for at, each in enumerate(outputs)}
    call(_operator(_for_device(spec, device)), *arguments, *options, **named)
    return outputs


@functools.lru_cache(maxsize=4096)
def _persistent(kernel: KernelSpec, spec: PassSpec, group: int, multiples: tuple[int, ...]) -> PersistentReduction:
    """`multiples` divide the tables' strides."""
    constants = {"GROUP": group} if spec.has_groups else {}
    constants |= {f"MULTIPLE{at}": each for at, each in enumerate(multiples)}
    parameters = [
        *("mask", "length", "whole", *kernel.parameters),
        *(f"{name}{at}" for at in range(len(multiples)) for name in ("size", "stride")),
        *(f"index{at}" for at in range(len(spec.features.indices))),
    ]
    statements = [*(f"{name}: tl.constexpr = {value}" for name, value in constants.items()), *kernel.statements]
    domains: Any = [group if each == "groups" else each for each in spec.domains]
    function = scalars.define(kernel.name, parameters, statements)
    features = spec.features._replace(chunked="never" if spec.features.cut or spec.has_groups else "always")
    return PersistentReduction(f"fusion:{kernel.name}", function, domains, features, fp_fusion=False)


def _leader(tensors: Sequence[torch.Tensor], shape: tuple[int, ...]) -> torch.Tensor | None:
    """The input whose layout the pass follows, in the whole shape. None if the rows lie across the inputs' memory."""
    whole = [each for each in tensors if each.ndim == len(shape) and tuple(each.shape) == shape]
    if whole:
        return next((each for step in (1, 0) for each in whole if each.stride(-1) == step), None)
    return max(tensors, key=lambda each: bool(each.ndim and each.shape[-1] > 1)).expand(shape)


def _in_one_pass(kernel: KernelSpec, spec: PassSpec, inputs: Sequence[Any]) -> list[torch.Tensor] | None:
    values, numbers, multiples = list(inputs), list[int](), list[int]()
    for at, dim in spec.tables:
        if (table := inputs[at]).is_neg():
            return None
        values[at], vector = _first_entries(table, dim), VECTOR_BYTES // table.itemsize
        numbers += table.shape[dim], table.stride(dim)
        multiples.append(vector if table.stride(dim) % vector == 0 else 1)
    shape, arguments = _shape_of(values), [values[at] for at in kernel.reads]
    if not _tensors(arguments) or (whole := _leader(_tensors(arguments), shape)) is None:
        return None
    if current().batch_invariant or (whole.is_cpu and current().cpu_backend != "interpreter") or math.prod(shape) == 0:
        return None
    rank = spec.row_rank or (1 if shape[-1] >= _SHORTEST else len(shape))
    group = int(shape[-1]) if spec.has_groups else 1
    if group & (group - 1) or (spec.features.cut and spec.features.batch_rank and shape[-1] < CUT_BLOCK):
        return None
    persistent = _persistent(_for_device(kernel, whole.device), spec, group, tuple(multiples))
    if not spec.features.cut and math.prod(shape[-rank:]) > persistent.longest:
        return None
    outputs = [_output(each, shape, whole.device, inputs) for each in kernel.writes]
    persistent.fill(outputs, rank, whole, *arguments, *numbers)
    return outputs


def run(spec: RegionSpec, *inputs: Any) -> tuple[torch.Tensor, ...]:
    if spec.at_once and spec.one_pass and (found := _in_one_pass(spec.at_once, spec.one_pass, inputs)):
        return tuple(found)
    values = list(inputs)
    with sharing_a_launch(spec.is_combo) as call:
        for kernel in spec.in_turn:
            values += _launch(kernel, values, call)
    return tuple(values[at] for at in spec.outputs)


@functools.lru_cache(maxsize=4096)
def function_for(spec: RegionSpec) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Takes the region's inputs, and returns a tuple of its outputs."""
    if spec.matmul:
        return FusedMatmul(spec.matmul, function_for)
    return RecordedFunction(spec.in_turn[-1].name, functools.partial(run, spec), spec.inputs, constants=())
