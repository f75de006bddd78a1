"""One call of a tuned kernel, and what each config would make of it."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.compiler.compilation import Compilation
from ferrule.errors import ArgumentError
from ferrule.hardware.devices import Device
from ferrule.launch import layers
from ferrule.launch.arguments import device_of, is_descriptor, leaves
from ferrule.launch.grids import Grid, evaluate_grid
from ferrule.launch.launcher import make_request
from ferrule.launch.signature import bind
from ferrule.locks import Lock
from ferrule.triton_api import STOCK_PRUNE, Autotuner, Config, GPUTarget, JITFunction, MockTensor, TensorWrapper
from ferrule.triton_api.binaries import Request

# Triton's `prune_configs` and `_bench` read the call from `tuner.nargs`, which all threads share.
_nargs_lock = Lock()


def is_pruning() -> bool:
    """Whether this thread is inside a tuner's method that ferrule called."""
    return _nargs_lock.is_mine()


def _without_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if is_descriptor(value):
        value = copy.copy(value)
        value.base, value.block_shape = _without_data(value.base), list(value.block_shape)
    elif isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [_without_data(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    elif hasattr(value, "data_ptr") and isinstance(getattr(value, "base", None), torch.Tensor):
        if isinstance(value, TensorWrapper):  # it holds the data a second time
            return type(value)(_without_data(value.base), value.dtype)
        value = copy.copy(value)
        value.base = _without_data(value.base)
    return value


@dataclass(frozen=True, eq=False)
class Call:
    tuner: Autotuner
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any
    warmup: bool = False

    @classmethod
    def for_warmup(cls, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> "Call":
        """A dtype may stand in for a tensor."""
        return cls(tuner, tuple(map(MockTensor.wrap_dtype, args)), kwargs, grid, warmup=True)

    @functools.cached_property
    def fn(self) -> JITFunction:
        return layers.base_function(self.tuner)

    @property
    def name(self) -> str:
        return str(self.fn.__name__)

    @functools.cached_property
    def passed(self) -> dict[str, Any]:
        """What the caller gave, by name, in the order given."""
        return {**dict(zip(self.tuner.arg_names, self.args, strict=False)), **self.kwargs}

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """Parameters only, with defaults."""
        return bind(self.fn, self.args, self.kwargs, partial=True)

    @functools.cached_property
    def device(self) -> Device:
        return device_of(self.name, self.arguments, compile_only=self.warmup)

    @property
    def run_keywords(self) -> dict[str, Any]:
        """The keywords that Triton's `run` would have been given."""
        return {"grid": self.grid, "warmup": self.warmup, **self.kwargs}

    def seen_by_hooks(self, config: Config) -> dict[str, Any]:
        return {**self.passed, **self.run_keywords, **config.all_kwargs()}

    def without_data(self) -> "Call":
        """The same call on meta tensors: safe to keep, and safe to hand to code that may write."""
        kwargs = {name: _without_data(value) for name, value in self.kwargs.items()}
        return Call(self.tuner, _without_data(self.args), kwargs, None, self.warmup)

    def check_conflicts(self, config: Config) -> None:
        if both := [name for name in config.all_kwargs() if name in self.passed]:
            raise ArgumentError(
                f"{self.name}: Conflicting meta-parameters: {', '.join(both)}. The tuner's configs set these, "
                "so leave them out of the call."
            )

    def with_nargs(self, action: Callable[[], Any]) -> Any:
        with _nargs_lock:
            before = getattr(self.tuner, "nargs", None)
            self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args, strict=False))
            try:
                return action()
            finally:
                self.tuner.nargs = before

    @property
    def is_pruned(self) -> bool:
        method = self.tuner.prune_configs
        stock = getattr(method, "__wrapped__", getattr(method, "__func__", None)) is STOCK_PRUNE
        return bool(self.tuner.early_config_prune or self.tuner.perf_model or not stock)

    def allowed(self, keywords: dict[str, Any] | None = None) -> list[Config]:
        """The configs that the kernel's own pruning leaves for these arguments."""
        if not self.is_pruned:
            return list(self.tuner.configs)
        keywords = self.run_keywords if keywords is None else keywords
        configs = list(self.with_nargs(lambda: self.tuner.prune_configs(keywords)))
        if not configs and self.tuner.perf_model:  # before 3.9, a small fractional top_k rounds down to none
            keep_one = copy.copy(self.tuner)
            keep_one.configs_top_k = 1
            return Call(keep_one, self.args, self.kwargs, self.grid, self.warmup).allowed(keywords)
        return configs

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Whether only heuristics lie between the tuner and the jit function."""
        layer = self.tuner.fn
        while layers.role_of(layer) == layers.HEURISTICS:
            layer = layer.fn
        return layers.role_of(layer) == layers.JIT

    def lowered(self, config: Config) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """What would reach the jit function, or None if a layer on the way can only be called."""
        if not self.is_transparent:
            return None
        args, kwargs = self.after_hook(config)
        kwargs = {**kwargs, **config.all_kwargs()}
        layer = self.tuner.fn
        while layers.role_of(layer) == layers.HEURISTICS:
            apply_heuristics(layer, args, kwargs, self.grid, self.warmup)
            layer = layer.fn
        return args, kwargs

    def after_hook(self, config: Config) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A config's hook often sets descriptors' block shapes, which select the binary. It is tried on copies."""
        shaped = [name for name, value in self.passed.items() if any(is_descriptor(v) for _, v in leaves(name, value))]
        if config.pre_hook is None or not shaped:
            return self.args, self.kwargs
        empty = self.without_data()
        config.pre_hook(empty.seen_by_hooks(config))
        for name in shaped:
            for (_, twin), (_, real) in zip(
                leaves(name, empty.passed[name]), leaves(name, self.passed[name]), strict=True
            ):
                if is_descriptor(twin):
                    twin.base = real.base
        values = {**self.passed, **{name: empty.passed[name] for name in shaped}}
        args = tuple(values[name] for name in self.tuner.arg_names[: len(self.args)])
        return args, {name: values[name] for name in self.kwargs}

    def request(self, config: Config, target: GPUTarget | None = None, *, general: bool = False) -> Request | None:
        """The binary that this config needs, if that can be known without launching."""
        lowered = self.lowered(config) if target or self.device.target else None
        return make_request(self.fn, *lowered, target or self.device, general=general) if lowered else None

    def start_compile(self, config: Config, *, general: bool = False) -> Compilation | None:
        """None if its binary cannot be foreseen. It is then compiled when it is launched."""
        with contextlib.suppress(Exception):
            return Compilation(request) if (request := self.request(config, general=general)) else None
        return None

    def grid_of(self, config: Config) -> Grid | None:
        lowered = self.lowered(config)
        return lowered and evaluate_grid(self.name, self.grid, bind(self.fn, *lowered), self.device.grid_limits)

    def launch(self, config: Config) -> Any:
        """Just the launch, without any hook."""
        return layers.native.run(self.tuner.fn, self.args, {**self.kwargs, **config.all_kwargs()}, self.grid, False)


def apply_heuristics(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool) -> None:
    for name, rule in layer.values.items():
        kwargs[name] = rule(
            {**dict(zip(layer.arg_names, args, strict=False)), "grid": grid, "warmup": warmup, **kwargs}
        )
