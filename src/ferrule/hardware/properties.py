"""`ferrule.device`: the properties of a device, or of a named target. No launch queries them."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule import log
from ferrule.errors import ArgumentError, DeviceError, summarize
from ferrule.hardware.architectures import ARCHITECTURES, Target, Version, covers, features_of, read_target
from ferrule.hardware.runtime import Device, default_device, gpu, gpu_count, target_name
from ferrule.torch_api.constants import constant_when_traced
from ferrule.triton_api import GPUTarget, driver

_BITS = (8, 16, 32, 64)


@dataclass(frozen=True)
class Properties:
    """A field is None if it is not known. docs/reference/devices.md describes each field."""

    name: str
    vendor: str
    architecture: str
    features: frozenset[str] = frozenset()
    capability: Version | None = None
    min_cuda: Version | None = None
    warp_size: int | None = None
    registers_per_thread: int | None = None
    registers_per_multiprocessor: int | None = None
    shared_memory: int | None = None
    shared_memory_per_multiprocessor: int | None = None
    threads_per_block: int | None = None
    threads_per_multiprocessor: int | None = None
    model: str | None = None
    multiprocessors: int | None = None
    l2_bytes: int | None = None
    memory_bytes: int | None = None
    clock: float | None = None
    peak_bandwidth: float | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.model}, {self.architecture})" if self.model else self.name

    def matches(self, target: str) -> bool:
        """Whether code that is declared for this target or vendor may run here."""
        return covers(target, self.vendor, self.architecture)

    def peak_flops(self, bits: int, matrix: bool = True) -> float | None:
        """Dense operations a second, on the matrix units or the ordinary ones. A multiply-add counts as two."""
        if bits not in _BITS:
            raise ArgumentError(f"peak_flops: bits must be 8, 16, 32 or 64, not {bits!r}.")
        known = ARCHITECTURES.get(self.architecture)
        rate = (known.matrix if matrix else known.vector).get(bits) if known else None
        return rate * self.multiprocessors * self.clock if rate and self.multiprocessors and self.clock else None


_CPU = Properties("cpu", "cpu", "cpu")


@functools.lru_cache(maxsize=256)
def _named(target: Target) -> Properties:
    number, known = target.number, ARCHITECTURES.get(target.architecture)
    named = Properties(
        target.architecture + target.suffix,
        "nvidia" if number else "amd",
        target.architecture,
        features_of(target),
        capability=divmod(number, 10) if number else None,
        warp_size=target.warp_size,
    )
    if known is None:
        return named
    reserved_kib = 1 if number and number >= 80 else 0  # CUDA keeps this much of each block's share
    return replace(
        named,
        min_cuda=known.cuda.get(target.suffix),
        registers_per_thread=255 if number else 512,
        registers_per_multiprocessor=65536 if number else 131072,
        shared_memory=(known.shared_kib - reserved_kib) << 10,
        shared_memory_per_multiprocessor=known.shared_kib << 10,
        threads_per_block=1024,
        threads_per_multiprocessor=known.threads,
    )


def _ask_triton(active: Any, index: int) -> dict[str, Any]:
    """The device's properties from Triton, which reports the clocks on every build. torch does not."""
    try:
        return dict(active.utils.get_device_properties(index))
    except Exception as error:
        log.warn_once(
            ("properties", index), f"The clocks and bandwidth of cuda:{index} are unknown: {summarize(error)}"
        )
        return {}


@functools.lru_cache(maxsize=64)
def _present(active: Any, found: Device) -> Properties:
    assert found.target
    if found.target.backend not in ("cuda", "hip"):
        raise DeviceError(f"ferrule.device knows NVIDIA's and AMD's GPUs, not those of {found.target.backend!r}.")
    named = _named(read_target(target_name(found.target)))
    by_torch, by_triton = found.runtime.get_device_properties(found.index), _ask_triton(active, found.index)

    def reported(name: str) -> Any:
        return getattr(by_torch, name, None) or None  # a driver reports 0 for an unknown value

    known = ARCHITECTURES.get(named.architecture)
    if named.vendor == "nvidia":
        # A GPU that shares the host's memory reports a clock that is not the memory's.
        transfers = 0 if reported("is_integrated") else 2
        registers = named.registers_per_multiprocessor or reported("regs_per_multiprocessor")
    else:
        transfers, registers = known.transfers if known else 0, named.registers_per_multiprocessor
    bus_bytes = by_triton.get("mem_bus_width", 0) / 8
    return replace(
        named,
        name=str(found),
        model=by_torch.name,
        warp_size=found.target.warp_size,
        registers_per_multiprocessor=registers,
        # The limit that Triton checks a binary against when it loads it.
        shared_memory=by_triton.get("max_shared_mem") or named.shared_memory,
        shared_memory_per_multiprocessor=named.shared_memory_per_multiprocessor
        or reported("shared_memory_per_multiprocessor"),
        threads_per_block=named.threads_per_block or reported("max_threads_per_block"),
        threads_per_multiprocessor=reported("max_threads_per_multi_processor") or named.threads_per_multiprocessor,
        multiprocessors=reported("multi_processor_count"),
        l2_bytes=found.l2_bytes or None,
        memory_bytes=reported("total_memory"),
        clock=by_triton.get("sm_clock_rate", 0) * 1e3 or None,
        peak_bandwidth=transfers * by_triton.get("mem_clock_rate", 0) * 1e3 * bus_bytes or None,
    )


def _gpu(index: int | None) -> Device:
    active = driver.active()
    if active is None:
        asked = "cuda" if index is None else f"cuda:{index}"
        raise DeviceError(
            f"ferrule.device: there is no {asked}, as Triton finds no GPU. Name a target, as in 'sm_90', "
            "or run `ferrule doctor`."
        )
    if index is None:
        return default_device()
    count = gpu_count()
    if not 0 <= index < count:
        raise DeviceError(f"ferrule.device: there is no cuda:{index}. Give an index from 0 to {count - 1}.")
    return gpu(index)


def _of(found: Device) -> Properties:
    return _present(driver.active(), found) if found.target else _CPU


def _look_up(which: Any) -> Properties:
    if which is None:
        return _of(default_device())
    if isinstance(which, Properties):
        return which
    if isinstance(which, Device):
        return _of(which)
    if isinstance(which, GPUTarget):
        return _named(read_target(target_name(which)))
    if isinstance(which, int) and not isinstance(which, bool):
        return _of(_gpu(which))
    if not isinstance(which, str | torch.device):
        raise DeviceError(
            f"ferrule.device takes an index, a torch.device, a tensor, or a name such as 'cuda:1' or 'sm_90', "
            f"not {which!r}."
        )
    text = str(which).strip().lower()
    if text.startswith(("sm", "gfx")):
        return _named(read_target(text))
    place = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", text)
    if not place:
        raise DeviceError(
            f"ferrule.device: {str(which)!r} is neither a device that runs kernels nor a target. "
            "Name one as in 'cpu', 'cuda:1', 'sm_90' or 'gfx942'."
        )
    return _CPU if place[1] == "cpu" else _of(_gpu(int(place[2]) if place[2] else None))


@constant_when_traced
def _fields(which: Any) -> tuple[Any, ...]:
    """Dynamo takes plain values as constants, but not a record with a set inside."""
    return tuple(tuple(value) if isinstance(value, frozenset) else value for value in vars(_look_up(which)).values())


def device(which: int | str | torch.device | torch.Tensor | Properties | Device | GPUTarget = None) -> Properties:
    """The record of a device or of a named target. By default that of the current GPU, or else of the CPU."""
    which = which.device if isinstance(which, torch.Tensor) else which
    if is_dynamo_compiling() and not isinstance(which, Properties):
        name, vendor, architecture, features, *rest = _fields(which)
        return Properties(name, vendor, architecture, frozenset(features), *rest)
    return _look_up(which)
