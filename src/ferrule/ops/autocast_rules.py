"""Gives the library's functions the conversions that autocast gives PyTorch's."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from ferrule.codegen.operator import Operator
from ferrule.launch.layers import native
from ferrule.op.autocast import Policy, converted
from ferrule.torch_api.dynamo import hidden_from_dynamo
from ferrule.torch_api.modes import is_any_autocast_enabled
from ferrule.torch_api.operators import has_kernel, has_kernel_for, schemas_of

Function = Callable[..., Any]
# PyTorch says which operators have a rule, but not which rule. Operators that are not named here go to float32.
_POLICIES: dict[str, Policy] = {"prelu": "lower", "addcmul": "widest", "addcdiv": "widest", "atan2": "widest"}
_POLICIES |= dict.fromkeys(("scatter_add", "index_put", "cat", "stack"), "widest")
# The ATen operator whose rule applies, where it has another name.
_ATEN_NAMES = {"vector_norm": "linalg_vector_norm", "square": "pow"}


def _has_rule(aten_name: str, device_type: str) -> bool:
    names = (f"{each.name}.{each.overload_name}".rstrip(".") for each in schemas_of(f"aten::{aten_name}"))
    return any(has_kernel(name) and has_kernel_for(name, f"Autocast{device_type.upper()}") for name in names)


@native.switch_natively
class Autocasting:
    """A library function under autocast. While autocast is off, calls reach it with no Python frame in between."""

    _switch = staticmethod(is_any_autocast_enabled)

    def __init__(self, name: str, function: Function, device_types: tuple[str, ...]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name, self._off, self._device_types = name, function, device_types
        self._policy = _POLICIES.get(name, "float32")
        if isinstance(function, Operator):
            self.source, self.explain = function.source, function.explain

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        # As in PyTorch, out= and dtype= override autocast.
        if kwargs.get("out") is None and not any(isinstance(each, torch.dtype) for each in values):
            for device_type in self._device_types:
                values = converted(self._policy, device_type, values)
        return self._off(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    @hidden_from_dynamo
    def _on(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<function ferrule.ops.{self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"ferrule.ops:{self._name}",)  # copied and pickled by name, as a function is


def with_autocast(name: str, function: Function) -> Function:
    """Wraps the function if PyTorch has an autocast rule for it. Routing runs beneath autocast, and needs none."""
    device_types = tuple(each for each in ("cpu", "cuda") if _has_rule(_ATEN_NAMES.get(name, name), each))
    return Autocasting(name, function, device_types) if device_types else function
