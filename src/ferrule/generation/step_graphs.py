"""CUDA graphs of a decode step, and reading results while later steps run. On the CPU both are plain calls."""

import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ferrule.locks import Lock

# PyTorch allows one capture at a time. Meanwhile its generator refuses other threads, and a replay may use it too.
capture_lock = Lock()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.lru_cache(maxsize=32)
def _capture_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """Graphs of one capture stream share its cuBLAS workspace, so they have to replay on one stream too."""
    return torch.cuda.Stream(replaying.device)


def _capture(step: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """`torch.cuda.graph` would wait for the whole device, and so for other threads' work."""
    graph = torch.cuda.CUDAGraph()
    # A capture writes to tensors of the generator's, which must not become inference tensors.
    with capture_lock, torch.inference_mode(False), torch.no_grad():
        torch.cuda.empty_cache()  # the allocator cannot give memory back during a capture
        with torch.cuda.stream(_capture_stream(torch.cuda.current_stream())):
            # In this mode other threads may allocate and wait, and the garbage collector may free another graph.
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                result = step()
            finally:
                graph.capture_end()
    return graph, result


class Graphs:
    """Holds no step, and so keeps no weights alive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def run(self, key: Hashable, step: Callable[[], Any]) -> Any:
        """A key's first run is a plain call, which compiles and tunes. A replay overwrites the last one's result."""
        if key in self._captured:
            graph, result = self._captured[key]
            with capture_lock:
                graph.replay()
            return result
        result = step()
        if has_graphs(self._device):
            self._captured[key] = _capture(step)
        return result


class Readback:
    """A queue of copies of one device tensor. Taking a copy waits only for the work that was ahead of it."""

    def __init__(self, source: Tensor, depth: int) -> None:
        self._source, self._pending = source, deque[tuple[Tensor, Any]]()
        self._ring = deque(
            (
                torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda),
                torch.cuda.Event() if source.is_cuda else None,
            )
            for _ in range(depth)
        )

    def post(self) -> None:
        copy, event = self._ring[0]
        self._ring.rotate(-1)
        copy.copy_(self._source, non_blocking=True)
        if event is not None:
            event.record()
        self._pending.append((copy, event))

    def take(self) -> list[list[int]]:
        copy, event = self._pending.popleft()
        if event is not None:
            event.synchronize()
        return copy.tolist()

    def drop(self) -> None:
        self._pending.clear()
