"""Pointwise operators with PyTorch's restrictions and gradients. Both cost time only when a call is planned."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.generate.calls import BaseCalls, Calls
from ferrule.generate.dtypes import STORABLE
from ferrule.generate.gradients import Backward, tensor_positions
from ferrule.generate.layout import View
from ferrule.generate.operands import Operand, Strided, bind, describe
from ferrule.generate.operator import Operator
from ferrule.generate.planner import Plan, Planner
from ferrule.generate.promotion import promote
from ferrule.generate.results import Results
from ferrule.generate.schema import Input, Limits, Output, Promotion, Role, Schema
from ferrule.launch.plans import Condition, Recipe
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING

Function = Callable[..., Any]

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BITS = INTEGERS | {torch.bool}
NUMBERS = FLOATS | INTEGERS
USUAL = FLOATS | BITS


@dataclass(frozen=True)
class Rules:
    """What PyTorch asks of a call. Strings list parameters of the scalar function, by name."""

    promotion: str = "DEFAULT"
    dtypes: Collection[torch.dtype] = USUAL  # for the operands' common dtype
    either: str = ""  # operands that may be numbers
    numbers: str = ""  # always numbers, of any type
    apart: str = ""  # operands with no say in the common dtype
    narrow: bool = False  # whether its one operand arrives in a half type, and not as float32
    result: torch.dtype | None = None  # where promotion does not decide it
    casts: bool | None = None  # whether out= may have another dtype. By default, unless one operand keeps its own
    check: Function | None = None  # takes the inputs and raises. It may look at types and layouts, but not at values
    like: Function | None = None  # PyTorch's operator on the same inputs, if the mirrored one takes others
    layout: torch.memory_format | None = None  # of a new result, if it is not that of an elementwise operator
    instead: Function | None = None  # takes the inputs and the output or None, and does the scalar function's work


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
    inputs = tuple(input_of(parameter, rules) for parameter in function.signature.parameters.values())
    promoted = tuple(
        position
        for position, each in enumerate(inputs)
        if each.role in ("any", "tensor") and each.name not in rules.apart.split()
    )
    return Schema(name, inputs, (Output(0, promoted, Promotion[rules.promotion], dtype=rules.result),), 1, Limits())


def torch_backward(schema: Schema, reference: Function, by_position: bool) -> Backward:
    """Runs PyTorch's operator again, for its derivative."""
    count = len(schema.inputs) if by_position else tensor_positions(schema)[-1] + 1
    names = [each.name for each in schema.inputs[count:]]

    def run(grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        again, values = torch.is_grad_enabled(), list(inputs)
        with torch.enable_grad():
            for position in wanted:  # a tensor that is passed twice has a gradient for each place
                value = values[position]
                values[position] = value.view_as(value) if again else value.detach().requires_grad_()
            output = reference(*values[:count], **dict(zip(names, values[count:], strict=True)))
        pairs = zip(output if isinstance(output, tuple) else (output,), grads, strict=False)
        if not (tracked := [pair for pair in pairs if pair[0].requires_grad]):
            return [None] * len(wanted)
        outputs, weights = zip(*tracked, strict=True)
        leaves = [values[position] for position in wanted]
        return torch.autograd.grad(outputs, leaves, weights, create_graph=again, allow_unused=True)

    return run


def update_in_graph(calls: BaseCalls, inputs: tuple[Any, ...], out: torch.Tensor) -> torch.Tensor:
    """The backward needs the value that is about to be overwritten."""
    before = out.clone()
    result = calls(*(before if value is out else value for value in inputs))
    try:
        return out.copy_(result)
    except RuntimeError as error:  # autograd refuses to write a leaf, or a view of one
        raise OperandError(f"{calls.schema.name}: {error}") from None


def as_new(result: torch.Tensor) -> torch.Tensor:
    """For a result that was allocated first and then written with `out=`: a new tensor is at version 0."""
    if not (torch.compiler.is_compiling() or result.is_inference()):
        torch._C._autograd._unsafe_set_version_counter((result,), (0,))
    return result


class _NarrowPlanner(Planner):
    """`NO_OPMATH` does the same, but cannot also turn integers into floats."""

    def plan(self, operands: Sequence[Operand], results: Results, exact: bool) -> Plan:
        [typing] = results.typings
        return super().plan(
            operands, results._replace(typings=(typing._replace(conversions=((typing.result,),)),)), exact
        )


class _CheckedCalls(Calls):
    def __init__(self, name: str, function: JITFunction, rules: Rules, reference: Function) -> None:
        schema = _schema(name, function, rules)
        planner = (_NarrowPlanner if rules.narrow else Planner)(function, schema)
        super().__init__(planner, torch_backward(schema, rules.like or reference, bool(rules.like)))
        self.rules = rules

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = bind(self.schema, args, kwargs)
        inputs, out = values[: len(self.schema.inputs)], values[len(self.schema.inputs)]
        tracked = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)
        if tracked and isinstance(out, torch.Tensor) and any(value is out for value in inputs):
            return self._update_in_graph(values)
        return super().resolve(key, args, kwargs)

    def infer(self, values: tuple[Any, ...], operands: tuple[Operand, ...], default: torch.dtype) -> Results:
        self._check(values, operands, default)
        return super().infer(values, operands, default)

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
        shape = self.infer(values, describe(self.schema, values), torch.get_default_dtype()).shape
        if shape != out.shape:
            raise OperandError(f"{self.schema.name}: a result of shape {shape} does not fit {tuple(out.shape)}.")
        return update_in_graph(self, inputs, out)

    def _recipe(
        self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results, conditions: list[Condition]
    ) -> Recipe:
        last = operands[-1]
        if self.rules.instead:
            return Recipe(self.rules.instead, (), (), (None,) * len(values), (), tuple(conditions))
        if self.rules.layout and values[-1] is None and isinstance(last, Strided):
            model = values[0].expand(results.shape)
            strides = torch.empty_like(model, device="meta", memory_format=self.rules.layout).stride()
            operands = (*operands[:-1], last._replace(view=View(results.shape, strides)))
        return super()._recipe(values, operands, results, conditions)


def make_kernel(name: str, scalar: Function, rules: Rules, reference: Function) -> Operator:
    """A parameter that is annotated `tl.tensor` is an operand. Any other is a number, or a `tl.constexpr`.

    `reference` is PyTorch's operator. It gets what follows the last operand by name.
    """
    calls = _CheckedCalls(name, triton.jit(scalar), rules, reference)
    operator = Operator(calls)
    empty, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(each.name, kind, default=empty if each.default is MISSING else each.default)
        for each in calls.schema.inputs
    ]
    out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(operator)["__signature__"] = inspect.Signature([*parameters, out])
    return operator
