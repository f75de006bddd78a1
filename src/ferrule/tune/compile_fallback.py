"""Finds a binary that is ready to launch in background mode, where a call must not wait for the compiler."""

import contextlib
import fcntl
import functools
import gc
import os
import resource
from collections.abc import Sequence
from typing import Any

from ferrule.compiler.compilation import Compilation
from ferrule.compiler.pool import shared_pool
from ferrule.launch.launcher import launch_through_triton
from ferrule.launch.signature import bind
from ferrule.settings import current
from ferrule.store.current import current_store
from ferrule.store.transient import is_transient_error
from ferrule.triton_api import Config, binary_loader
from ferrule.tune import fitting
from ferrule.tune.call import Call
from ferrule.tune.scratch import CannotTuneError
from ferrule.tune.trials import Trials

_MAX_RECENT = 8
_OPEN_FILES = 1024


@functools.cache
def _collect_garbage_once() -> None:
    """Run the full collection that imports and a first call leave due, so that it does not stall a later call.

    Python runs one whenever the heap has grown by a quarter, and it takes 0.15 s on torch's heap.
    """
    if gc.isenabled() and gc.get_threshold()[0]:
        gc.collect()


def _grow_file_table() -> None:
    """Grow the file descriptor table now. Linux doubles it as it fills, which with several threads stalls every `open`
    for 10 ms or more, and each search opens a few files."""
    highest = min(_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - 1
    with contextlib.suppress(OSError), open(os.devnull, "rb") as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, highest))


class CompileFallback:
    """A new size can need a new binary, since Triton specializes on multiples of 16 and on 1. Until a worker has
    compiled it, the call runs on another config that is ready, or on a general binary made during the first call."""

    def __init__(self, untuned: Config | None = None) -> None:
        """`untuned` is the config that a patient tuner has run so far. It replaces the general binary."""
        self._untuned = untuned
        self._compiling: dict[tuple[int, str], Compilation] = {}
        self._unusable: set[tuple[int, str]] = set()
        self._recent: list[Config] = []
        self._general: dict[int, Config] = {}

    def must_not_wait(self, call: Call) -> bool:
        """In background mode, only the first call on each device may wait for the compiler."""
        return bool(self._untuned) or (current().mode == "background" and call.device.index in self._general)

    def suits(self, call: Call, config: Config) -> bool | None:
        """False if the config cannot be launched. None if it is not compiled yet, and the call must not wait."""
        if not self.must_not_wait(call):
            return fitting.obstacle(call, config) is None
        ready = self._is_ready(call, config)
        return None if ready is False else bool(ready)

    def _is_ready(self, call: Call, config: Config, *, start: bool = True) -> bool | None:
        """Whether the config's binary is loaded, or None if it cannot be compiled or loaded."""
        request = call.request(config)
        if request is None:
            return True
        name = call.device.index, request.key
        if name in self._unusable:
            return None
        if not request.in_memory():
            if name not in self._compiling and start:
                self._compiling[name] = Compilation(request)
            if name not in self._compiling or not self._compiling[name].future.done():
                return False
        try:
            if name in self._compiling:
                self._compiling.pop(name).finish()
            fitting.load(call, request)
        except Exception as error:
            if not is_transient_error(error):
                self._unusable.add(name)
            return None
        if not any(config is known for known in self._recent):
            self._recent = [config, *self._recent][:_MAX_RECENT]
        return True

    def select(self, call: Call, preferred: Sequence[Config], *, verifying: bool) -> tuple[Config, bool]:
        """A config, and whether it must be launched with `launch_general`."""
        if not self._untuned and call.device.index not in self._general:
            return self._first_call(call, preferred, verifying=verifying), False
        for config in preferred:
            if ready := self._is_ready(call, config):
                return config, False
            if ready is not None:
                break
        allowed = set(map(id, preferred))
        for config in self._recent:
            if id(config) in allowed and self._is_ready(call, config, start=False):
                return config, False
        if self._untuned:
            return fitting.first_that_fits(call, sorted(preferred, key=lambda each: each is not self._untuned)), False
        config = self._general[call.device.index]
        general = call.request(config, general=True) if id(config) in allowed else None
        if general and general.in_memory() and general.build().module is not None:  # type: ignore[union-attr]
            return config, True
        return fitting.first_that_fits(call, preferred), False

    def _first_call(self, call: Call, preferred: Sequence[Config], *, verifying: bool) -> Config:
        """Does all the slow one-time work, so that later calls need not."""
        _grow_file_table()
        if call.device.target:
            shared_pool().start()
            for general_too in (False, True):
                call.start_compile(preferred[0], general=general_too)
        current_store().open()  # on a search's thread, the imports would stall later calls
        config = self._general[call.device.index] = fitting.first_that_fits(call, preferred)
        self._is_ready(call, config)
        with contextlib.suppress(Exception):  # not every kernel compiles without its specializations
            if (general := call.request(config, general=True)) and (binary := Compilation(general).finish()):
                binary_loader.load(binary, call.device.index)
                binary_loader.build_launcher(binary)
        if call.device.target and not call.device.is_capturing():
            with contextlib.suppress(CannotTuneError), Trials(call, preferred, None, verifying=verifying) as trials:
                trials.rehearse()
            _collect_garbage_once()
        return config

    @staticmethod
    def launch_general(call: Call, config: Config) -> Any:
        call.tuner.best_config = config
        if config.pre_hook:
            config.pre_hook(call.seen_by_hooks(config))
        request, lowered = call.request(config, general=True), call.lowered(config)
        assert request and lowered
        binary = request.build()
        launch_through_triton(call.fn, binary, bind(call.fn, *lowered), call.grid, call.device)
        return binary
