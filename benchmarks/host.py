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


def call_medians(functions: dict[str, Callable[[], object]], **counts: int) -> dict[str, float]:
    return burst_medians({name: functools.partial(repeat, function) for name, function in functions.items()}, **counts)


def burst_medians(bursts: dict[str, Burst], rounds: int | None = None, calls: int | None = None) -> dict[str, float]:
    """Microseconds for each call. The contenders take turns, so a noisy moment touches all alike."""
    samples, calls = {name: [] for name in bursts}, calls or CALLS
    for _ in range(rounds or BURSTS):
        for name, burst in bursts.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            burst(calls)
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}
