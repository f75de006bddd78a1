"""Hands a tracing thread's launches to its tracer. Other threads' go on as before.

Methods are replaced for the while, since Triton's own kernels have no hook, and one would slow ferrule's warm calls.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ferrule import triton_api
from ferrule.bundles.tracing import paths
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.hardware import properties
from ferrule.kernel import decorators
from ferrule.launch import layers
from ferrule.locks import Lock


def _with_grid(tracer: Tracer, layer: Any, grid: Any) -> Any:
    return functools.partial(tracer.launch, layer, grid)


def _device(tracer: Tracer, which: Any) -> properties.Properties | None:
    """Any GPU that the function asks about is the one that it is traced for."""
    return tracer.here if which is None or isinstance(which, int) or str(which).startswith("cuda") else None


# Triton's three have a `__getitem__` of their own only under `ferrule.patch()`.
_KERNELS = [
    getattr(home, name) for home in (triton_api, decorators) for name in ("JITFunction", "Heuristics", "Autotuner")
]
_REPLACEMENTS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((cls, "__getitem__", _with_grid) for cls in (triton_api.KernelInterface, *_KERNELS)),
    (layers.Table, "miss", Tracer.call),
    (properties, "_look_up", _device),
]
_lock = Lock()
_tracing: list[object] = []
_undoing = contextlib.ExitStack()


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Where the replacement gives None, the original answers."""
    original = vars(owner)[name]

    def either(*args: Any) -> Any:
        path = paths.active()
        found = replacement(path.exploration.tracer, *args) if path else None
        return original(*args) if found is None else found

    setattr(owner, name, either)
    yield
    if vars(owner).get(name) is either:  # or else a patch was undone meanwhile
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
