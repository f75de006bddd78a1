"""Attributes set on one module instance, which its copies, pickles and DataParallel's replicas do not get."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ferrule.torch_api.modules import REPLICATE

_KEY = "_ferrule_overrides"


def outermost(module: nn.Module, kind: type) -> list[Any]:
    """The modules of this class that are inside no other."""
    if isinstance(module, kind):
        return [module]
    return list(dict.fromkeys(each for child in module.children() for each in outermost(child, kind)))


def _restore(state: dict[str, Any]) -> dict[str, Any]:
    """An attribute that someone has wrapped or replaced since is theirs, and stays."""
    for name, (ours, earlier) in state.pop(_KEY, {}).items():
        if state.get(name) == ours:
            del state[name]
            state |= {} if earlier is None else {name: earlier}
    return state


def _plain_state(module: nn.Module) -> dict[str, Any]:
    return _restore(dict(type(module).__getstate__(module)))


def _plain_replica(module: nn.Module) -> Any:
    _restore(vars(replica := getattr(type(module), REPLICATE)(module)))
    return replica


def set_attribute(module: nn.Module, name: str, value: Any) -> None:
    state = vars(module)
    if _KEY not in state:
        state[_KEY] = {}
        set_attribute(module, "__getstate__", types.MethodType(_plain_state, module))
        set_attribute(module, REPLICATE, types.MethodType(_plain_replica, module))
    state[_KEY][name] = value, state.get(name)
    state[name] = value


def set_method(module: nn.Module, name: str, call: Callable[..., Any]) -> None:
    """`call` gets the method that it replaces, and then the arguments. Under torch.compile it is left out."""
    earlier = vars(module).get(name)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Mixed precision wraps this function, and a deep copy then binds the wrapper to another module.
        if not torch.compiler.is_compiling() and self is module:
            # The class is read in each call, since FSDP changes it.
            return call(earlier or types.MethodType(getattr(type(self), name), self), *args, **kwargs)
        if earlier is None:
            return getattr(type(self), name)(self, *args, **kwargs)
        return (earlier.func if isinstance(earlier, functools.partial) else earlier.__func__)(self, *args, **kwargs)

    # Trainer and generate read the signature. With `__wrapped__`, undoing mixed precision would remove this too.
    functools.update_wrapper(method, original := getattr(type(module), name))
    vars(method).pop("__wrapped__")
    vars(method)["__signature__"] = inspect.signature(original)
    set_attribute(module, name, types.MethodType(method, module))


def has_ours(module: nn.Module, name: str) -> bool:
    state = vars(module)
    return name in state.get(_KEY, ()) and state.get(name) == state[_KEY][name][0]


def is_unwrapped(module: nn.Module, name: str) -> bool:
    """Whether the instance's method is the class's, apart from an override of ours."""
    state = vars(module)
    method = state[_KEY][name][1] if has_ours(module, name) else state.get(name)
    return method is None or bool(method == getattr(type(module), name).__get__(module))


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether another library has replaced this instance's `forward`."""
    forward = vars(module).get("forward")
    return not (forward is None or has_ours(module, "forward") or forward == type(module).forward.__get__(module))


def remove_all(module: nn.Module) -> None:
    _restore(vars(module))
