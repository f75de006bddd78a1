"""Times the host's share of calls that are too small to keep the GPU busy."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

BURSTS = 25
CALLS = 300
Burst = Callable[[int], None]


def repeat(function: Callable[[], object], count: int) -> None:
    for _ in range(count):
        function()


def call_medians(functions: dict[str, Callable[[], object]]) -> dict[str, float]:
    return burst_medians({name: functools.partial(repeat, function) for name, function in functions.items()})


def burst_medians(bursts: dict[str, Burst]) -> dict[str, float]:
    """Microseconds for each call. The contenders take turns, so a noisy moment touches all alike."""
    samples = {name: [] for name in bursts}
    for _ in range(BURSTS):
        for name, burst in bursts.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            burst(CALLS)
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}
