"""`ferrule.reduction` and `ferrule.scan`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.errors import SettingError
from ferrule.generate import emit, gradients, inspection
from ferrule.generate.calls import BaseCalls
from ferrule.generate.cpu.jobs import Job, RowJob
from ferrule.generate.lists.reductions.calls import ReductionCalls
from ferrule.generate.operands import Operand
from ferrule.generate.operator import Operator, traced_lists
from ferrule.generate.results import Results
from ferrule.generate.rows.axes import infer_rows, options_of
from ferrule.generate.rows.emit import render
from ferrule.generate.rows.planner import Plan, RowPlanner
from ferrule.generate.rows.stages import Stages, make_stages
from ferrule.launch.layers import native
from ferrule.launch.plans import Recipe
from ferrule.settings import current

Identity = bool | int | float | Sequence[bool | int | float]


class RowCalls(BaseCalls):
    def __init__(self, stages: Stages, backward: gradients.Backward | None) -> None:
        self.stages, self.planner = stages, RowPlanner(stages)
        super().__init__(stages.schema, stages.functions, backward)

    def infer(self, values: tuple[Any, ...], operands: tuple[Operand, ...], default: torch.dtype) -> Results:
        return infer_rows(self.stages, values, operands, default)

    def plan(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Plan:
        options = options_of(self.stages, values, len(results.shape))
        return self.planner.plan(operands, results, options, current().batch_invariant)

    def launching(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Recipe:
        return self.planner.recipe(self.plan(values, operands, results), operands, results.device)

    def job(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Job:
        return RowJob(self.stages, self.plan(values, operands, results), values)

    def listing(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> str:
        texts = []
        called: dict[str, None] = {}
        for blueprint, programs, constants in self.plan(values, operands, results).launches:
            name, text = render(self.stages, blueprint)
            given = ", ".join(f"{key}={value}" for key, value in constants.items())
            texts.append(f"# {name} runs {programs} program(s) with {given}.\n{text}")
            called |= dict.fromkeys(emit.with_callees_text(self.planner.kernel(blueprint), self.functions))
        return "\n\n".join([*texts, *called])


class _OverRows(Operator):
    def __init__(self, calls: RowCalls) -> None:
        super().__init__(calls)
        self._lists = ReductionCalls(calls, calls.stages)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        """The operator on each index of some lists. Reductions of whole tensors share two launches."""
        if is_dynamo_compiling():
            return traced_lists(self._handle, args, kwargs)
        return self._lists(args, kwargs)


@native.call_natively
class Reduction(_OverRows):
    """Takes the inputs, then `dim=None`, `keepdim=False` and `dtype=None`, and outputs as any `Operator` does."""

    _kind = "reduction"


@native.call_natively
class Scan(_OverRows):
    """Takes the inputs, then `dim`, `reverse=False` and `dtype=None`, and outputs as any `Operator` does."""

    _kind = "scan"


def _calls(stages: Stages, backward: Any) -> RowCalls:
    if backward is not None and (inspection.scalar_function(backward) or not callable(backward)):
        raise SettingError(f"{stages.schema.name}: backward must be a Python function of tensors, not {backward!r}.")
    return RowCalls(stages, None if backward is None else gradients.python_backward(stages.schema, backward))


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
        return Reduction(_calls(stages, backward))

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
        return Scan(_calls(stages, backward))

    return decorate if fn is None else decorate(fn)
