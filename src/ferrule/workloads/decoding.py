"""Kernels and their arguments from a workload's JSON."""

import collections
import dataclasses
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ferrule.op.buffers import StridedBuffer
from ferrule.triton_api import TensorWrapper, sources
from ferrule.workloads.function_source import make_function
from ferrule.workloads.tensor_specs import Storages


def _imported(module: str, path: str) -> Any:
    return functools.reduce(getattr, path.split(".") if path else (), importlib.import_module(module))


def _instance(cls: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


_named_tuple: Callable[[str, list[str]], type] = collections.namedtuple
_FROM_TEXT: dict[str, Callable[[str], Any]] = {"float": float, "bytes": bytes.fromhex, "dtype": sources.dtype}
_FROM_PARTS: dict[str, Callable[[list[Any]], Any]] = {
    **{kind.__name__: kind for kind in (tuple, list, set, frozenset)},
    "size": torch.Size,
    "import": lambda parts: _imported(*parts),
    "member": lambda parts: parts[0][parts[1]],
    "call": lambda parts: parts[0](*parts[1:]),
    "partial": lambda parts: functools.partial(parts[0], *parts[1], **parts[2]),
    "buffer": lambda parts: StridedBuffer(*parts),
    "reinterpret": lambda parts: TensorWrapper(*parts),
}


class Decoder:
    """Builds each of a program's objects once, when it is first wanted."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects
        self._built: dict[int, Any] = {}
        self._scopes: dict[int, dict[str, Any]] = {}
        self._unfinished: list[Callable[[], None]] | None = None

    def value(self, encoded: Any, memory: Storages | None = None) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        [(tag, content)] = encoded.items()
        inner = functools.partial(self.value, memory=memory)
        if tag == "tensor" and memory:
            return memory.tensor(content)
        if tag == "object":
            return self._built[content] if content in self._built else self._complete(content)
        if tag == "constexpr":
            return sources.constexpr(inner(content))
        if tag == "dict":
            return {inner(key): inner(item) for key, item in content}
        if tag == "instance":
            return _instance(inner(content[0]), self.mapping(content[1], memory))
        return _FROM_TEXT[tag](content) if tag in _FROM_TEXT else _FROM_PARTS[tag](list(map(inner, content)))

    def mapping(self, encoded: dict[str, Any], memory: Storages | None = None) -> dict[str, Any]:
        return {name: self.value(item, memory) for name, item in encoded.items()}

    def _complete(self, place: int) -> Any:
        """Build an object. Functions' globals and closures are filled in last, since they may refer back to it."""
        if self._unfinished is not None:
            return self._build(place)
        built, self._unfinished = dict(self._built), []
        try:
            self._build(place)
            while self._unfinished:
                self._unfinished.pop()()
        except BaseException:
            self._built = built
            raise
        finally:
            self._unfinished = None
        return self._built[place]

    def _build(self, place: int) -> Any:
        entry = self._objects[place]
        if "function" in entry:
            self._function(place, entry)
        elif "excerpt" in entry:
            module = self._built[place] = ModuleType(entry["excerpt"])
            vars(module).update(self.mapping(entry["members"]))
        else:
            self._class(place, entry)
        return self._built[place]

    def _function(self, place: int, entry: dict[str, Any]) -> None:
        # Functions of one module must share their globals, because Triton's hash depends on that.
        scope = self._scopes.setdefault(entry["scope"], {"__name__": entry["module"]})
        function = make_function(entry["source"], entry["line"], list(entry["cells"]), scope)
        function.__module__, function.__qualname__ = entry["module"], entry["function"]
        function.__defaults__ = self.value(entry["defaults"])
        function.__kwdefaults__ = self.value(entry["keyword_defaults"])
        self._built[place] = function
        if "jit" in entry:
            function.__name__ = entry["name"]
            function.__annotations__ = self.mapping(entry["annotations"])
            self._built[place] = sources.rebuild(function, entry["jit"], self.value(entry["namer"]), entry["file"])

        def finish() -> None:
            scope.update(self.mapping(entry["globals"]))
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                cell.cell_contents = self.value(entry["cells"][name])

        assert self._unfinished is not None
        self._unfinished.append(finish)

    def _class(self, place: int, entry: dict[str, Any]) -> None:
        name, attributes = entry["class"].rpartition(".")[2], {}
        cls: Any
        if "aggregate" in entry:
            cls = sources.make_aggregate(name, self.mapping(entry["aggregate"]), self.mapping(entry["members"]))
        elif "enum" in entry:
            base, mixed = map(self.value, entry["enum"])
            cls = base(name, self.mapping(entry["members"]), type=mixed)
        elif "namedtuple" in entry:
            cls = _named_tuple(name, entry["namedtuple"])
        else:
            fields, attributes = entry["dataclass"], entry["members"]
            cls = type(name, (), {}) if fields is None else dataclasses.make_dataclass(name, fields, frozen=True)
        cls.__module__, cls.__qualname__ = entry["module"], entry["class"]
        self._built[place] = cls
        for attribute, value in self.mapping(attributes).items():
            setattr(cls, attribute, value)
