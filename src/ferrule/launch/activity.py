"""Reports slow-path events to a listener, such as `ferrule run`. Without one, nothing is kept.

A recorder or a profiler has to see every launch but trials, so while one is active the fast path is off.
"""

import threading
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ferrule.hardware.runtime import Device
from ferrule.launch.grids import Grid


class Listener:
    def launched(self, fn: Any, path: str) -> None:
        """A jit function took this path: native, interpreter, or Triton's launcher with the reason."""

    def compiled(self, fn: Any, seconds: float, source: str) -> None:
        """A jit function's binary was compiled, or read from the disk cache."""

    def chose(self, fn: Any, key: str, config: str, source: str, seconds: float) -> None:
        """A tuner settled on a config for a key."""

    def progressed(self, fn: Any, done: int, total: int) -> None:
        """A sweep has finished `done` configs. It is over when `done` equals `total`."""


class Recorder(Protocol):
    def consulted(self, call: Any, selector: Any, selection: Any) -> None:
        """A tuner has made its choice, and launches it next."""

    def launching(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, device: Device) -> None: ...


class Profiler(Protocol):
    def wants(self, fn: Any) -> bool: ...

    def timing(
        self, fn: Any, arguments: dict[str, Any], grid: Grid, device: Device, metadata: Any
    ) -> AbstractContextManager[None]:
        """Encloses the launch, and nothing else."""


listener = Listener()
recorder: Recorder | None = None
profiler: Profiler | None = None
on_trial: list[int] = []  # the threads that are trying configs


def is_on_trial() -> bool:
    return threading.get_ident() in on_trial


def is_watched(fn: Any) -> bool:
    return recorder is not None or (profiler is not None and profiler.wants(fn))


def profiler_of(fn: Any) -> Profiler | None:
    return profiler if profiler and profiler.wants(fn) and not is_on_trial() else None
