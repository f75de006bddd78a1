"""`ferrule.pointwise`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from ferrule.codegen import gradients
from ferrule.codegen.definition import Elementwise
from ferrule.codegen.inspection import scalar_function
from ferrule.codegen.lists.calls import ListCalls
from ferrule.codegen.operator import Operator, traced, traced_lists
from ferrule.codegen.planner import Planner
from ferrule.codegen.schema import Schema, make_schema
from ferrule.errors import ArgumentError, SettingError
from ferrule.launch.layers import native
from ferrule.op.backward_rules import Backward
from ferrule.triton_api import JITFunction


@native.call_natively
class Pointwise(Operator):
    def __init__(self, function: JITFunction, schema: Schema, backward: Backward | None = None) -> None:
        super().__init__(definition := Elementwise(Planner(function, schema), backward))
        self._instances: dict[int, Operator] = {}
        self._lists = ListCalls(definition)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        """The operator on each index of some lists, in few launches. An input that is not a list is shared by all."""
        if is_dynamo_compiling():
            return traced_lists(self._graph_handle, args, kwargs)
        return self._lists(args, kwargs)

    def instantiate(self, ndim: int) -> Any:
        """The bare kernel call: all tensors have one shape of this rank, and every output is passed in."""
        if type(ndim) is not int or ndim < 0:
            raise ArgumentError(
                f"{self._definition.schema.name}: ndim must be a whole number of at least 0, not {ndim!r}."
            )
        if is_dynamo_compiling():
            return functools.partial(traced, self._graph_handle, ndim)
        if ndim not in self._instances:
            self._instances.setdefault(ndim, Operator(self._definition.of_rank(ndim)))
        return self._instances[ndim]


def _backward(schema: Schema, backward: Any) -> Backward | None:
    if function := scalar_function(backward):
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
        function = scalar_function(value)
        if function is None:
            what = f"the plain function {value.__name__}" if inspect.isfunction(value) else repr(value)
            raise SettingError(f"ferrule.pointwise goes directly above @triton.jit, but was given {what}.")
        schema = make_schema(function, num_inputs, is_tensor, dtypes, num_outputs, promotion_methods, config)
        return Pointwise(function, schema, _backward(schema, backward))

    return decorate if fn is None else decorate(fn)
