"""Reductions and scans with PyTorch's restrictions and gradients. Both cost time only when a call is planned."""

import typing
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ferrule.codegen.definition import GeneratedCall
from ferrule.codegen.operands import Operand, Strided
from ferrule.codegen.operator import Operator
from ferrule.codegen.reduction import OverRows
from ferrule.codegen.results import Results
from ferrule.codegen.rows.axes import RowOptions, options_of
from ferrule.codegen.rows.stages import COUNT, INDEX, OPTION_COUNT, REDUCTION_OPTIONS, SCAN_OPTIONS, Stage, Stages
from ferrule.codegen.schema import Input, Limits, Output, Promotion, Schema
from ferrule.errors import ArgumentError, DimensionError, OperandError, UnsupportedError
from ferrule.op.backward_rules import Backward, is_tracked
from ferrule.ops.elementwise import USUAL, Function, Rules, input_of, torch_backward, update_in_graph
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING

Dims = int | Sequence[int] | None
MOST_DIMENSIONS = 64


@dataclass(frozen=True)
class RowRules:
    """PyTorch's rules for a call. Each function takes the inputs, then `dim`, `keepdim` or `reverse`, and `dtype`."""

    outputs: str = "DEFAULT"  # each output's promotion, from the first input
    dtypes: Collection[torch.dtype] = USUAL  # allowed for the first input, after `dtype=`
    single: bool = False  # whether `dim` cannot be a tuple
    adds_rows: bool = False  # whether the results for a row's shards sum to the row's result
    filled: bool = False  # whether an empty row is an error
    out: Literal["same", "decides", "casts"] = "same"  # what the dtype of `out=` does. "decides" makes it `dtype=`
    check: Function | None = None  # raises. It may look at types and layouts, but not at values
    dims: Function | None = None  # gives the dimensions, where `dim` carries something else
    result: Function | None = None  # gives the outputs' dtype or None, where `dtype` does not convert the input
    like: Function | None = None  # PyTorch's operator, for its derivative
    backward: Function | None = None  # for first derivatives: takes the gradient, the wanted positions, inputs, outputs


def _backward(schema: Schema, rules: RowRules) -> Backward | None:
    formula, own = rules.like and torch_backward(schema, rules.like, by_position=True), rules.backward
    if not formula or not own:
        return formula and Backward(formula)

    def run(grads: Sequence[Any], kept: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        if torch.is_grad_enabled():
            return formula(grads, kept[: len(schema.inputs)], wanted)
        found = own(grads[0], wanted, *kept)
        return [found[position] for position in wanted]

    # Only the statistics are read, so the caller may overwrite the first output.
    count = len(schema.inputs)
    read = set(range(count + len(schema.outputs))) - {count}
    return Backward(run, lambda wanted: read, with_outputs=True, recordable=True, first_gradient_only=True)


def _library_name(stages: Stages, rules: RowRules) -> str:
    """The handle's name. An operator may have several kernels, which differ in their functions and rules."""
    names = "+".join(function.__name__ for function in stages.functions)
    return f"ops.{stages.schema.name}.{names}" + ".filled" * rules.filled


def _with_tuples(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turns lists into tuples: the rules expect dims as tuples, and ATen passes lists."""
    return tuple(tuple(each) if isinstance(each, list) else each for each in args)


class _CheckedRows(OverRows):
    def __init__(self, stages: Stages, rules: RowRules) -> None:
        super().__init__(stages, _backward(stages.schema, rules), _library_name(stages, rules))
        self.rules, self.count, self.adds_rows = rules, len(stages.schema.inputs), rules.adds_rows

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return super().bind(_with_tuples(args), kwargs)

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(each, list) for each in args) and is_tracked(args):
            return self(*_with_tuples(args), **kwargs)  # a backward must not keep a list that the caller may change
        out: Any = kwargs.get("out")
        tracked = isinstance(out, torch.Tensor) and out.requires_grad and torch.is_grad_enabled()
        if tracked and self.stages.is_scan and out is args[0] and args[3:] in ((None,), (out.dtype,)):
            return update_in_graph(self, args, out)
        return super().resolve(key, args, kwargs)

    def _as_generated(self, values: tuple[Any, ...], dtype: Any = None) -> tuple[Any, ...]:
        """The values, with `dim` and `dtype` translated to the generator's meaning."""
        first, inputs = self.count - OPTION_COUNT, values[: self.count]
        dim, flag, given = inputs[first:]
        options = self.rules.dims(*inputs) if self.rules.dims else dim, flag, None if self.rules.result else given
        return (*values[:first], *options[:2], dtype or options[2], *values[self.count :])

    def _check_dtype(self, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
        if dtype not in allowed:
            raise UnsupportedError(f"{self.schema.name} is not implemented for {dtype}. Convert it.")

    def _check(self, values: tuple[Any, ...], operands: tuple[Operand, ...]) -> None:
        name, rules, input = self.schema.name, self.rules, values[0]
        for operand in operands:
            if isinstance(operand, Strided):
                self._check_dtype(operand.dtype, USUAL)
        if rules.single and isinstance(dim := values[self.count - OPTION_COUNT], tuple | list):
            raise ArgumentError(f"{name}: dim must be a whole number, not {dim!r}.")
        if len(input.shape) > MOST_DIMENSIONS:
            raise OperandError(f"{name}: only tensors with up to {MOST_DIMENSIONS} dimensions are supported.")
        dims, _, dtype = options_of(self.stages, self._as_generated(values), len(input.shape))
        self._check_dtype(dtype or input.dtype, rules.dtypes)
        if rules.check:
            rules.check(*values[: self.count])
        if rules.filled and (empty := [axis for axis in dims if input.shape[axis] == 0]):
            raise DimensionError(f"{name}: dimension {empty[0]} has no elements, so there is no result.")

    def results(self, values: tuple[Any, ...], operands: tuple[Operand, ...]) -> Results:
        self._check(values, operands)
        rules, inputs, outputs = self.rules, operands[: self.count], operands[self.count :]
        # The outputs' dtypes are checked below, by stricter or looser rules than the generator's.
        blank = tuple(each._replace(dtype=torch.float64) if isinstance(each, Strided) else each for each in outputs)
        results = super().results(self._as_generated(values), inputs + blank)
        if rules.result and (dtype := rules.result(*values[: self.count])):
            results = results._replace(typings=tuple(each._replace(result=dtype) for each in results.typings))
        for output, (result, _) in zip(outputs, results.typings, strict=True):
            if output is None or output.dtype == result:
                continue
            if rules.out == "decides" and values[self.count - 1] is None:
                self._check_dtype(output.dtype, rules.dtypes)
                return super().results(self._as_generated(values, output.dtype), operands)
            if rules.out != "casts" or not torch.can_cast(result, output.dtype):
                raise OperandError(f"{self.schema.name}: the output must have the dtype {result}, not {output.dtype}.")
        return results

    def options(self, call: GeneratedCall) -> RowOptions:
        return options_of(self.stages, self._as_generated(call.values), len(call.results.shape))


def _stage(function: JITFunction | None, leading: int) -> Stage | None:
    if function is None:
        return None
    returned = len(typing.get_args(function.signature.return_annotation)) or 1
    return Stage(function, tuple(function.arg_names[leading:]), returned)


def _stages(
    name: str, is_scan: bool, combine: JITFunction, identity: Any, given: Sequence[Any], rules: RowRules
) -> Stages:
    """Built from annotations, since `ferrule.reduction` would parse every function on import."""
    state = identity if isinstance(identity, tuple) else (identity,)
    mapping, finalize = _stage(given[0], 0), _stage(given[1], len(state))
    then = _stage(given[2], finalize.returned if finalize else len(state))
    inputs = {} if mapping else {"input": Input("input", "tensor", None, MISSING)}
    for stage in filter(None, (mapping, finalize, then)):
        for each in stage.named:
            if each not in (INDEX, COUNT):
                inputs.setdefault(each, input_of(stage.function.signature.parameters[each], Rules()))
    for option, default in (SCAN_OPTIONS if is_scan else REDUCTION_OPTIONS).items():
        inputs[option] = Input(option, "constant", None, default)
    outputs = tuple(Output(index, (0,), Promotion[word]) for index, word in enumerate(rules.outputs.split()))
    schema = Schema(name, tuple(inputs.values()), outputs, len(outputs), Limits())
    return Stages(
        is_scan, combine, state, mapping, finalize, then, schema, then.returned if then else len(state) * is_scan
    )


def make_reduction(
    name: str, combine: Any, identity: Any, map: Any = None, finalize: Any = None, then: Any = None, **options: Any
) -> Operator:
    """As `ferrule.reduction`, with the options of `RowRules`. Parameters are annotated as for `make_kernel`."""
    rules = RowRules(**options)
    return Operator(_CheckedRows(_stages(name, False, combine, identity, (map, finalize, then), rules), rules))


def make_scan(
    name: str, combine: Any, identity: Any, map: Any = None, finalize: Any = None, **options: Any
) -> Operator:
    rules = RowRules(**options)
    return Operator(_CheckedRows(_stages(name, True, combine, identity, (map, None, finalize), rules), rules))
