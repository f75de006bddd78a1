"""From a call's operands to the launches that serve a reduction or scan."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule.codegen import pdl
from ferrule.codegen.emit import OutputSpec, Parameter
from ferrule.codegen.operands import Operand, Strided
from ferrule.codegen.planner import computations, converted, parameters_of, slot_of
from ferrule.codegen.results import Results
from ferrule.codegen.rows import chain, emit, forms, tiling, tuning
from ferrule.codegen.rows.axes import RowOptions, Rows, index_strides, rows_of, strides_beside_rows
from ferrule.codegen.rows.emit import Phase, RowSpec
from ferrule.codegen.rows.forms import RowForm
from ferrule.codegen.rows.stages import COUNT, Stages
from ferrule.codegen.rows.tiling import RowProblem, Tiling
from ferrule.codegen.tiles import VECTOR_BYTES
from ferrule.hardware import properties
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.launch.spans import reach
from ferrule.op.layout import Ints, Layout, expanded_strides, spread_strides
from ferrule.op.recording import is_exporting
from ferrule.symbolic.symbols import pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# AMD's warps are twice as wide, and a program has at most 1,024 threads everywhere.
_WARP = 64 if torch.version.hip else 32


class RowLaunch(NamedTuple):
    spec: RowSpec
    programs: int
    constants: dict[str, Any]  # the parameters after the scratch, and the launch options
    numbers: dict[str, int] | None = None  # if they are not the plan's


class RowPlan(NamedTuple):
    numbers: dict[str, int]
    launches: tuple[RowLaunch, ...]
    scratch_words: int
    rows: Rows
    lengths: Ints  # of the dimensions that a row runs through


def processors_of(device: torch.device) -> int:
    """The number of SMs, or 1 for the interpreter, which runs one program at a time."""
    return (properties.device(device).multiprocessors or 1) if device.type == "cuda" else 1


def _strategy(tile: Tiling, outer: bool) -> str:
    if tile.walk == "whole":
        return "small_outer" if outer else "row"
    return "outer" if outer and tile.walk == "looped" else tile.walk


def index_bits(rows: Rows, tile: Tiling) -> int:
    """The index width, 32 or 64. Indices run up to a tile past the end, and a scan prefetches one block further."""
    sizes = rows.along.sizes + rows.across.sizes
    farthest = [abs(end) for strides in forms.all_strides(rows) for end in reach(sizes, strides)]
    farthest += math.prod(rows.across.sizes) + tile.rows, math.prod(rows.along.sizes) + (tile.steps + 2) * tile.block
    return 32 if max(farthest) < 2**31 else 64


class RowPlanner:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.kernel = functools.cache(functools.partial(emit.build, stages))
        # Not keyed by the kernel, whose hash changes at its first launch.
        self._tuner = functools.cache(lambda spec, *terms: tuning.tuner_for(self.kernel(spec), *terms))

    def _rows(self, tensors: Sequence[Strided], shape: Ints, dims: Ints, invariant: bool) -> tuple[Rows, int]:
        """The layout of the rows, and the leader: the largest input, whose memory order the kernel follows."""
        stages, inputs = self.stages, len(tensors) - len(self.stages.schema.outputs)
        full = inputs + stages.full_outputs
        strides = [expanded_strides(each.view, shape) for each in tensors[:full]]
        strides += [strides_beside_rows(each.view, shape, dims) for each in tensors[full:]]
        moving = [math.prod(size for size, stride in zip(shape, each, strict=True) if stride) for each in strides]
        leader = max(range(max(inputs, 1)), key=moving.__getitem__)
        strides += [index_strides(shape, dims)] * stages.uses_index
        return rows_of(shape, strides, dims, leader, by_index=invariant), leader

    def _typed(
        self, operands: Sequence[Operand], results: Results
    ) -> tuple[tuple[Parameter, ...], tuple[OutputSpec, ...], list[Strided]]:
        """The kernel's parameters, how each output is computed, and the tensors in memory."""
        stages = self.stages
        parameters = parameters_of(stages.schema, operands, results)
        pairs = zip(operands, parameters, strict=True)
        tensors = [operand for operand, parameter in pairs if isinstance(operand, Strided) and not parameter.by_value]
        computed = computations(stages.functions, stages.schema, parameters, results, exact=True)
        return stages.without_options(parameters), computed, tensors

    def plan(
        self, operands: Sequence[Operand], results: Results, options: RowOptions, invariant: bool, shrink: int = 1
    ) -> RowPlan:
        """`operands` ends with the outputs, as allocated or resized. `shrink` divides the tile."""
        stages, schema = self.stages, self.stages.schema
        parameters, computed, tensors = self._typed(operands, results)
        rows, leader = self._rows(tensors, results.shape, options.dims, invariant)
        inputs = len(tensors) - len(schema.outputs)
        wide = any(steps and steps[-1].itemsize == 8 for steps in computed[0].conversions)
        problem = RowProblem(
            rows=math.prod(rows.across.sizes),
            length=math.prod(rows.along.sizes),
            outer=forms.is_outer(rows, leader),
            itemsize=tensors[leader].dtype.itemsize,
            words=(len(stages.identity) if stages.is_scan else max(inputs, 1)) * (1 + wide),
            processors=processors_of(results.device),
            compound=len(stages.identity) > 1,
        )
        if stages.is_scan:
            tile, plain = tiling.tile_scan(problem, invariant), problem.is_small or invariant
        else:
            tile, plain = tiling.tile_reduction(problem, stages.then is not None, invariant), problem.is_small
        if shrink > 1:
            tile = tiling.shrunk(problem, tile, shrink, is_scan=stages.is_scan, invariant=invariant)
        # A scan's order of combining follows its block's register layout, which known strides would change.
        patterns = forms.patterns_of(rows, known=not plain)
        form = RowForm(
            len(rows.along.sizes), patterns, problem.outer and not plain, 1, index_bits(rows, tile), invariant
        )
        itemsizes = [each.dtype.itemsize for each in tensors[: inputs + stages.full_outputs]]
        any_order = not (stages.is_scan or invariant)
        chunked = any_order and tile.walk == "whole" and not problem.outer and shrink == 1 and problem.is_large
        form = forms.with_vectors(rows, form, itemsizes, tile, may_peel=chunked or (any_order and tile.walk != "whole"))
        if not invariant and shrink == 1 and problem.is_large:
            form, tile = self._for_large(problem, rows, form, tile, itemsizes, leader)
            if chunked and stages.row_map and (form.has_long_ends if form.shifted else form.vector > 1):
                form = form._replace(two_pass=True)
            is_crowded = chunked and not form.shifted and (tile.rows == 1 or form.chunks == 5)
            if is_crowded and (weights := self._weights(parameters, form)) and problem.takes_waves:
                form = form._replace(late=weights)
        numbers = forms.numbers_of(rows, form := pinned("the kernel's form", form))
        spec = RowSpec(parameters, computed, form, tuple(numbers), "whole", _strategy(tile, form.outer))
        lengths = tuple(results.shape[dim] for dim in options.dims)
        aligned = None
        if any_order and not (stages.then or (stages.map and COUNT in stages.map.named)):
            if not problem.outer:
                aligned = self._in_runs(spec, problem, rows, itemsizes)
            elif shrink == 1 and not is_exporting() and problem.is_large:
                aligned = self._joined(spec, problem, rows, itemsizes, tile)
        return RowPlan(numbers, *(aligned or self._launches(spec, problem, tile, options.flag)), rows, lengths)

    def _weights(self, parameters: Sequence[Parameter], form: RowForm) -> Ints:
        """The tensors that all rows share and only `then` takes."""
        stages = self.stages
        names = [x.name for x, each in zip(stages.inputs, parameters, strict=False) if each.dtype and not each.by_value]
        unmapped = (at for at, name in enumerate(names) if stages.map and name not in stages.map.named)
        return tuple(at for at in unmapped if form.patterns[at][0] == 1 and set(form.patterns[at][1:]) == {0})

    def _for_large(
        self, problem: RowProblem, rows: Rows, form: RowForm, tile: Tiling, itemsizes: Sequence[int], leader: int
    ) -> tuple[RowForm, Tiling]:
        """The variants that only a large problem repays: shifted rows, chunks and strides."""
        is_scan, mapped, is_whole = self.stages.is_scan, self.stages.then is not None, tile.walk == "whole"
        shifted = forms.with_shifts(rows, form, itemsizes, leader) if is_scan or is_whole else form
        if shifted.shifted and tiling.repays_shifts(problem, tile, shifted.slack, len(shifted.beside_shifted), is_scan):
            wider = tiling.tile_shifted(problem, shifted.slack, is_scan=is_scan, mapped=mapped)
            form, tile = (shifted, wider) if is_scan or wider.walk == "whole" else (form, tile)
        elif problem.outer and self.stages.vector_map and not (is_scan or mapped or is_whole):
            tile, lanes = tiling.in_strides(problem, tile, int(form.vector))
            form = form._replace(lanes=lanes)
        elif is_whole and not (is_scan or problem.outer or shifted.shifted) and form.vector > 1:
            alone = form.ragged and form.along_rank > 1
            tile, chunks = tiling.in_chunks(
                problem, tile, int(form.vector), form.ragged, alone, bool(self.stages.row_map)
            )
            form = form._replace(chunks=chunks)
        return form._replace(index_bits=index_bits(rows, tile)), tile

    def _in_runs(
        self, spec: RowSpec, problem: RowProblem, rows: Rows, itemsizes: Sequence[int]
    ) -> tuple[tuple[RowLaunch, ...], int] | None:
        """Splits rows of several unaligned runs, such as a channel's images, into runs, so each can be peeled."""
        if spec.form.along_rank == 1 or spec.form.vector > 1:
            return None
        if not (tile := tiling.tile_runs(problem, rows.along.sizes[0])):
            return None
        runs = rows.runs()
        form = spec.form._replace(along_rank=1, patterns=forms.patterns_of(runs, known=True))
        form = forms.with_vectors(
            runs, form._replace(index_bits=index_bits(runs, tile)), itemsizes, tile, may_peel=True
        )
        numbers = forms.numbers_of(runs, form := pinned("the runs' form", form))
        (parts, merge), words = self._launches(spec._replace(strategy="split"), problem, tile, False)
        each_run = parts.spec._replace(form=form, numbers=tuple(numbers))
        return (RowLaunch(each_run, parts.programs, parts.constants | {"parts": 1}, numbers), merge), words

    def _joined(
        self, spec: RowSpec, problem: RowProblem, rows: Rows, itemsizes: Sequence[int], narrow: Tiling
    ) -> tuple[tuple[RowLaunch, ...], int] | None:
        """Views an unaligned matrix as a wider, aligned one. Its columns' states are parts of the real columns."""
        vector = VECTOR_BYTES // problem.itemsize
        count = vector // spec.form.vector
        if count < 2 or problem.length < count * tiling.FEWEST_JOINED:
            return None
        joined = forms.joined_rows(rows, len(itemsizes), count)
        if not joined or (self.stages.uses_index and rows.along.strides[-1] != (1,)):
            return None
        wide = problem._replace(rows=problem.rows * count, length=problem.length // count)
        if self.stages.vector_map:
            tile, lanes = tiling.in_strides(wide, tiling.tile_reduction(wide, False, False), vector)
        else:
            tile, lanes = tiling.tile_joined(wide), 1
        bits, patterns = max(spec.form.index_bits, index_bits(joined, tile)), forms.patterns_of(joined, known=True)
        form = pinned("the joined form", RowForm(1, patterns, True, vector, bits, False, lanes=lanes, joined=count))
        numbers = forms.numbers_of(joined, form)
        numbers |= {"columns": problem.rows, "leftover": problem.length % count * problem.rows}
        spec = spec._replace(strategy="split")
        each_part = spec._replace(form=form, numbers=tuple(numbers))
        (parts, _), words = self._launches(each_part, wide, tile._replace(walk="split"), False)
        (_, merge), _ = self._launches(spec, problem, narrow._replace(walk="split", parts=tile.parts * count), False)
        return (parts._replace(numbers=numbers), merge), words

    def fallback(self, operands: Sequence[Operand], results: Results, options: RowOptions) -> RowPlan:
        """For any sizes, in an export: no axis is merged, every stride is an argument, and each row takes a loop."""
        stages, shape, dims = self.stages, results.shape, options.dims
        parameters, computed, tensors = self._typed(operands, results)
        full = len(tensors) - len(stages.schema.outputs) + stages.full_outputs
        strides = [spread_strides(each.view, len(shape)) for each in tensors[:full]]
        strides += [strides_beside_rows(each.view, shape, dims) for each in tensors[full:]]
        strides += [index_strides(shape, dims)] * stages.uses_index

        def group(axes: Sequence[int]) -> Layout:
            picked = [tuple(each[axis] for axis in reversed(axes)) for each in (shape, *strides)]
            return Layout(picked[0] or (1,), tuple(each or (0,) for each in picked[1:]))

        rows = Rows(group(dims), group([axis for axis in range(len(shape)) if axis not in dims]))
        form = RowForm(len(rows.along.sizes), forms.patterns_of(rows, known=False), False, 1, 64, False)
        numbers = forms.numbers_of(rows, form)
        spec = RowSpec(parameters, computed, form, tuple(numbers), "looped", "looped")
        problem = RowProblem(numbers["rows"], numbers["length"], False, 0, 0, 0)
        return RowPlan(numbers, *self._launches(spec, problem, tiling.FALLBACK, options.flag), rows, ())

    def _launches(
        self, spec: RowSpec, problem: RowProblem, tile: Tiling, reverse: bool
    ) -> tuple[tuple[RowLaunch, ...], int]:
        """The launches, and the size of their scratch memory in words."""
        stages, tiles = self.stages, cdiv(problem.rows, tile.rows)
        warps = min(tile.num_warps, 1024 // _WARP)
        known = {"parts": tile.parts, "steps": tile.steps, "ROWS": tile.rows, "BLOCK": tile.block, "REVERSE": reverse}

        def launch(phase: Phase, programs: int, num_warps: int = warps, **changes: int) -> RowLaunch:
            names = (name for name in emit.extra_parameters(stages.is_scan, phase) if name != "scratch")
            constants = {name: (known | changes)[name] for name in names} | {"num_warps": num_warps}
            # FMA fusion differs between binaries, which would break batch invariance.
            constants["enable_fp_fusion"] = stages.schema.fp_fusion and not spec.form.invariant
            strategy = "merge" if phase == "merge" else spec.strategy
            return RowLaunch(spec._replace(phase=phase, strategy=strategy), programs, constants)

        states = len(stages.identity) * tile.parts * problem.rows
        if tile.walk == "cooperative":
            # With a lag of a whole row, a program waits only for earlier ones. The rest makes that wait rare.
            lag, slots = tile.parts + 3 * problem.processors, next_power_of_2(tile.parts)
            words = chain.HEADER_WORDS.value + problem.rows + states
            return (launch("cooperative", tiles * tile.parts + lag, lag=lag, SLOTS=slots),), words
        if tile.walk != "split":
            return (launch(tile.walk, tiles),), 0
        if stages.is_scan:
            slots = max(warps * _WARP // tile.rows, min(tiling.WINDOW // tile.rows, warps * _WARP), 2)
            words = chain.board_words(tiles, tile.rows, tile.parts, slots, len(stages.identity))
            return (launch("chained", tiles * tile.parts, SLOTS=slots),), words
        slots = next_power_of_2(tile.parts)
        if stages.then:  # each part's program repeats the merge, then maps its share of the rows
            merge = launch("merge", tiles * tile.parts, SLOTS=slots)
        else:
            narrower = min(tile.rows, max(tiling.MERGED_TILE // slots, 1))
            merge = launch("merge", cdiv(problem.rows, narrower), max(slots // 512, 4), ROWS=narrower, SLOTS=slots)
        return (launch("parts", tiles * tile.parts), merge), states

    def add(
        self,
        planned: RowPlan,
        described: Sequence[Operand],
        device: torch.device,
        plan: LaunchPlan,
        operands: list[Value],
        patience: int | None = None,
    ) -> None:
        """With a `patience`, a large problem is tuned once its kernel has been launched that many times."""
        passed, parameters = self.stages.without_options, planned.launches[0].spec.parameters
        arguments = converted(plan, map(slot_of, passed(described), parameters), passed(operands))
        scratch = []
        if planned.scratch_words:
            counts = planned.launches[0].spec.phase in ("chained", "cooperative")
            scratch = [plan.allocate((planned.scratch_words,), (1,), torch.int64, device, zeroed=counts)]
        for spec, programs, constants, numbers in planned.launches:
            kernel, constants = self.kernel(spec), constants | pdl.options(device)
            if patience is not None and not self.stages.is_scan and tuning.is_worth_it(spec, planned.numbers):
                tile = tuple((name, constants.pop(name)) for name in tuning.tuned_names(spec))
                kernel = self._tuner(spec, pinned("the tile", tile), patience)
            plan.launch(kernel, (programs,), *arguments, *(numbers or planned.numbers).values(), *scratch, **constants)
