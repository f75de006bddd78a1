"""The Python side of a lazy host, which cpp/src/lazy.cpp calls. A first call tunes, and then exports to memory."""

import array
import contextlib
import contextvars
import ctypes
import functools
import importlib
import struct
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ferrule.bundles import building, examples, foreign, native
from ferrule.bundles.examples import Source
from ferrule.bundles.functions import Function
from ferrule.bundles.parameters import Parameter
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.errors import ArgumentError, ExportError
from ferrule.hardware.runtime import Device, gpu
from ferrule.kernel.patching import patch
from ferrule.launch.spans import span_of
from ferrule.locks import Lock, start_thread
from ferrule.triton_api import sources

# As `Argument::Kind` in lazy.hpp.
_TENSOR, _BOOLEAN, _INTEGER, _LARGE_INTEGER, _REAL = range(5)
_Argument = tuple[int, int, str, bytes, bytes]  # the kind, the word, the element's type, the sizes and the strides


class _Backlog:
    """Compiles begun ahead of time. They leave the workers' queue while a first call waits for its compiles."""

    def __init__(self) -> None:
        self._lock, self._first_calls = Lock(), 0
        self._tracers: dict[object, Tracer] = {}

    def add(self, kernel: object, tracer: Tracer) -> None:
        with self._lock:
            self._tracers[kernel] = tracer
            if not self._first_calls:
                tracer.start_compiles()

    @contextlib.contextmanager
    def yielding_to(self, kernel: object) -> Iterator[None]:
        with self._lock:
            self._first_calls += 1
            for tracer in self._tracers.values():
                tracer.pause_compiles()
            self._tracers.pop(kernel, None)
        try:
            yield
        finally:
            with self._lock:
                self._first_calls -= 1
                for tracer in () if self._first_calls else self._tracers.values():
                    tracer.start_compiles()


class _Kernel:
    def __init__(self, name: str, given: list[Source]) -> None:
        self.name, self.sources, self.lock = name, given, Lock()
        self.bundles: dict[int, Any] = {}  # by device. C++ keeps their addresses forever


_backlog, _lock = _Backlog(), Lock()
_modules: dict[str, dict[str, _Kernel]] = {}
_threads: list[threading.Thread | None] = []
_ending = threading.Event()


def _tracer(device: Device, *, is_ahead: bool = False) -> Tracer:
    assert device.target
    return Tracer(device.target, device.model, is_live=True, is_ahead=is_ahead)


def _compile_ahead(kernels: list[_Kernel], index: int) -> None:
    for kernel in kernels:
        if _ending.is_set():
            return
        with contextlib.suppress(Exception), (device := gpu(index)).made_current():  # its first call reports the error
            tracer = _tracer(device, is_ahead=True)
            Function(kernel.name, kernel.sources, tracer).trace(tracer)
            if not kernel.bundles:
                _backlog.add(kernel, tracer)


def start(module: str, device: int, abi: int) -> list[str]:
    """Imports the module and starts compiling ahead. Returns the names of its kernels."""
    if abi != native.ABI:
        raise ExportError("This program was built with another release of ferrule than Python has. Build it again.")
    imported = importlib.import_module(module)
    with _lock:
        if module not in _modules:
            if not hasattr(imported, "exports"):
                raise ExportError(f"The module {module} has no `exports`. Set that to a list of ferrule.Example.")
            kernels = {
                str(name): _Kernel(str(name), given) for name, given in examples.by_name(imported.exports).items()
            }
            _modules[module] = kernels
            patch()  # so that Triton's own kernels are tuned into the store too
            ahead = functools.partial(_compile_ahead, list(kernels.values()), device)
            _threads.append(start_thread("compile-ahead", ahead, daemon=False))
        return list(_modules[module])


def stop() -> None:
    """Joins the compile threads, before a host that never finalized Python destroys Triton's and torch's statics."""
    _ending.set()
    for thread in filter(None, _threads):
        thread.join()


def _tensors(given: dict[int, tuple[int, torch.dtype, list[int], list[int]]], device: int) -> dict[int, torch.Tensor]:
    """Tensors over the caller's memory. Overlapping ones share a storage, so that the tuner sees the aliasing."""
    spans = {
        at: span_of(a, shape, steps, dtype.itemsize) if all(shape) else (a, a)
        for at, (a, dtype, shape, steps) in given.items()
    }
    groups: list[tuple[int, int, list[int]]] = []
    for at in sorted(spans, key=spans.__getitem__):
        first, end, members = groups.pop() if groups and spans[at][0] < groups[-1][1] else (*spans[at], [])
        groups.append((first, max(end, spans[at][1]), [*members, at]))
    tensors = {}
    for first, end, members in groups:
        first -= first % max(given[at][1].itemsize for at in members)
        memory = foreign.memory_at(first, end - first, device)
        for at in members:
            address, dtype, shape, strides = given[at]
            whole = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
            tensors[at] = whole.as_strided(shape, strides, (address - first) // dtype.itemsize if all(shape) else 0)
    return tensors


def _number(name: str, parameter: Parameter, kind: int, word: int) -> Any:
    value = {
        _BOOLEAN: bool(word),
        _LARGE_INTEGER: word % 2**64,
        _REAL: struct.unpack("d", struct.pack("q", word))[0],
    }.get(kind, word)
    taken = {
        "bool": [_BOOLEAN],
        "int": [_INTEGER],
        "float": [_INTEGER, _REAL],
        "uint": [_LARGE_INTEGER, *[_INTEGER] * (word >= 0)],
    }
    if kind not in taken[parameter.type]:
        raise ArgumentError(f"{name}: {parameter.name} must be a number of the type {parameter.type}.")
    return float(value) if parameter.type == "float" else value


def _values(function: Function, arguments: list[_Argument], device: int) -> list[Any]:
    name, parameters = function.name, function.parameters
    if len(arguments) != len(parameters):
        raise ArgumentError(
            f"{name} takes {len(parameters)} arguments ({', '.join(p.name for p in parameters)}), not {len(arguments)}."
        )
    values, layouts = {}, {}
    for at, (parameter, (kind, word, element, *extents)) in enumerate(zip(parameters, arguments, strict=True)):
        shape, strides = (array.array("q", each).tolist() for each in extents)
        if not parameter.is_tensor:
            values[at] = _number(name, parameter, kind, word)
        elif (kind, element, len(shape)) != (_TENSOR, parameter.type, parameter.rank):
            raise ArgumentError(
                f"{name}: {parameter.name} must be a {parameter.type} tensor with {parameter.rank} dimension(s)."
            )
        elif min([0, *shape, *strides]) < 0 or word % getattr(torch, element).itemsize:
            raise ArgumentError(f"{name}: {parameter.name} has a negative size or stride, or a misaligned address.")
        else:
            layouts[at] = word, getattr(torch, element), shape, strides
    values |= _tensors(layouts, device)
    return [values[at] for at in range(len(parameters))]


def _run(function: Function, values: list[Any], tracer: Tracer, device: int) -> None:
    """Runs the call as Python would, tuning as needed."""
    sources.set_allocator(lambda size, alignment, stream: foreign.allocate(size, device))
    with torch.no_grad():
        function.run(values, tracer)


def first_call(module: str, name: str, index: int, stream: int, arguments: list[_Argument]) -> tuple[int, bool]:
    """The address of the kernel's bundle, and whether this made the call. If another thread was first, it did not."""
    kernel = _modules[module][name]
    with kernel.lock:
        if index in kernel.bundles:
            return ctypes.addressof(kernel.bundles[index]), False
        device = gpu(index)
        with _backlog.yielding_to(kernel), device.made_current(), foreign.on_stream(stream, index):
            function = Function(name, kernel.sources, early := _tracer(device, is_ahead=True))
            function.expect(values := _values(function, arguments, index))
            function.trace(early)  # so that a call that is refused has no effect
            early.start_compiles()
            try:
                contextvars.copy_context().run(_run, function, values, early, index)
                contents, images = building.build([function], [building.trace([function], _tracer(device))])
            finally:
                early.pause_compiles()
        kernel.bundles[index] = native.bundle_of(module, contents, images)
        return ctypes.addressof(kernel.bundles[index]), True
