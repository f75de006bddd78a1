"""Tracing for one kind of device: its properties, and the binaries that a function's launches need."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from ferrule.bundles.tracing.launch_records import Binary
from ferrule.errors import ExportError
from ferrule.hardware import properties
from ferrule.store.records import Family
from ferrule.symbolic.expressions import MULTIPROCESSORS
from ferrule.symbolic.symbols import Symbol
from ferrule.triton_api import GPUTarget, JITFunction
from ferrule.triton_api.binaries import Request
from ferrule.tune.candidates import plain
from ferrule.tune.family_cache import FamilyCache

MAX_BINARIES = 2048
_SOME_MULTIPROCESSORS = 132


class Tracer:
    """`is_live`: the device is the current one. `is_ahead`: only start the compiles that a first call will need."""

    def __init__(self, target: GPUTarget, model: str, *, is_live: bool = False, is_ahead: bool = False) -> None:
        self.target, self.model, self.is_live, self.is_ahead = target, model, is_live, is_ahead
        self.here = dataclasses.replace(properties.device(target), multiprocessors=Symbol(MULTIPROCESSORS))  # type: ignore[arg-type]
        count = re.search(r"(\d+) SMs\)$", model)
        self.usual_multiprocessors = int(count[1]) if count else _SOME_MULTIPROCESSORS
        self.family_cache: Callable[[Family, str], FamilyCache] = functools.cache(FamilyCache)
        self.untuned: dict[str, None] = {}
        self.has_winners = False
        self.homes: set[str] = set()  # the modules whose packages may ship results
        self.wanted: dict[Binary, None] = {}
        self.captures: dict[object, Any] = {}  # of fused functions, which every path would repeat
        self._binaries: dict[tuple[int, str], Binary] = {}

    def binary(self, request: Request, config: dict[str, Any]) -> Binary:
        key = id(request.fn), request.key
        if key not in self._binaries:
            shown = {
                name: value.__name__ if isinstance(value, JITFunction) else plain(value)
                for name, value in config.items()
            }
            self._binaries[key] = Binary(request, shown, self.here.shared_memory)
        return self._binaries[key]

    def want(self, binary: Binary) -> None:
        self.wanted[binary] = None

    def start_compiles(self) -> None:
        if len(self.wanted) > MAX_BINARIES:
            raise ExportError(
                f"The export needs over {MAX_BINARIES} binaries for one device. Assert what rules some out."
            )
        for binary in self.wanted:
            binary.start()

    def pause_compiles(self) -> None:
        for binary in self.wanted:
            binary.pause()
