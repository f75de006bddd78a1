"""Starts all of a graph's compiles in the worker pool, before its first launch would wait for each in turn."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.compiler.compilation import Compilation
from ferrule.compiler.pool import shared_pool
from ferrule.fusion.scatters import ScatterSpec
from ferrule.fusion.schedules import Instruction, Schedule, replaced
from ferrule.hardware.runtime import gpu
from ferrule.launch.arguments import pointers
from ferrule.launch.launcher import make_request
from ferrule.launch.layers import base_function
from ferrule.locks import after_fork, start_thread
from ferrule.log import logger
from ferrule.op.rehearsal import Launch, Rehearsal
from ferrule.settings import current
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.symbolic.trace import Inexpressible
from ferrule.torch_api import aot
from ferrule.triton_api import Autotuner, driver
from ferrule.triton_api.binaries import installation_hash
from ferrule.tune.options import options_of

# A function's forward and backward mostly have this many kernels. More workers start on demand.
_EXPECTED_KERNELS = 4
_ALIGNMENT = 256


@functools.cache
def _preparers() -> list[threading.Thread]:
    """Hashing Triton and building its driver take half a second each, mostly without the GIL."""

    def quietly(work: Any) -> None:
        try:
            work()
        except Exception as error:  # the first launch will meet it again
            logger.debug("Triton could not be prepared: %s", error)

    works = (installation_hash, driver.active)
    return [thread for x in works if (thread := start_thread("start", functools.partial(quietly, x), daemon=False))]


after_fork(_preparers.cache_clear)


def prepare() -> None:
    """Starts what a process's first launch needs, so that it overlaps with a capture."""
    if torch.cuda.is_initialized():
        _preparers()


def wait_until_prepared() -> None:
    for thread in _preparers() if torch.cuda.is_initialized() else ():
        thread.join()


def _is_wanted(values: Sequence[Any]) -> bool:
    """Frozen mode has to see each compile that a launch needs."""
    return current().mode != "frozen" and any(isinstance(each, torch.Tensor) and each.is_cuda for each in values)


def start_workers(inputs: Sequence[Any]) -> None:
    if _is_wanted(inputs):
        shared_pool().start(_EXPECTED_KERNELS)


def _layout_of(tensor: torch.Tensor) -> Any:
    return SymbolicTensor(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _fake(tensor: Any) -> torch.Tensor:
    """With the same alignment, on which binaries specialize."""
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(offset + last + 1, dtype=tensor.dtype, device=tensor.device).as_strided(shape, strides, offset)


def _compile(launch: Launch) -> None:
    kernel, args, kwargs = launch
    # A patient tuner starts with its first config. Any other compiles its configs in parallel itself.
    if isinstance(kernel, Autotuner) and options_of(kernel).patience:
        kernel, kwargs = kernel.fn, kwargs | kernel.configs[0].all_kwargs()
    if kernel is base_function(kernel):
        device = gpu(next(each for _, each in pointers({"arguments": args})).device.index)
        with device.made_current():
            Compilation(make_request(kernel, args, kwargs, device))


def _rehearse(schedule: Schedule, inputs: Sequence[Any], mode: Any) -> list[Any]:
    """PyTorch's operators run on fake tensors, and regions on symbolic ones."""

    def call(instruction: Instruction, args: Any, kwargs: Any) -> Any:
        if not (instruction.is_region or isinstance(instruction.target, ScatterSpec)):
            with aot.faking(mode):
                return instruction.function(*args, **kwargs)
        function, rehearsal = instruction.function, Rehearsal()

        def symbolic(x: torch.Tensor) -> Any:
            return rehearsal.allocate(tuple(x.shape), x.stride(), x.dtype, x.device, int(x.storage_offset()))

        with rehearsal.activated():
            results = function(*replaced(torch.Tensor, symbolic, args))
        for launch in rehearsal.launches:
            _compile(launch)
        with aot.faking(mode):
            return replaced(SymbolicTensor, _fake, results)

    return schedule.run(inputs, call)


def start(schedule: Schedule, values: Sequence[Any], backward: Schedule | None = None, convention: Any = None) -> None:
    """It stops at a step that cannot run without data. Each later kernel then compiles when it is launched."""
    if not _is_wanted(values):
        return
    try:
        layouts = [_layout_of(each) if isinstance(each, torch.Tensor) else each for each in values]
        with aot.faking(mode := aot.fake_mode()):
            inputs = replaced(SymbolicTensor, _fake, layouts)
        results = _rehearse(schedule, inputs, mode)
        if backward and convention:
            with aot.faking(mode):
                inputs = convention.passed_back(results)
            _rehearse(backward, inputs, mode)
    except (Inexpressible, Exception) as reason:
        logger.debug("Some of a fused graph's kernels will compile one at a time: %r", reason)
