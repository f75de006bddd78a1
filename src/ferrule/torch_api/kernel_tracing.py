"""How `torch.compile` traces the launch of a Triton kernel. Nothing here imports Dynamo before the program has."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_TRACER_MODULE = "torch._higher_order_ops.triton_kernel_wrap"
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(value: Any, descriptor: Callable[[Any, list[int]], Any]) -> Any:
    """The fake tensor, number or symbol that one of Dynamo's variables stands for.

    `descriptor` makes a tensor descriptor from a tensor and a block shape.
    """
    inner = functools.partial(example_of, descriptor=descriptor)
    if isinstance(value, tuple):
        return tuple(map(inner, value))
    if not hasattr(value, "is_python_constant"):
        return value
    if value.is_python_constant():
        return value.as_python_constant()
    if isinstance(getattr(value, "items", None), list):
        return tuple(map(inner, value.items))
    if hasattr(value, "block_shape"):
        return descriptor(inner(value.tensor), list(inner(value.block_shape)))
    return value.as_proxy().node.meta["example_value"]


def hint_of(value: Any) -> Any:
    """A symbol's present value, without tying the graph to it."""
    if type(value) in (tuple, torch.Size):
        return tuple(map(hint_of, value))
    return value.node.hint if isinstance(value, SYMBOLS) else value


def kernel_of(variable: Any) -> Any:
    return variable.kernel


def with_kernel(tracer: Any, variable: Any, kernel: Any) -> Any:
    """A copy of the variable that launches another kernel on the same grid."""
    variable = copy.copy(variable)
    tracer.init_variable(variable, kernel, None, variable.grid)
    return variable


def current_translator() -> Any:
    """Dynamo's translator of the frame that this thread is tracing, or None."""
    frontend = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(getattr(frontend, "tls", None), "current_tx", None)
    return None if translator is None or torch._guards.TracingContext.try_get() is None else translator


def guard_attribute(translator: Any, module: str, holder: str, name: str) -> None:
    """Has the graph traced again once `module.holder.name` has another value."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = AttrSource(AttrSource(translator.import_source(module), holder), name)
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def intercept_launches(hook: Callable[..., Any]) -> None:
    """Once the tracer is loaded, has it call `hook(trace, tracer, variable, args, kwargs, tx)` in place of `trace`."""
    if hasattr(sys.modules.get(_TRACER_MODULE), "TritonHOPifier"):
        _install(hook)


@functools.cache
def _install(hook: Callable[..., Any]) -> None:
    tracer_class = getattr(sys.modules[_TRACER_MODULE], "TritonHOPifier", None)
    trace = getattr(tracer_class, "call_triton_kernel", None)
    if tracer_class is not None and trace is not None:

        @functools.wraps(trace)
        def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any) -> Any:
            return hook(trace, self, variable, args, kwargs, tx)

        tracer_class.call_triton_kernel = call_triton_kernel
