"""Answers a traced function's device queries to torch or Triton, from the target and not from this machine."""

from types import SimpleNamespace
from typing import Any

from ferrule.bundles.tracing.tracer import Tracer
from ferrule.symbolic.proxies import DEVICE
from ferrule.symbolic.trace import Inexpressible


class _Answers:
    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        raise Inexpressible(f"it asks for the GPU's {name}, which a target does not fix. Use `ferrule.device()`")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def _multiprocessors(tracer: Tracer) -> Any:
    """A lazy host has a program for each device, and runs the function for real while others are being traced."""
    return tracer.usual_multiprocessors if tracer.is_live else tracer.here.multiprocessors


def torch_properties(tracer: Tracer, device: Any = None) -> Any:
    here = tracer.here
    assert here.capability
    return _Answers(
        major=here.capability[0],
        minor=here.capability[1],
        multi_processor_count=_multiprocessors(tracer),
        warp_size=here.warp_size,
        max_threads_per_multi_processor=here.threads_per_multiprocessor,
        regs_per_multiprocessor=here.registers_per_multiprocessor,
        shared_memory_per_block_optin=here.shared_memory,
        shared_memory_per_multiprocessor=here.shared_memory_per_multiprocessor,
    )


def triton_driver(tracer: Tracer, config: Any) -> Any:
    here = tracer.here
    properties = _Answers(
        multiprocessor_count=_multiprocessors(tracer), max_shared_mem=here.shared_memory, warpSize=here.warp_size
    )
    return _Answers(
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: tracer.target,
        get_current_device=lambda: DEVICE.index,
        get_active_torch_device=lambda: DEVICE,
        get_device_capability=lambda device=None: here.capability,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
