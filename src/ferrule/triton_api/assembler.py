"""`torch.compile` points Triton at the assembler that torch ships, in the middle of a process.

Triton asks for the assembler's version once, and names every later binary after that answer. So a process and one that
it starts can give the same binary different names.
"""

import functools
import os
import subprocess
from pathlib import PurePath

from triton.compiler import make_backend

from ferrule.triton_api import GPUTarget

VARIABLE = "TRITON_PTXAS_PATH"


@functools.cache
def _version(path: str) -> str | None:
    try:
        return subprocess.check_output([path, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None


def _names_torchs(target: GPUTarget | None) -> bool | None:
    """Whether this process's cache keys use the version of torch's ptxas. None unless that ptxas has been set."""
    path = os.environ.get(VARIABLE)
    if target is None or not path or not PurePath(path).match("torch/bin/ptxas") or not (version := _version(path)):
        return None
    return version in make_backend(target).hash()


def came_too_late(target: GPUTarget | None) -> bool:
    """Whether a child process must run without the variable, for this process to find the child's binaries."""
    return _names_torchs(target) is False


def caveat(target: GPUTarget | None) -> str:
    """A sentence for errors about a binary or a winner that another process prepared and this one cannot find."""
    if not _names_torchs(target):
        return ""
    return (
        f" This process uses torch's assembler, as after torch.compile, so it finds only what was tuned and compiled "
        f"with {VARIABLE}={os.environ[VARIABLE]}."
    )
