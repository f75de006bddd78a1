"""What a call launches in background mode, where it must not wait for the compiler."""

import contextlib
import fcntl
import functools
import gc
import os
import resource
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.compiler.compilation import Compilation
from ferrule.compiler.pool import shared_pool
from ferrule.launch.launcher import launch_through_triton
from ferrule.launch.signature import bind
from ferrule.store.current import current_store
from ferrule.triton_api import Config, loading
from ferrule.tune import fitting
from ferrule.tune.call import Call
from ferrule.tune.snapshots import CannotTuneError
from ferrule.tune.trials import Trials

_MAX_FAMILIAR = 8
_DESCRIPTORS = 1024


@functools.cache
def _collect_garbage_once() -> None:
    """Python runs a full collection, 0.15 s on torch's heap, whenever the heap has grown by a quarter. Imports and a
    first call leave one due, and it would fall on a later call."""
    if gc.isenabled() and gc.get_threshold()[0]:
        gc.collect()


def _make_room_for_descriptors() -> None:
    """Linux doubles a process's table of open files as it fills, and with several threads that stalls every `open` for
    10 ms or more. Each search opens a few files. The table never shrinks."""
    highest = min(_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - 1
    with contextlib.suppress(OSError), open(os.devnull, "rb") as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, highest))


class Standby:
    """A new size can need a new binary, since Triton specializes on multiples of 16 and on 1. Until a worker has
    compiled it, the call runs on another config that is ready, or on a general binary made during the first call."""

    def __init__(self) -> None:
        self._compiling: dict[tuple[int, str], Compilation] = {}
        self._unusable: set[tuple[int, str]] = set()
        self._familiar: list[Config] = []
        self._general: dict[int, Config] = {}

    def has_served(self, call: Call) -> bool:
        return call.device.index in self._general

    def is_ready(self, call: Call, config: Config, *, start: bool = True) -> bool | None:
        """None if it never will be."""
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
        except Exception:
            self._unusable.add(name)
            return None
        if not any(config is known for known in self._familiar):
            self._familiar = [config, *self._familiar][:_MAX_FAMILIAR]
        return True

    def choose(self, call: Call, preferred: Sequence[Config], *, verifying: bool) -> tuple[Config, bool]:
        """A config, and whether it must be launched with `launch_general`."""
        if not self.has_served(call):
            return self._first_call(call, preferred, verifying=verifying), False
        for config in preferred:
            if ready := self.is_ready(call, config):
                return config, False
            if ready is not None:
                break
        allowed = set(map(id, preferred))
        for config in self._familiar:
            if id(config) in allowed and self.is_ready(call, config, start=False):
                return config, False
        config = self._general[call.device.index]
        general = call.request(config, general=True) if id(config) in allowed else None
        if general and general.in_memory() and general.build().module is not None:  # type: ignore[union-attr]
            return config, True
        return fitting.first_that_fits(call, preferred), False

    def _first_call(self, call: Call, preferred: Sequence[Config], *, verifying: bool) -> Config:
        """Pays for everything that is slow only once."""
        _make_room_for_descriptors()
        if call.device.target:
            shared_pool().start()
            for general_too in (False, True):
                call.start_compile(preferred[0], general=general_too)
        current_store().open()  # on a search's thread, the imports would stall later calls
        config = self._general[call.device.index] = fitting.first_that_fits(call, preferred)
        self.is_ready(call, config)
        with contextlib.suppress(Exception):  # not every kernel compiles without its specializations
            if (general := call.request(config, general=True)) and (binary := Compilation(general).finish()):
                loading.load(binary, call.device.index)
                loading.build_launcher(binary)
        if call.device.target and not call.device.is_capturing():
            trials = Trials(call, None, verifying=verifying)
            with contextlib.suppress(CannotTuneError), torch.inference_mode(False), trials:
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
