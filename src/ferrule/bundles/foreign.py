"""Between torch and a caller that has only addresses and streams."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from ferrule.torch_api import devices

current_stream = devices.current_stream


def allocate(size: int, device: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))


def memory_at(address: int, size: int, device: int) -> torch.Tensor:
    """A byte tensor over the caller's memory, which it does not own."""
    if not size:
        return allocate(0, device)
    described = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described))
    if memory.device != torch.device("cuda", device):
        raise ValueError(f"the memory at {address:#x} is on {memory.device}, but the call is for cuda:{device}")
    return memory


@contextlib.contextmanager
def on_stream(stream: int, device: int) -> Iterator[None]:
    chosen = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(chosen):
        yield
