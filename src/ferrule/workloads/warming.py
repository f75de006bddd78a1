"""`ferrule.warm`: compiles and loads the binaries that a workload's launches would ask for."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ferrule import log
from ferrule.codegen import pdl
from ferrule.compiler.compilation import Compilation
from ferrule.errors import ArgumentError, DeviceError, summarize
from ferrule.hardware import properties
from ferrule.hardware.runtime import Device, default_device, gpu, parse_target, target_name
from ferrule.launch.grids import checked_grid
from ferrule.launch.launcher import make_request
from ferrule.store.current import current_store
from ferrule.store.records import Family, Problem
from ferrule.store.shipped import shipped_devices
from ferrule.triton_api import GPUTarget, OutOfResources, binary_loader
from ferrule.triton_api.binaries import compiler_build
from ferrule.tune.check_names import check_name
from ferrule.tune.distances import differences
from ferrule.tune.family_cache import FamilyCache
from ferrule.tune.selector import is_deterministic
from ferrule.workloads.replay import Hardware, Programs, Replay
from ferrule.workloads.workload import OPAQUE, File, RecordedConfig, Workload


@dataclass(frozen=True)
class Warmed:
    """The result of `ferrule.warm`. Each string names a kernel."""

    binaries: int
    compiled: int  # the other binaries were in Triton's cache
    untuned: tuple[str, ...]  # keys with no stored winner, which got the config that frozen mode falls back on
    failures: tuple[str, ...]


@dataclass
class _CompileJob:
    """Compiles the first of `configs` that fits. A config of None is the launch of a kernel with no tuner."""

    replay: Replay
    configs: list[RecordedConfig | None]
    required: bool = True
    compilation: Compilation | None = None
    error: Exception | None = None


def _choices(known: FamilyCache, replay: Replay, problem: Problem, allowed: list[str]) -> tuple[list[str], bool]:
    """The order in which frozen mode would try the configs, and whether the first is a winner for this problem."""
    own = known.winners.get(problem) or known.history(problem).winner
    if own and own.config not in allowed and known.rule.trusts(own.config):
        problem = problem.narrowed(allowed)
    else:
        known.learn(problem, (), own)
    exact = replay.is_exact(problem)
    winner = known.covering(problem, allowed, exact=exact)
    order = [*filter(None, [winner]), *known.preferred(problem, allowed, exact=exact)]
    return list(dict.fromkeys(order)), winner is not None


def _within(known: FamilyCache, problem: Problem) -> set[str]:
    """The winners of exact values in this bucket. Frozen mode adds no automatic buckets, and so looks those up."""
    others = (item for item in known.winners.items() if item[0].buckets != problem.buckets)
    return {winner.config for other, winner in others if not differences(other, problem)} - known.rule.fatal.keys()


class _Warmer:
    def __init__(self, where: Device | GPUTarget, all_configs: bool) -> None:
        self._where, self._all_configs = where, all_configs
        target = where.target if isinstance(where, Device) else where
        self._grid_limits = Device(0, "", target).grid_limits
        self._features = properties.device(where).features
        self._compiler = compiler_build(target)  # which covers the architecture
        self._stored_models = [] if isinstance(where, Device) else current_store().devices(self._compiler)
        self._families: dict[Family, FamilyCache] = {}
        self.binaries: set[str] = set()
        self.compiled: set[str] = set()
        self.untuned: dict[str, None] = {}
        self.failures: dict[str, None] = {}

    def _hardware(self, home: str) -> list[Hardware]:
        """For a named target, every model of that architecture that has results."""
        if isinstance(self._where, Device):
            return [Hardware(self._where.model, self._compiler, True)]
        models = sorted(shipped_devices(home, self._compiler).union(self._stored_models))
        return [Hardware(model, self._compiler, True) for model in models or [target_name(self._where)]]

    def jobs(self, replay: Replay) -> Iterator[_CompileJob]:
        if replay.variant.tuning is None:
            yield _CompileJob(replay, [None])
        elif replay.variant.obstacle == OPAQUE:
            list(self._tuned_jobs(replay))  # only to list the keys that have no winner
        else:
            yield from self._tuned_jobs(replay)

    def _tuned_jobs(self, replay: Replay) -> Iterator[_CompileJob]:
        configs: dict[str, RecordedConfig | None] = {config.name: config for config in replay.tuning.configs}
        for hardware in self._hardware(replay.tuning.home):
            problem = replay.problem(hardware)
            if problem.family not in self._families:
                check = functools.partial(check_name, replay.tuning.verify, replay.tuning.reference)
                self._families[problem.family] = FamilyCache(problem.family, replay.tuning.home, check)
            known = self._families[problem.family]
            if is_deterministic():
                yield _CompileJob(replay, [configs[name] for name in known.rule.ranked(configs, problem)])
                continue
            order, tuned = _choices(known, replay, problem, list(configs))
            if not tuned and len(configs) > 1:
                self.untuned[f"{replay.variant.kernel} [{replay.tuning.shown}] on {hardware.model}"] = None
            yield _CompileJob(replay, [configs[name] for name in order])
            for name in _within(known, problem) & configs.keys():
                yield _CompileJob(replay, [configs[name]], required=False)
        if self._all_configs:
            yield from (_CompileJob(replay, [config], required=False) for config in configs.values())

    def start(self, job: _CompileJob) -> None:
        """Start compiling the job's next config, if any is left."""
        job.compilation = None
        while job.configs and job.compilation is None:
            config = job.configs.pop(0)
            try:
                if config and config.grid:
                    checked_grid(job.replay.variant.kernel, config.grid, self._grid_limits)
                args, kwargs = job.replay.lowered(config)
                request = make_request(job.replay.fn, args, pdl.adapted(kwargs, self._features), self._where)
                if not request.in_memory() and not request.on_disk():
                    self.compiled.add(request.disk_key)
                job.compilation = Compilation(request)
            except Exception as error:
                job.error = job.error or error

    def _fit(self, compilation: Compilation) -> None:
        binary = compilation.finish()
        if binary is None:
            return
        if isinstance(self._where, Device):
            binary_loader.load(binary, self._where.index)
            if binary_loader.beyond_native(binary):
                binary_loader.build_launcher(binary)
            compilation.request.offer(binary)
        elif binary.metadata.shared > (limit := properties.device(self._where).shared_memory or math.inf):
            raise OutOfResources(binary.metadata.shared, limit, "shared memory")
        self.binaries.add(binary.hash)

    def finish(self, job: _CompileJob) -> None:
        while job.compilation:
            try:
                return self._fit(job.compilation)
            except Exception as error:
                job.error = job.error or error
                self.start(job)
        variant = job.replay.variant
        is_probe = not (variant.tuning or variant.grid) and isinstance(job.error, OutOfResources)  # by `warmup`
        if job.required and not is_probe:
            reason = summarize(job.error) if job.error else "every config has been rejected for this key"
            self.failures[f"{variant.kernel}: {reason}"] = None


def _destination(target: Any, device: Any) -> Device | GPUTarget:
    if target is not None:
        if device is not None:
            raise ArgumentError("ferrule.warm takes a target to compile for or a device to load on, but not both.")
        return parse_target(target)
    found = default_device()
    if device is not None:
        name = properties.device(device).name
        if not name.startswith("cuda:"):
            raise DeviceError(f"ferrule.warm loads binaries on a GPU, which {device!r} is not.")
        found = gpu(torch.device(name).index)
    if found.target is None:
        raise DeviceError("There is no GPU to load the workload on. Name a target, such as sm_90, to compile for.")
    return found


def warm_with_progress(
    file: File, target: Any, device: Any, all_configs: bool, progress: Callable[[int, int], None]
) -> Warmed:
    workload, where = Workload.read(file), _destination(target, device)
    with where.made_current() if isinstance(where, Device) else contextlib.nullcontext():
        warmer, programs, jobs = _Warmer(where, all_configs), Programs(workload.programs), []
        warmer.failures = {f"{kernel}: it was not recorded: {why}": None for kernel, why in workload.omitted.items()}
        try:
            for variant in workload.variants.values():
                try:
                    for job in warmer.jobs(programs.replay(variant)):
                        jobs.append(job)
                        warmer.start(job)
                except Exception as error:
                    warmer.failures[f"{variant.kernel}: it cannot be rebuilt from {file}: {summarize(error)}"] = None
            for done, job in enumerate(jobs, 1):
                warmer.finish(job)
                progress(done, len(jobs))
        finally:
            for job in jobs:
                if job.compilation:
                    job.compilation.abandon()
    return Warmed(len(warmer.binaries), len(warmer.compiled & warmer.binaries), (*warmer.untuned,), (*warmer.failures,))


def warm(file: File, *, target: Any = None, device: Any = None, all_configs: bool = False) -> Warmed:
    """Compile a recorded workload's binaries in parallel, and load them for this process's kernels to use.

    target       compile for a GPU that need not be present, such as "sm_90", and load nothing
    device       the GPU to load on; by default the current one
    all_configs  every config of a tuned kernel, and not only the one that frozen mode would launch

    A workload is code: trust it as you would a script. A kernel that cannot be prepared is a warning, not an error.
    """
    warmed = warm_with_progress(file, target, device, all_configs, lambda done, total: None)
    for failure in warmed.failures:
        log.logger.warning("Not warmed up: %s", failure)
    if warmed.untuned:
        log.logger.warning(
            "%d keys of %s have no stored winner, such as %s.", len(warmed.untuned), file, warmed.untuned[0]
        )
    return warmed
