"""The options of a race, and the cache key under which back ends are benchmarked against each other."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ferrule.backends.binding import SINGLETONS, Parameters, leaves, records_gradients
from ferrule.backends.guard_analysis import is_library
from ferrule.backends.rules import Rules
from ferrule.bytecode import closure_of, globals_of, names_in
from ferrule.errors import SettingError
from ferrule.hardware.runtime import Device
from ferrule.launch.layers import base_function
from ferrule.store.records import Family, Problem, to_json
from ferrule.triton_api import KernelInterface
from ferrule.triton_api.binaries import compiler_build
from ferrule.triton_api.code import code_of, describe, digest_of
from ferrule.triton_api.references import as_jit_callable
from ferrule.tune.buckets import Bucket, is_finite_number, resolve_buckets
from ferrule.tune.candidates import plain
from ferrule.tune.tuning_key import timer_name

# One part of the key: (parameter, name of the leaf in it, its value or a tensor's shape, strides, dtype).
Fact = tuple[str, str, Any, tuple[int, ...], str]
# A call that autograd records has a separate winner: the fastest for other calls may have no backward.
GRADIENTS: Fact = ("", "gradients=", True, (), "")


@dataclass(frozen=True)
class RaceOptions:
    key: tuple[str, ...]
    buckets: dict[str, Bucket]
    writes: tuple[str, ...] | None  # None: any argument may be written
    scratch: tuple[str, ...]
    tolerance: float | None

    @property
    def constants(self) -> dict[str, Any]:
        """The options that are part of a stored problem's identity."""
        return {"tolerance=": self.tolerance, "scratch=": self.scratch, "writes=": self.writes}


def read_options(
    parameters: Parameters, key: Any, strategy: Any, writes: Any, scratch: Any, tolerance: Any
) -> RaceOptions:
    if tolerance is not None and not (is_finite_number(tolerance) and 0 <= tolerance < math.inf):
        raise SettingError(f"{parameters.owner}: tolerance must be a number of at least 0, not {tolerance!r}.")
    scratch = parameters.select("scratch", scratch)
    names = tuple(n for n in parameters.names if n not in scratch) if key is None else parameters.select("key", key)
    as_given = key if isinstance(key, list | tuple) else names  # a list of strategies goes by this order
    writes = None if writes is None else (*parameters.select("writes", writes), *scratch)
    buckets = resolve_buckets(strategy, as_given, parameters.owner)
    return RaceOptions(names, buckets, writes, scratch, None if tolerance is None else float(tolerance))


def facts_of(key: tuple[str, ...], arguments: dict[str, Any]) -> tuple[Fact, ...]:
    """The parts of a call's key, as plain constants for Dynamo. Floats are left out: a scale changes no timing."""
    facts: list[Fact] = [GRADIENTS] if records_gradients(arguments) else []
    for parameter in key:
        for name, value in leaves(parameter, arguments[parameter]):
            if isinstance(value, torch.Tensor) and not value.is_nested:
                strides = tuple(value.stride()) if value.layout == torch.strided else ()
                facts.append((parameter, name, tuple(value.shape), strides, str(value.dtype)))
            elif value is None or isinstance(value, (bool, int, str, torch.SymInt, *SINGLETONS)):
                facts.append((parameter, name, value, (), ""))
    return tuple(facts)


def numbers_in(facts: tuple[Fact, ...]) -> list[Any]:
    sizes = [size for _, _, value, strides, dtype in facts for size in ((*value, *strides) if dtype else (value,))]
    return [size for size in sizes if isinstance(size, (int, torch.SymInt))]


def problem_of(family: Family, options: RaceOptions, facts: tuple[Fact, ...]) -> Problem:
    key, buckets, dtypes = {}, {}, {}
    constants = options.constants
    for parameter, name, value, strides, dtype in facts:
        if bucket := options.buckets.get(parameter):
            value, buckets[name] = bucket.apply(value), bucket.name
        key[name] = plain(value)
        if dtype:
            dtypes[name] = dtype
            # Layout affects a library's speed mostly through which axis is contiguous.
            constants[f"dense axis of {name}"] = max((at for at, step in enumerate(strides) if step == 1), default=None)
    return Problem(family, to_json(key), to_json(buckets), to_json(dtypes), to_json(constants))


def _named_by(values: Iterable[Any], attributes: frozenset[str], found: dict[Any, Any]) -> None:
    """Collect the objects that functions refer to by name. The contents of caches and lists are not followed, since
    they differ between runs and the digest must not."""
    for value in values:
        mark = id(value) if isinstance(value, FunctionType) else (id(value), attributes)
        if mark in found:
            continue
        found[mark] = value
        if isinstance(value, functools.partial):
            _named_by([value.func], attributes, found)
        elif isinstance(value, MethodType):
            own = (
                names_in(value.__func__.__code__).attributes if isinstance(value.__func__, FunctionType) else attributes
            )
            _named_by([value.__func__, value.__self__], own, found)
        elif isinstance(value, FunctionType):
            if not is_library(value.__globals__.get("__name__")):
                named = [*globals_of(value).values(), *closure_of(value).values()]
                _named_by(named, names_in(value.__code__).attributes, found)
        elif not (isinstance(value, ModuleType) and is_library(value.__name__)):
            members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            _named_by(map(members.get, attributes), attributes, found)


def _code(rules: Rules) -> str:
    """A digest of the back ends' code, with the helpers and kernels that they name."""
    parts, found = set(), dict[Any, Any]()
    runs = [backend.run for backend in rules.backends]
    calls = [MethodType(call, run) for run in runs if isinstance(call := type(run).__call__, FunctionType)]
    _named_by([*runs, *calls], frozenset(), found)
    for value in found.values():
        if isinstance(value, KernelInterface) or as_jit_callable(value):
            parts.add(code_of(as_jit_callable(value) or base_function(value)).digest)
        elif isinstance(value, FunctionType):
            parts.add(describe(value.__code__))
    own = {backend.name: describe(backend.run) for backend in rules.backends if hasattr(backend.run, "__code__")}
    return digest_of(sorted(backend.name for backend in rules.backends), sorted(own.items()), sorted(parts))


def family_of(rules: Rules, device: Device) -> Family:
    code = digest_of(_code(rules), torch.__version__.partition("+")[0])  # a back end may be torch's own kernels
    timer = timer_name(own=False, on_gpu=device.target is not None)
    return Family(rules.name, code, device.model, compiler_build(device.target), timer)
