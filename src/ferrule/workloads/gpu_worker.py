"""One GPU's trial process: starts it, keeps its deadlines, and kills it."""

import contextlib
import functools
import subprocess
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ferrule.compiler.processes import kill_group, killed_by, socket_pair, start_child, worker_environment
from ferrule.hardware.runtime import gpu_count
from ferrule.settings import current
from ferrule.store.transient import is_transient
from ferrule.workloads.protocol import Event, Job, Worker

_POLL_SECONDS = 0.1
# The time allowed for starting, and on top of the compiler's deadline between two messages from the process.
_PATIENCE_SECONDS = 300.0


def trial_settings() -> dict[str, Any]:
    """The current settings to send to a trial process. The store's settings are left out: only the command opens it."""
    local = ("cache_dir", "db_url", "retune", "mode", "log_level")
    return {name: value for name, value in vars(current()).items() if name not in local}


class GpuWorker:
    """`sharing` workers divide the machine's cores. After the event "ended", `start` begins a new process."""

    def __init__(self, settings: dict[str, Any], gpu_index: int, sharing: int) -> None:
        self._settings, self._gpu_index, self._sharing = settings, gpu_index, sharing
        self._process: subprocess.Popen[bytes] | None = None
        self._on_trial: str | None = None
        self._last_message_at = 0.0

    def start(self) -> None:
        self.close()
        ours, theirs = socket_pair()
        environment = {name: value for name, value in worker_environment().items() if not name.startswith("FERRULE_")}
        environment["LOCAL_WORLD_SIZE"] = str(self._sharing)
        self._process = start_child("ferrule.workloads.trial_process", theirs, environment, stdout=2)
        self._connection = Connection(ours.detach())
        self._send((self._settings, self._gpu_index))

    def _send(self, message: object) -> None:
        self._on_trial, self._last_message_at = None, time.monotonic()
        with contextlib.suppress(OSError):  # the next `poll` reports that the process died
            self._connection.send(message)

    def begin(self, job: Job) -> None:
        self._send(job)

    def poll(self) -> list[Event]:
        """The events since the last call. Returns within about _POLL_SECONDS."""
        events: list[Event] = []
        until = time.monotonic() + _POLL_SECONDS
        while time.monotonic() < until and self._connection.poll(0 if events else _POLL_SECONDS):
            try:
                kind, *details = self._connection.recv()
            except (EOFError, OSError):
                return [*events, self._ended(None)]
            self._last_message_at = time.monotonic()
            if kind == "broken":
                return [*events, self._ended(f"it broke the device: {details[0]}")]
            if kind == "trial":
                self._on_trial = details[0]
            else:
                events.append((kind, *details))
        silence = 0 if self._connection.poll() else time.monotonic() - self._last_message_at
        if self._on_trial and silence > (deadline := self._settings["trial_deadline"]):
            events.append(self._ended(f"its trial ran for over {deadline:g} s (trial_deadline)"))
        elif not self._on_trial and silence > self._settings["compile_deadline"] + _PATIENCE_SECONDS:
            events.append(self._ended(f"the process was silent for {silence:.0f} s"))
        return events

    def _ended(self, why: str | None) -> Event:
        process, config = self._process, self._on_trial
        assert process
        if why is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            code = process.returncode or 0
            why = f"the process died{killed_by(code) or f' with status {code}'}"
        if is_transient(why):  # such as a signal from outside
            config = None
        self.close()
        return "ended", config, why

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            self._connection.close()
            if process.poll() is None:
                kill_group(process.pid)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(60)  # the driver has to get the GPU back first


def local_workers() -> list[Callable[[], Worker]]:
    """A worker factory for each GPU, or else one for the interpreter."""
    count = gpu_count() or 1
    return [functools.partial(GpuWorker, trial_settings(), index, count) for index in range(count)]
