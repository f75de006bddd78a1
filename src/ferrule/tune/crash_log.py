"""Records which config was on trial when a process ended, and whether that config was the cause.

A process holds a locked file that names the config on trial. A crash, a hang or a stop signal appends a word to it. A
later process that finds the file unlocked reads the cause. If there is no such word, the kill came from outside.
"""

import contextlib
import contextvars
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ferrule import log
from ferrule.launch.layers import native
from ferrule.locks import Lock, start_thread
from ferrule.settings import current
from ferrule.store.folder import cache_folder
from ferrule.store.records import Family, Timing

# A trial that is overdue by this much has hung, even if the process is then ended by an ordinary signal.
_STUCK_SECONDS = 60.0
# There is one set of signal handlers, so one trial is watched at a time.
_watching = Lock()
# The descriptor of the log whose trial this thread is in. A back end's trial may tune a kernel, so trials nest.
_enclosing = contextvars.ContextVar("enclosing", default=-1)


def _folder() -> Path | None:
    return None if current().disable_caches else cache_folder() / "trials"


def _cause(words: list[str]) -> str | None:
    """Why the config is to blame, if it is. A slow trial that a scheduler or Ctrl-C stopped is no hang, unless it was
    overdue by _STUCK_SECONDS."""
    if "crashed" in words:
        return "it crashed an earlier process"
    if "stuck" in words or ("hung" in words and "stopped" not in words):
        return "its trial hung until an earlier process was killed"
    return None


def collect(family: Family) -> list[Timing]:
    """Read and delete the crash logs that ended processes left for this kernel."""
    folder, found = _folder(), {}
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob(f"{family.id}-*")) if folder else ():
            with contextlib.suppress(OSError), path.open("r+", errors="replace") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                config, *words = file.read(1 << 20).split("\n")
                if config or time.time() - path.stat().st_mtime > 60:  # a new, empty file may be about to be locked
                    path.unlink()
                if config and (cause := _cause(words)):
                    found[config] = Timing(config, "fatal", reason=cause)
    return list(found.values())


class CrashLog:
    """Watches the trials of one sweep or race. Without a deadline, no trial counts as hung."""

    def __init__(self, family: Family, *, has_deadline: bool = True) -> None:
        self._kernel, self._deadline = family.kernel, current().trial_deadline
        self._descriptor = -1
        self._lock = Lock()
        self._trial: tuple[str, float] | None = None
        self._hung = self._stuck = False
        self._over = threading.Event()
        with contextlib.suppress(OSError):
            if folder := _folder():
                folder.mkdir(parents=True, exist_ok=True)
                self._descriptor, self._path = tempfile.mkstemp(prefix=f"{family.id}-", dir=folder)
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_APPEND)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        if has_deadline:
            start_thread("trial-deadline", self._keep_time)

    def _note(self, text: str | None) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, 0) if text is None else os.write(self._descriptor, text.encode())

    @contextlib.contextmanager
    def trial(self, config: str) -> Iterator[None]:
        with _watching:
            self._note(config)
            self._trial = config, time.monotonic() + self._deadline
            native.watch_crashes(self._descriptor)
            token = _enclosing.set(self._descriptor)
            try:
                yield
            finally:  # the trial returned or raised, so the process survived it
                _enclosing.reset(token)
                with self._lock:
                    native.watch_crashes(_enclosing.get())
                    self._trial, self._hung, self._stuck = None, False, False
                    self._note(None)

    def _keep_time(self) -> None:
        while not self._over.wait(self._deadline / 4):
            with self._lock:
                overdue = time.monotonic() - self._trial[1] if self._trial else 0.0
                if self._trial and overdue > 0 and not self._hung:
                    self._hung = True
                    native.watch_stops()
                    self._note("\nhung")
                    log.logger.warning(
                        "%s: the trial of %s has run for over %g s (trial_deadline). If this process is killed "
                        "with SIGKILL, or in any way after %g s more, that config is skipped from then on.",
                        *(self._kernel, self._trial[0], self._deadline, _STUCK_SECONDS),
                    )
                if overdue > _STUCK_SECONDS and not self._stuck:
                    self._stuck = True
                    self._note("\nstuck")

    def close(self) -> None:
        self._over.set()
        with self._lock:
            descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            os.close(descriptor)
