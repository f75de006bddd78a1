"""Writes the entry point of a reduction or scan, and the small functions that join it to the user's."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ferrule.generate import costs, emit, walks
from ferrule.generate.emit import Parameter, Result
from ferrule.generate.rows import chain, places, reducing, scanning, states
from ferrule.generate.rows.forms import Form
from ferrule.generate.rows.stages import COUNT, INDEX, Stage, Stages
from ferrule.triton_api import JITFunction

# A split reduction is two launches, "parts" and "merge". A split scan is one, "chained".
Phase = Literal["whole", "looped", "parts", "merge", "chained"]

_HELPERS = (
    *(walks.unravel, walks.whole, walks.offset_of),
    *(places.locate, places.run_from, places.inside, places.trim, places.edges_of),
    *(states.settled, states.tupled, states.padded, states.fold_as_tree, states.continued),
    *(states.merged, states.unplaced, states.state_types),
    *(reducing.block_state, reducing.gather, reducing.revisit, reducing.save_part, reducing.load_parts),
    *(scanning.places_of, scanning.total_of, scanning.scan_in_turn, chain.take_number, chain.look_back),
)


class Blueprint(NamedTuple):
    """With the stages, this fixes the kernel's code."""

    parameters: tuple[Parameter, ...]  # the inputs without the options, then the outputs
    results: tuple[Result, ...]
    form: Form  # its patterns are those of the tensors, and then that of the index if a function takes it
    numbers: tuple[str, ...]
    phase: Phase
    strategy: str  # ends the kernel's name
    overlapped: bool = False  # the merge is launched while the parts still run, and waits for them itself


def extra_parameters(is_scan: bool, phase: Phase) -> list[str]:
    """Those that follow the numbers."""
    shared = {"parts": ["scratch", "parts", "steps"], "merge": ["scratch", "parts", "steps"], "chained": ["scratch"]}
    slots = ["SLOTS"] * (phase in ("merge", "chained"))
    return [*shared.get(phase, ()), "ROWS", "BLOCK", *slots, *["REVERSE"] * is_scan]


def _tuple(items: Iterable[object]) -> str:
    listed = list(map(str, items))
    return f"({', '.join(listed)}{',' * (len(listed) == 1)})"


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


class _Writer:
    def __init__(self, stages: Stages, blueprint: Blueprint) -> None:
        self.stages, self.blueprint, self.form = stages, blueprint, blueprint.form
        self.operands = emit.operand_names(len(blueprint.parameters), len(blueprint.results))
        self.tensors = [at for at, each in enumerate(blueprint.parameters) if each.dtype and not each.by_value]

    def _strides(self, tensor: int) -> tuple[str, str]:
        """Across the rows, and along them."""
        pattern, rank = self.form.patterns[tensor], self.form.along_rank
        strides = [f"stride{tensor}_{axis}" if known is None else known for axis, known in enumerate(pattern)]
        return _tuple(strides[rank:]), _tuple(strides[:rank])

    def _offsets(self, tensor: int, vectors: bool) -> str:
        form = self.form
        vector = form.vector if vectors and form.patterns[tensor][form.leading_axis] == 1 else 1
        lengths = f"{vector}, 1" if form.outer else f"1, {vector}"
        if form.ragged and vector > 1:
            return f"locate(across, (at,), {', '.join(self._strides(tensor))}, {lengths}, head)"
        return f"locate(across, along, {', '.join(self._strides(tensor))}, {lengths})"

    def row_start(self) -> str:
        """The offset of a ragged row in the tensors that move in vectors."""
        tensor = next(at for at, pattern in enumerate(self.form.patterns) if pattern[0] == 1)
        return f"offset_of(unravel(tile, {self._divisors()['across']}), {self._strides(tensor)[0]}, 0)"

    def _reads(self, vectors: bool) -> list[str]:
        found, inputs = [], self.tensors[: -len(self.blueprint.results)]
        repeats = [pattern.count(0) for pattern in self.form.patterns[: len(inputs)]]
        for tensor, position in enumerate(inputs):
            options = emit.storage_options(self.blueprint.parameters[position])
            options += ", EVICTION=EVICTION" * (repeats[tensor] == min(repeats))  # what is broadcast is needed again
            found.append(f"read({self.operands[position]}, {self._offsets(tensor, vectors)}, mask, mask{options})")
        return [*found, self._offsets(len(self.tensors), vectors=False)] if self.stages.uses_index else found

    def _value(self, name: str) -> str:
        if name in (INDEX, COUNT):
            return f"values[{len(self.tensors) - len(self.blueprint.results)}]" if name == INDEX else "length"
        return self._input([each.name for each in self.stages.inputs].index(name))

    def _input(self, position: int) -> str:
        source = f"values[{self.tensors.index(position)}]" if position in self.tensors else self.operands[position]
        return emit.converted(source, self.blueprint.results[0].conversions[position])

    def _call(self, function: str, stage: Stage | None, before: str) -> str:
        if stage is None:
            return before
        arguments = [f"*{before}"] * (function != "map_function") + [self._value(name) for name in stage.named]
        return f"tupled({function}({', '.join(arguments)}))"

    def _writes(self, source: str, indices: range, vectors: bool, options: str = "") -> list[str]:
        results, found = self.blueprint.results, []
        for pick, index in enumerate(indices):
            position = len(self.operands) - len(results) + index
            offsets = self._offsets(self.tensors.index(position), vectors)
            value = emit.written(f"{source}[{pick}]", self.blueprint.parameters[position], results[index])
            found.append(f"write({self.operands[position]}, {offsets}, mask, {value}{options})")
        return found

    def _divisors(self) -> dict[str, str]:
        axes, rank = range(len(self.form.patterns[0])), self.form.along_rank
        return {
            name: _tuple(f"(size{axis}, multiplier{axis}, shift{axis})" for axis in group[:-1])
            for name, group in {"along": axes[:rank], "across": axes[rank:]}.items()
        }

    def steps(self) -> str:
        stages, blueprint = self.stages, self.blueprint
        variants = {"": True, "_edges": False} if self.form.ragged else {"": True}
        plain = "" if stages.map else _tuple(map(self._input, range(len(stages.identity))))
        # Results that stream past the cache leave room in it for the rows that have yet to be read again.
        streaming = ', CACHING=".cs"' * (not stages.is_scan and blueprint.phase != "whole")
        signature = [
            name if each.dtype else emit.declared(name, each)
            for name, each in zip(self.operands, blueprint.parameters, strict=True)
        ]
        return emit.fill(
            "rows/steps",
            is_scan=stages.is_scan,
            ragged=self.form.ragged,
            signature=[*signature, *blueprint.numbers, *["head"] * self.form.ragged],
            divisors=self._divisors(),
            reads={suffix: self._reads(vectors) for suffix, vectors in variants.items()},
            state=self._call("map_function", stages.map, plain),
            identity=list(map(_literal, stages.identity)),
            reduced=self._call("finalize_function", stages.finalize, "state"),
            reduced_count=stages.finalize.returned if stages.finalize else len(stages.identity),
            reduced_writes=self._writes("reduced", range(stages.full_outputs, len(blueprint.results)), False),
            results=self._call("then_function", stages.then, "reduced"),
            full_writes={
                suffix: self._writes("results", range(stages.full_outputs), vectors, streaming)
                for suffix, vectors in variants.items()
            },
        )


def stem_of(stages: Stages) -> str:
    """What the names of its kernels start with."""
    name = stages.schema.name
    return name if name.isascii() and name.isidentifier() else "scan" if stages.is_scan else "reduction"


def render_steps(stages: Stages, blueprint: Blueprint) -> str:
    return _Writer(stages, blueprint).steps()


def visible_names(stages: Stages) -> dict[str, Any]:
    """What the steps and an entry point may call."""
    visible = {helper.__name__: helper for helper in _HELPERS} | {"combine": stages.combine}
    named = {"map": stages.map, "finalize": stages.finalize, "then": stages.then}
    return visible | {f"{name}_function": stage.function for name, stage in named.items() if stage}


def render(stages: Stages, blueprint: Blueprint) -> tuple[str, str]:
    """The kernel's name and text."""
    writer, form, name = _Writer(stages, blueprint), blueprint.form, f"{stem_of(stages)}_{blueprint.strategy}"
    extra = extra_parameters(stages.is_scan, blueprint.phase)
    numbers = [*blueprint.numbers, *(each for each in extra if each in ("parts", "steps"))]
    by_value = [operand for operand, each in zip(writer.operands, blueprint.parameters, strict=True) if each.by_value]
    types = {each: f": {emit.number_type(each, form.index_bits)}" for each in numbers}
    return name, emit.fill(
        "rows/entry",
        name=name,
        form=form,
        phase=blueprint.phase,
        is_scan=stages.is_scan,
        mapped=stages.then is not None,
        steps=writer.steps(),
        names=[*writer.operands, *blueprint.numbers, *["head"] * form.ragged],
        row_start=form.ragged and writer.row_start(),
        overlapped=blueprint.overlapped,
        unspecialized=[*by_value, *numbers],
        parameters=[
            *map(emit.declared, writer.operands, blueprint.parameters),
            *(each + types.get(each, ": tl.constexpr" * each.isupper()) for each in [*blueprint.numbers, *extra]),
        ],
        lanes=1 if form.outer or form.invariant else form.vector,
        eviction=None if stages.full_outputs else '"evict_first"',
    )


def build(stages: Stages, blueprint: Blueprint) -> JITFunction:
    kernel = emit.define(*render(stages, blueprint), visible_names(stages))
    reads, writes = blueprint.phase != "merge", blueprint.phase != "parts"
    functions = [stage.function for stage, used in ((stages.map, reads), (stages.then, writes)) if stage and used]
    moved = ("in",) * (reads or stages.then is not None) + ("out",) * writes
    kernel.launch_metadata = costs.declaration_of_rows([stages.combine] * reads + functions, moved)
    kernel._ferrule_home = stages.combine.__module__
    return kernel
