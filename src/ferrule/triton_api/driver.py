"""Triton's active driver, and the state of Triton that a native launch depends on."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from triton.backends import backends
from triton.runtime.driver import driver as _config

from ferrule.triton_api import JITFunction, knobs
from ferrule.triton_api.disk_cache import prepare_disk_cache
from ferrule.triton_api.guards import Guard, watch, watch_size

_LAUNCH_HOOKS = ("launch_enter_hook", "launch_exit_hook")
# Triton adds these to each launch's options, in the versions that have them.
_COMPILATION_KNOBS = ("instrumentation_mode", "fpsan_homomorphic_casts")
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def active() -> Any:
    """The GPU driver, or None on a machine without a GPU."""
    if _config._active is None:
        if not any(backend.driver.is_active() for backend in backends.values()):
            return None
        prepare_disk_cache()  # the driver builds a helper module there
    return _config.active


@functools.cache
def _exchange_capture_mode() -> Any:
    return getattr(ctypes.CDLL("libcuda.so.1"), "cuThreadExchangeStreamCaptureMode", lambda mode: 0)


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """While any thread captures a graph in the default mode, CUDA forbids other threads to allocate or to wait, and
    fails the capture if they do. A thread in the relaxed mode is exempt."""
    mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
    _exchange_capture_mode()(mode)
    try:
        yield
    finally:
        _exchange_capture_mode()(mode)


def observer(fn: JITFunction) -> str | None:
    """The hook or instrumentation that watches launches and so needs Triton's launcher, or None."""
    if any(getattr(hook, "calls", hook) for hook in (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS)):
        return "launch hooks"
    if fn.pre_run_hooks:
        return "pre-run hooks"
    if knobs.compilation.instrumentation_mode:
        return "instrumentation"
    if knobs.runtime.add_stages_inspection_hook is not None:
        return "pipeline hook"
    return None


def launch_guards(fn: JITFunction) -> list[Guard]:
    """Guards that hold while `observer` finds nothing and Triton would add the same options to a launch."""
    guards = [watch(vars(_config), "_active")]
    for overrides in (vars(knobs.runtime), vars(knobs.compilation)):
        # One guard on the size covers every knob that still has its class's default.
        guards += [watch_size(overrides), *(watch(overrides, name) for name in overrides)]
    hooks = (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS)
    guards += [watch_size(hook.calls) for hook in hooks if hasattr(hook, "calls")]
    return [*guards, watch(vars(fn), "debug"), watch(vars(fn), "pre_run_hooks"), watch_size(fn.pre_run_hooks)]


def implicit_options(fn: JITFunction, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A launch's keywords with the options that Triton adds."""
    added = {name: getattr(knobs.compilation, name) for name in _COMPILATION_KNOBS if hasattr(knobs.compilation, name)}
    return {**kwargs, "debug": kwargs.get("debug", fn.debug) or knobs.runtime.debug, **added}
