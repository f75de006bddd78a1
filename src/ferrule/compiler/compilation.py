"""One compile, from wherever it is quickest: memory, disk, a worker, or this process."""

import contextlib
import functools
import os
import sys
import weakref
from concurrent.futures import CancelledError, Future

from ferrule import log
from ferrule.compiler.pool import Outcome, shared_pool
from ferrule.compiler.processes import worker_environment
from ferrule.errors import summarize
from ferrule.locks import Lock, after_fork
from ferrule.triton_api import CompiledKernel, assembler, portable
from ferrule.triton_api.binaries import Request, installation_hash
from ferrule.triton_api.disk_cache import prepare_disk_cache

_under_way: dict[str, Future[Outcome]] = {}
after_fork(_under_way.clear)
_lock = Lock()
_wanted_by: weakref.WeakKeyDictionary[Future[Outcome], int] = weakref.WeakKeyDictionary()
# Keys that wait for the same binary share one request: each live object brings a full garbage collection nearer.
_waiting: weakref.WeakValueDictionary[tuple[object, ...], Request] = weakref.WeakValueDictionary()


def _settled(kind: str, detail: object = None) -> Future[Outcome]:
    future: Future[Outcome] = Future()
    future.set_result((kind, detail))
    return future


@functools.cache
def _nothing_to_do() -> Future[Outcome]:
    return _settled("done")


after_fork(_nothing_to_do.cache_clear)


def _send(request: Request) -> Future[Outcome]:
    if request.in_memory() or request.must_compile_here():
        return _nothing_to_do()
    key = request.disk_key
    if running := _under_way.get(key):
        return running
    if request.on_disk():
        return _nothing_to_do()
    try:
        job = portable.dumps((request.target, request.worker_arguments()))
    except Exception as error:
        return _settled("unfit", summarize(error))
    cache = os.path.abspath(prepare_disk_cache())  # the workers stay in the folder where they began
    environment = worker_environment()
    if assembler.came_too_late(request.target):
        del environment[assembler.VARIABLE]
    future = shared_pool().submit((environment, list(sys.path), cache, installation_hash(), job))
    _under_way[key] = future
    future.add_done_callback(lambda _: _under_way.pop(key, None))
    return future


class Compilation:
    """Starts at once. When `future` is done, `finish` will not have to wait for a worker."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.future = _send(request)
        with _lock:
            _wanted_by[self.future] = _wanted_by.get(self.future, 0) + 1
            if not self.future.done():
                name = id(request.fn), request.where, request.key, request.disk_key
                self.request = _waiting.setdefault(name, request)

    def abandon(self) -> None:
        """Drop the compile from the queue, unless it has begun or others want it too."""
        with _lock:
            _wanted_by[self.future] -= 1
            if not _wanted_by[self.future]:
                self.future.cancel()

    def finish(self, *, warmup: bool = False) -> CompiledKernel | None:
        """The binary. Raises what the compiler raised, or CompileError if it crashed or hung."""
        if self.future.cancelled():
            self.future = _send(self.request)
        kind, detail = self.future.result()
        name = self.request.fn.__name__
        if kind == "failed":
            raise detail
        if kind == "unfit":
            log.warn_once(
                ("not sent", name),
                f"{name} is compiled in this process, one config at a time and with no deadline, "
                f"because a worker cannot compile it: {detail}.",
            )
        return self.request.build(warmup=warmup)


def wait_if_under_way(request: Request) -> None:
    """Lets a worker finish a compile that this process would otherwise repeat."""
    if _under_way and not request.in_memory() and (running := _under_way.get(request.disk_key)):
        with contextlib.suppress(CancelledError):
            running.result()
