"""The methods that make a Triton kernel ferrule's. Subclasses inherit them; `patch()` puts them on Triton's classes."""

import functools
from typing import Any

from torch.compiler import is_dynamo_compiling

from ferrule.launch import layers
from ferrule.launch.launcher import Launcher
from ferrule.launch.layers import HEURISTICS, JIT, TUNER, native
from ferrule.torch_api.dynamo import hidden_from_dynamo
from ferrule.triton_api import STOCK_GETITEM, STOCK_HEURISTICS_RUN, STOCK_PRUNE, Config
from ferrule.tune.call import Call, is_pruning
from ferrule.tune.tuner_node import TunerNode, start_compiles

getitem = native.with_grid


@hidden_from_dynamo
def jit_run(self: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    return native.run(self, args, kwargs, grid, warmup, JIT)


@hidden_from_dynamo
def tuner_run(self: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    return native.run(self, args, kwargs, grid, warmup, TUNER)


# Dynamo knows jit functions and tuners by their classes, but it traces through heuristics, and cannot trace C.
def heuristics_getitem(self: Any, grid: Any) -> Any:
    return STOCK_GETITEM(self, grid) if is_dynamo_compiling() else getitem(self, grid)


def heuristics_run(self: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return STOCK_HEURISTICS_RUN(self, *args, grid=grid, warmup=warmup, **kwargs)
    return native.run(self, args, kwargs, grid, warmup, HEURISTICS)


def tuner_warmup(self: Any, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
    """Compile every config that pruning leaves, in parallel, and tune nothing."""
    call = Call.for_warmup(self, args, kwargs, grid)
    configs = call.allowed({"grid": grid, **kwargs})
    compilations = start_compiles(call, configs) if len(configs) > 1 else [None] * len(configs)
    binaries = []
    for config, compilation in zip(configs, compilations, strict=True):
        if compilation:
            with call.device.made_current():
                binaries.append(compilation.finish(warmup=True))
        elif call.is_transparent:
            binaries.append(native.run(self.fn, call.args, {**kwargs, **config.all_kwargs()}, grid, True))
        else:
            binaries.append(self.fn.warmup(*args, grid=grid, **kwargs, **config.all_kwargs()))
    return binaries


@functools.wraps(STOCK_PRUNE)
def tuner_prune_configs(self: Any, kwargs: dict[str, Any]) -> list[Config]:
    """A subclass that has replaced `run` altogether prunes just before it times, so its compiles can start here."""
    configs: list[Config] = STOCK_PRUNE(self, kwargs)
    if not is_pruning() and len(configs) > 1 and "grid" in kwargs and getattr(self, "nargs", None) is not None:
        given = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        start_compiles(Call(self, tuple(self.nargs.values()), given, kwargs["grid"]), configs)
    return configs


tuner_prune_configs._ferrule_wraps = STOCK_PRUNE  # type: ignore[attr-defined]
layers.register(JIT, jit_run, Launcher)
layers.register(TUNER, tuner_run, TunerNode)
layers.register(HEURISTICS, heuristics_run)
