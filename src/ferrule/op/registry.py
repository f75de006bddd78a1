"""Operators' definitions, by the handles that traced graphs and saved programs hold.

A built-in operator's handle starts with the public name that imports it, as "quant.fp8_quantize" does. A user's handle
is "module:name#number~digest". The module may have moved since a program was saved, or the source changed.
"""

import collections
import hashlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ferrule.errors import OperandError
from ferrule.locks import Lock
from ferrule.op.backward_rules import Backward
from ferrule.triton_api import JITFunction


class Registered(Protocol):
    """The interface that the custom op needs of an operator."""

    name: str  # for errors
    handle: str

    @property
    def backward(self) -> Backward | None: ...

    def fill(self, arguments: Sequence[Any], outputs: Sequence[torch.Tensor]) -> object:
        """Launches the kernels, on tensors that have memory."""


_lock = Lock()
_defined: collections.Counter[str] = collections.Counter()
_live: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
# A graph may outlive every other reference to its operators.
_in_graphs: dict[str, Any] = {}


def register(name: str, definition: Registered, digest: str = "") -> str:
    """Returns the handle. Operators of one name are numbered in the order of their definition."""
    with _lock:
        handle = f"{name}#{_defined[name]}{digest}"
        _defined[name] += 1
        _live[handle] = definition
    return handle


def register_users(functions: Sequence[JITFunction], definition: Registered) -> str:
    """Registers a user's operator that is generated from these functions."""
    modules = "+".join(function.__module__ for function in functions)
    names = "+".join(function.__qualname__ for function in functions)
    digest = hashlib.sha256("".join(function.src for function in functions).encode()).hexdigest()[:16]
    return register(f"{modules}:{names}", definition, f"~{digest}")


def registered() -> list[Any]:
    with _lock:
        return list(_live.values())


def _look_up(handle: str) -> Any:
    if (definition := _live.get(handle)) is not None:
        return definition
    if ":" not in handle:
        getattr(sys.modules["ferrule"], handle.partition("#")[0].partition(".")[0], None)
        return _live.get(handle)
    place, _, digest = handle.rpartition("~")
    name = place.partition(":")[2].rpartition("#")[0]
    users = [(each.handle.rpartition("~"), each) for each in registered() if ":" in each.handle]
    edited = [each for (where, _, _), each in users if where == place]
    moved = [each for (where, _, found), each in users if found == digest and f":{name}#" in where]
    return next(iter(edited), moved[0] if len(moved) == 1 else None)


def find(handle: str) -> Any:
    if handle not in _in_graphs:
        if (definition := _look_up(handle)) is None:
            raise OperandError(f"The graph calls the operator {handle}, which is not defined. Import its module first.")
        _in_graphs[handle] = definition
    return _in_graphs[handle]
