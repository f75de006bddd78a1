"""Generates the entry point of a reduction or scan, and the step functions that wrap the user's functions."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ferrule.codegen import booleans, costs, emit, walks
from ferrule.codegen.emit import OutputSpec, Parameter, tuple_text
from ferrule.codegen.rows import chain, places, reducing, scanning, shifting, states
from ferrule.codegen.rows.forms import RowForm
from ferrule.codegen.rows.stages import COUNT, INDEX, Stage, Stages
from ferrule.triton_api import JITFunction

# A split reduction is two launches, "parts" and "merge". A "cooperative" one does both in one launch.
# A split scan is one launch, "chained".
Phase = Literal["whole", "looped", "parts", "merge", "cooperative", "chained"]

_HELPERS = (
    *(walks.unravel, walks.round_down, walks.offset_of),
    *(places.locate, places.run_from, places.inside, places.peel, places.edges_of),
    *(places.vector_starts, places.spliced, states.in_strides, reducing.reduce_in_strides),
    *(shifting.head_of, shifting.lane_offsets, shifting.elements, shifting.in_length, shifting.covering),
    *(shifting.completed, shifting.padded_state, shifting.apply_shifted, shifting.interior, shifting.apply_to_ends),
    *(states.typed_state, states.tupled, states.padded, states.fold_as_tree, states.with_prefix),
    *(states.merged, states.through_scalars, states.in_vectors, states.over_vectors, states.state_types),
    *(reducing.vectors_in_row, reducing.block_state, reducing.reduce_loop, reducing.map_loop, reducing.partial_row),
    *(reducing.save_part, reducing.load_parts, reducing.arrive, reducing.await_arrivals),
    *(scanning.block_number, scanning.aggregate_of, scanning.scan_loop, chain.claim_program_id, chain.look_back),
)


class RowSpec(NamedTuple):
    """The kernel's specification. With the stages, it determines the generated code."""

    parameters: tuple[Parameter, ...]  # the inputs without the options, then the outputs
    results: tuple[OutputSpec, ...]
    form: RowForm  # has a pattern for each tensor, then one for the index if a function takes it
    numbers: tuple[str, ...]
    phase: Phase
    strategy: str  # the suffix of the kernel's name


def extra_parameters(is_scan: bool, phase: Phase) -> list[str]:
    """The kernel parameters that follow `numbers`."""
    split = ["scratch", "parts", "steps"]
    shared = {"parts": split, "merge": split, "cooperative": [*split, "lag"], "chained": ["scratch"]}
    slots = ["SLOTS"] * (phase in ("merge", "cooperative", "chained"))
    return [*shared.get(phase, ()), "ROWS", "BLOCK", *slots, *["REVERSE"] * is_scan]


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


class OffsetWriter:
    """Writes the expressions that address a tile, in terms of the kernel's `across` and `along` coordinates."""

    def __init__(self, form: RowForm) -> None:
        self.form = form

    def strides(self, tensor: int) -> tuple[str, str]:
        """The text of a tensor's strides across the rows, and along them."""
        pattern, rank = self.form.patterns[tensor], self.form.along_rank
        strides = [f"stride{tensor}_{axis}" if known is None else known for axis, known in enumerate(pattern)]
        return tuple_text(strides[rank:]), tuple_text(strides[:rank])

    def offsets(self, tensor: int, vectors: bool) -> str:
        form = self.form
        vector = form.vector if vectors and tensor in form.vectorized else 1
        lengths = f"{vector}, 1" if form.outer else f"1, {vector}"
        if form.shifted and vector > 1:
            return f"lane_offsets(offset_of(across, {self.strides(tensor)[0]}, 0), at, {vector})"
        if form.ragged and vector > 1:
            return f"locate(across, (at,), {self.strides(tensor)[0]}, (1,), {lengths}, head)"
        return f"locate(across, along, {', '.join(self.strides(tensor))}, {lengths})"

    def row_start(self, rows: str) -> str:
        """The text of these unaligned rows' offsets in the vectorized tensors."""
        return f"offset_of(unravel({rows}, {self.divisors()['across']}), {self.strides(self.form.vectorized[0])[0]}, 0)"

    def shifted_head(self, rows: str) -> str:
        """Evenly spaced rows repeat their shifts. Where the compiler sees that, a thread's rows share their masks."""
        form = self.form
        rows = f"({rows}) & {form.vector - 1}" if len(form.patterns[0]) == form.along_rank + 1 else rows
        return f"head_of({self.row_start(rows)}, {form.vector}, {form.grain})"

    def divisors(self) -> dict[str, str]:
        axes, rank = range(len(self.form.patterns[0])), self.form.along_rank
        return {
            name: tuple_text(f"(size{axis}, multiplier{axis}, shift{axis})" for axis in group[:-1])
            for name, group in {"along": axes[:rank], "across": axes[rank:]}.items()
        }


class _Writer(OffsetWriter):
    def __init__(self, stages: Stages, spec: RowSpec) -> None:
        super().__init__(spec.form)
        self.stages, self.spec = stages, spec
        self.operands = emit.operand_names(len(spec.parameters), len(spec.results))
        self.names = [*self.operands, *spec.numbers, *["head"] * bool(spec.form.ragged or spec.form.shifted)]
        self.tensors = [at for at, each in enumerate(spec.parameters) if each.dtype and not each.by_value]

    def head(self) -> str:
        """The statement that aligns the rows, if they need it. A ragged loop has one row, and needs a scalar."""
        if self.form.shifted:
            return f"head = {self.shifted_head('row')}[:, None]"
        if not self.form.ragged:
            return ""
        start = f"{self.row_start('row')}[:, None]" if self.spec.phase == "whole" else self.row_start("tile")
        return f"head, body = peel({start}, length, {self.form.vector})"

    def _read_by_vector(self, tensor: int, pointer: str, options: str) -> str:
        """For a value that is constant along the first axis. A ragged row's vector may reach the next value."""
        starts, divisors = f"vector_starts(at, {self.form.vector})", self.divisors()["along"]
        lanes = f"mask.shape[1] // {starts}.numel"

        def read(at: str) -> str:
            offsets = f"locate(across, unravel({at}, {divisors}), {', '.join(self.strides(tensor))}, 1, 1)"
            mask = f"inside(row, {at}, rows, length)"
            return f"read({pointer}, {offsets}, {mask}, {mask}{options})"

        if not self.form.ragged:
            return f"repeat_each({read(starts)}, {lanes})"
        first, last = read(f"head + {starts}"), read(f"head + {starts} + {self.form.vector - 1}")
        return f"spliced({first}, {last}, size0 - unravel(head + {starts}, {divisors})[0], {lanes})"

    def _read(self, tensor: int, pointer: str, options: str, vectors: bool) -> str:
        """A value that a row or a vector shares is loaded once. A load for each element would get another layout."""
        form, (across, along) = self.form, self.strides(tensor)
        rank, pattern = form.along_rank, form.patterns[tensor]
        if "rows" in self.spec.numbers and set(pattern[:rank]) == {0}:
            offsets, mask = f"offset_of(across, {across}, 0)[:, None]", "(row < rows)[:, None] & (length > 0)"
        elif form.outer and set(pattern[rank:]) == {0}:
            offsets, mask = f"offset_of(along, {along}, 0)[None, :]", "(at < length)[None, :]"
        elif vectors and form.vector > 1 and pattern[0] == 0 and not (form.outer or self.stages.is_scan):
            return self._read_by_vector(tensor, pointer, options)
        elif form.shifted and tensor not in form.shifted:
            offsets, mask = self.offsets(tensor, vectors), "elements(row, at, (rows, length, head))"
        else:
            return f"read({pointer}, {self.offsets(tensor, vectors)}, mask, mask{options})"
        return f"read({pointer}, {offsets}, {mask}, mask{options})"

    def _reads(self, vectors: bool) -> list[str]:
        found, inputs = [], self.tensors[: -len(self.spec.results)]
        repeats = [pattern.count(0) for pattern in self.form.patterns[: len(inputs)]]
        for tensor, position in enumerate(inputs):
            options = emit.storage_options(self.spec.parameters[position])
            options += ", EVICTION=EVICTION" * (repeats[tensor] == min(repeats))  # broadcast inputs stay cached
            found.append(self._read(tensor, self.operands[position], options, vectors))
        if self.stages.uses_index and self.form.joined > 1:
            found.append(f"at[None, :] * {self.form.joined} + (row // columns)[:, None]")
        elif self.stages.uses_index:
            found.append(self.offsets(len(self.tensors), vectors=False))
        return found

    def _value(self, name: str) -> str:
        if name in (INDEX, COUNT):
            return f"values[{len(self.tensors) - len(self.spec.results)}]" if name == INDEX else "length"
        return self._input([each.name for each in self.stages.inputs].index(name))

    def _input(self, position: int) -> str:
        source = f"values[{self.tensors.index(position)}]" if position in self.tensors else self.operands[position]
        return emit.converted(source, self.spec.results[0].conversions[position])

    def _call(self, function: str, stage: Stage | None, before: str) -> str:
        if stage is None:
            return before
        arguments = [f"*{before}"] * (stage is not self.stages.map) + [self._value(name) for name in stage.named]
        return f"tupled({function}({', '.join(arguments)}))"

    def _writes(self, source: str, indices: range, vectors: bool, options: str = "") -> list[str]:
        results, found = self.spec.results, []
        for pick, index in enumerate(indices):
            position = len(self.operands) - len(results) + index
            offsets = self.offsets(self.tensors.index(position), vectors)
            value = emit.written(f"{source}[{pick}]", self.spec.parameters[position], results[index])
            found.append(f"write({self.operands[position]}, {offsets}, mask, {value}{options})")
        return found

    def steps(self) -> str:
        stages, spec = self.stages, self.spec
        has_edges = self.form.ragged or (self.form.has_long_ends and stages.then and not stages.is_scan)
        variants = {"": True, "_edges": False} if has_edges else {"": True}
        plain = "" if stages.map else tuple_text(map(self._input, range(len(stages.identity))))
        # Streaming stores leave room in the cache for the rows that will be read again.
        streaming = ', CACHING=".cs"' * (not stages.is_scan and spec.phase != "whole")
        signature = [
            name if each.dtype else emit.declared(name, each)
            for name, each in zip(self.operands, spec.parameters, strict=True)
        ]
        return emit.fill(
            "rows/steps",
            is_scan=stages.is_scan,
            form=self.form,
            signature=[*signature, *self.names[len(signature) :]],
            names=self.names,
            divisors=self.divisors(),
            reads={suffix: self._reads(vectors) for suffix, vectors in variants.items()},
            state=self._call("map_function", stages.map, plain),
            vector_state=stages.vector_map and self._call("vector_map", stages.map, ""),
            row_input=stages.map and self.form.two_pass and self._value(stages.map.named[0]),
            identity=list(map(_literal, stages.identity)),
            reduced=self._call("finalize_function", stages.finalize, "state"),
            reduced_count=stages.finalize.returned if stages.finalize else len(stages.identity),
            reduced_writes=self._writes("reduced", range(stages.full_outputs, len(spec.results)), False),
            results=self._call("then_function", stages.then, "reduced"),
            full_writes={
                suffix: self._writes("results", range(stages.full_outputs), vectors, streaming)
                for suffix, vectors in variants.items()
            },
        )


def stem_of(stages: Stages) -> str:
    """The prefix of the operator's kernel names."""
    name = stages.schema.name
    return name if name.isascii() and name.isidentifier() else "scan" if stages.is_scan else "reduction"


def render_steps(stages: Stages, spec: RowSpec) -> str:
    return _Writer(stages, spec).steps()


def visible_names(stages: Stages, results: Sequence[OutputSpec]) -> dict[str, Any]:
    """The globals of the generated steps and entry point."""
    visible = {helper.__name__: helper for helper in _HELPERS}
    visible |= {"vector_map": stages.vector_map, "row_map": stages.row_map, "HEADER_WORDS": chain.HEADER_WORDS}
    named = {"map": stages.map, "finalize": stages.finalize, "then": stages.then}
    functions = {"combine": stages.combine} | {
        f"{name}_function": each.function for name, each in named.items() if each
    }
    return visible | {name: booleans.as_called(each, results) for name, each in functions.items()}


def render(stages: Stages, spec: RowSpec) -> tuple[str, str]:
    """The kernel's name and text."""
    writer, form, name = _Writer(stages, spec), spec.form, f"{stem_of(stages)}_{spec.strategy}"
    extra = extra_parameters(stages.is_scan, spec.phase)
    numbers = [*spec.numbers, *(each for each in extra if each in ("parts", "steps", "lag"))]
    by_value = [operand for operand, each in zip(writer.operands, spec.parameters, strict=True) if each.by_value]
    types = {each: f": {emit.number_type(each, form.index_bits)}" for each in numbers}
    return name, emit.fill(
        "rows/entry",
        name=name,
        form=form,
        phase=spec.phase,
        is_scan=stages.is_scan,
        mapped=stages.then is not None,
        steps=writer.steps(),
        names=writer.names,
        head=writer.head(),
        unspecialized=[*by_value, *numbers],
        parameters=[
            *map(emit.declared, writer.operands, spec.parameters),
            *(each + types.get(each, ": tl.constexpr" * each.isupper()) for each in [*spec.numbers, *extra]),
        ],
        lanes=1 if form.outer or form.invariant or form.shifted else form.vector,
        fetched=len(writer.tensors) - len(spec.results) + stages.uses_index,
        eviction=None if stages.full_outputs else '"evict_first"',
    )


def build(stages: Stages, spec: RowSpec) -> JITFunction:
    kernel = emit.define(*render(stages, spec), visible_names(stages, spec.results))
    reads, writes = spec.phase != "merge", spec.phase != "parts"
    functions = [stage.function for stage, used in ((stages.map, reads), (stages.then, writes)) if stage and used]
    moved = ("in",) * (reads or stages.then is not None) + ("out",) * writes
    kernel.launch_metadata = costs.declaration_of_rows([stages.combine] * reads + functions, moved)
    if spec.phase in ("whole", "looped"):
        kernel._ferrule_outputs = {name for name in kernel.arg_names if name.startswith("out")}
        kernel._ferrule_combinable = not stages.is_scan  # a scan's order of combining follows its warps
    kernel._ferrule_home = stages.combine.__module__
    return kernel
