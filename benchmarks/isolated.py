"""Run a trial in a process of its own, with empty caches.

A trial is a function that prepares (imports, data) and returns the function that measures. Processes prepare
together, to save time; then they measure one at a time while the others sleep.
"""

import contextlib
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.session import ROOT


class Process:
    def __init__(self, trial: Callable, args: tuple[str, ...], folder: Path) -> None:
        self.triton_cache = folder / "triton"
        self._result = folder / "result.pt"
        environment = {
            **os.environ,
            "TRITON_CACHE_DIR": str(self.triton_cache),
            "FERRULE_CACHE_DIR": str(folder / "ferrule"),
        }
        environment.pop("FERRULE_DB_URL", None)
        self.child = subprocess.Popen(
            [sys.executable, "-m", __name__, f"{trial.__module__}:{trial.__name__}", str(self._result), *args],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def measure(self, deadline: float):
        self.child.communicate(b"go\n", timeout=deadline)
        if self.child.returncode:
            raise RuntimeError(f"the trial's process ended with status {self.child.returncode}")
        return torch.load(self._result)


@dataclass(frozen=True)
class Group:
    """One process for each `trial(contender, *args)`."""

    trial: Callable
    contenders: tuple[str, ...]
    args: tuple[str, ...] = ()


_ahead: dict[Group, dict[str, Process]] = {}


@contextlib.contextmanager
def _started(group: Group) -> Iterator[dict[str, Process]]:
    with contextlib.ExitStack() as stack:
        processes = {}
        for contender in group.contenders:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            processes[contender] = process = Process(group.trial, (contender, *group.args), Path(folder))
            stack.enter_context(process.child)
            stack.callback(process.child.kill)
        yield processes


@contextlib.contextmanager
def ahead(groups: Iterable[Group]) -> Iterator[None]:
    """Start now what `prepared` will be asked for."""
    with contextlib.ExitStack() as stack:
        stack.callback(_ahead.clear)
        _ahead.update({group: stack.enter_context(_started(group)) for group in groups})
        yield


@contextlib.contextmanager
def prepared(group: Group) -> Iterator[dict[str, Process]]:
    """The group's processes by contender, once they are ready to measure and no other is still preparing."""
    with contextlib.nullcontext(_ahead.pop(group)) if group in _ahead else _started(group) as processes:
        for waiting in (processes, *_ahead.values()):
            for process in waiting.values():
                process.child.stdout.read()
        yield processes


def _serve(trial: str, result: str, *args: str) -> None:
    # Closing the parent's pipe says "ready"; whatever the trial prints goes to stderr.
    ready = os.dup(1)
    os.dup2(2, 1)
    torch.manual_seed(0)
    measure = pkgutil.resolve_name(trial)(*args)
    if torch.cuda.is_initialized():  # An engine insists on starting CUDA itself.
        torch.cuda.synchronize()
    os.close(ready)
    if sys.stdin.readline():
        torch.save(measure(), result)
        sys.stdout.flush()
        os._exit(0)  # taking the interpreter apart would keep the next trial waiting


if __name__ == "__main__":
    _serve(*sys.argv[1:])
