"""The devices that kernels run on: a GPU through Triton's driver, or the CPU through the interpreter."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ferrule.errors import DeviceError
from ferrule.hardware.architectures import read_target
from ferrule.triton_api import GPUTarget, driver

_NVIDIA_GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Device:
    index: int  # -1 for the CPU
    model: str  # devices of one model share tuning results
    target: GPUTarget | None
    l2_bytes: int = 0

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.target else "cpu"

    @property
    def grid_limits(self) -> tuple[int, int, int]:
        """The interpreter uses NVIDIA's limits, so that a test on the CPU finds a grid that is too large."""
        return (2**31 - 1,) * 3 if self.target and self.target.backend != "cuda" else _NVIDIA_GRID_LIMITS

    @property
    def runtime(self) -> Any:
        """`torch.cuda`, or its equivalent for this GPU."""
        return driver.active().get_device_interface()

    def made_current(self) -> contextlib.AbstractContextManager[None]:
        return _made_current(self.index) if self.target else contextlib.nullcontext()

    def is_capturing(self) -> bool:
        return self.target is not None and bool(self.runtime.is_current_stream_capturing())

    def synchronize(self) -> None:
        """Waits for the current stream. Waiting for the device would invalidate another thread's graph capture."""
        if self.target:
            event = self.runtime.Event()
            event.record()
            event.synchronize()

    def beside_captures(self) -> contextlib.AbstractContextManager[None]:
        """Inside, this thread may allocate and wait without invalidating a graph that another thread is capturing."""
        return driver.relaxed_capture() if self.target and self.target.backend == "cuda" else contextlib.nullcontext()

    def free_bytes(self, enough: int) -> int:
        """The bytes that torch could still allocate. Its cached blocks are slow to count, so they are added only if the
        free memory is below `enough`."""
        runtime, index = self.runtime, self.index
        free, total = runtime.mem_get_info(index)
        if free < enough:
            free += runtime.memory_reserved(index) - runtime.memory_allocated(index)
        fraction = getattr(runtime, "get_per_process_memory_fraction", lambda index: 1.0)(index)
        return int(free if fraction >= 1 else max(min(free, fraction * total - runtime.memory_allocated(index)), 0))


CPU = Device(-1, "cpu (interpreter)", None)


@contextlib.contextmanager
def _made_current(index: int) -> Iterator[None]:
    active = driver.active()
    previous = active.get_current_device()
    if previous == index:
        yield
        return
    active.set_current_device(index)
    try:
        yield
    finally:
        active.set_current_device(previous)


@functools.lru_cache(maxsize=64)
def _describe(active: Any, index: int) -> Device:
    with _made_current(index):
        target = active.get_current_target()
    found = active.get_device_interface().get_device_properties(index)
    # Slices and variants of one product share its name but not its number of multiprocessors.
    model = f"{found.name} ({target_name(target)}, {found.multi_processor_count} SMs)"
    return Device(index, model, target, found.L2_cache_size)


def gpu(index: int) -> Device:
    active = driver.active()
    if active is None:
        raise DeviceError(f"A tensor is on cuda:{index}, but Triton finds no GPU. Run `ferrule doctor`.")
    return _describe(active, index)


def current_gpu_index() -> int:
    """-1 on a machine without a GPU."""
    active = driver.active()
    return -1 if active is None else int(active.get_current_device())


def gpu_count() -> int:
    active = driver.active()
    return 0 if active is None else int(active.get_device_interface().device_count())


def default_device() -> Device:
    index = current_gpu_index()
    return CPU if index < 0 else gpu(index)


def target_name(target: GPUTarget) -> str:
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


def parse_target(name: str | GPUTarget) -> GPUTarget:
    if isinstance(name, GPUTarget):
        return name
    target = read_target(name)
    return GPUTarget("cuda" if target.number else "hip", target.number or target.architecture, target.warp_size)
