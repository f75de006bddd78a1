"""Pointwise operators with PyTorch's restrictions and gradients. Both cost time only when a call is planned."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.codegen.definition import Elementwise, Generated, GeneratedCall
from ferrule.codegen.dtypes import STORABLE, short_name
from ferrule.codegen.gradients import tensor_positions
from ferrule.codegen.operands import Operand, Strided, bind
from ferrule.codegen.operator import Operator
from ferrule.codegen.planner import Planner, PointwisePlan
from ferrule.codegen.promotion import promote
from ferrule.codegen.results import Results
from ferrule.codegen.schema import Input, Limits, Output, Promotion, Role, Schema
from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.backward_rules import Backward, Rule
from ferrule.op.definition import Planning
from ferrule.op.layout import View
from ferrule.ops.promoting import with_promotion
from ferrule.torch_api.autograd import set_versions
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING
from ferrule.triton_api.inlining import declare_inline

Function = Callable[..., Any]

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BITS = INTEGERS | {torch.bool}
NUMBERS = FLOATS | INTEGERS
USUAL = FLOATS | BITS


@dataclass(frozen=True)
class Rules:
    """PyTorch's rules for a call. Strings list parameters of the scalar function, by name."""

    promotion: str = "DEFAULT"
    dtypes: Collection[torch.dtype] = USUAL  # for the operands' common dtype
    either: str = ""  # operands that may be numbers
    numbers: str = ""  # always numbers, of any type
    apart: str = ""  # operands that take no part in promotion
    narrow: bool = False  # whether its one operand arrives in a half type, and not as float32
    write_only: bool = False  # whether it reads no tensor's elements
    indexed: bool = False  # whether its last parameter is no input, but the element's index
    result: torch.dtype | None = None  # where promotion does not decide it
    casts: bool | None = None  # whether out= may have another dtype. By default, unless a unary operator keeps it
    check: Function | None = None  # takes the inputs and raises. It may look at types and layouts, but not at values
    like: Function | None = None  # PyTorch's operator on the same inputs, if the mirrored one takes others
    layout: torch.memory_format | None = None  # of a new result, if it is not that of an elementwise operator
    row_axes: Function | None = None  # takes the inputs, and gives the axes along which elements are permuted
    flips: bool = False  # whether the first input is read backwards along those axes


def same_dtype(operator: str) -> Function:
    """A `check` for an operator that does not promote its first two operands."""

    def check(first: torch.Tensor, second: torch.Tensor, *others: Any) -> None:
        if first.dtype != second.dtype:
            raise OperandError(f"{operator} needs one dtype, but got {first.dtype} and {second.dtype}. Convert one.")

    return check


def input_of(parameter: inspect.Parameter, rules: Rules) -> Input:
    name, annotation = parameter.name, parameter.annotation
    role: Role = "any" if name in rules.either.split() else "tensor"
    if annotation is not tl.tensor or name in rules.numbers.split():
        role = "constant" if annotation is tl.constexpr else "number"
    default = MISSING if parameter.default is parameter.empty else parameter.default
    return Input(name, role, float if annotation is float else None, default)


def _schema(name: str, function: JITFunction, rules: Rules) -> Schema:
    """Built directly, since `ferrule.pointwise` would parse every function on import to find its author's mistakes."""
    parameters = list(function.signature.parameters.values())[: -1 if rules.indexed else None]
    inputs = tuple(input_of(parameter, rules) for parameter in parameters)
    promoted = tuple(
        position
        for position, each in enumerate(inputs)
        if each.role in ("any", "tensor") and each.name not in rules.apart.split()
    )
    output = Output(0, promoted, Promotion[rules.promotion], dtype=rules.result)
    return Schema(name, inputs, (output,), 1, Limits(prefer_flat=rules.indexed), rules.indexed)


def torch_backward(schema: Schema, reference: Function, by_position: bool) -> Rule:
    count = len(schema.inputs) if by_position else tensor_positions(schema)[-1] + 1
    names = [each.name for each in schema.inputs[count:]]
    return derivative_of(lambda *values: reference(*values[:count], **dict(zip(names, values[count:], strict=True))))


def derivative_of(reference: Function) -> Rule:
    """Runs PyTorch's operator again, for its derivative."""

    def run(grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        again, values = torch.is_grad_enabled(), list(inputs)
        with torch.enable_grad():
            for position in wanted:  # a tensor that is passed twice gets a gradient for each position
                value = values[position]
                values[position] = value.view_as(value) if again else value.detach().requires_grad_()
            output = reference(*values)
        pairs = zip(output if isinstance(output, tuple) else (output,), grads, strict=False)
        if not (tracked := [pair for pair in pairs if pair[0].requires_grad]):
            return [None] * len(wanted)
        outputs, weights = zip(*tracked, strict=True)
        leaves = [values[position] for position in wanted]
        return torch.autograd.grad(outputs, leaves, weights, create_graph=again, allow_unused=True)

    return run


def update_in_graph(definition: Generated, inputs: tuple[Any, ...], out: torch.Tensor) -> torch.Tensor:
    """An in-place update under autograd. It clones first, since the backward needs the overwritten value."""
    before = out.clone()
    result = definition(*(before if value is out else value for value in inputs))
    try:
        return out.copy_(result)
    except RuntimeError as error:  # autograd refuses to write a leaf, or a view of one
        raise OperandError(f"{definition.schema.name}: {error}") from None


def as_new(result: torch.Tensor) -> torch.Tensor:
    """Resets the version to 0, for a result that was allocated first and then written with `out=`."""
    if not (torch.compiler.is_compiling() or result.is_inference()):
        set_versions((result,), (0,))
    return result


class _NarrowPlanner(Planner):
    """Passes the operand in its result dtype. `NO_OPMATH` does too, but cannot also turn integers into floats."""

    def plan(self, operands: Sequence[Operand], results: Results, exact: bool, shrink: int = 1) -> PointwisePlan:
        [typing] = results.typings
        return super().plan(
            operands, results._replace(typings=(typing._replace(conversions=((typing.result,),)),)), exact, shrink
        )


class _WriteOnlyPlanner(Planner):
    """Prefers the longest flat tile of the default's warps. With nothing to read, starting programs is the limit."""

    def plan(self, operands: Sequence[Operand], results: Results, exact: bool, shrink: int = 1) -> PointwisePlan:
        spec, traversal = super().plan(operands, results, exact, shrink)
        sides, warps = traversal.tiles[0]
        if len(sides) == 1:
            tiles = sorted(traversal.tiles, key=lambda tile: (tile.num_warps != warps, -tile.sides[0]))
            traversal = traversal._replace(tiles=tuple(tiles))
        return PointwisePlan(spec, traversal)


class _CheckedElementwise(Elementwise):
    def __init__(self, name: str, function: JITFunction, rules: Rules, reference: Function | None) -> None:
        schema = _schema(name, function, rules)
        planner = (_NarrowPlanner if rules.narrow else _WriteOnlyPlanner if rules.write_only else Planner)(
            function, schema
        )
        backward = Backward(torch_backward(schema, rules.like or reference, bool(rules.like))) if reference else None
        result = "" if rules.result is None else f".{short_name(rules.result)}"
        super().__init__(planner, backward, f"ops.{name}.{function.__name__}{result}")
        self.rules = rules

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = bind(self.schema, args, kwargs)
        inputs, out = values[: len(self.schema.inputs)], values[len(self.schema.inputs)]
        tracked = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)
        if tracked and isinstance(out, torch.Tensor) and any(value is out for value in inputs):
            return self._update_in_graph(values)
        return super().resolve(key, args, kwargs)

    def results(self, values: tuple[Any, ...], described: tuple[Operand, ...]) -> Results:
        self._check(values, described, torch.get_default_dtype())
        return super().results(values, described)

    def row_axes(self, call: GeneratedCall) -> tuple[int, ...]:
        return self.rules.row_axes(*call.inputs) if self.rules.row_axes else ()

    def aliasable(self, call: GeneratedCall, output: int) -> Collection[int]:
        return () if self.row_axes(call) else super().aliasable(call, output)

    def _check(self, values: tuple[Any, ...], operands: tuple[Operand, ...], default: torch.dtype) -> None:
        schema, rules, count = self.schema, self.rules, len(self.schema.inputs)
        if not any(isinstance(value, torch.Tensor) for value in values[:count]):
            raise ArgumentError(f"{schema.name} needs at least one tensor, but got only numbers.")
        plain = Output(0, schema.outputs[0].inputs, Promotion.DEFAULT)
        [typing] = promote(Schema(schema.name, schema.inputs, (plain,), 1, schema.limits), operands, default)
        known = STORABLE if rules.dtypes == STORABLE else USUAL
        foreign = [each.dtype for each in operands if isinstance(each, Strided) and each.dtype not in known]
        if foreign or typing.result not in rules.dtypes:
            raise UnsupportedError(f"{schema.name} is not implemented for {[*foreign, typing.result][0]}. Convert it.")
        if rules.check:
            rules.check(*values[:count])
        casts = len(plain.inputs) > 1 or rules.promotion not in ("DEFAULT", "NO_OPMATH")
        if (out := operands[count]) and not (casts if rules.casts is None else rules.casts):
            [typing] = promote(schema, operands, default)
            if out.dtype != typing.result:
                raise OperandError(f"{schema.name}: the output must have the dtype {typing.result}, not {out.dtype}.")

    def _update_in_graph(self, values: tuple[Any, ...]) -> Any:
        inputs, out = values[:-1], values[-1]
        shape = self.infer(values).results.shape
        if shape != out.shape:
            raise OperandError(f"{self.schema.name}: a result of shape {shape} does not fit {tuple(out.shape)}.")
        return update_in_graph(self, inputs, out)

    def final_outputs(self, call: GeneratedCall) -> list[Strided]:
        if not self.rules.layout or call.given[0] is not None:
            return super().final_outputs(call)
        model, (shape, dtype, strides) = call.inputs[0], call.outputs[0].with_strides()
        if self.rules.layout is torch.preserve_format and (tuple(model.shape), model.stride()) != (shape, strides):
            strides = torch.empty_like(model.expand(shape), device="meta").stride()
        return [Strided(View(tuple(shape), tuple(strides or ())), dtype, call.device, False)]


class _Flipping(_CheckedElementwise):
    """Reads its first input through a view that starts at the far end of some axes, and has negative strides there."""

    def _flipped(self, call: GeneratedCall, operands: Sequence[Any]) -> tuple[Operand, ...]:
        (first, *others), axes = operands, self.row_axes(call)
        strides = tuple(-each if axis in axes else each for axis, each in enumerate(first.view.strides))
        return first._replace(view=View(first.view.shape, strides)), *others

    def _from_the_end(self, call: GeneratedCall, planning: Planning, plan: LaunchPlan, operands: list[Value]) -> None:
        """A kernel takes only the address of the view."""
        axes = self.row_axes(call)
        index = tuple(-1 if axis in axes else slice(None) for axis in range(len(call.results.shape)))
        planning(plan, [plan.call(getitem, operands[0], index), *operands[1:]])

    def operands(self, call: GeneratedCall) -> tuple[Operand, ...]:
        return self._flipped(call, super().operands(call))

    def plan(self, call: GeneratedCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        self._from_the_end(call, functools.partial(super().plan, call, shrink), plan, operands)

    def fallback_plans(self, call: GeneratedCall) -> list[list[Planning]]:
        *_, [strided] = super().fallback_plans(replace(call, described=self._flipped(call, call.described)))
        return [[functools.partial(self._from_the_end, call, strided)]]


def make_kernel(name: str, scalar: Function, rules: Rules, reference: Function | None = None) -> Operator:
    """A parameter that is annotated `tl.tensor` is an operand. Any other is a number, or a `tl.constexpr`.

    `reference` is PyTorch's operator, for its derivative. It gets the parameters after the last operand by keyword.
    """
    definition = (_Flipping if rules.flips else _CheckedElementwise)(name, triton.jit(scalar), rules, reference)
    operator = Operator(definition)
    empty, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(each.name, kind, default=empty if each.default is MISSING else each.default)
        for each in definition.schema.inputs
    ]
    out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(operator)["__signature__"] = inspect.Signature([*parameters, out])
    promoting = functools.partial(
        with_promotion, definition.functions[0], definition.schema, rules.dtypes, rules.narrow
    )
    declare_inline(operator, definition.handle, promoting)
    return operator
