"""Schedules as JSON. Unlike a pickle, it can name only PyTorch's operators, arithmetic and the fuser's own records."""

import dataclasses
import enum
import functools
import inspect
import math
import operator
import sys
from typing import Any

import torch

from ferrule.torch_api.operators import OpOverload

_ARITHMETIC = {
    operator: "add and_ eq floordiv ge getitem gt le lt mod mul ne neg not_ or_ pow sub truediv",
    math: "ceil floor sqrt trunc",
    torch: "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum",
}


class Unencodable(Exception):
    """A value that has no plain form, such as a tensor or a custom operator."""


@functools.cache
def _constants() -> dict[str, Any]:
    found = {f"{x.__name__}.{name}": getattr(x, name) for x, names in _ARITHMETIC.items() for name in names.split()}
    kinds = (torch.dtype, torch.layout, torch.memory_format)
    return found | {str(each): each for each in list(vars(torch).values()) if type(each) in kinds}


def _binding(name: str) -> Any:
    """PyTorch's function for the ATen operator of this name, if there is one."""
    function = vars(torch).get(name)
    is_binding = inspect.isbuiltin(function) or getattr(function, "__module__", None) == "torch.functional"
    return function if is_binding and hasattr(torch.ops.aten, name) else None


def _is_record(kind: Any) -> bool:
    if not isinstance(kind, type) or not kind.__module__.startswith("ferrule."):
        return False
    return hasattr(kind, "_fields") or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)


def _fields(record: Any) -> list[Any]:
    if dataclasses.is_dataclass(record):
        return [getattr(record, field.name) for field in dataclasses.fields(record)]
    return [record.value] if isinstance(record, enum.Enum) else list(record)


def encode(value: Any) -> Any:
    """Whatever JSON lacks becomes a list that starts with a tag."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if _is_record(kind):
        return ["record", kind.__module__, kind.__name__, *map(encode, _fields(value))]
    if kind in (list, tuple, dict):
        return [kind.__name__, *map(encode, value.items() if kind is dict else value)]
    if kind is torch.device:
        return ["device", str(value)]
    if kind is OpOverload and value.namespace in ("aten", "prims"):
        return ["operator", *str(value).split(".")]
    if name := next((name for name, each in _constants().items() if each is value), None):
        return ["constant", name]
    if _binding(getattr(value, "__name__", "")) is value:
        return ["binding", value.__name__]
    raise Unencodable(f"it holds {getattr(value, '__name__', kind)}")


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    match data:
        case ["list" | "tuple" | "dict" as name, *items]:
            return {"list": list, "tuple": tuple, "dict": dict}[name](map(decode, items))
        case ["record", module, name, *fields] if _is_record(kind := vars(sys.modules[module])[name]):
            return kind(*map(decode, fields))
        case ["device", name]:
            return torch.device(name)
        case ["operator", "aten" | "prims" as namespace, name, overload]:
            if type(found := getattr(getattr(getattr(torch.ops, namespace), name), overload)) is OpOverload:
                return found
        case ["binding", name] if found := _binding(name):
            return found
        case ["constant", name]:
            return _constants()[name]
    raise ValueError(f"unknown data: {data[:3]}")
