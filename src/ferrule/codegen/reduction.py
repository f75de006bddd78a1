"""`ferrule.reduction` and `ferrule.scan`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.codegen import emit, gradients, inspection
from ferrule.codegen.cpu.jobs import CpuJob, RowJob
from ferrule.codegen.definition import Generated, GeneratedCall
from ferrule.codegen.lists.reductions.calls import ReductionCalls
from ferrule.codegen.operands import Operand
from ferrule.codegen.operator import Operator, traced_lists
from ferrule.codegen.results import Results
from ferrule.codegen.rows import tuning
from ferrule.codegen.rows.axes import RowOptions, infer_rows, options_of
from ferrule.codegen.rows.emit import render
from ferrule.codegen.rows.planner import RowPlan, RowPlanner
from ferrule.codegen.rows.stages import Stages, make_stages
from ferrule.errors import SettingError
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.backward_rules import Backward
from ferrule.op.definition import Planning
from ferrule.settings import current
from ferrule.symbolic.trace import Inexpressible

Identity = bool | int | float | Sequence[bool | int | float]


class OverRows(Generated):
    def __init__(self, stages: Stages, backward: Backward | None, name: str = "") -> None:
        self.stages, self.planner = stages, RowPlanner(stages)
        super().__init__(stages.schema, stages.functions, backward, name)

    def results(self, values: tuple[Any, ...], described: tuple[Operand, ...]) -> Results:
        return infer_rows(self.stages, values, described, torch.get_default_dtype())

    def options(self, call: GeneratedCall) -> RowOptions:
        return options_of(self.stages, call.values, len(call.results.shape))

    def row_axes(self, call: GeneratedCall) -> tuple[int, ...]:
        return self.options(call).dims

    def planned(self, call: GeneratedCall, shrink: int = 1) -> RowPlan:
        invariant = current().batch_invariant
        return self.planner.plan(self.operands(call), call.results, self.options(call), invariant, shrink)

    def launches(self, call: GeneratedCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        patience = tuning.patience() if shrink == 1 else None
        self.planner.add(self.planned(call, shrink), self.operands(call), call.device, plan, operands, patience)

    def fallback_plans(self, call: GeneratedCall) -> list[list[Planning]]:
        def add(plan: LaunchPlan, operands: list[Value]) -> None:
            if current().batch_invariant:
                raise Inexpressible(f"{self.name} is batch-invariant only on rows that are planned as an example's")
            planned = self.planner.fallback(call.described, call.results, self.options(call))
            self.planner.add(planned, call.described, call.device, plan, operands)

        return [[add]]

    def job(self, call: GeneratedCall) -> CpuJob:
        return RowJob(self.stages, self.planned(call), call.values)

    def listing(self, call: GeneratedCall) -> str:
        texts = []
        called: dict[str, None] = {}
        for spec, programs, constants, _ in self.planned(call).launches:
            name, text = render(self.stages, spec)
            given = ", ".join(f"{key}={value}" for key, value in constants.items())
            texts.append(f"# {name} runs {programs} program(s) with {given}.\n{text}")
            called |= dict.fromkeys(emit.with_callees_text(self.planner.kernel(spec), self.functions))
        return "\n\n".join([*texts, *called])


class _RowOperator(Operator):
    def __init__(self, definition: OverRows) -> None:
        super().__init__(definition)
        self._lists = ReductionCalls(definition, definition.stages)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        """The operator on each index of some lists. Reductions of whole tensors share two launches."""
        if is_dynamo_compiling():
            return traced_lists(self._graph_handle, args, kwargs)
        return self._lists(args, kwargs)


@native.call_natively
class Reduction(_RowOperator):
    """Takes the inputs, then `dim=None`, `keepdim=False` and `dtype=None`, and outputs as any `Operator` does."""

    _kind = "reduction"


@native.call_natively
class Scan(_RowOperator):
    """Takes the inputs, then `dim`, `reverse=False` and `dtype=None`, and outputs as any `Operator` does."""

    _kind = "scan"


def _defined(stages: Stages, backward: Any) -> OverRows:
    if backward is not None and (inspection.scalar_function(backward) or not callable(backward)):
        raise SettingError(f"{stages.schema.name}: backward must be a Python function of tensors, not {backward!r}.")
    return OverRows(stages, None if backward is None else gradients.python_backward(stages.schema, backward))


def reduction(
    fn: Any = None,
    *,
    identity: Identity | None = None,
    map: Any = None,
    finalize: Any = None,
    then: Any = None,
    promotion_methods: Sequence[Sequence[Any]] | None = None,
    backward: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Make a reduction from a `@triton.jit` function that combines two states, in any order.

    identity           the state that changes no other: a number, or a tuple with one for each part
    map                takes the inputs, and may take `index` and `count`; returns an element's state
    finalize           takes a row's state, and may take `count` and numbers; returns the results
    then               takes those results, and may take inputs, `index` and `count`; returns an element's outputs
    promotion_methods  as for `pointwise`. With `then`, further entries make outputs of the row's results too
    backward           takes the outputs' gradients, the inputs, `dim`, `keepdim` and `dtype`
    name               for errors and profiles, in place of the function's
    """

    def decorate(combine: Any) -> Reduction:
        stages = make_stages(name, False, combine, identity, promotion_methods, map=map, finalize=finalize, then=then)
        return Reduction(_defined(stages, backward))

    return decorate if fn is None else decorate(fn)


def scan(
    fn: Any = None,
    *,
    identity: Identity | None = None,
    map: Any = None,
    finalize: Any = None,
    promotion_methods: Sequence[Sequence[Any]] | None = None,
    backward: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Make an inclusive scan from a `@triton.jit` function that combines an earlier state with a later one.

    finalize  takes the state so far, and may take inputs, `index` and `count`; returns an element's outputs

    The other options are those of `reduction`.
    """

    def decorate(combine: Any) -> Scan:
        stages = make_stages(name, True, combine, identity, promotion_methods, map=map, finalize=finalize)
        return Scan(_defined(stages, backward))

    return decorate if fn is None else decorate(fn)
