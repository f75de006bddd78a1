"""Times short calls inside CUDA graphs, so that no contender is charged for its host time."""

from collections.abc import Callable, Sequence

from benchmarks.device import device_medians, in_a_graph


def _replay(function: Callable, calls: Sequence[tuple]) -> Callable:
    def call_each() -> None:
        for arguments in calls:
            function(*arguments)

    return in_a_graph(lambda: call_each)


def replay_medians(contenders: dict[str, Callable], calls: Sequence[tuple]) -> dict[str, float]:
    """Microseconds for each call. A replay starts with a cold L2, so give each call data of its own."""
    replays = {name: _replay(function, calls) for name, function in contenders.items()}
    return {name: time / len(calls) for name, time in device_medians(replays, ()).items()}
