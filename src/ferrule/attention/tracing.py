"""Shows `run` to `torch.compile` as one opaque call, which finds its wrapper's latest plan when it is executed."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.attention.operands import Style, result_shapes
from ferrule.attention.problem import Problem
from ferrule.errors import OperandError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()

_library = torch.library.Library("ferrule", "FRAGMENT")
_library.define(
    "attention(int wrapper, Tensor q, Tensor? q_rest, Tensor k, Tensor? v, Tensor(a!) out, Tensor(b!)? lse,"
    " float scale, float? rest_scale, float out_scale, bool natural_lse, bool heads_first_lse, bool? pdl) -> ()",
    # Inductor's own CUDA graphs would go on replaying the first plan.
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)


def _execute(number: int, *arguments: Any) -> None:
    if (wrapper := _wrappers.get(number)) is None:
        raise OperandError("The graph runs an attention wrapper that no longer exists.")
    tensors, scales = arguments[:6], arguments[6:9]
    wrapper._run(*tensors, scales, (tensors[5] is not None, *arguments[9:]))


_library.impl("attention", _execute, "CompositeExplicitAutograd")
_library.impl("attention", lambda *arguments: None, "Meta")


def enlist(wrapper: Any) -> int:
    _wrappers[number := next(_numbers)] = wrapper
    return number


def record(
    number: int, problem: Problem, inputs: tuple[Any, ...], out: Any, lse: Any, scales: tuple[Any, ...], style: Style
) -> tuple[torch.Tensor, Any]:
    q = inputs[0]
    out_shape, lse_shape = result_shapes(problem, q.shape[0], style)
    if out is None:
        out = q.new_empty(out_shape, dtype=problem.out_dtype)
    if lse is None and style.wants_lse:
        lse = q.new_empty(lse_shape, dtype=torch.float32)
    detached = [each if each is None else each.detach() for each in inputs]
    torch.ops.ferrule.attention.default(number, *detached, out, lse, *scales, *style[1:])
    return out, lse


def untraced(function: _Function) -> _Function:
    """For what reads lengths on the host. `torch.compiler.disable` as a decorator would import Dynamo."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if is_dynamo_compiling() else function)(*args, **kwargs)

    return cast(_Function, call)
