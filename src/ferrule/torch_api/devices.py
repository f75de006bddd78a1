"""Streams and allocators. Builds without CUDA lack most of these, so each is looked up when it is wanted."""

from collections.abc import Callable
from typing import Any

import torch


def current_stream(device: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device))


def is_stream_getter(getter: object) -> bool:
    """Whether this is torch's own function for the current raw stream."""
    return getter is getattr(torch._C, "_cuda_getCurrentRawStream", 0)


def device_getter() -> Callable[[], int]:
    """`torch.cuda.current_device`, without its Python."""
    return torch._C._cuda_getDevice


def direct_allocator(device_type: str) -> Callable[..., torch.Tensor] | None:
    """Inductor's `empty_strided(shape, strides, dtype)`, which skips the dispatcher and uses the current device."""
    if device_type not in ("cpu", "cuda"):
        return None
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}", None)


def cpu_has_bf16_instructions() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def spin(runtime: Any, cycles: int) -> None:
    """Keeps the current stream busy. `runtime` is a module such as `torch.cuda`."""
    runtime._sleep(cycles)
