"""From a call's operands to the launches that serve a reduction or scan."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule.generate.layout import Ints, expanded_strides
from ferrule.generate.operands import Operand, Strided
from ferrule.generate.planner import computations, parameters_of, slot_of
from ferrule.generate.results import Results
from ferrule.generate.rows import chain, emit, forms, tiling
from ferrule.generate.rows.axes import Options, Rows, index_strides, rows_of, strides_beside_rows
from ferrule.generate.rows.emit import Blueprint, Phase
from ferrule.generate.rows.forms import Form
from ferrule.generate.rows.stages import OPTION_COUNT, Stages
from ferrule.generate.rows.tiling import Problem, Tiling
from ferrule.hardware import properties
from ferrule.launch import plans
from ferrule.launch.plans import Condition, Recipe, Slot
from ferrule.launch.spans import reach
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# AMD's warps are twice as wide, and a program has at most 1,024 threads everywhere.
_WARP = 64 if torch.version.hip else 32


class Launch(NamedTuple):
    blueprint: Blueprint
    programs: int
    constants: dict[str, Any]  # the parameters after the scratch, and the options of the launch


class Plan(NamedTuple):
    numbers: dict[str, int]
    launches: tuple[Launch, ...]
    scratch_words: int
    rows: Rows
    lengths: Ints  # of the dimensions that a row runs through


def processors_of(device: torch.device) -> int:
    """The interpreter runs one program at a time."""
    return (properties.device(device).multiprocessors or 1) if device.type == "cuda" else 1


def overlaps_launches(device: torch.device) -> bool:
    return device.type == "cuda" and "pdl" in properties.device(device).features


def _strategy(tile: Tiling, outer: bool) -> str:
    if tile.walk == "whole":
        return "small_outer" if outer else "row"
    return "outer" if outer and tile.walk == "looped" else tile.walk


def _index_bits(rows: Rows, tile: Tiling) -> int:
    """Indices run up to a tile past the end, and a scan looks one block further."""
    sizes = rows.along.sizes + rows.across.sizes
    farthest = [abs(end) for strides in forms.all_strides(rows) for end in reach(sizes, strides)]
    farthest += math.prod(rows.across.sizes) + tile.rows, math.prod(rows.along.sizes) + (tile.steps + 2) * tile.block
    return 32 if max(farthest) < 2**31 else 64


def _with_scratch(allocate: Callable[[], torch.Tensor], calls: Sequence[Callable[..., Any]], *arguments: Any) -> None:
    """PyTorch's allocator keeps the scratch to this stream, or to the graph that is being captured."""
    scratch = allocate()
    for call in calls:
        call(*arguments, scratch)


class RowPlanner:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.kernel = functools.cache(functools.partial(emit.build, stages))

    def _rows(self, tensors: Sequence[Strided], shape: Ints, dims: Ints, invariant: bool) -> tuple[Rows, int]:
        """Also the input with the most elements, whose order in memory the walk follows."""
        stages, inputs = self.stages, len(tensors) - len(self.stages.schema.outputs)
        full = inputs + stages.full_outputs
        strides = [expanded_strides(each.view, shape) for each in tensors[:full]]
        strides += [strides_beside_rows(each.view, shape, dims) for each in tensors[full:]]
        moving = [math.prod(size for size, stride in zip(shape, each, strict=True) if stride) for each in strides]
        leader = max(range(max(inputs, 1)), key=moving.__getitem__)
        strides += [index_strides(shape, dims)] * stages.uses_index
        return rows_of(shape, strides, dims, leader, by_index=invariant), leader

    def plan(self, operands: Sequence[Operand], results: Results, options: Options, invariant: bool) -> Plan:
        """The operands end with the final outputs."""
        stages, schema = self.stages, self.stages.schema
        parameters = parameters_of(schema, operands, results)
        computed = computations(stages.functions, schema, parameters, results, exact=True)
        tensors = [
            operand
            for operand, parameter in zip(operands, parameters, strict=True)
            if isinstance(operand, Strided) and not parameter.by_value
        ]
        rows, leader = self._rows(tensors, results.shape, options.dims, invariant)
        inputs = len(tensors) - len(schema.outputs)
        wide = any(steps and steps[-1].itemsize == 8 for steps in computed[0].conversions)
        problem = Problem(
            rows=math.prod(rows.across.sizes),
            length=math.prod(rows.along.sizes),
            outer=forms.is_outer(rows, leader),
            itemsize=tensors[leader].dtype.itemsize,
            words=(len(stages.identity) if stages.is_scan else max(inputs, 1)) * (1 + wide),
            processors=processors_of(results.device),
        )
        if stages.is_scan:
            tile, plain = tiling.tile_scan(problem, invariant), problem.is_small or invariant
        else:
            tile, plain = tiling.tile_reduction(problem, stages.then is not None, invariant), problem.is_small
        # A scan's order of combining follows its block's place in registers, which known strides would change.
        patterns = forms.patterns_of(rows, known=not plain)
        form = Form(len(rows.along.sizes), patterns, problem.outer and not plain, 1, _index_bits(rows, tile), invariant)
        itemsizes = [each.dtype.itemsize for each in tensors[: inputs + stages.full_outputs]]
        form = forms.with_vectors(rows, form, itemsizes, tile, may_trim=not (stages.is_scan or invariant))
        numbers = forms.numbers_of(rows, form)
        passed = stages.without_options(parameters)
        blueprint = Blueprint(passed, computed, form, tuple(numbers), "whole", _strategy(tile, form.outer))
        if tile.walk == "split" and not stages.is_scan:
            blueprint = blueprint._replace(overlapped=overlaps_launches(results.device))
        lengths = tuple(results.shape[dim] for dim in options.dims)
        return Plan(numbers, *self._launches(blueprint, problem, tile, options.flag), rows, lengths)

    def _launches(
        self, blueprint: Blueprint, problem: Problem, tile: Tiling, reverse: bool
    ) -> tuple[tuple[Launch, ...], int]:
        """Also the size of the scratch."""
        stages, tiles = self.stages, cdiv(problem.rows, tile.rows)
        warps = min(tile.num_warps, 1024 // _WARP)
        known = {"parts": tile.parts, "steps": tile.steps, "ROWS": tile.rows, "BLOCK": tile.block, "REVERSE": reverse}

        def launch(phase: Phase, programs: int, num_warps: int = warps, **changes: int) -> Launch:
            names = (name for name in emit.extra_parameters(stages.is_scan, phase) if name != "scratch")
            constants = {name: (known | changes)[name] for name in names} | {"num_warps": num_warps}
            if blueprint.form.invariant:  # which products fuse with a sum would differ between binaries
                constants["enable_fp_fusion"] = False
            if blueprint.overlapped and phase == "merge":
                constants["launch_pdl"] = True
            strategy = "merge" if phase == "merge" else blueprint.strategy
            return Launch(blueprint._replace(phase=phase, strategy=strategy), programs, constants)

        if tile.walk != "split":
            return (launch(tile.walk, tiles),), 0
        if stages.is_scan:
            slots = max(warps * _WARP // tile.rows, min(tiling.WINDOW // tile.rows, warps * _WARP), 2)
            words = chain.board_words(tiles, tile.rows, tile.parts, slots, len(stages.identity))
            return (launch("chained", tiles * tile.parts, SLOTS=slots),), words
        slots = next_power_of_2(tile.parts)
        if stages.then:  # each part merges its rows again, and maps its own share of them
            merge = launch("merge", tiles * tile.parts, SLOTS=slots)
        else:
            narrower = min(tile.rows, max(tiling.MERGED_TILE // slots, 1))
            merge = launch("merge", cdiv(problem.rows, narrower), 4, ROWS=narrower, SLOTS=slots)
        return (launch("parts", tiles * tile.parts), merge), len(stages.identity) * tile.parts * problem.rows

    def recipe(self, plan: Plan, operands: Sequence[Operand], device: torch.device) -> Recipe:
        """Without allocators."""
        count, first = len(self.stages.inputs), plan.launches[0]
        passed = self.stages.without_options(operands)
        converting: list[Slot] = list(map(slot_of, passed, first.blueprint.parameters))
        converting[count:count] = [False] * OPTION_COUNT
        slots = tuple(converting)
        arguments = (*(None for _ in passed), *plan.numbers.values())
        kernels = [self.kernel(launch.blueprint)[(launch.programs,)] for launch in plan.launches]
        if not plan.scratch_words:
            return Recipe(kernels[0], (*arguments, *first.constants.values()), tuple(first.constants), slots, (), ())
        allocate: Callable[[], torch.Tensor]
        conditions: list[Condition] = []
        if self.stages.is_scan:
            allocate = functools.partial(torch.zeros, plan.scratch_words, dtype=torch.int64, device=device)
        else:
            allocate, conditions = plans.allocator((plan.scratch_words,), (1,), torch.int64, device)
        calls = [functools.partial(call, **each.constants) for call, each in zip(kernels, plan.launches, strict=True)]
        return Recipe(functools.partial(_with_scratch, allocate, calls), arguments, (), slots, (), tuple(conditions))
