"""A job's passes as the steps of a launch plan, which the C extension runs."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ferrule import log
from ferrule.codegen.cpu import machine_code
from ferrule.codegen.cpu.jobs import CpuJob
from ferrule.codegen.cpu.kernel_specs import Schedule
from ferrule.codegen.cpu.tile_loop import FAILED, pack_walk
from ferrule.codegen.cpu.tile_pass import Pass, Style
from ferrule.errors import CompileError, LaunchError
from ferrule.hardware.runtime import CPU
from ferrule.launch import activity
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan


def _warn(name: str, problem: str) -> None:
    log.warn_once(("cpu_schedule", name, problem), f"{name}: {problem}. See the setting cpu_schedule.")


def _report(name: str, status: int) -> None:
    if status & FAILED:
        raise LaunchError(f"{name}: its Halide kernel failed, for lack of memory.")
    _warn(name, "the autoscheduler's kernel refused a tile, which ran with the built-in schedule")


class CpuLaunch:
    """Takes a call's operands, with Python numbers for scalars. Construction compiles, or raises CompileError."""

    def __init__(self, job: CpuJob, style: Style) -> None:
        passes, self._function = job.passes(style), job.functions[0]
        self._runs = [self._prepare(each) for each in passes.passes]
        self._scratch_bytes, self._length, self._count = passes.scratch_bytes, job.length, len(job.parameters)

    def _prepare(self, each: Pass) -> tuple[Any, tuple[int, ...]]:
        kernel, walk = each
        builtin = kernel._replace(schedule=Schedule(kernel.schedule.vectors))
        library, spare = machine_code.obtain(builtin, self._function), 0
        if kernel.schedule.autoscheduler:
            try:
                library, spare = machine_code.obtain(kernel, self._function), library.entry
            except CompileError as error:
                _warn(self._function.__name__, f"{error}. It runs with the built-in schedule")
        return library.run, pack_walk(walk, spare)

    def add(self, plan: LaunchPlan, operands: Sequence[Any]) -> None:
        report, size = functools.partial(_report, self._function.__name__), self._scratch_bytes
        scratch = plan.allocate((size,), (1,), torch.uint8, torch.device("cpu")) if size else None
        for run, walk in self._runs:
            plan.call(native.run_tiles, report, run, walk, *operands, self._length, scratch)

    @functools.cached_property
    def _plan(self) -> native.Plan:
        self.add(plan := LaunchPlan(self._count), plan.operands)
        return plan.assemble()

    def __call__(self, *operands: Any) -> None:
        """For a race or a profiler."""
        profiler = activity.profiler_of(self._function)
        with profiler.timing(self._function, {}, (1, 1, 1), CPU, None) if profiler else contextlib.nullcontext():
            self._plan(*operands)
