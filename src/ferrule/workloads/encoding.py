"""Encodes kernels and their arguments as JSON, as docs/reference/formats.md describes. `decoding` is the inverse."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import operator
import sys
from types import FunctionType, ModuleType, NoneType, UnionType
from typing import Any

import numpy as np
import torch

from ferrule.bytecode import closure_of, globals_of
from ferrule.op.buffers import StridedBuffer
from ferrule.triton_api import JITCallable, TensorWrapper, sources
from ferrule.triton_api.code import MAX_NESTING
from ferrule.triton_api.references import as_jit_callable, belongs_to_triton, captures
from ferrule.workloads.function_source import AccessPath, UnrecordableError, access_paths, source_of
from ferrule.workloads.tensor_specs import Layouts

# Objects from these packages are recorded by import path. All others are recorded by value, so that a workload needs
# neither the program nor this release.
_ALWAYS_INSTALLED = sys.stdlib_module_names | {"numpy", "torch", "triton"}
_COLLECTIONS: dict[type, str] = {tuple: "tuple", list: "list", set: "set", frozenset: "frozenset", torch.Size: "size"}


def _import_path(value: Any) -> list[str] | None:
    if isinstance(value, ModuleType):
        return [value.__name__, ""]
    if isinstance(value, torch.dtype):
        return str(value).split(".")
    module = sys.modules.get(str(getattr(value, "__module__", "")))
    for path in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")) if module else ():
        with contextlib.suppress(AttributeError):
            if module and module.__name__ != "__main__" and functools.reduce(getattr, path.split("."), module) is value:
                return [module.__name__, path]
    return None


def _is_always_installed(value: Any) -> bool:
    if isinstance(value, JITCallable):  # Inductor makes up modules under torch's name
        return belongs_to_triton(value)
    return str(getattr(value, "__module__", "")).partition(".")[0] in _ALWAYS_INSTALLED


def _can_be_written_out(cls: type) -> bool:
    if parts := sources.aggregate_parts(cls):
        plain_methods = any(inspect.isroutine(each) and not isinstance(each, JITCallable) for each in parts[1].values())
        return not plain_methods and all(isinstance(kind, type | UnionType) for kind in parts[0].values())
    return (
        cls.__bases__ == (object,) or issubclass(cls, enum.Enum) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or (type(value) is type and value.__bases__ == (object,))


class Encoder:
    """Functions, classes and users' modules go to `objects`, and are referred to by their index there."""

    def __init__(self, layouts: Layouts) -> None:
        self.objects: list[Any] = []
        self.has_opaque_pointer = False
        self._layouts: Layouts | None = layouts
        self._places: dict[int, tuple[int, Any]] = {}  # by id; holds the object so that its id is not reused
        self._scopes: dict[int, int] = {}
        self._excerpts: dict[int, _Excerpt] = {}
        # For each global that may be cut down: the paths that are read of it, and the tables that hold it.
        self._reads: dict[tuple[int, str], tuple[list[AccessPath], list[dict[str, Any]]]] = {}

    def kernel(self, fn: JITCallable) -> None:
        """Encode the kernel. Call this first, so that it is object 0."""
        self._object(fn, self._function)

    def value(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise UnrecordableError(f"a value is nested more than {MAX_NESTING} deep, or contains itself")
        kind, inner = type(value), functools.partial(self.value, depth=depth + 1)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind in _COLLECTIONS:
            items = list(map(inner, value))
            return {_COLLECTIONS[kind]: sorted(items, key=repr) if kind in (set, frozenset) else items}
        if kind is dict:
            return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is sources.constexpr:
            return {"constexpr": inner(value.value)}
        if kind is sources.dtype:
            return {"dtype": value.name}
        if kind is functools.partial:
            return {"partial": [inner(value.func), inner(value.args), inner(value.keywords)]}
        if isinstance(value, enum.Enum):
            return {"member": [inner(kind), value.name]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"call": [inner(kind), *map(inner, value)]}
        if isinstance(value, np.generic):
            return {"call": [inner(kind), inner(value.item())]}
        if kind is UnionType:
            kinds = tuple(None if each is NoneType else each for each in value.__args__)
            return {"call": list(map(inner, (functools.reduce, operator.or_, kinds)))}
        if kind is torch.device:
            return {"call": [inner(kind), str(value)]}
        if not isinstance(value, type | ModuleType) and hasattr(kind, "data_ptr"):
            return self._pointer(value)
        return self._named(value) or self._instance(value, depth)

    def _pointer(self, value: Any) -> Any:
        if self._layouts is None:
            raise UnrecordableError("a function or class holds a tensor")
        if isinstance(value, torch.Tensor):
            return {"tensor": self._layouts.describe(value)}
        if isinstance(value, StridedBuffer):
            parts = value.base, tuple(value.shape), tuple(value.stride()), value.dtype, value.offset
            return {"buffer": list(map(self.value, parts))}
        base = value.base if isinstance(value, TensorWrapper) else None
        if not isinstance(base, torch.Tensor):  # its type and alignment are enough to compile for
            self.has_opaque_pointer = True
            base = torch.empty(32, dtype=torch.uint8, device="meta")[value.data_ptr() % 16 :]
        return {"reinterpret": [self.value(base), self.value(value.dtype)]}

    def _named(self, value: Any) -> Any:
        path = _import_path(value)
        if path and (_is_always_installed(value) or isinstance(value, ModuleType | torch.dtype)):
            return {"import": path}
        package = vars(sys.modules["ferrule"])
        if public := next((name for name in package["__all__"] if package.get(name) is value), None):
            return {"import": ["ferrule", public]}
        value = as_jit_callable(value) or value
        if isinstance(value, JITCallable | FunctionType):
            return self._object(value, self._function)
        if isinstance(value, _Excerpt):
            return self._object(value, lambda excerpt: excerpt.entry)
        if isinstance(value, type) and _can_be_written_out(value):
            return self._object(value, self._class)
        return path and {"import": path}

    def _instance(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if not (dataclasses.is_dataclass(kind) or isinstance(value, sources.dtype)) or not hasattr(value, "__dict__"):
            raise UnrecordableError(f"{getattr(value, '__qualname__', f'a {kind.__name__}')} cannot be written as text")
        return {
            "instance": [self.value(kind), {name: self.value(item, depth + 1) for name, item in vars(value).items()}]
        }

    def _object(self, value: Any, describe: Any) -> Any:
        if id(value) not in self._places:
            self._places[id(value)] = len(self.objects), value
            self.objects.append(None)
            layouts, self._layouts = self._layouts, None  # objects are shared between calls, and tensors are not
            try:
                self.objects[self._places[id(value)][0]] = describe(value)
            finally:
                self._layouts = layouts
        return {"object": self._places[id(value)][0]}

    def _mapping(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in values.items()}

    def _excerpt(self, module: ModuleType) -> "_Excerpt":
        return self._excerpts.setdefault(id(module), _Excerpt(module.__name__))

    def _parts_read(self, value: Any, paths: list[AccessPath]) -> Any:
        """A dict, a dataclass or a plain class, cut down to the entries that these paths read.

        A hook or a heuristic often reads one number from a program's whole configuration, which may hold secrets.
        """
        is_record = _is_record(value)
        if not (is_record or type(value) is dict) or not paths or not all(paths):
            return value
        members = getattr(value, "__dict__", {}) if is_record else value
        keys = [path[0] if is_record else path[0][0] for path in paths if isinstance(path[0], str) == is_record]
        if len(keys) < len(paths) or any(key not in members or hasattr(members[key], "__get__") for key in keys):
            return value  # a method or a property may read anything
        rests = {key: [path[1:] for path, own in zip(paths, keys, strict=True) if own == key] for key in keys}
        parts = {key: self._parts_read(members[key], rest) for key, rest in rests.items()}
        if not is_record:
            return parts
        excerpt = _Excerpt(getattr(value, "__name__", type(value).__name__))
        excerpt.entry["members"] = self._mapping(parts)
        return excerpt

    def _globals(self, function: FunctionType, used: dict[str, Any], source: str | None) -> dict[str, Any]:
        """Functions of one module share their globals, so each gets all the parts that any of them reads.

        Without `source`, values are kept whole, since a kernel's identity covers all of them.
        """
        encoded: dict[str, Any] = {}
        for name, value in used.items():
            if not (_is_record(value) or type(value) is dict):
                encoded[name] = self.value(value)
                continue
            paths, tables = self._reads.setdefault((id(function.__globals__), name), ([], []))
            paths += access_paths(source, name) if source else [()]
            tables.append(encoded)
            count, parts = len(paths), self.value(self._parts_read(value, paths))
            for table in tables if len(paths) == count else ():  # or else a function inside it has added more
                table[name] = parts
        return encoded

    def _function(self, value: Any) -> dict[str, Any]:
        function: FunctionType = getattr(value, "fn", value) if isinstance(value, JITCallable) else value
        code = function.__code__
        entry: dict[str, Any] = {
            "function": function.__qualname__,
            "module": str(function.__module__),
            "scope": self._scopes.setdefault(id(function.__globals__), len(self._scopes)),
            "defaults": self.value(function.__defaults__),
            "keyword_defaults": self.value(function.__kwdefaults__),
        }
        if source := source_of(function) if function is value else None:
            entry |= {"source": source, "line": 1}
            used = globals_of(function)
            cells = {
                name: self._parts_read(each, access_paths(source, name)) for name, each in closure_of(function).items()
            }
        else:
            used, cells, members = captures(value, self._excerpt)
            for excerpt, name, member in members:
                excerpt.entry["members"][name] = self.value(member)
            parameters = {
                name: function.__annotations__[name]
                for name in value.signature.parameters
                if name in function.__annotations__
            }
            entry |= dict(zip(("source", "line"), sources.written_source(value), strict=True))
            entry["name"] = function.__name__
            entry |= {
                "jit": sources.jit_facts(value),
                "file": code.co_filename,
                "namer": self.value(sources.namer_of(value)),
            }
            entry["annotations"] = {name: self._annotation(annotation) for name, annotation in parameters.items()}
        cells = {name: cells.get(name) for name in code.co_freevars}
        return {**entry, "globals": self._globals(function, used, source), "cells": self._mapping(cells)}

    def _annotation(self, annotation: Any) -> Any:
        """Encode a type or dtype as such, and any other annotation as text, which is how Triton reads it."""
        return self.value(annotation if isinstance(annotation, type | sources.dtype | None) else str(annotation))

    def _class(self, cls: Any) -> dict[str, Any]:
        entry = {"class": cls.__qualname__, "module": cls.__module__}
        if parts := sources.aggregate_parts(cls):
            return {**entry, "aggregate": self._mapping(parts[0]), "members": self._mapping(parts[1])}
        if issubclass(cls, enum.Enum):
            base = next(base for base in cls.__mro__ if base.__module__ == "enum")
            mixed = next(
                (mixed for mixed in (int, str) if issubclass(cls, mixed) and not issubclass(base, mixed)), None
            )
            members = {name: member.value for name, member in cls.__members__.items()}
            return {**entry, "enum": [self.value(base), self.value(mixed)], "members": self._mapping(members)}
        if issubclass(cls, tuple):
            return {**entry, "namedtuple": list(cls._fields)}
        fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else None
        members = {
            name: getattr(cls, name) for name in vars(cls) if not name.startswith("_") and name not in (fields or ())
        }
        return {**entry, "dataclass": fields, "members": self._mapping(members)}


class _Excerpt:
    """A user's module or record, with only the attributes that the workload's functions use."""

    def __init__(self, name: str) -> None:
        self.entry: dict[str, Any] = {"excerpt": name, "members": {}}
