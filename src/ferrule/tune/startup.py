"""The one-time costs before a process's first tuning on a GPU. Each takes up to half a second, so they overlap."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from ferrule.compiler.pool import shared_pool, worker_limit
from ferrule.launch.arguments import pointers
from ferrule.locks import start_thread
from ferrule.settings import current
from ferrule.store.current import current_store
from ferrule.triton_api.binaries import installation_hash
from ferrule.tune.call import Call
from ferrule.tune.config_request import ConfigRequest
from ferrule.tune.policies import Policy


@functools.cache
def _hasher() -> threading.Thread | None:
    return start_thread("start", installation_hash, daemon=False)


def _expects_compiles() -> bool:
    return current().mode in ("tune", "background") and current_store().is_new()


def begin(call: Call) -> None:
    """Start the workers and Triton's hash. Call it before `call.device`, which makes Triton compile its driver."""
    if any(getattr(value, "is_cuda", False) for _, value in pointers(call.passed)):
        is_first = _hasher.cache_info().currsize == 0
        if is_first and _expects_compiles():
            shared_pool().start(expected=len(call.tuner.configs))
        _hasher()


def finish() -> None:
    hasher = _hasher()
    if not current_store().is_new():  # a new store is empty, and is created once the workers are busy
        current_store().open()
    if hasher:
        hasher.join()


def settle() -> None:
    """Create the store even if nothing was tuned. Otherwise every later process would start workers in vain."""
    if _expects_compiles():
        current_store().open()


@contextlib.contextmanager
def head_start(request: ConfigRequest, policy: Policy) -> Iterator[None]:
    """Starts the policy's first compiles, so that they overlap with creating the store."""
    call, known, configs = request.call, request.known, []
    if policy.opening and call.device.target and current_store().is_new() and request.problem not in known.shipped:
        configs = policy.opening(list(request.allowed.values()), request.seeds(), worker_limit())
    started = [call.start_compile(config) for config in configs]
    try:
        yield
    finally:
        for compilation in filter(None, started):
            compilation.abandon()
