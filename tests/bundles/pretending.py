"""Lets torch allocate, and a bundle find streams and memory, on the stand-in GPU."""

import contextlib
import ctypes

import torch
import triton

from ferrule.bundles import foreign
from ferrule.bundles.tracing import allocations, paths
from ferrule.launch import plans
from ferrule.triton_api import binary_loader

_kept = []  # so that no two allocations have one address


def pretend(standin, patch):
    real_empty = torch.empty

    def placed(tensor, device):
        _kept.append(standin.to_gpu(tensor, device))
        return _kept[-1]

    def empty(*sizes, **options):
        if not str(options.get("device")).startswith("cuda"):
            return real_empty(*sizes, **options)
        if paths.active():  # torch would convert the sizes in this frame
            return allocations._empty(*sizes, **options)
        return placed(real_empty(*sizes, **{**options, "device": "cpu"}), torch.device(options["device"]).index or 0)

    def memory_at(address, size, device):
        return standin.to_gpu(torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8), device)

    @contextlib.contextmanager
    def on_stream(stream, device):
        before, standin.streams[device] = standin.streams[device], stream
        yield
        standin.streams[device] = before

    def allocator(device):
        def new(shape, strides, dtype):
            tensor = torch.empty_strided(shape, strides, dtype=dtype)
            return tensor if device.type == "cpu" else placed(tensor, device.index)

        return new, []

    def allocate(size, device):
        memory = real_empty(size + 256, dtype=torch.uint8)
        return placed(memory[-memory.data_ptr() % 256 :], device)

    # The stand-in names a binary by all its bytes, and tests compare a bundle's binaries with Python's.
    patch(binary_loader, "without_source_folders", lambda binary: bytes(binary.kernel))
    patch(foreign, "allocate", allocate)
    patch(torch, "empty", empty)
    patch(plans, "allocator", allocator)
    patch(foreign, "current_stream", lambda device: standin.streams[device])
    patch(foreign, "memory_at", memory_at)
    patch(foreign, "on_stream", on_stream)


def inside_a_host():
    """For Python embedded in a program that has found the stand-in as its driver."""
    from tests.standin import activate, library

    library.real_driver_exists = lambda: False
    pretend(activate(), setattr)
    assert triton.runtime.driver.active.get_current_target().arch == 90
