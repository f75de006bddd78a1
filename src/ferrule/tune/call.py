"""One call of a tuned kernel, and the arguments, grid and binary that each config gives it."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.compiler.compilation import Compilation
from ferrule.errors import ArgumentError
from ferrule.hardware.runtime import Device
from ferrule.launch import layers
from ferrule.launch.arguments import device_of, is_descriptor, leaves, with_tensors
from ferrule.launch.grids import Grid, evaluate_grid
from ferrule.launch.launcher import make_request
from ferrule.launch.signature import bind
from ferrule.locks import Lock
from ferrule.triton_api import Autotuner, Config, GPUTarget, JITFunction, MockTensor, is_stock
from ferrule.triton_api.binaries import Request
from ferrule.tune.isolation import CopyOnWrite, check_hook, outside_callers_modes, without_writes

# Triton's `prune_configs` and `_bench` read the call from `tuner.nargs`, which all threads share.
_nargs_lock = Lock()


def is_pruning() -> bool:
    """Whether this thread is inside a tuner's method that ferrule called."""
    return _nargs_lock.is_mine()


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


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
        """The arguments that the caller passed, by name, in the order given."""
        return {**dict(zip(self.tuner.arg_names, self.args, strict=False)), **self.kwargs}

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """The kernel's parameters with their values, defaults included. Launch options are left out."""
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

    def with_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        """The same call on other tensors. A tensor that is a parameter's default is converted too."""
        defaults = {name: value for name, value in self.arguments.items() if name not in self.passed}
        given = {**{name: value for name, value in defaults.items() if isinstance(value, torch.Tensor)}, **self.kwargs}
        kwargs = {name: with_tensors(value, convert) for name, value in given.items()}
        return Call(self.tuner, with_tensors(self.args, convert), kwargs, self.grid, self.warmup)

    def without_data(self, *, keep_device: bool = False) -> "Call":
        """The same call on meta tensors: safe to keep, and safe to hand to code that may write."""
        with outside_callers_modes():
            kwargs = {name: with_tensors(value, _on_meta) for name, value in self.kwargs.items()}
            idle = Call(self.tuner, with_tensors(self.args, _on_meta), kwargs, None, self.warmup)
        if keep_device:
            vars(idle)["device"] = self.device
        return idle

    @functools.cached_property
    def descriptors(self) -> list[str]:
        """The arguments that are or hold descriptors."""
        return [name for name, value in self.passed.items() if any(is_descriptor(v) for _, v in leaves(name, value))]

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
        stock = is_stock(getattr(method, "_ferrule_wraps", getattr(method, "__func__", None)))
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

    def lowered(self, config: Config, *, hooked: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments that would reach the jit function, or None if they cannot be known without launching.

        `hooked` says that this is a trial's call, on which the config's hook has already run.
        """
        given = (self.args, self.kwargs) if hooked else self.after_hook(config) if self.is_transparent else None
        if given is None or not self.is_transparent:
            return None
        args, kwargs = given[0], {**given[1], **config.all_kwargs()}
        is_direct = hooked or self.tuner.fn is self.fn
        return self._derived(args, kwargs) if is_direct else without_writes(self._derived, args, kwargs)

    def _derived(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        layer = self.tuner.fn
        while layers.role_of(layer) == layers.HEURISTICS:
            apply_heuristics(layer, args, kwargs, self.grid, self.warmup)
            layer = layer.fn
        return args, kwargs

    def after_hook(self, config: Config) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments as the config's hook leaves them, or None if the hook fails on meta tensors.

        A hook often sets descriptors' block shapes, which select the binary.
        """
        if config.pre_hook is None or not (shaped := self.descriptors):
            return self.args, self.kwargs
        empty = self.without_data()
        try:
            check_hook(config.pre_hook)
            with outside_callers_modes():
                CopyOnWrite(None).run(config.pre_hook, empty.seen_by_hooks(config))
        except Exception:
            return None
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
        """The compile request for this config, if it can be known without launching."""
        lowered = self.lowered(config) if target or self.device.target else None
        return make_request(self.fn, *lowered, target or self.device, general=general) if lowered else None

    def start_compile(self, config: Config, *, general: bool = False) -> Compilation | None:
        """None if the binary cannot be known without launching. It is then compiled at the launch."""
        with contextlib.suppress(Exception):
            return Compilation(request) if (request := self.request(config, general=general)) else None
        return None

    def grid_of(self, config: Config, *, hooked: bool = False) -> Grid | None:
        lowered = self.lowered(config, hooked=hooked)
        if lowered is None:
            return None
        evaluate = functools.partial(
            evaluate_grid, self.name, self.grid, bind(self.fn, *lowered), self.device.grid_limits
        )
        return evaluate() if hooked or not callable(self.grid) else without_writes(evaluate)

    def launch(self, config: Config) -> Any:
        """Just the launch, without any hook."""
        return layers.native.run(self.tuner.fn, self.args, {**self.kwargs, **config.all_kwargs()}, self.grid, False)


def apply_heuristics(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool) -> None:
    for name, rule in layer.values.items():
        kwargs[name] = rule(
            {**dict(zip(layer.arg_names, args, strict=False)), "grid": grid, "warmup": warmup, **kwargs}
        )
