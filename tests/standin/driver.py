"""Triton's own NVIDIA driver, pointed at the stand-in library and at a fake `torch.cuda`."""

import contextlib
import ctypes
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel

from ferrule.hardware import properties, runtime

from . import library
from .tensors import tensor_type

TOTAL_MEMORY = 80 << 30
OUT_OF_RESOURCES = 701


@dataclass(frozen=True)
class Launch:
    """What the driver was asked to run. `parameters` ends with Triton's two scratch pointers."""

    binary: str
    name: str
    device: int
    stream: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    attributes: tuple[tuple, ...]
    parameters: tuple[bytes, ...]

    @classmethod
    def parse(cls, line: bytes) -> "Launch":
        fields = json.loads(line)
        fields["grid"], fields["block"] = tuple(fields["grid"]), tuple(fields["block"])
        fields["attributes"] = tuple(sorted(map(tuple, fields["attributes"])))
        fields["parameters"] = tuple(map(bytes.fromhex, fields["parameters"]))
        return cls(**fields)


class Event:
    """Always finished, and a millisecond away from any other."""

    def __init__(self, enable_timing: bool = False) -> None: ...

    def record(self, stream: object = None) -> None:
        self._captured = _shared().capturing

    def synchronize(self) -> None:
        standin = _shared()
        if getattr(self, "_captured", False):
            raise RuntimeError("operation not permitted when stream is capturing")
        if standin.fault:
            raise RuntimeError(standin.fault)

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 1.0


class Interface:
    """Takes the place of `torch.cuda`, reading its answers from the stand-in's settings."""

    Event = Event

    def __init__(self, standin: "StandIn") -> None:
        self._standin = standin

    def _index(self, device: int | torch.device | None) -> int:
        index = device.index if isinstance(device, torch.device) else device
        return self._standin.current_device() if index is None else index

    def _sleep(self, cycles: int) -> None: ...

    def empty_cache(self) -> None: ...

    def device_count(self) -> int:
        return len(self._standin.names)

    def get_device_properties(self, device=None) -> SimpleNamespace:
        index = self._index(device)
        major, minor = self._standin.capabilities[index]
        return SimpleNamespace(
            name=self._standin.names[index],
            major=major,
            minor=minor,
            multi_processor_count=132,
            L2_cache_size=1 << 20,
            total_memory=TOTAL_MEMORY,
        )

    def synchronize(self, device=None) -> None:
        if self._standin.capturing or self._standin.capturing_elsewhere:
            raise RuntimeError("operation not permitted when stream is capturing")

    def get_per_process_memory_fraction(self, device=None) -> float:
        return self._standin.memory_fraction

    def is_current_stream_capturing(self) -> bool:
        return self._standin.capturing

    def mem_get_info(self, device=None) -> tuple[int, int]:
        return self._standin.free_memory[self._index(device)], TOTAL_MEMORY

    def memory_reserved(self, device=None) -> int:
        return 0

    def memory_allocated(self, device=None) -> int:
        return 0


class Driver(nvidia.CudaDriver):
    def __init__(self, standin: "StandIn") -> None:
        super().__init__()
        self._interface = Interface(standin)
        self.get_current_device = standin.current_device
        self.set_current_device = standin.set_device
        self.get_current_stream = lambda index: standin.streams[index]
        self.get_device_capability = lambda index: standin.capabilities[index]

    def get_device_interface(self) -> Interface:
        return self._interface

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(1)


class StandIn:
    """Controls the two devices. Set the attributes that `reset` lists freely."""

    def __init__(self) -> None:
        self._cuda = library.load()
        self.reset()
        # Triton remembers the folder, so child processes need not inherit the variable.
        with mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=str(library.build().parent)):
            nvidia.libcuda_dirs.cache_clear()
            nvidia.library_dirs()
            self.driver = Driver(self)
        _unload_only_while_active()

    def reset(self) -> None:
        self.names = ["Stand-in GPU", "Stand-in GPU"]
        self.capabilities = [(9, 0), (9, 0)]
        self.free_memory = [TOTAL_MEMORY, TOTAL_MEMORY]
        self.streams = [0, 0]
        self.capturing = self.capturing_elsewhere = False
        self.memory_fraction, self.fault = 1.0, ""
        self.fail_next_launch(0)
        self.set_version(13020)
        self.set_device(0)
        self.take()
        for described in (runtime._describe, properties._present):  # the devices may differ from the last test's
            described.cache_clear()

    def context_device(self) -> int | None:
        """The device of this thread's current context. A new thread has none."""
        device = ctypes.c_int()
        return None if self._cuda.cuCtxGetDevice(ctypes.byref(device)) else device.value

    def current_device(self) -> int:
        return self.context_device() or 0

    def set_device(self, device: int | torch.device) -> None:
        context = ctypes.c_void_p()
        if self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), getattr(device, "index", device)):
            raise RuntimeError(f"invalid device ordinal: {device}")
        self._cuda.cuCtxSetCurrent(context)

    def to_gpu(self, tensor: torch.Tensor, device: int = 0) -> torch.Tensor:
        """The same memory, posing as GPU memory. Launches never write to it."""
        return tensor.as_subclass(tensor_type(device))

    def tensor(self, *shape: int, dtype: torch.dtype = torch.float32, device: int = 0) -> torch.Tensor:
        return self.to_gpu(torch.zeros(shape, dtype=dtype), device)

    def take(self) -> list[Launch]:
        """The launches since the last call, oldest first."""
        address = self._cuda.standin_take()
        text = ctypes.string_at(address) if address else b""
        self._cuda.standin_free(address)
        return [Launch.parse(line) for line in text.splitlines()]

    @property
    def launch_count(self) -> int:
        """Every launch that this process has made, recorded or not."""
        return ctypes.c_long.in_dll(self._cuda, "standin_launch_count").value

    @property
    def allocation_count(self) -> int:
        """Every allocation that this process has asked of the driver itself."""
        return ctypes.c_long.in_dll(self._cuda, "standin_allocation_count").value

    def set_version(self, version: int) -> None:
        ctypes.c_int.in_dll(self._cuda, "standin_version").value = version

    def fail_next_launch(self, code: int = OUT_OF_RESOURCES) -> None:
        ctypes.c_int.in_dll(self._cuda, "standin_next_failure").value = code

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Only count launches, for tests that watch memory."""
        recording = ctypes.c_int.in_dll(self._cuda, "standin_recording")
        recording.value = 0
        try:
            yield
        finally:
            recording.value = 1


def _unload_only_while_active() -> None:
    """From Triton 3.8 a dying kernel asks the active driver to unload it, and between tests there is none."""
    if unload := getattr(CompiledKernel, "__del__", None):
        drivers = triton.runtime.driver
        CompiledKernel.__del__ = lambda kernel: drivers._active and unload(kernel)


_shared = functools.cache(StandIn)


def activate() -> StandIn:
    """Make the stand-in Triton's driver, with default settings and no recorded launches."""
    standin = _shared()
    standin.reset()
    triton.runtime.driver.set_active(standin.driver)
    return standin
