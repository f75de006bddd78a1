"""One call as the CPU back end sees it: the shared planner's layout, and the traced program."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ferrule.codegen import emit
from ferrule.codegen.cpu.kernel_specs import ScalarProgram
from ferrule.codegen.cpu.passes import Passes
from ferrule.codegen.cpu.tile_loop import COUNTER, MEMORY, NUMBER
from ferrule.codegen.cpu.tile_pass import Access, Style
from ferrule.codegen.emit import Parameter
from ferrule.codegen.planner import PointwisePlan
from ferrule.codegen.rows import forms
from ferrule.codegen.rows.planner import RowPlan
from ferrule.codegen.rows.stages import Stages
from ferrule.launch.plans import Condition, LaunchPlan, Value
from ferrule.op.layout import Ints
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.triton_api import JITFunction, knobs
from ferrule.triton_api.code import code_of, describe
from ferrule.triton_api.graphs import UntranslatableError
from ferrule.triton_api.guards import all_hold
from ferrule.triton_api.references import as_jit_callable

_MAX_PROGRAMS = 1024

_programs: dict[Hashable, ScalarProgram] = {}


def _traced(key: Hashable, trace: Callable[[], ScalarProgram]) -> ScalarProgram:
    """Raises UntranslatableError, or the interpreter's LaunchError for a function that has a mistake."""
    from ferrule.codegen.cpu.lowering.objects import check

    if (program := _programs.get(key)) is None:
        program = trace()
        for graph in program.graphs():
            check(graph)
        if len(_programs) >= _MAX_PROGRAMS:
            _programs.clear()
        _programs[key] = program
    return program


def _start(value: Any) -> int:
    """The address of an operand's first element, even before it is resized. 0 if it has no storage."""
    if not isinstance(value, torch.Tensor) or isinstance(value, SymbolicTensor):
        return 0 if value is None else value.data_ptr()
    base = value.untyped_storage().data_ptr()
    return base and base + int(value.storage_offset()) * value.element_size()


class CpuJob:
    """One call's work. Its argument words are the operands, then the row length, then the scratch address."""

    # Identifies the program, together with the functions' code and the constants.
    _signature: Hashable

    def __init__(
        self,
        functions: Sequence[JITFunction],
        parameters: Sequence[Parameter],
        outputs: int,
        values: Sequence[Any],
        sizes: Ints,
        strides: Sequence[Ints],
    ) -> None:
        self.functions, self.parameters, self.outputs, self.sizes = functions, parameters, outputs, sizes
        self.elements, self.length = math.prod(sizes), 0
        # Only constants are kept, so that a plan holds no tensor.
        self._constants = [None if each.dtype else value for each, value in zip(parameters, values, strict=True)]
        self.accesses: list[Access] = []
        remaining, names = iter(strides), emit.operand_names(len(parameters), outputs)
        # The checks have passed, so an input that starts where an output does is that output.
        written = [(name, _start(x)) for name, x in zip(names[-outputs:], values[-outputs:], strict=True)]
        for word, (name, (dtype, by_value, _)) in enumerate(zip(names, parameters, strict=True)):
            if dtype and by_value:
                itemsize = 8 if dtype.is_floating_point else dtype.itemsize
                self.accesses.append(Access(name, NUMBER, word, itemsize, (0,) * len(sizes)))
            elif dtype:
                start = _start(values[word]) if self.elements and name.startswith("in") else 0
                alias = next((output for output, at in written if at and start and at == start), "")
                self.accesses.append(Access(name, MEMORY, word, dtype.itemsize, next(remaining), alias=alias))

    @property
    def program(self) -> ScalarProgram:
        codes = tuple(code_of(function).digest for function in self.functions)
        return _traced((codes, self._signature, describe(self._constants), knobs.runtime.debug), self._trace)

    def passed(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands that get an argument word."""
        return operands

    def arguments(self, plan: LaunchPlan, operands: Sequence[Value]) -> list[Any]:
        """A constant's word is unused. On the CPU only numbers go by value, and NumPy's become Python's."""
        return [
            dtype and (plan.call(float if dtype.is_floating_point else int, each) if by_value else each)
            for (dtype, by_value, _), each in zip(self.parameters, self.passed(operands), strict=True)
        ]

    def conditions(self) -> tuple[Condition, ...]:
        """Guards on jit functions passed as constants, which are compiled in but may be edited later."""
        passed = filter(None, map(as_jit_callable, self._constants))
        return tuple((functools.partial(all_hold, code_of(function).guards), True) for function in passed)

    def _trace(self) -> ScalarProgram:
        raise NotImplementedError

    def passes(self, style: Style) -> Passes:
        raise NotImplementedError

    @property
    def has_fixed_order(self) -> bool:
        """Whether results must not depend on the size of the call or on its schedule."""
        return False


class PointwiseJob(CpuJob):
    def __init__(self, function: JITFunction, plan: PointwisePlan, values: Sequence[Any]) -> None:
        self._spec, traversal = plan
        self._signature = self._spec[:3], self._spec.indexed and self._spec.form.index_bits
        outputs = len(self._spec.results)
        super().__init__([function], self._spec.parameters, outputs, values, traversal.sizes, traversal.strides)
        if self._spec.indexed:
            self.accesses.append(Access("index", COUNTER, 0, 8, traversal.strides[-1]))

    def _trace(self) -> ScalarProgram:
        from ferrule.codegen.cpu.scalar_graphs import trace_pointwise

        return trace_pointwise(self.functions[0], self._spec, self._constants)

    def passes(self, style: Style) -> Passes:
        found, graph = Passes(style, len(self.parameters) + 1), self.program.elementwise
        assert graph
        found.elementwise(graph, self.sizes, self.accesses)
        return found


class RowJob(CpuJob):
    def __init__(self, stages: Stages, plan: RowPlan, values: Sequence[Any]) -> None:
        spec, _, constants, _ = plan.launches[0]
        self._stages, self._spec, self._along = stages, spec, len(plan.rows.along.sizes)
        self._long_dims = sum(length > 1 for length in plan.lengths)
        used = [stage and stage.named for stage in (stages.map, stages.finalize, stages.then)]
        names = [each.name for each in stages.inputs]
        self._signature = spec[:2], spec.form.index_bits, repr((stages.identity, stages.is_scan, used, names))
        sizes, strides = plan.rows.along.sizes + plan.rows.across.sizes, forms.all_strides(plan.rows)
        super().__init__(
            stages.functions,
            spec.parameters,
            len(spec.results),
            stages.without_options(values),
            sizes,
            strides,
        )
        self.length = math.prod(plan.rows.along.sizes)
        self.elements = max(self.length, 1) * math.prod(plan.rows.across.sizes)
        self.accesses.append(
            Access("count", NUMBER, len(self.parameters), spec.form.index_bits // 8, (0,) * len(sizes))
        )
        if stages.uses_index:
            self.accesses.append(Access("index", COUNTER, 0, 8, strides[-1]))
        if constants.get("REVERSE"):
            self.accesses = [
                each._replace(offset=(sizes[0] - 1) * each.strides[0], strides=(-each.strides[0], *each.strides[1:]))
                for each in self.accesses
            ]

    def passed(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self._stages.without_options(operands)

    @property
    def has_fixed_order(self) -> bool:
        return self._spec.form.invariant

    def _trace(self) -> ScalarProgram:
        from ferrule.codegen.cpu.scalar_graphs import trace_rows

        return trace_rows(self._stages, self._spec, self._constants)

    def passes(self, style: Style) -> Passes:
        if self.has_fixed_order and self._long_dims > 1:
            raise UntranslatableError("batch_invariant over several dimensions")
        found = Passes(style, len(self.parameters) + 1, self.has_fixed_order)
        if self._stages.is_scan:
            found.scan(self.program, self.sizes, self.accesses)
        else:
            found.reduction(self.program, self.sizes, self._along, self.accesses)
        return found
