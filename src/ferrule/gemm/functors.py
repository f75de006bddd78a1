"""The functors that callers give as a prologue or an epilogue, in the three forms that a call may need.

A functor is a scalar jit function, the definition of a pointwise operator, or an operator of `ferrule.ops`.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.codegen.definition import Elementwise
from ferrule.codegen.pointwise import pointwise
from ferrule.errors import ArgumentError, FerruleError
from ferrule.gemm.prologues import rms_weighted
from ferrule.op import registry
from ferrule.triton_api.inlining import inline_form

RMS_NORM = rms_weighted._ferrule_handle = "ops.rms_norm"


def is_rms_norm(functor: Any) -> bool:
    return (form := inline_form(functor)) is not None and form.handle == RMS_NORM


def jit_function(functor: Any) -> Any:
    """What the GEMM kernel calls. Anything that is no functor is returned as it is, for the checks to name."""
    if isinstance(functor, Elementwise):
        return functor.functions[0]
    form = inline_form(functor)
    return functor if form is None else form.epilogue


def handle_of(function: Any) -> str | None:
    """A jit function's name in a graph: that of a pointwise operator made from it, which the graph keeps alive."""
    if function is not None and not hasattr(function, "_ferrule_handle"):
        operator = pointwise(function)
        function._ferrule_handle = registry.find(operator._graph_handle).handle
    return None if function is None else str(function._ferrule_handle)


def named(handle: str | None) -> Any:
    if handle is None:
        return None
    if ":" not in handle:  # as "ops.silu"
        return pkgutil.resolve_name(f"ferrule.{handle}")
    definition = registry.find(handle)
    definition.functions[0]._ferrule_handle = handle
    return definition


def function_named(handle: str | None) -> Any:
    return rms_weighted if handle == RMS_NORM else jit_function(named(handle))


_as_operator = functools.lru_cache(maxsize=256)(pointwise)


def _run_library_operator(operator: Any, function: Any, x: torch.Tensor, operands: Sequence[Any]) -> Any:
    """In a kernel, numbers and tensors may stand for each other. The operator itself, which has the backward, is as
    strict as PyTorch's."""
    names = function.arg_names[1:]  # some may take keywords only
    if len(operands) > len(names):
        raise ArgumentError(f"matmul: {function.__name__} takes {len(names)} operand(s), not {len(operands)}.")
    with contextlib.suppress(FerruleError):
        return operator(x, **dict(zip(names, operands, strict=False)))
    with contextlib.suppress(FerruleError):
        tensors = (x.new_full((), each) if type(each) in (int, float) else each for each in operands)
        return operator(x, **dict(zip(names, tensors, strict=False)))
    return _as_operator(function)(x, *operands)


def run_alone(functor: Any, x: torch.Tensor, operands: Sequence[Any]) -> Any:
    """Calls the functor as an operator of its own, with no autocast, as in the GEMM kernel."""
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return run_alone(functor, x, operands)
    if is_rms_norm(functor):
        return functor(x, (x.shape[-1],), *operands)
    if form := inline_form(functor):
        return _run_library_operator(functor, form.epilogue, x, operands)
    return (functor if isinstance(functor, Elementwise) else named(handle_of(functor)))(x, *operands)
