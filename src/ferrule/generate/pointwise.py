"""`ferrule.pointwise`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.errors import ArgumentError, OperandError, SettingError
from ferrule.generate import emit, gradients, writes
from ferrule.generate.calls import Calls
from ferrule.generate.lists.calls import ListCalls
from ferrule.generate.operands import bind, describe
from ferrule.generate.planner import Planner
from ferrule.generate.results import infer
from ferrule.generate.schema import Schema, make_schema
from ferrule.launch.layers import native
from ferrule.triton_api import JITFunction
from ferrule.triton_api.references import as_jit_callable


def _traced(handle: str, rank: int | None, /, *args: Any, **kwargs: Any) -> Any:
    from ferrule.generate import tracing

    return tracing.call(handle, rank, args, kwargs)


def _traced_lists(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from ferrule.generate.lists import tracing

    return tracing.call(handle, args, kwargs)


@native.call_natively
class Operator:
    """Takes the scalar function's inputs, and outputs as `out0=`, `out1=`, ... or `out=`."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._handle, self._rank = calls, calls.handle, calls.rank
        functools.update_wrapper(self, calls.planner.function.fn, updated=())
        del vars(self)["__wrapped__"]  # its signature has no outputs, and it cannot be called from Python

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _traced(self._handle, self._rank, *args, **kwargs)
        return self._calls(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<pointwise operator {self._calls.schema.name}>"

    def __deepcopy__(self, memo: object) -> "Operator":
        return self  # as for a function, so that a module that holds one can be copied

    def __reduce__(self) -> str:
        return str(self._calls.planner.function.__qualname__)  # by name, again as for a function

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The Triton code that a call with these arguments would run. Nothing is compiled or launched."""
        calls, schema = self._calls, self._calls.schema
        operands = describe(schema, bind(schema, args, kwargs))
        results = infer(schema, operands, torch.get_default_dtype(), calls.rank)
        if 0 in results.shape:
            raise OperandError(f"{schema.name}: the result has the shape {results.shape}, so nothing would run.")
        operands = (*operands[: len(schema.inputs)], *writes.final_outputs(schema, operands, results))
        plan = calls.planner.plan(operands, results, exact=calls.rank is None)
        return emit.listing(calls.planner.function, plan.blueprint, plan.traversal.tiles[0])


@native.call_natively
class Pointwise(Operator):
    def __init__(self, function: JITFunction, schema: Schema, backward: gradients.Backward | None = None) -> None:
        super().__init__(Calls(Planner(function, schema), backward))
        self._instances: dict[int, Operator] = {}
        self._lists = ListCalls(self._calls)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        """The operator on each index of some lists, in few launches. An input that is not a list is shared by all."""
        if is_dynamo_compiling():
            return _traced_lists(self._handle, args, kwargs)
        return self._lists(args, kwargs)

    def instantiate(self, ndim: int) -> Any:
        """The bare kernel call: all tensors have one shape of this rank, and every output is passed in."""
        if type(ndim) is not int or ndim < 0:
            raise ArgumentError(f"{self._calls.schema.name}: ndim must be a whole number of at least 0, not {ndim!r}.")
        if is_dynamo_compiling():
            return functools.partial(_traced, self._handle, ndim)
        if ndim not in self._instances:
            self._instances.setdefault(ndim, Operator(self._calls.of_rank(ndim)))
        return self._instances[ndim]


def _scalar_function(value: Any) -> JITFunction | None:
    function = as_jit_callable(value)
    return function if isinstance(function, JITFunction) else None


def _backward(schema: Schema, backward: Any) -> gradients.Backward | None:
    if function := _scalar_function(backward):
        return gradients.scalar_backward(schema, function, Pointwise)
    if backward is not None and not callable(backward):
        raise SettingError(
            f"{schema.name}: backward must be a jit function or a function of tensors, not {backward!r}."
        )
    return None if backward is None else gradients.python_backward(schema, backward)


def pointwise(
    fn: Any = None,
    *,
    num_inputs: int | None = None,
    is_tensor: Sequence[bool] | None = None,
    dtypes: Sequence[type | None] | None = None,
    num_outputs: int | None = None,
    promotion_methods: Sequence[Sequence[Any]] | None = None,
    config: Mapping[str, Any] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Make an elementwise operator with PyTorch's semantics from a scalar `@triton.jit` function.

    is_tensor          for each input, whether it must be a tensor or a number; by default it may be either
    dtypes             for each input that is a number: bool, int, float or None
    promotion_methods  for each output, the inputs that decide its dtype and how, as in (0, 1, "DEFAULT")
    config             any of max_tile_size, max_grid_size, max_num_warps and prefer_flat
    backward           takes the outputs' gradients, then the inputs; returns one for each input that can be a tensor
    """

    def decorate(value: Any) -> Pointwise:
        function = _scalar_function(value)
        if function is None:
            what = f"the plain function {value.__name__}" if inspect.isfunction(value) else repr(value)
            raise SettingError(f"ferrule.pointwise goes directly above @triton.jit, but was given {what}.")
        schema = make_schema(function, num_inputs, is_tensor, dtypes, num_outputs, promotion_methods, config)
        return Pointwise(function, schema, _backward(schema, backward))

    return decorate if fn is None else decorate(fn)
