"""Times short calls inside CUDA graphs, so that no contender is charged for its host time."""

from collections.abc import Callable, Sequence

import torch

from benchmarks.device import device_medians


def _captured(function: Callable, calls: Sequence[tuple]) -> torch.cuda.CUDAGraph:
    for arguments in calls:
        function(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for arguments in calls:
            function(*arguments)
    return graph


def replay_medians(contenders: dict[str, Callable], calls: Sequence[tuple]) -> dict[str, float]:
    """Microseconds for each call. A replay starts with a cold L2, so give each call data of its own."""
    replays = {name: _captured(function, calls).replay for name, function in contenders.items()}
    return {name: time / len(calls) for name, time in device_medians(replays, ()).items()}
