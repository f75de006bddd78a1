"""Tracing for one kind of device: it is handed a function's launches, and collects the binaries."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from ferrule.bundles.tracing import paths
from ferrule.bundles.tracing.binaries import Binary
from ferrule.bundles.tracing.expressions import MULTIPROCESSORS
from ferrule.bundles.tracing.launches import launch_function
from ferrule.bundles.tracing.paths import Inexpressible
from ferrule.bundles.tracing.pointwise import call_pointwise
from ferrule.bundles.tracing.products import call_product
from ferrule.bundles.tracing.symbols import Symbol, node_of
from ferrule.bundles.tracing.tuners import launch_tuned
from ferrule.errors import ExportError
from ferrule.generate.calls import Calls
from ferrule.hardware import properties
from ferrule.launch import layers
from ferrule.launch.arguments import pointers
from ferrule.products.calls import CALLS
from ferrule.store.records import Family
from ferrule.triton_api import STOCK_TUNER_RUN, GPUTarget, JITFunction
from ferrule.triton_api.binaries import Request
from ferrule.tune.call import apply_heuristics
from ferrule.tune.candidates import plain
from ferrule.tune.neighbours import Neighbours

MAX_BINARIES = 2048
_SOME_MULTIPROCESSORS = 132
_LAID_OUT_OTHERWISE = (
    "a kernel is given an operator's result that would not be row-major. Allocate it, and pass it as out="
)


class Tracer:
    """`is_live`: the device is the current one. `is_ahead`: only start the compiles that a first call will need."""

    def __init__(self, target: GPUTarget, model: str, *, is_live: bool = False, is_ahead: bool = False) -> None:
        self.target, self.model, self.is_live, self.is_ahead = target, model, is_live, is_ahead
        self.here = dataclasses.replace(properties.device(target), multiprocessors=Symbol(MULTIPROCESSORS))  # type: ignore[arg-type]
        count = re.search(r"(\d+) SMs\)$", model)
        self.usual_multiprocessors = int(count[1]) if count else _SOME_MULTIPROCESSORS
        self.neighbours: Callable[[Family, str], Neighbours] = functools.cache(Neighbours)
        self.untuned: dict[str, None] = {}
        self.has_winners = False
        self.homes: set[str] = set()
        self.wanted: dict[Binary, None] = {}
        self._binaries: dict[tuple[int, str], Binary] = {}

    def binary(self, request: Request, config: dict[str, Any]) -> Binary:
        key = id(request.fn), request.key
        if key not in self._binaries:
            shown = {
                name: value.__name__ if isinstance(value, JITFunction) else plain(value)
                for name, value in config.items()
            }
            self._binaries[key] = Binary(request, shown, self.here.shared_memory)
        return self._binaries[key]

    def want(self, binary: Binary) -> None:
        self.wanted[binary] = None

    def start_compiles(self) -> None:
        if len(self.wanted) > MAX_BINARIES:
            raise ExportError(
                f"The export needs over {MAX_BINARIES} binaries for one device. Assert what rules some out."
            )
        for binary in self.wanted:
            binary.start()

    def pause_compiles(self) -> None:
        for binary in self.wanted:
            binary.pause()

    def launch(self, layer: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        path = paths.current()
        path.note(layers.base_function(layer).__name__, grid, args, kwargs)
        if not path.depth:  # the launch is the function's own, and not an operator's
            for _, x in pointers({"args": args, "kwargs": (*kwargs.values(),)}):
                path.require(node_of(getattr(x, "as_in_python", True)), _LAID_OUT_OTHERWISE)
        path.aside(functools.partial(self.lower, layer, grid, args, kwargs))

    def lower(self, layer: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        role = layers.TUNER if getattr(layer.run, "__func__", None) is STOCK_TUNER_RUN else layers.role_of(layer)
        if role == layers.JIT:
            launch_function(self, layer, grid, args, kwargs)
        elif role == layers.TUNER:
            launch_tuned(self, layer, grid, args, kwargs)
        elif role == layers.HEURISTICS:
            apply_heuristics(layer, args, kwargs := dict(kwargs), grid, False)
            self.lower(layer.fn, grid, args, kwargs)
        else:
            name = layers.base_function(layer).__name__
            raise Inexpressible(f"{name} is wrapped in a {type(layer).__name__}, which has a `run` of its own")

    def call(self, table: layers.Table, key: object, *call: Any) -> Any:
        paths.current().note(*call)
        if table is CALLS:
            return call_product(self, call[0], call[1]["out"])
        if isinstance(table, Calls):
            return call_pointwise(table, *call)
        raise Inexpressible(
            "it calls something other than `kernel[grid](...)`, an elementwise operator or `ferrule.matmul`"
        )
