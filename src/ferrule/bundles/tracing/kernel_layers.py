"""Follows a traced `kernel[grid](...)` down through its heuristics and tuners."""

import functools
from typing import Any

from ferrule.bundles.tracing import paths
from ferrule.bundles.tracing.launches import launch_function
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.bundles.tracing.tuners import launch_tuned
from ferrule.launch import layers
from ferrule.launch.arguments import pointers
from ferrule.symbolic.symbols import node_of
from ferrule.symbolic.trace import Inexpressible
from ferrule.triton_api import STOCK_TUNER_RUN
from ferrule.tune.call import apply_heuristics

_LAID_OUT_OTHERWISE = (
    "a kernel is given an operator's result that would not be row-major. Allocate it, and pass it as out="
)


def launch(tracer: Tracer, layer: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    path = paths.current()
    path.note(layers.base_function(layer).__name__, grid, args, kwargs)
    if not path.depth:  # the launch is the function's own, and not an operator's
        for _, x in pointers({"args": args, "kwargs": (*kwargs.values(),)}):
            path.require(node_of(getattr(x, "as_in_python", True)), _LAID_OUT_OTHERWISE)
    path.aside(functools.partial(_lower, tracer, layer, grid, args, kwargs))


def _lower(tracer: Tracer, layer: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    role = layers.TUNER if getattr(layer.run, "__func__", None) is STOCK_TUNER_RUN else layers.role_of(layer)
    if role == layers.JIT:
        launch_function(tracer, layer, grid, args, kwargs)
    elif role == layers.TUNER:
        launch_tuned(tracer, functools.partial(_lower, tracer), layer, grid, args, kwargs)
    elif role == layers.HEURISTICS:
        apply_heuristics(layer, args, kwargs := dict(kwargs), grid, False)
        _lower(tracer, layer.fn, grid, args, kwargs)
    else:
        name = layers.base_function(layer).__name__
        raise Inexpressible(f"{name} is wrapped in a {type(layer).__name__}, which has a `run` of its own")
