"""The warm call on the CPU: gather the operands' words, and run each pass."""

import struct
from typing import Any

import numpy as np
import torch

from ferrule import log
from ferrule.errors import CompileError, LaunchError
from ferrule.generate.cpu import binaries
from ferrule.generate.cpu.driver import FAILED, pack_walk
from ferrule.generate.cpu.jobs import Job
from ferrule.generate.cpu.kernels import Schedule
from ferrule.generate.cpu.tiling import Pass, Style
from ferrule.generate.emit import Parameter
from ferrule.hardware.devices import CPU
from ferrule.launch import activity


def _format(parameter: Parameter) -> str:
    """One word. A constant's is not used."""
    if parameter.dtype is None or not parameter.by_value:
        return "?7x" if parameter.dtype is None else "Q"
    return "d" if parameter.dtype.is_floating_point else "Q" if parameter.dtype == torch.uint64 else "q"


class Launch:
    """Takes a call's operands, with numbers as Python's. Making one compiles, and may raise CompileError."""

    def __init__(self, job: Job, style: Style) -> None:
        passes, self._function = job.passes(style), job.functions[0]
        self._runs = [self._prepare(each) for each in passes.passes]
        self._scratch_bytes, self._length = passes.scratch_bytes, job.length
        self._pack = struct.Struct("=" + "".join(map(_format, job.parameters)) + "QQ").pack
        self._tensors = [at for at, each in enumerate(job.parameters) if each.dtype and not each.by_value]

    def _prepare(self, each: Pass) -> tuple[Any, bytes]:
        kernel, walk = each
        library, spare = binaries.obtain(kernel._replace(schedule=Schedule(kernel.schedule.vectors)), self._function), 0
        if kernel.schedule.autoscheduler:
            try:
                library, spare = binaries.obtain(kernel, self._function), library.entry
            except CompileError as error:
                self._warn(f"{error}. It runs with the built-in schedule")
        return library.run, pack_walk(walk, spare)

    def _warn(self, problem: str) -> None:
        name = self._function.__name__
        log.warn_once(("cpu_schedule", name, problem), f"{name}: {problem}. See the setting cpu_schedule.")

    def __call__(self, *operands: Any) -> None:
        if activity.profiler and (profiler := activity.profiler_of(self._function)):
            with profiler.timing(self._function, {}, (1, 1, 1), CPU, None):
                return self._run(list(operands))
        return self._run(list(operands))

    def _run(self, words: list[Any]) -> None:
        for at in self._tensors:
            words[at] = words[at].data_ptr()
        scratch = np.empty(self._scratch_bytes, np.uint8) if self._scratch_bytes else None
        packed = self._pack(*words, self._length, 0 if scratch is None else scratch.ctypes.data)
        for run, walk in self._runs:
            if status := run(walk, packed):
                if status & FAILED:
                    raise LaunchError(f"{self._function.__name__}: its Halide kernel failed, for lack of memory.")
                self._warn("the autoscheduler's kernel refused a tile, which ran with the built-in schedule")
