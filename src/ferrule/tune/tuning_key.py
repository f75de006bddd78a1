"""Derives a call's tuning key, and its problem in the store, from its arguments."""

import functools
import json
from collections.abc import Callable, Container
from typing import Any

import torch

from ferrule import log
from ferrule.launch.arguments import is_descriptor, leaves, pointers
from ferrule.launch.layers import native
from ferrule.settings import current
from ferrule.store.records import Family, Problem, to_json
from ferrule.triton_api import JITFunction
from ferrule.triton_api.binaries import compiler_build
from ferrule.triton_api.code import code_of, describe, digest_of
from ferrule.tune.buckets import LOG, Bucket, automatic, is_finite_number
from ferrule.tune.call import Call
from ferrule.tune.candidates import plain
from ferrule.tune.trials import has_own_timing

Key = tuple[Any, ...]
_NATIVE_LOG = functools.partial(native.log_bucket, LOG.apply)


def inner_heuristics(call: Call) -> list[str]:
    layer, rules = call.tuner.fn, []
    while layer is not None and layer is not call.fn:
        rules += [f"{name}={describe(rule)}" for name, rule in getattr(layer, "values", {}).items()]
        layer = getattr(layer, "fn", None)
    return rules


def family_code(fn: JITFunction, rules: list[str]) -> str:
    return digest_of(code_of(fn).digest, rules) if rules else code_of(fn).digest


def timer_name(*, own: bool, on_gpu: bool) -> str:
    return "do_bench" if own else "events" if on_gpu else "clock"


def family_of(call: Call) -> Family:
    code, target = family_code(call.fn, inner_heuristics(call)), call.device.target
    timer = timer_name(own=has_own_timing(call), on_gpu=target is not None)
    return Family(call.name, code, call.device.model, compiler_build(target), timer)


def _without_pointers(value: Any) -> Any:
    """Replaces tensors by descriptions. A tensor in a key would be kept alive, and would match only itself."""
    if isinstance(value, tuple) and any(pointers({"": value})):
        return tuple(map(_without_pointers, value))
    return describe(value) if hasattr(value, "data_ptr") or is_descriptor(value) else value


def fixes_sizes(problem: Problem, fn: JITFunction, arguments: dict[str, Any]) -> bool:
    """Whether all calls that share this problem have the same sizes: each integer argument is in the key, unbucketed,
    and no size can come from a tensor or a heuristic instead."""
    sized = {name for name, value in arguments.items() if any(_is_size(leaf) for _, leaf in leaves(name, value))}
    is_plain = all(getattr(value.dtype, "is_floating_point", False) for _, value in pointers(arguments))
    is_whole = all(p.is_constexpr or p.name in arguments for p in fn.params)
    return problem.buckets == "{}" and is_plain and is_whole and bool(sized) and sized <= json.loads(problem.key).keys()


def _is_size(value: Any) -> bool:
    return is_descriptor(value) or (isinstance(value, int | torch.SymInt) and not isinstance(value, bool))


class Keys:
    def __init__(self, names: list[str], buckets: dict[str, Bucket]) -> None:
        self.names, self.buckets = names, dict(buckets)
        self.automatic = False
        self._seen: dict[str, set[Any]] = {name: set() for name in names if name not in buckets}

    def _value(self, name: str, value: Any) -> Any:
        return self.buckets[name].apply(value) if name in self.buckets else value

    def key(self, call: Call, *, raw: bool = False) -> Key:
        """The key as Triton builds it, because subclasses read and write `cache` under such keys."""
        given = {name: value for name, value in call.passed.items() if name in call.tuner.arg_names}
        values = [given[name] if raw else self._value(name, given[name]) for name in self.names if name in given]
        values = [_without_pointers(value) for value in values]
        return *values, *(str(value.dtype) for value in given.values() if hasattr(value, "dtype"))

    def values(self, call: Call) -> dict[str, Any]:
        """The key arguments by name, including the defaults that Triton's key leaves out."""
        return {name: self._value(name, call.arguments[name]) for name in self.names if name in call.arguments}

    def show(self, call: Call) -> str:
        shown = [f"{name}{'~' if name in self.buckets else '='}{value}" for name, value in self.values(call).items()]
        dtypes = dict.fromkeys(str(value.dtype).removeprefix("torch.") for _, value in pointers(call.arguments))
        return " ".join([*shown, *dtypes])

    def problem(self, call: Call, family: Family) -> Problem:
        declared = {p.name for p in call.fn.params if p.is_constexpr} - set(self.names)
        constants = {
            name: plain(value)
            for name, value in {**call.kwargs, **call.arguments}.items()
            if name in declared or value is None or name not in call.tuner.arg_names
        }
        return Problem(
            family,
            key=to_json({name: plain(value) for name, value in self.values(call).items()}),
            buckets=to_json({name: bucket.name for name, bucket in self.buckets.items()}),
            dtypes=to_json({name: str(value.dtype) for name, value in pointers(call.arguments)}),
            constants=to_json({name: value for name, value in constants.items() if name not in self.names}),
        )

    def native_buckets(self, names: list[str]) -> tuple[Callable[[Any], Any] | None, ...]:
        functions = (self.buckets[name].apply if name in self.buckets else None for name in names)
        return tuple(_NATIVE_LOG if each is LOG.apply else each for each in functions)

    def limit_variety(self, call: Call, auto_bucketed: Container[tuple[str, str]]) -> None:
        """Give buckets to a numeric key argument that keeps changing, or every call would start a sweep.

        `auto_bucketed` pairs arguments with the buckets that earlier processes gave them.
        """
        limit = current().max_key_values
        bucket = automatic(limit)
        for name, seen in list(self._seen.items()):
            value = call.arguments.get(name)
            if all(map(is_finite_number, value if isinstance(value, tuple) else [value])):
                seen.add(value)
            if (len(seen) > limit or (name, bucket.name) in auto_bucketed) and self._seen.pop(name, None) is not None:
                self.buckets, self.automatic = {**self.buckets, name: bucket}, True
                log.logger.warning(
                    "%s: the key argument %r keeps changing (over %d values), so from now on it is tuned once for "
                    "each power of two. Pass strategy= to ferrule.autotune to choose, or raise max_key_values.",
                    *(call.name, name, limit),
                )
