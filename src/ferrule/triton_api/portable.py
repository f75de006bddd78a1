"""Pickles jit functions by value, so that a worker compiles them without importing the user's program.

These bytes only ever travel from a process to its own workers. They are never stored.
"""

import ast
import functools
import io
import marshal
import pickle
import sys
import threading
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _dynamic_class_reduce
from triton.language import constexpr
from triton.runtime.driver import driver

from ferrule.triton_api import GPUTarget, JITCallable
from ferrule.triton_api.references import assigned_names, belongs_to_triton, captures

# Attributes that belong to this process, or that are rebuilt on arrival.
_LEFT_BEHIND = frozenset(
    {
        *("fn", "__globals__", "hash", "_hash_lock", "used_global_vals", "device_caches", "run"),
        *("ASTSource", "CompiledKernel", "compile", "launch_metadata", "pre_run_hooks", "_repr", "get_capture_scope"),
    }
)

# Classes and functions from anywhere else go by value, because importing their module would run it again.
_IMPORTABLE = sys.stdlib_module_names | {"cloudpickle", "ferrule", "numpy", "torch", "triton"}


class Tensor:
    """Stands in for `torch.Tensor`, which kernels use only as an annotation, so that workers need not import torch."""


class _Excerpt:
    """A user's module, of which only the attributes that kernels use are sent."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        return _empty_module, (self.name,)


def _empty_module(name: str) -> ModuleType:
    return ModuleType(name)


def _stand_in_tensor() -> type:
    return Tensor


def _find(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def _is_importable(value: type | FunctionType) -> bool:
    return str(value.__module__).partition(".")[0] in _IMPORTABLE


def _start_function(cls: Any, code: bytes, scope: dict[str, Any]) -> Any:
    fn = cls.__new__(cls)
    body = marshal.loads(code)
    fn.fn = FunctionType(body, scope, closure=tuple(CellType() for _ in body.co_freevars))
    return fn


def _finish_function(fn: Any, state: tuple[Any, ...]) -> None:
    attributes, defaults, names, cells, members = state
    vars(fn).update(attributes, __globals__=fn.fn.__globals__, _hash_lock=threading.RLock(), used_global_vals={})
    fn.hash = fn.launch_metadata = fn._repr = None
    fn.fn.__module__, fn.fn.__qualname__ = fn.__module__, fn.__qualname__
    fn.fn.__defaults__, fn.fn.__kwdefaults__ = defaults
    fn.__globals__.update(names)
    for name, cell in zip(fn.fn.__code__.co_freevars, fn.fn.__closure__ or (), strict=True):
        cell.cell_contents = cells.get(name)
    for module, name, value in members:
        setattr(module, name, value)


@functools.lru_cache(maxsize=1024)
def _assigned_names(source: str) -> list[str]:
    return sorted(assigned_names([ast.parse(source)]))


def _shadowed(fn: JITCallable) -> dict[str, Any]:
    """Triton's hash mistakes some locals, such as a comprehension's, for the globals of the same name."""
    found = {name: fn.__globals__.get(name) for name in _assigned_names(fn.src)}
    return {name: value for name, value in found.items() if isinstance(value, JITCallable | constexpr)}


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        # Functions of one module must share their globals in the worker too: Triton's hash depends on it.
        self._scopes: dict[int, dict[str, Any]] = {}
        self._excerpts: dict[int, _Excerpt] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is getattr(sys.modules.get("torch"), "Tensor", self):
            return _stand_in_tensor, ()
        if isinstance(value, type | FunctionType) and not _is_importable(value):
            return _dynamic_class_reduce(value) if isinstance(value, type) else self._dynamic_function_reduce(value)
        if not isinstance(value, JITCallable):
            return super().reducer_override(value)
        if belongs_to_triton(value) and "." not in value.__qualname__:
            return _find, (value.__module__, value.__qualname__)
        cls = next(base for base in type(value).__mro__ if belongs_to_triton(base))
        scope = self._scopes.setdefault(id(value.__globals__), {"__name__": value.__module__})
        start = cls, marshal.dumps(value.fn.__code__), scope
        return _start_function, start, self._state(value), None, None, _finish_function

    def _state(self, fn: JITCallable) -> tuple[Any, ...]:
        names, cells, members = captures(fn, self._excerpt)
        names = _shadowed(fn) | names
        attributes = {
            name: value
            for name, value in vars(fn).items()
            if name not in _LEFT_BEHIND and not name.startswith("_ferrule")
        }
        return attributes, (fn.fn.__defaults__, fn.fn.__kwdefaults__), names, cells, members

    def _excerpt(self, module: ModuleType) -> _Excerpt:
        return self._excerpts.setdefault(id(module), _Excerpt(module.__name__))


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def assume_target(target: GPUTarget) -> None:
    """In a worker: `tl.target_info` asks the driver, and a real one would import torch and describe GPU 0 or none."""
    driver.set_active(SimpleNamespace(get_current_target=lambda: target))
