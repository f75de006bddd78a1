"""Redirects a tracing thread's launches and device queries to its tracer. Other threads are unaffected.

Methods are patched during the trace, since Triton's own kernels have no hook, and one would slow ferrule's fast path.
"""

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ferrule import triton_api
from ferrule.bundles.tracing import kernel_layers, paths, queries
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.hardware import properties
from ferrule.kernel import decorators
from ferrule.locks import Lock
from ferrule.symbolic.proxies import DEVICE
from ferrule.symbolic.trace import frame_outside, package_of
from ferrule.triton_api import driver

_WRAPPER_PACKAGES = ("contextlib", "functools", "torch", "triton")
_lock = Lock()
_tracing: list[object] = []
_undoing = contextlib.ExitStack()


def _with_grid(tracer: Tracer, layer: Any, grid: Any) -> Any:
    return functools.partial(kernel_layers.launch, tracer, layer, grid)


def _traced_frames() -> list[FrameType]:
    """The frames of the traced function and its callees, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return list(itertools.takewhile(lambda frame: frame.f_code is not paths.Path.explore.__code__, frames))


def _keep_from_caches() -> None:
    """Clears the callers' caches after the trace: helpers such as `is_hopper()` cache answers for one target."""
    for frame in _traced_frames():
        clear = getattr(frame.f_globals.get(frame.f_code.co_name), "cache_clear", None)
        if clear and package_of(frame) != "ferrule":
            _undoing.callback(clear)


def _device(tracer: Tracer, which: Any) -> Any:
    """Any GPU that the function asks about is the one that it is traced for."""
    if not (which is None or isinstance(which, int) or str(which).startswith("cuda")):
        return NotImplemented
    _keep_from_caches()
    return tracer.here


def _for_the_function(answer: Callable[..., Any]) -> Callable[..., Any]:
    """Answers only the traced function. ferrule itself, and a module being imported, ask about this machine."""

    def replacement(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        caller = frame_outside(_WRAPPER_PACKAGES, sys._getframe(2))
        is_import = any(frame.f_code.co_name == "<module>" for frame in _traced_frames())
        if caller is None or package_of(caller) == "ferrule" or is_import:
            return NotImplemented
        _keep_from_caches()
        return answer(tracer, *args, **kwargs)

    return replacement


# Triton's three classes define `__getitem__` only under `ferrule.patch()`.
_KERNELS = [
    getattr(home, name) for home in (triton_api, decorators) for name in ("JITFunction", "Heuristics", "Autotuner")
]
_REPLACEMENTS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((cls, "__getitem__", _with_grid) for cls in (triton_api.KernelInterface, *_KERNELS)),
    (properties, "_look_up", _device),
    (type(vars(driver)["_config"]), "active", _for_the_function(queries.triton_driver)),
    (torch.cuda, "get_device_properties", _for_the_function(queries.torch_properties)),
    (torch.cuda, "current_device", _for_the_function(lambda tracer: DEVICE.index)),
    (torch.cuda, "is_available", _for_the_function(lambda tracer: True)),
    *((torch.cuda.device, name, _for_the_function(lambda *_: None)) for name in ("__enter__", "__exit__")),
]


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Patches a method or property. Where the replacement returns NotImplemented, the original answers."""
    original = vars(owner)[name]
    ordinary = getattr(original, "fget", original)

    def either(*args: Any, **kwargs: Any) -> Any:
        path = paths.active()
        found = replacement(path.exploration.tracer, *args, **kwargs) if path else NotImplemented
        return ordinary(*args, **kwargs) if found is NotImplemented else found

    setattr(owner, name, installed := property(either) if isinstance(original, property) else either)
    yield
    if vars(owner).get(name) is installed:  # or else a patch was undone meanwhile
        setattr(owner, name, original)


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    with _lock:
        for owner, name, replacement in () if _tracing else _REPLACEMENTS:
            if name in vars(owner):
                _undoing.enter_context(_replaced(owner, name, replacement))
        _tracing.append(None)
    try:
        yield
    finally:
        with _lock:
            _tracing.pop()
            if not _tracing:
                _undoing.close()
