"""Runs a planned call on the CPU: packs the operands into 64-bit words, and runs each pass."""

import struct
from typing import Any

import numpy as np
import torch

from ferrule import log
from ferrule.codegen.cpu import machine_code
from ferrule.codegen.cpu.jobs import CpuJob
from ferrule.codegen.cpu.kernel_specs import Schedule
from ferrule.codegen.cpu.tile_loop import FAILED, pack_walk
from ferrule.codegen.cpu.tiling import Pass, Style
from ferrule.codegen.emit import Parameter
from ferrule.errors import CompileError, LaunchError
from ferrule.hardware.runtime import CPU
from ferrule.launch import activity


def _format(parameter: Parameter) -> str:
    """The `struct` format of a parameter's word. A constant's word is unused."""
    if parameter.dtype is None or not parameter.by_value:
        return "?7x" if parameter.dtype is None else "Q"
    return "d" if parameter.dtype.is_floating_point else "Q" if parameter.dtype == torch.uint64 else "q"


class CpuLaunch:
    """Called with a call's operands, with Python numbers for scalars. Construction compiles, or raises CompileError."""

    def __init__(self, job: CpuJob, style: Style) -> None:
        passes, self._function = job.passes(style), job.functions[0]
        self._runs = [self._prepare(each) for each in passes.passes]
        self._scratch_bytes, self._length = passes.scratch_bytes, job.length
        self._pack = struct.Struct("=" + "".join(map(_format, job.parameters)) + "QQ").pack
        self._tensors = [at for at, each in enumerate(job.parameters) if each.dtype and not each.by_value]

    def _prepare(self, each: Pass) -> tuple[Any, bytes]:
        kernel, walk = each
        library, spare = (
            machine_code.obtain(kernel._replace(schedule=Schedule(kernel.schedule.vectors)), self._function),
            0,
        )
        if kernel.schedule.autoscheduler:
            try:
                library, spare = machine_code.obtain(kernel, self._function), library.entry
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
