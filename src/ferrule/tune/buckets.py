"""Buckets: which values of a key argument share one tuning."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.bytecode import closure_of
from ferrule.errors import SettingError, suggest
from ferrule.triton_api.code import describe, digest_of

Strategy = Callable[[Any], Any]


def is_finite_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and (isinstance(value, int) or math.isfinite(value))  # an int may be too large for a float


def log(value: Any) -> Any:
    """Round away from zero to a power of two, elementwise for a shape. Zero and non-numbers are unchanged."""
    if type(value) is int and value > 0:
        return 1 << (value - 1).bit_length()
    if isinstance(value, tuple):
        return tuple(map(log, value))
    if not is_finite_number(value) or value == 0:
        return value
    if isinstance(value, numbers.Integral):
        return log(abs(int(value))) * (1 if int(value) > 0 else -1)
    fraction, exponent = math.frexp(value)
    return math.ldexp(math.copysign(0.5, fraction), min(exponent + (abs(fraction) > 0.5), 1024))


def align32(value: Any) -> Any:
    """Round up to a multiple of 32."""
    if isinstance(value, tuple):
        return tuple(map(align32, value))
    return int(-(-value // 32) * 32) if type(value) is int or is_finite_number(value) else value


@dataclass(frozen=True)
class Bucket:
    name: str  # part of a stored result's identity
    apply: Strategy


LOG = Bucket("log", log)
_strategies: dict[str, Bucket | None] = {"default": None, "log": LOG, "align32": Bucket("align32", align32)}
_BUILT_IN = tuple(_strategies)


def function_digest(function: Any) -> str:
    """A digest of a user's function, from its code and the numbers bound to it. It is the same in every process."""
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound += [*function.args, *function.keywords.values()]
        function = function.func
    if not isinstance(function, type) and not hasattr(function, "__name__"):
        function = function.__call__
    bound += getattr(getattr(function, "__self__", None), "__dict__", {}).values()
    bound += [
        *(getattr(function, "__defaults__", None) or ()),
        *(getattr(function, "__kwdefaults__", None) or {}).values(),
    ]
    bound += closure_of(function).values() if hasattr(function, "__closure__") else ()
    body = inspect.unwrap(getattr(function, "__func__", function))
    name = describe(body) if inspect.isfunction(body) else getattr(body, "__qualname__", type(body).__qualname__)
    return digest_of(name, [value for value in bound if is_finite_number(value)])[:12]


def _custom(function: Strategy) -> Bucket:
    return Bucket(f"custom {function_digest(function)}", function)


def automatic(limit: int) -> Bucket:
    """The bucket for a key argument that took over `limit` values. Winners under another limit serve only as seeds."""
    return Bucket(f"{LOG.name} after {limit} values", log)


def register_strategy(name: str, strategy: Strategy | None = None) -> Any:
    """Register a function that maps a key's value to its bucket, for `strategy=`. Also a decorator."""
    if not isinstance(name, str) or name in _BUILT_IN:
        raise SettingError(f"A strategy needs a name of its own, not {name!r}. Built in: {', '.join(_BUILT_IN)}.")
    if strategy is None:
        return lambda function: register_strategy(name, function)
    if not callable(strategy):
        raise SettingError(f"The strategy {name!r} must be a function of one value, not {strategy!r}.")
    _strategies[name] = _custom(strategy)
    return strategy


def find_bucket(strategy: Any, kernel: str) -> Bucket | None:
    if callable(strategy):
        return _custom(strategy)
    name = "default" if strategy is None else strategy
    if not isinstance(name, str) or name not in _strategies:
        raise SettingError(f"{kernel}: {name!r} is not a strategy. {suggest(str(name), _strategies)}")
    return _strategies[name]


def resolve_buckets(strategy: Any, keys: Sequence[str], kernel: str) -> dict[str, Bucket]:
    """The keys that are bucketed, from one strategy for all, a list with one for each, or a dict by name."""
    if isinstance(strategy, list | tuple):
        if len(strategy) != len(keys):
            raise SettingError(f"{kernel}: strategy has {len(strategy)} entries, but key has {len(keys)}.")
        strategy = dict(zip(keys, strategy, strict=True))
    elif not isinstance(strategy, Mapping):
        find_bucket(strategy, kernel)
        strategy = dict.fromkeys(keys, strategy)
    for name in strategy:
        if name not in keys:
            raise SettingError(f"{kernel}: strategy names {name!r}, which is not in key={list(keys)}.")
    return {name: bucket for name, choice in strategy.items() if (bucket := find_bucket(choice, kernel))}
