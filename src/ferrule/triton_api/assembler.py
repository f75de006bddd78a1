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
    """Whether this process names its binaries after torch's assembler. None unless that one has been set."""
    path = os.environ.get(VARIABLE)
    if target is None or not path or not PurePath(path).match("torch/bin/ptxas") or not (version := _version(path)):
        return None
    return version in make_backend(target).hash()


def came_too_late(target: GPUTarget | None) -> bool:
    """Whether a child has to do without the variable, if this process is to find what it compiles."""
    return _names_torchs(target) is False


def caveat(target: GPUTarget | None) -> str:
    """A sentence to add where something prepared by another process was not found."""
    if not _names_torchs(target):
        return ""
    return (
        f" This process uses torch's assembler, as after torch.compile, so it finds only what was tuned and compiled "
        f"with {VARIABLE}={os.environ[VARIABLE]}."
    )
