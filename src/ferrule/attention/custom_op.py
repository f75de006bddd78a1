"""`run` as an operator, for graphs and autograd. It finds its wrapper's latest plan when it is executed."""

import itertools
import weakref
from typing import Any

import torch

from ferrule.attention.custom_variant import NO_ARGUMENTS
from ferrule.attention.problem import Problem
from ferrule.attention.tensor_checks import Style, result_shapes
from ferrule.errors import OperandError
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New

_wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
NO_MORE = (None, *NO_ARGUMENTS)  # the sinks, and a variant's arguments


def _launch(*values: Any) -> None:
    *results, q, q_rest, k, v, scale, rest_scale, out_scale, style, owner = values[: -len(NO_MORE)]
    number, *options = owner if isinstance(owner, tuple) else (owner,)
    if (wrapper := _wrappers.get(number)) is None:
        raise OperandError("The graph runs an attention wrapper that no longer exists.")
    for name, exported, planned in zip(Problem._fields, options, wrapper._planned().problem, strict=False):
        if exported != planned:
            raise OperandError(
                f"The program was exported with an attention plan whose {name} is {exported}, but its wrapper's plan "
                f"has {planned}. Make the wrappers in the same order as for the export, and plan with the same options."
            )
    out, lse = (*results, None)[:2]
    wrapper._run(q, q_rest, k, v, out, lse, (scale, rest_scale, out_scale), style, values[-len(NO_MORE) :])


RUN = Handwritten("attention.run", _launch, stateful=True)


def register(wrapper: Any) -> int:
    """The number by which graphs know the wrapper."""
    _wrappers[number := next(_numbers)] = wrapper
    return number


def call(
    number: int,
    problem: Problem,
    inputs: tuple[Any, ...],
    out: Any,
    lse: Any,
    scales: tuple[Any, ...],
    style: Style,
    more: tuple[Any, ...],
) -> tuple[torch.Tensor, Any]:
    out_shape, lse_shape = result_shapes(problem, inputs[0].shape[0], style)
    outputs = [New(out_shape, problem.out_dtype) if out is None else out]
    if lse is not None or style.wants_lse:
        outputs.append(New(lse_shape, torch.float32) if lse is None else lse)
    # In another process the number may be another wrapper's. A variant's handle changes with its source.
    owner = (number, *problem[:-1]) if torch.compiler.is_exporting() else number
    out, *others = RUN(outputs, *inputs, *scales, (len(outputs) > 1, *style[1:]), owner, *more)
    return out, others[0] if others else None
