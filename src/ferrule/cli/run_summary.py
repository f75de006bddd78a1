"""The output of `ferrule run` on stderr: progress while it tunes, and a table at the end."""

import contextlib
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from rich.progress import Progress, TaskID

from ferrule.cli.console import make_console, make_progress, make_table
from ferrule.launch.activity import Listener
from ferrule.locks import Lock
from ferrule.settings import current

MAX_KEYS_SHOWN = 100


@dataclass
class _Kernel:
    paths: dict[str, None] = field(default_factory=dict)
    builds: dict[str, None] = field(default_factory=dict)
    build_seconds: float = 0.0
    choices: dict[str, tuple[str, str, float]] = field(default_factory=dict)
    has_more_keys: bool = False


class RunSummary(Listener):
    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self._lock = Lock()
        self._owner = os.getpid()  # a forked child shows nothing
        self._kernels: dict[tuple[str, str], _Kernel] = {}
        self._progress: Progress | None = None
        self._bars: dict[str, TaskID] = {}

    def _kernel(self, fn: Any) -> _Kernel:
        return self._kernels.setdefault((fn.__name__, f"{fn.__module__}.{fn.__qualname__}"), _Kernel())

    def launched(self, fn: Any, path: str) -> None:
        self._kernel(fn).paths[path] = None

    def compiled(self, fn: Any, seconds: float, source: str) -> None:
        kernel = self._kernel(fn)
        kernel.builds[source] = None
        kernel.build_seconds += seconds

    def chose(self, fn: Any, key: str, config: str, source: str, seconds: float) -> None:
        kernel = self._kernel(fn)
        if key in kernel.choices or len(kernel.choices) < MAX_KEYS_SHOWN:
            kernel.choices[key] = config, source, seconds + kernel.choices.get(key, ("", "", 0.0))[2]
        else:
            kernel.has_more_keys = True

    def progressed(self, fn: Any, done: int, total: int) -> None:
        # In background mode the program goes on printing, and a bar would get in its way.
        if not self._console.is_terminal or current().mode == "background" or os.getpid() != self._owner:
            return
        with self._lock:
            if done == total:
                return self.stop_progress()
            if self._progress is None:
                self._progress = make_progress(self._console)
                self._progress.start()
            if fn.__name__ not in self._bars:
                self._bars[fn.__name__] = self._progress.add_task(f"tuning {fn.__name__}", total=total)
            self._progress.update(self._bars[fn.__name__], completed=done)

    def stop_progress(self) -> None:
        with self._lock:
            if self._progress:
                self._progress.stop()
            self._progress, self._bars = None, {}

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for (name, _), kernel in list(self._kernels.items()):
            path = ", ".join(kernel.paths) or "not launched"
            untuned = {"-": ("-", ", ".join(kernel.builds) or "-", kernel.build_seconds)}
            for key, (config, source, seconds) in list((kernel.choices or untuned).items()):
                rows.append((name, key, config, source, f"{seconds:.2f}", path))
            if kernel.has_more_keys:
                rows.append((name, "(more keys are not shown)", "", "", "", path))
        return rows

    def show(self) -> None:
        if os.getpid() != self._owner:
            return
        self.stop_progress()
        table = make_table(("kernel", "key", "winner", "source", "seconds", "path"), self._rows(), ["seconds"])
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the program may have closed either stream
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            self._console.print(table if table.rows else "ferrule: this process launched no Triton kernel.")
