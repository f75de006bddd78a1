"""Traces the Triton code that a GPU would run for one element, so that both back ends convert and round alike."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from ferrule.codegen import booleans, emit
from ferrule.codegen.cpu.kernel_specs import Combining, ScalarProgram, named
from ferrule.codegen.dtypes import FP8, triton_name
from ferrule.codegen.emit import Parameter
from ferrule.codegen.rows import emit as rows_emit
from ferrule.codegen.rows.forms import RowForm
from ferrule.codegen.rows.stages import Stages
from ferrule.codegen.rows.states import merged
from ferrule.triton_api import JITFunction
from ferrule.triton_api.interpreter.graph_tracer import Tracer, is_unknown, tracing


def _triton_type(dtype: torch.dtype) -> tl.dtype:
    return tl.uint8 if dtype in FP8 else getattr(tl, triton_name(dtype).removeprefix("tl."))


def _operands(tracer: Tracer, parameters: Sequence[Parameter], outputs: int, values: Sequence[Any]) -> list[Any]:
    """Traced arguments. `values` supplies the constants. A float arrives with all 64 bits."""
    operands, names = [], emit.operand_names(len(parameters), outputs)
    for name, (dtype, by_value, _), value in zip(names, parameters, values, strict=True):
        if dtype is None:
            operands.append(tracer.constexpr(value))
        elif by_value:
            number = tracer.unknown(name, tl.float64 if dtype.is_floating_point else _triton_type(dtype))
            operands.append(tracer.converted(number, _triton_type(dtype)))
        else:
            operands.append(tracer.pointer(name, _triton_type(dtype)))
    return operands


def trace_pointwise(function: JITFunction, spec: emit.PointwiseSpec, values: Sequence[Any]) -> ScalarProgram:
    parameters, returned, results, *_ = spec
    text = emit.render_visit("element", parameters, returned, results, spec.indexed)
    visit = emit.define("element_visit", text, {"scalar_function": booleans.as_called(function, results)})
    with tracing(function.__name__) as tracer:
        offsets = tuple(tracer.known(0, tl.int32, [2]) for each in parameters if each.dtype and not each.by_value)
        if spec.indexed:
            offsets += (tracer.unknown("index", getattr(tl, f"int{spec.form.index_bits}"), [2]),)
        tracer.call(visit, offsets, tracer.known(1, tl.int1, [2]), *_operands(tracer, parameters, len(results), values))
        return ScalarProgram(tracer.graph({}))


def _unknown_like(tracer: Tracer, stem: str, values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tracer.unknown(name, each.dtype, each.shape) for name, each in named(stem, values).items())


def trace_rows(stages: Stages, spec: rows_emit.RowSpec, values: Sequence[Any]) -> ScalarProgram:
    """With strides of 1 and every row at offset 0, the `index` that the steps compute is the traced input `index`."""
    form = RowForm(1, ((1, 1),) * len(spec.form.patterns), False, 1, spec.form.index_bits, False)
    text = rows_emit.render_steps(stages, spec._replace(form=form, numbers=("length",), phase="whole"))
    steps = emit.define("fetch", text, rows_emit.visible_names(stages, spec.results)).fn.__globals__
    index = getattr(tl, f"int{form.index_bits}")
    with tracing(stages.schema.name) as tracer:
        arguments = _operands(tracer, spec.parameters, len(spec.results), values)
        arguments.append(tracer.unknown("count", index))
        row, at = tracer.known(0, index, [2]), tracer.unknown("index", index, [2])
        mask = tracer.known(1, tl.int1, [2, 2])
        elements = tracer.call(steps["fetch"], row, at, mask, None, *arguments)
        state = tracer.call(steps["begin"], elements, mask, *arguments)
        identity = tracer.call(steps["pad"], state, tracer.known(0, tl.int1, [2, 2]))
        left, right = (_unknown_like(tracer, side, state) for side in ("left", "right"))
        combined = tracer.call(merged, steps["combine"], left, right)
        graphs = [tracer.graph(named("state", each)) for each in (state, identity, combined)]

        reduced, finalize = _unknown_like(tracer, "reduced", state), None
        if not stages.is_scan:
            column = tuple(tracer.unknown(name, each.dtype, [2, 1]) for name, each in named("state", state).items())
            found = tracer.call(steps["finish"], column, row, tracer.known(1, tl.int1, [2, 1]), *arguments)
            varying = {name: each for name, each in named("reduced", found).items() if is_unknown(each)}
            finalize = tracer.graph(varying if stages.then else {})
            reduced = tuple(
                tracer.unknown(name, each.dtype, each.shape) if name in varying else each
                for name, each in named("reduced", found).items()
            )
        if stages.full_outputs:
            tracer.call(steps["apply"], reduced, elements, row, at, mask, *arguments)
        if [each.dtype for each in combined] != [each.dtype for each in state]:
            raise TypeError("a combine function must return the types that it is given")
        elementwise = tracer.graph({}) if stages.full_outputs else None
        return ScalarProgram(elementwise, Combining(graphs[0], graphs[1], graphs[2], finalize, stages.is_scan))
